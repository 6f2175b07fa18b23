//! The keys of Granite's four multipliers.

use serde_json::{Value, json};

use super::{Shared, experts, factor, number, rope};
use crate::config::Config;
use crate::json::{self, Object};
use crate::{Result, Settings};

const EMBEDDING: &str = "embedding_scale";
const SCORES: &str = "attention.scale";
const RESIDUAL: &str = "residual_scale";
const LOGITS: &str = "logit_scale";

pub fn read(keys: &Config, shared: &Shared) -> Result<Value> {
    if keys.get(rope::FINETUNED)? == Some(false) {
        return Err(keys.unsupported(rope::FINETUNED, "in Granite this switches rope off"));
    }
    // The dense models of Granite 4 state their MLP's width here too.
    keys.pass_over(&[experts::SHARED_WIDTH]);
    let scores = factor(keys, SCORES)?.unwrap_or((shared.head_dim as f64).sqrt().recip());
    // A scale such as 1/√128 has more digits than f32.
    let root = scores.powi(-2).round().sqrt().recip();
    Ok(json!({
        "embedding_multiplier": factor(keys, EMBEDDING)?.unwrap_or(1.0),
        "attention_multiplier": if root as f32 == scores as f32 { root } else { scores },
        "residual_multiplier": factor(keys, RESIDUAL)?.unwrap_or(1.0),
        "logits_scaling": keys.require(LOGITS, keys.positive(LOGITS)?)?,
        "attention_bias": shared.evidence.qkv_bias(),
        "mlp_bias": shared.evidence.names.has(0, "ffn_up.bias"),
    }))
}

pub fn write(s: &Settings, keys: &mut Object) {
    let own = json!({
        EMBEDDING: number(s.embedding.multiplier.into()),
        SCORES: number(s.attention().query_pre_attn_scalar.sqrt().recip()),
        RESIDUAL: number(s.layers[0].mixer.multiplier.into()),
        LOGITS: number(s.logits.divisor.into()),
    });
    json::state(keys, own);
}
