//! Qwen2: biases on q, k and v, and a window that is switched on from one layer upward.

use serde_json::json;

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Storage, llama, windows};
use crate::config::Config;
use crate::json::{self, Object};
use crate::{Names, Result, Settings};

pub const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_936,
    intermediate_size: 22_016,
    kv_heads: Some(32),
    max_position_embeddings: 32_768,
    ..llama::DEFAULTS
};

pub static QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    read: |config, _| {
        let mut decoder = Decoder::read(config, &DEFAULTS)?;
        decoder.attention.qkv_bias = true;
        with_windows(config, decoder)
    },
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(write),
};

pub fn with_windows(config: &Config, decoder: Decoder) -> Result<Settings> {
    let (mut settings, first) = (decoder.stack(), config.get("max_window_layers")?.unwrap_or(28));
    windows::read(config, &mut settings, Some(4096), false, |layer| layer >= first)?;
    Ok(settings)
}

pub fn write(s: &Settings, config: &mut Object) {
    windows::write(s, config);
    let layers = s.layers.len();
    let first = s.windows().iter().position(Option::is_some).unwrap_or(layers);
    json::state(config, json!({"use_sliding_window": first < layers, "max_window_layers": first}));
}
