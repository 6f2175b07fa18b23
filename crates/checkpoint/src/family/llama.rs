//! Llama, whose module names are the role names.

use super::{Family, Output, has_bias};
use crate::Settings;
use crate::settings::Defaults;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_000,
    intermediate_size: 11_008,
    kv_heads: None,
    max_position_embeddings: 2048,
};

pub static LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    read: |config, store| {
        Ok(Settings {
            attention_bias: has_bias(config, "attention_bias", store, "q_proj.bias")?,
            mlp_bias: has_bias(config, "mlp_bias", store, "up_proj.bias")?,
            ..Settings::read(config, &DEFAULTS)?
        })
    },
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(|settings, config| {
        config.insert("attention_bias".into(), settings.attention_bias.into());
        config.insert("mlp_bias".into(), settings.mlp_bias.into());
    }),
};
