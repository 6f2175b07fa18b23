//! llama.cpp and Ollama. The GGUF planner already refuses the models that llama.cpp cannot load,
//! and counts as losses the settings that it ignores.

use bloomery_checkpoint::Format::Gguf;

use super::rules::{Rule, Table};

const NO_VOCABULARY: Rule = Rule::model(
    |plan| !plan.config.contains_key("tokenizer.ggml.tokens"),
    "a file with no vocabulary, which takes no text",
)
.or("add the model's tokenizer.json to its folder");

pub static LLAMA_CPP: Table = Table {
    name: "llama.cpp",
    version: "b9222",
    formats: &[Gguf],
    unchecked: &[],
    unknown: |_| false,
    shared: &[],
    rules: &[NO_VOCABULARY],
};

pub static OLLAMA: Table = Table {
    name: "Ollama",
    version: "0.24",
    formats: &[Gguf],
    unchecked: &[],
    unknown: |_| false,
    shared: &[],
    rules: &[NO_VOCABULARY],
};
