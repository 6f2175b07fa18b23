//! Gemma3: sliding and full layers with a rope each, four norms a layer, and a score scale of its own.

use serde_json::json;

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, has_bias, llama, windows};
use crate::config::Config;
use crate::container::Store;
use crate::json::{self, Object};
use crate::{Activation, Names, NormKind, QkNorm, Result, Settings, StageKind};

pub const DEFAULTS: Defaults = Defaults {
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

/// `post_attention_layernorm` takes the attention's output, and not the residual stream.
pub const NAMES: Names = Names {
    own: &[
        (StageKind::MixerPostNorm, "post_attention_layernorm"),
        (StageKind::MixerResidual, "pre_feedforward_layernorm.input"),
        (StageKind::FfnNorm, "pre_feedforward_layernorm"),
        (StageKind::FfnPostNorm, "post_feedforward_layernorm"),
    ],
    ..Names::LLAMA
};

pub static GEMMA3: Family = Family {
    model_type: "gemma3_text",
    architecture: "Gemma3ForCausalLM",
    read,
    names: &NAMES,
    storage: Storage::PLAIN,
    output: Output::Native(write),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if config.raw(cap).is_some() {
            return Err(config.unsupported(cap, "Gemma3 models have no soft cap"));
        }
    }
    let mut decoder = decoder(config, store, &DEFAULTS)?;
    decoder.attention.qk_norm = Some(QkNorm::EachHead(decoder.norm));
    // Every `period`-th layer has full attention.
    let period = config
        .size("sliding_window_pattern")?
        .or(config.size("_sliding_window_pattern")?)
        .unwrap_or(6);
    let mut settings = stack(decoder);
    let slides = |layer| (layer + 1) % period != 0;
    let (window, sliding) =
        windows::place(config, settings.layers.len(), Some(4096), true, slides)?;
    let window = window.unwrap_or(settings.max_position_embeddings);
    let rope = windows::local_rope(config, &settings, 10_000.0)?;
    windows::with_rope(&mut settings, &sliding, window, &rope);
    Ok(settings)
}

/// What Gemma2 and Gemma3 share.
pub fn decoder(config: &Config, store: &Store, defaults: &Defaults) -> Result<Decoder> {
    let mut decoder = Decoder::read(config, defaults)?;
    decoder.norm.kind = NormKind::RmsPlusOne;
    let attention = &mut decoder.attention;
    attention.set_bias(has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?);
    attention.query_pre_attn_scalar = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0);
    decoder.mlp.activation = Activation::read(config, "hidden_activation", Activation::GeluTanh)?;
    Ok(decoder)
}

/// With a scaled embedding, and a norm after each block too.
pub fn stack(decoder: Decoder) -> Settings {
    let mut settings = decoder.stack();
    settings.embedding.scale = (settings.hidden_size as f32).sqrt();
    for layer in &mut settings.layers {
        (layer.mixer.post_norm, layer.ffn.post_norm) = (layer.mixer.pre_norm, layer.ffn.pre_norm);
    }
    settings
}

fn write(s: &Settings, config: &mut Object) {
    shared_keys::write(s, config);
    config.shift_remove("hidden_act");
    config.shift_remove("_sliding_window_pattern");
    let scalar = s.attention().query_pre_attn_scalar;
    json::state(
        config,
        json!({
            "hidden_activation": s.mlp().activation.name(),
            "attention_bias": s.attention().qkv_bias,
            // transformers 5 checks that this is an integer.
            "query_pre_attn_scalar": if scalar.fract() == 0.0 { json!(scalar as u64) } else { json!(scalar) },
            "rope_local_base_freq": s.local_rope().or(s.rope()).map(|rope| rope.theta),
            "sliding_window": s.sliding_window().unwrap_or(s.max_position_embeddings),
            "sliding_window_pattern": windows::period(s),
            "layer_types": windows::layer_types(s),
        }),
    );
}
