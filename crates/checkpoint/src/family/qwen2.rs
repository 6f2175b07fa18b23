//! Qwen2: biases on q, k and v, and a window that is switched on from one layer upward.

use serde_json::json;

use super::{Family, Output, llama, windows};
use crate::architecture::settings::Defaults;
use crate::config::Config;
use crate::json::{self, Object};
use crate::{Result, Settings};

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
    read: |config, _| Ok(Settings { qkv_bias: true, ..read(config, &DEFAULTS)? }),
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(write),
};

pub fn read(config: &Config, defaults: &Defaults) -> Result<Settings> {
    let settings = Settings::read(config, defaults)?;
    let first = config.get("max_window_layers")?.unwrap_or(28);
    Ok(Settings {
        windows: windows::read(config, settings.layers, Some(4096), false, |layer| layer >= first)?,
        ..settings
    })
}

pub fn write(s: &Settings, config: &mut Object) {
    windows::write(s, config);
    let first = s.windows.iter().position(Option::is_some).unwrap_or(s.layers);
    json::state(
        config,
        json!({"use_sliding_window": first < s.layers, "max_window_layers": first}),
    );
}
