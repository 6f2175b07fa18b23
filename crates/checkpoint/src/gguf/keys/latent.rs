//! The keys of latent attention. llama.cpp runs it with one KV head, which is the latent.
//!
//! Under YaRN, let `m(w) = 1 + 0.1 · w · ln(factor)`. With `w` ten times `yarn_log_multiplier`,
//! llama.cpp multiplies rope by `a`, which is `attn_factor`, or that times `m(1)` if `w` is 0. It then
//! multiplies the scores by `(a · m(w))²`, where transformers has `m(mscale_all_dim)²`.

use serde_json::json;

use super::{HEAD_DIM, KV_HEADS, Shared, number, rope};
use crate::config::Config;
use crate::config::rope_keys::yarn_amplitude;
use crate::json::{self, Object};
use crate::{Latent, Mixer, Result, Rope, RopeScaling, Settings};

const Q_RANK: &str = "attention.q_lora_rank";
const KV_RANK: &str = "attention.kv_lora_rank";
/// The heads that the latent expands to. Files from before 2025's April lack these.
const EXPANDED: [&str; 2] = ["attention.key_length_mla", "attention.value_length_mla"];

/// The `w` for which `m(w)` is `amplitude`. The keys are f32, so later digits are their rounding.
fn weight_for(amplitude: f64, factor: f64) -> f64 {
    const DIGITS: f64 = 1e5;
    ((amplitude - 1.0) / (yarn_amplitude(factor, 1.0) - 1.0) * DIGITS).round() / DIGITS
}

pub fn read(keys: &Config, shared: &Shared, config: &mut Object) -> Result<()> {
    let expanded = |half: usize| {
        let own = keys.size(HEAD_DIM[half])?;
        keys.require(HEAD_DIM[half], keys.size(EXPANDED[half])?.or(own))
    };
    let own = json!({
        "num_key_value_heads": shared.heads,
        "q_lora_rank": keys.get::<usize>(Q_RANK)?.filter(|&rank| rank > 0),
        "kv_lora_rank": keys.required_size(KV_RANK)?,
        "qk_rope_head_dim": shared.head_dim,
        "qk_nope_head_dim": expanded(0)?.saturating_sub(shared.head_dim),
        "v_head_dim": expanded(1)?,
    });
    json::state(config, own);

    let weight = 10.0 * keys.get::<f64>(rope::LOG_MULTIPLIER)?.unwrap_or(0.0);
    let factor = match shared.rope.scaling {
        RopeScaling::Yarn { factor, .. } if factor > 1.0 => factor,
        RopeScaling::None => return Ok(()),
        _ => return Err(keys.unsupported(rope::FACTOR, "latent attention is scaled only by YaRN")),
    };
    let growth = |weight| yarn_amplitude(factor, weight);
    let amplitude = shared.rope.amplitude / if weight == 0.0 { 1.0 } else { growth(1.0) };
    let scores = amplitude * growth(weight);
    let block = config["rope_scaling"].as_object_mut().expect("YaRN has a block");
    let all_dim = weight_for(scores, factor);
    block.retain(|key, _| key != "attention_factor" && key != "attn_factor");
    let own = match (all_dim, weight_for(amplitude * scores, factor)) {
        (0.0, 1.0) => json!({}),
        (0.0, _) => json!({"attention_factor": amplitude}),
        (_, mscale) => json!({"mscale": mscale, "mscale_all_dim": all_dim}),
    };
    json::state(block, own);
    Ok(())
}

/// llama.cpp has one epsilon for all norms, where a config gives the latents' norms their own.
pub fn share_epsilon(s: &mut Settings) {
    for layer in s.layers.iter_mut().chain(&mut s.unused_layers) {
        if let Mixer::Latent(latent) = &mut layer.mixer.body {
            latent.norm.eps = s.final_norm.eps;
        }
    }
}

pub fn write(latent: &Latent, keys: &mut Object) {
    let turned = latent.attention.head_dim;
    let head_dim = latent.qk_nope_head_dim + turned;
    let own = json!({
        KV_HEADS: 1,
        HEAD_DIM[0]: latent.kv_lora_rank + turned,
        HEAD_DIM[1]: latent.kv_lora_rank,
        EXPANDED[0]: head_dim,
        EXPANDED[1]: latent.v_head_dim,
        Q_RANK: latent.q_lora_rank.unwrap_or(0),
        KV_RANK: latent.kv_lora_rank,
    });
    json::state(keys, own);
    let Some(Rope { scaling: RopeScaling::Yarn { factor, .. }, amplitude, .. }) =
        latent.attention.rope
    else {
        return;
    };
    let scores = (head_dim as f64 / latent.attention.query_pre_attn_scalar).powf(0.25);
    let weight = (scores / amplitude - 1.0) / (yarn_amplitude(factor, 1.0) - 1.0);
    if factor > 1.0 && weight_for(scores / amplitude, factor) != 0.0 {
        let own = [(rope::LOG_MULTIPLIER, 0.1 * weight), (rope::AMPLITUDE, amplitude)];
        keys.extend(own.map(|(key, value)| (key.into(), number(value))));
    }
}
