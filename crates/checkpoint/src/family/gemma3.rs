//! Gemma3: sliding and full layers with a rope each, four norms a layer, and a score scale of its own.

use serde_json::json;

use super::{Family, Output, has_bias, llama, windows};
use crate::architecture::settings::Defaults;
use crate::config::Config;
use crate::config::rope_keys;
use crate::container::Store;
use crate::json::{self, Object};
use crate::{Activation, Result, Settings};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 131_072,
    rope_theta: 1e6,
    tied: true,
    ..llama::DEFAULTS
};

pub static GEMMA3: Family = Family {
    model_type: "gemma3_text",
    architecture: "Gemma3ForCausalLM",
    read,
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(write),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if config.raw(cap).is_some() {
            return Err(config.unsupported(cap, "Gemma3 models have no soft cap"));
        }
    }
    if config.get("use_bidirectional_attention")? == Some(true) {
        return Err(config.unsupported("use_bidirectional_attention", "attention must be causal"));
    }
    let settings = Settings::read(config, &DEFAULTS)?;
    // Every `period`-th layer has full attention.
    let period = config
        .size("sliding_window_pattern")?
        .or(config.size("_sliding_window_pattern")?)
        .unwrap_or(6);
    let local = rope_keys::Context {
        theta: 10_000.0,
        head_dim: settings.head_dim,
        max_positions: settings.max_position_embeddings,
    };
    let bias = has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?;
    Ok(Settings {
        activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
        windows: windows::read(config, settings.layers, Some(4096), true, |layer| {
            (layer + 1) % period != 0
        })?,
        local_rope: Some(rope_keys::read_local(config, local)?),
        query_pre_attn_scalar: config.positive("query_pre_attn_scalar")?.unwrap_or(256.0),
        qkv_bias: bias,
        o_bias: bias,
        qk_norm: true,
        gemma: true,
        ..settings
    })
}

fn write(s: &Settings, config: &mut Object) {
    config.shift_remove("hidden_act");
    config.shift_remove("_sliding_window_pattern");
    let scalar = s.query_pre_attn_scalar;
    json::state(
        config,
        json!({
            "hidden_activation": s.activation.name(),
            "attention_bias": s.qkv_bias,
            // transformers 5 checks that this is an integer.
            "query_pre_attn_scalar": if scalar.fract() == 0.0 { json!(scalar as u64) } else { json!(scalar) },
            "rope_local_base_freq": s.local_rope.as_ref().unwrap_or(&s.rope).theta,
            "sliding_window": s.sliding_window().unwrap_or(s.max_position_embeddings),
            "sliding_window_pattern": s.windows.iter().position(Option::is_none).unwrap_or(s.layers) + 1,
            "layer_types": windows::layer_types(s),
        }),
    );
}
