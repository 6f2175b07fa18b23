//! Mistral: Llama with a sliding window and no biases.

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Storage, llama, windows};
use crate::Names;

pub const DEFAULTS: Defaults = Defaults {
    intermediate_size: 14_336,
    kv_heads: Some(8),
    max_position_embeddings: 131_072,
    ..llama::DEFAULTS
};

pub static MISTRAL: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    read: |config, _| {
        let mut settings = Decoder::read(config, &DEFAULTS)?.stack();
        windows::read(config, &mut settings, Some(4096), true, |_| true)?;
        Ok(settings)
    },
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(windows::write),
};
