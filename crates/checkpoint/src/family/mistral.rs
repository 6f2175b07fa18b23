//! Mistral: Llama with a sliding window and no biases.

use super::{Family, Output, llama, windows};
use crate::Settings;
use crate::architecture::settings::Defaults;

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
        let settings = Settings::read(config, &DEFAULTS)?;
        Ok(Settings {
            windows: windows::read(config, settings.layers, Some(4096), true, |_| true)?,
            ..settings
        })
    },
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(windows::write),
};
