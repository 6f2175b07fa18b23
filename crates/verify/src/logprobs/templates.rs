//! Chat formats that a server may apply in place of the model's own.

use crate::endpoint::Message;

/// What servers and their front ends put in where a chat has no system message.
pub const DEFAULT_SYSTEM: &str = "You are a helpful assistant.";

pub struct Template {
    pub name: &'static str,
    /// The text before and after a message of the system, the user and the assistant.
    turns: [[&'static str; 2]; 3],
}

const fn template(name: &'static str, turns: [[&'static str; 2]; 3]) -> Template {
    Template { name, turns }
}

#[rustfmt::skip]
pub const TEMPLATES: [Template; 9] = [
    template("ChatML", [["<|im_start|>system\n", "<|im_end|>\n"], ["<|im_start|>user\n", "<|im_end|>\n"], ["<|im_start|>assistant\n", "<|im_end|>\n"]]),
    template("Llama 3's", [["<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|>"], ["<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"], ["<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"]]),
    template("Gemma's", [["<start_of_turn>user\n", "<end_of_turn>\n"], ["<start_of_turn>user\n", "<end_of_turn>\n"], ["<start_of_turn>model\n", "<end_of_turn>\n"]]),
    template("Phi-3's", [["<|system|>\n", "<|end|>\n"], ["<|user|>\n", "<|end|>\n"], ["<|assistant|>\n", "<|end|>\n"]]),
    template("Zephyr's", [["<|system|>\n", "</s>\n"], ["<|user|>\n", "</s>\n"], ["<|assistant|>\n", "</s>\n"]]),
    template("Mistral's", [["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], ["[INST] ", " [/INST]"], ["", "</s>"]]),
    template("Vicuna's", [["", "\n\n"], ["USER: ", "\n"], ["ASSISTANT:", "</s>\n"]]),
    template("Alpaca's", [["", "\n\n"], ["### Instruction:\n", "\n\n"], ["### Response:\n", "\n\n"]]),
    template("none at all", [["", ""], ["", ""], ["", ""]]),
];

impl Template {
    /// `messages`, and the start of a reply.
    pub fn render(&self, messages: &[Message]) -> String {
        let turn = |Message { role, content }: &Message| {
            let index = ["system", "user"].iter().position(|own| own == role).unwrap_or(2);
            format!("{}{content}{}", self.turns[index][0], self.turns[index][1])
        };
        messages.iter().map(turn).collect::<String>() + self.turns[2][0]
    }
}
