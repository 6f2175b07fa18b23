//! The tokens that end a reply. llama.cpp knows many by their text, whatever a file's keys say.

use std::collections::BTreeSet;

use super::Tokenizer;
use super::vocabulary::Token;

/// The texts that `llama-vocab.cpp` looks for, less [`OLD_EOS`].
const ENDS: [&str; 23] = [
    "<eos>",
    "[EOS]",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<turn|>",
    "<|end|>",
    "<|eot|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|return|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|ifm|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|tool_response>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
];
/// llama.cpp stops at this too. In Qwen and Gemma it is an HTML tag, which must not end a reply in
/// other engines, so it counts only where it is a special token.
const OLD_EOS: &str = "</s>";
/// A vocabulary with one of these pairs has `<|end|>` between the messages of one reply.
const MULTI_MESSAGE: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]];

impl Token {
    pub fn ends_a_reply(&self) -> bool {
        ENDS.contains(&self.text.as_str())
    }
}

impl Tokenizer {
    /// Whether it was read from a GGUF file.
    pub fn is_gguf(&self) -> bool {
        self.vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.is_gguf)
    }

    /// The ids at which llama.cpp ends a reply without being told to.
    pub fn ends_by_text(&self) -> BTreeSet<u32> {
        let has = |text: &&str| self.token_id(text).is_some();
        let goes_on = MULTI_MESSAGE.iter().any(|pair| pair.iter().all(has));
        let is_special = self.inner.get_added_vocabulary().is_special_token(OLD_EOS);
        let texts = ENDS.into_iter().filter(|&text| !(goes_on && text == "<|end|>"));
        texts.chain(is_special.then_some(OLD_EOS)).filter_map(|text| self.token_id(text)).collect()
    }

    /// Its EOS and, in a GGUF file, the tokens that llama.cpp knows by their text.
    pub(crate) fn stop_ids(&self) -> BTreeSet<u32> {
        let mut ids = if self.is_gguf() { self.ends_by_text() } else { BTreeSet::new() };
        ids.extend(self.eos_id());
        ids
    }
}
