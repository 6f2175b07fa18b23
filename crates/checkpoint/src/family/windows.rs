//! Sliding windows, which the families switch on and place in several ways.

use serde_json::json;

use super::shared_keys;
use crate::config::Config;
use crate::json::Object;
use crate::{Result, Settings};

/// Gives the layers of `settings` their windows. The other arguments are those of [`place`].
pub fn read(
    config: &Config,
    settings: &mut Settings,
    default: Option<usize>,
    switched_on: bool,
    slides: impl Fn(usize) -> bool,
) -> Result<()> {
    let (window, sliding) = place(config, settings.layers.len(), default, switched_on, slides)?;
    if sliding.contains(&true) {
        settings.vary(
            |layer| sliding[layer],
            |layer| layer.attention_mut().into_iter().for_each(|own| own.window = window),
        );
    }
    Ok(())
}

/// The window, and for each layer whether it has it. `switched_on` is the default of
/// `use_sliding_window`, and `slides` says which layers have the window where `layer_types` does not.
pub fn place(
    config: &Config,
    layers: usize,
    default: Option<usize>,
    switched_on: bool,
    slides: impl Fn(usize) -> bool,
) -> Result<(Option<usize>, Vec<bool>)> {
    // Here null and absent differ: null turns the window off.
    let default = default.filter(|_| !config.is_null("sliding_window"));
    let types: Option<Vec<String>> = config.get("layer_types")?;
    config.pass_over(&["sliding_window"]);
    if !config.get("use_sliding_window")?.unwrap_or(switched_on) {
        return Ok((None, vec![false; layers]));
    }
    let window = config.size("sliding_window")?.or(default);
    let Some(types) = types else {
        return Ok((window, (0..layers).map(|layer| window.is_some() && slides(layer)).collect()));
    };
    if types.len() != layers {
        return Err(
            config.error("layer_types", format!("lists {} layers, expected {layers}", types.len()))
        );
    }
    let of_type =
        |kind: &String| match kind.as_str() {
            "full_attention" => Ok(false),
            "sliding_attention" => config.require("sliding_window", window).map(|_| true),
            _ => Err(config
                .unsupported("layer_types", "the types are full_attention and sliding_attention")),
        };
    Ok((window, types.iter().map(of_type).collect::<Result<_>>()?))
}

pub fn layer_types(s: &Settings) -> Vec<&'static str> {
    s.windows()
        .iter()
        .map(|window| if window.is_some() { "sliding_attention" } else { "full_attention" })
        .collect()
}

/// Every so many layers have full attention, if the pattern of the first goes on.
pub fn period(s: &Settings) -> usize {
    s.windows().iter().position(Option::is_none).unwrap_or(s.layers.len()) + 1
}

/// States the shared keys, and the windows.
pub fn write(s: &Settings, config: &mut Object) {
    shared_keys::write(s, config);
    config.insert("sliding_window".into(), json!(s.sliding_window()));
    let windows = s.windows();
    if config.contains_key("layer_types") || windows.iter().any(|window| *window != windows[0]) {
        config.insert("layer_types".into(), json!(layer_types(s)));
    }
}
