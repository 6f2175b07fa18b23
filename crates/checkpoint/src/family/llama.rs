//! Llama, whose module names are the role names.

use serde_json::json;

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, has_bias, windows};
use crate::{Names, json};

pub const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_000,
    hidden_size: 4096,
    intermediate_size: 11_008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    max_position_embeddings: 2048,
    rms_norm_eps: 1e-6,
    rope_theta: 10_000.0,
    partial_rotary: None,
    rope_keys: &[],
    tied: false,
};

pub static LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    read: |config, store| {
        let bias = has_bias(config, "attention_bias", store, "self_attn.q_proj.bias")?;
        let mlp_bias = has_bias(config, "mlp_bias", store, "up_proj.bias")?;
        let mut decoder = Decoder::read(config, &DEFAULTS)?;
        decoder.attention.set_bias(bias);
        decoder.mlp.bias = mlp_bias;
        let settings = decoder.stack();
        windows::refuse(config, &settings).map(|()| settings)
    },
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(|s, config| {
        shared_keys::write(s, config);
        json::state(
            config,
            json!({"attention_bias": s.attention().qkv_bias, "mlp_bias": s.mlp().bias}),
        )
    }),
};
