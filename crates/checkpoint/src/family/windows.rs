//! Sliding windows, which the families switch on and place in several ways.

use serde_json::json;

use crate::config::Config;
use crate::json::Object;
use crate::{Result, Settings};

/// Each layer's window. `switched_on` is the default of `use_sliding_window`, and `slides` says
/// which layers have the window where `layer_types` does not.
pub fn read(
    config: &Config,
    layers: usize,
    default: Option<usize>,
    switched_on: bool,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    // Here null and absent differ: null turns the window off.
    let default = default.filter(|_| !config.is_null("sliding_window"));
    let types: Option<Vec<String>> = config.get("layer_types")?;
    config.pass_over(&["sliding_window"]);
    if !config.get("use_sliding_window")?.unwrap_or(switched_on) {
        return Ok(vec![None; layers]);
    }
    let window = config.size("sliding_window")?.or(default);
    let Some(types) = types else {
        return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
    };
    if types.len() != layers {
        return Err(
            config.error("layer_types", format!("lists {} layers, expected {layers}", types.len()))
        );
    }
    let of_type =
        |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => config.require("sliding_window", window).map(Some),
            _ => Err(config
                .unsupported("layer_types", "the types are full_attention and sliding_attention")),
        };
    types.iter().map(of_type).collect()
}

pub fn layer_types(s: &Settings) -> Vec<&'static str> {
    s.windows
        .iter()
        .map(|window| if window.is_some() { "sliding_attention" } else { "full_attention" })
        .collect()
}

pub fn write(s: &Settings, config: &mut Object) {
    config.insert("sliding_window".into(), json!(s.sliding_window()));
    if config.contains_key("layer_types") || s.windows.iter().any(|window| *window != s.windows[0])
    {
        config.insert("layer_types".into(), json!(layer_types(s)));
    }
}
