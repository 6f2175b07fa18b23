//! Mistral: Llama with a sliding window and no biases.

use super::{Family, Output};
use crate::Settings;
use crate::settings::Defaults;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_000,
    intermediate_size: 14_336,
    kv_heads: Some(8),
    max_position_embeddings: 131_072,
};

pub static MISTRAL: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    read: |config, _| {
        if config.raw("layer_types").is_some() {
            return Err(config.unsupported("layer_types", "all layers must share one window"));
        }
        // Here null and absent differ: null turns the window off.
        let default = (!config.is_null("sliding_window")).then_some(4096);
        let sliding_window = config.size("sliding_window")?.or(default);
        Ok(Settings { sliding_window, ..Settings::read(config, &DEFAULTS)? })
    },
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(|settings, config| {
        config.insert("sliding_window".into(), settings.sliding_window.into());
    }),
};
