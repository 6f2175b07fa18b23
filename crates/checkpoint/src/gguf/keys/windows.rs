//! Which layers have a sliding window.

use serde_json::{Value, json};

use super::Shared;
use crate::config::Config;
use crate::family::windows;
use crate::json::Object;
use crate::{Result, Settings};

pub const WINDOW: &str = "attention.sliding_window";
/// For each layer whether it has the window, or one number: every so many layers have none.
pub const PATTERN: &str = "attention.sliding_window_pattern";
pub const LOCAL_THETA: &str = "rope.freq_base_swa";

pub fn layer_types(sliding: &[bool]) -> Value {
    let kind = |&slides| if slides { "sliding_attention" } else { "full_attention" };
    sliding.iter().map(kind).collect()
}

/// `period` and `window` are what llama.cpp assumes for the architecture.
pub fn read(keys: &Config, shared: &Shared, period: usize, window: Option<usize>) -> Result<Value> {
    let window = keys.get::<usize>(WINDOW)?.or(window).filter(|&window| window > 0);
    let sliding: Vec<bool> = match keys.raw(PATTERN) {
        _ if window.is_none() => vec![false; shared.layers],
        Some(Value::Array(_)) => keys.required(PATTERN)?,
        _ => {
            let period = keys.size(PATTERN)?.unwrap_or(period);
            (1..=shared.layers).map(|count| count % period != 0).collect()
        }
    };
    let window = window.unwrap_or(shared.context);
    Ok(json!({"sliding_window": window, "layer_types": layer_types(&sliding)}))
}

/// Gemma3's config has a key for the period.
pub fn read_gemma3(keys: &Config) -> Result<Value> {
    let Some(window) = keys.get::<usize>(WINDOW)?.filter(|&window| window > 0) else {
        keys.pass_over(&[PATTERN]);
        return Ok(json!({"sliding_window_pattern": 1}));
    };
    Ok(if keys.raw(PATTERN).is_some_and(Value::is_array) {
        let types = layer_types(&keys.required::<Vec<bool>>(PATTERN)?);
        json!({"sliding_window": window, "layer_types": types})
    } else {
        json!({"sliding_window": window, "sliding_window_pattern": keys.size(PATTERN)?.unwrap_or(6)})
    })
}

/// Older builds of llama.cpp ignore a list, so this writes a period. `idle` stands for no window.
pub fn write(s: &Settings, idle: usize, keys: &mut Object) {
    keys.insert(WINDOW.into(), json!(s.sliding_window().unwrap_or(idle)));
    keys.insert(PATTERN.into(), json!(windows::period(s)));
}
