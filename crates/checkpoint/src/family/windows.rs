//! Sliding windows, which the families switch on and place in several ways.

use serde_json::json;

use super::shared_keys;
use crate::config::{Config, rope_keys};
use crate::json::Object;
use crate::{Result, Rope, Settings};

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

/// For a family whose window is in every layer or in none.
pub fn read_uniform(
    config: &Config,
    settings: &mut Settings,
    default: Option<usize>,
    switched_on: bool,
) -> Result<()> {
    read(config, settings, default, switched_on, |_| true)?;
    let reaches = |window| window < settings.max_position_embeddings;
    if settings.windows().contains(&None)
        && size(config, default, switched_on)?.is_some_and(reaches)
    {
        let hint = "transformers gives every layer of this family the `sliding_window`, whatever \
                    this key says; remove one of the two";
        return Err(config.unsupported("layer_types", hint));
    }
    Ok(())
}

/// For a family with no window. transformers' cache would still drop the older tokens, though its
/// mask does not, so a prompt and its reply would be computed differently.
pub fn refuse(config: &Config, settings: &Settings) -> Result<()> {
    let (window, sliding) = place(config, settings.layers.len(), None, true, |_| true)?;
    if sliding.contains(&true) && window < Some(settings.max_position_embeddings) {
        let hint = "this family has no window, but transformers applies it while decoding; remove \
                    the key for full attention, or use a family that has one, such as `mistral`";
        return Err(config.unsupported("sliding_window", hint));
    }
    Ok(())
}

/// The rope of the layers with a window, in a family that gives them one of their own.
pub fn local_rope(config: &Config, settings: &Settings, theta: f64) -> Result<Rope> {
    let (head_dim, max_positions) =
        (settings.attention().head_dim, settings.max_position_embeddings);
    let context = rope_keys::Context { theta, share: 1.0, head_dim, max_positions, own_keys: &[] };
    rope_keys::read_local(config, context)
}

/// Gives the `sliding` layers the `window`, and a `rope` of their own.
pub fn with_rope(settings: &mut Settings, sliding: &[bool], window: usize, rope: &Rope) {
    settings.vary(
        |layer| sliding[layer],
        |layer| {
            if let Some(attention) = layer.attention_mut() {
                (attention.window, attention.rope) = (Some(window), Some(rope.clone()));
            }
        },
    );
}

/// The window, if it is switched on.
fn size(config: &Config, default: Option<usize>, switched_on: bool) -> Result<Option<usize>> {
    // Here null and absent differ: null turns the window off.
    let default = default.filter(|_| !config.is_null("sliding_window"));
    config.pass_over(&["sliding_window"]);
    if !config.get("use_sliding_window")?.unwrap_or(switched_on) {
        return Ok(None);
    }
    Ok(config.size("sliding_window")?.or(default))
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
    let window = size(config, default, switched_on)?;
    let is_on = config.get("use_sliding_window")?.unwrap_or(switched_on);
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((window, (0..layers).map(|layer| window.is_some() && slides(layer)).collect()));
    };
    if is_on && types.len() != layers {
        return Err(
            config.error("layer_types", format!("lists {} layers, expected {layers}", types.len()))
        );
    }
    let of_type =
        |kind: &String| match kind.as_str() {
            "full_attention" | "attention" => Ok(false),
            "sliding_attention" if !is_on => Ok(false),
            "sliding_attention" => config.require("sliding_window", window).map(|_| true),
            _ => Err(config
                .unsupported("layer_types", "the types are full_attention and sliding_attention")),
        };
    let sliding = types.iter().map(of_type).collect::<Result<_>>()?;
    Ok((window, if is_on { sliding } else { vec![false; layers] }))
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
