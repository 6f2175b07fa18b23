//! A model's settings in GGUF's keys, both ways. They are read by way of the config.json that says
//! the same, so that the family's own checks apply. Here a key lacks its architecture's name.

mod delta_net;
mod experts;
pub mod gemma4;
mod granite;
mod latent;
mod read;
pub mod rope;
mod windows;
mod write;

use serde_json::Value;

pub use self::delta_net::warning;
pub use self::read::{Read, read};
pub use self::write::write;
use super::architecture::Architecture;
use super::header::float;
use super::layout::TensorNames;
use crate::config::Config;
use crate::{Result, Rope};

const CONTEXT: &str = "context_length";
const HIDDEN: &str = "embedding_length";
const INNER: &str = "feed_forward_length";
/// It counts the draft layers too.
const BLOCKS: &str = "block_count";
const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";
const HEAD_DIM: [&str; 2] = ["attention.key_length", "attention.value_length"];
const VOCABULARY: &str = "vocab_size";
const EPS: &str = "attention.layer_norm_rms_epsilon";
const LAYER_NORM_EPS: &str = "attention.layer_norm_epsilon";
const SCORE_CAP: &str = "attn_logit_softcapping";
const FINAL_CAP: &str = "final_logit_softcapping";

/// llama.cpp leaves rope out of every so many layers of SmolLM3, whatever the file says.
pub const SMOLLM3_INTERVAL: usize = 4;

/// The settings that a file states through its tensors alone.
pub struct Evidence {
    pub vocab_size: usize,
    pub names: TensorNames,
    pub rope: rope::Factors,
}

impl Evidence {
    fn qkv_bias(&self) -> bool {
        self.names.has(0, "attn_q.bias") || self.names.has(0, "attn_qkv.bias")
    }
}

/// What has been read of the keys that all architectures share.
struct Shared<'a> {
    architecture: Architecture,
    evidence: &'a Evidence,
    context: usize,
    hidden: usize,
    /// The width of the first MLP. A model with only experts need not state one.
    inner: Option<usize>,
    layers: usize,
    heads: usize,
    head_dim: usize,
    rope: Rope,
}

fn number(x: f64) -> Value {
    float(x as f32)
}

/// A multiplier or a cap, which zero switches off.
fn factor(keys: &Config, key: &str) -> Result<Option<f64>> {
    if keys.get(key)? == Some(0.0) { Ok(None) } else { keys.positive(key) }
}

fn soft_cap(keys: &Config, key: &str, default: f64) -> Result<Option<f64>> {
    if keys.raw(key).is_some() { factor(keys, key) } else { Ok(Some(default)) }
}

/// A size that is stated once, or for each layer.
fn each_layer(keys: &Config, key: &str, layers: usize) -> Result<Option<Vec<usize>>> {
    if !keys.raw(key).is_some_and(Value::is_array) {
        return Ok(keys.size(key)?.map(|size| vec![size; layers]));
    }
    let all: Vec<u32> = keys.required(key)?;
    if all.len() < layers || all.contains(&0) {
        return Err(keys.error(key, format!("is not a size for each of {layers} layers")));
    }
    Ok(Some(all.into_iter().map(|size| size as usize).collect()))
}

/// The same, where all layers must be alike.
fn uniform(keys: &Config, key: &str) -> Result<Option<usize>> {
    match each_layer(keys, key, 1)? {
        Some(all) if all.iter().any(|&size| size != all[0]) => {
            Err(keys.unsupported(key, "all layers must have the same"))
        }
        all => Ok(all.map(|all| all[0])),
    }
}
