//! Numbers, lists, weight types and runtime settings as they are written in messages.

use std::ops::Range;

use bloomery_checkpoint::internal::{Module, gguf};
use bloomery_checkpoint::{Format, Model};
use bloomery_runtime::Options;
use bloomery_runtime::internal::OptionsExt;

const RANGES_SHOWN: usize = 4;

/// A ratio as a percentage with two significant digits.
pub fn percent(ratio: f64) -> String {
    let value = 100.0 * ratio;
    match value.abs() {
        0.0 => "0".into(),
        size if !size.is_finite() => "NaN".into(),
        size if !(1e-5..1e6).contains(&size) => format!("{value:.1e}%"),
        size => format!("{value:.*}%", (1.0 - size.log10().floor()).max(0.0) as usize),
    }
}

/// A number in at most six digits, as a config would have it.
pub fn number(value: f64) -> String {
    let value: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if value == 0.0 || (1e-3..1e9).contains(&value.abs()) {
        value.to_string()
    } else {
        format!("{value:e}")
    }
}

/// `value` in three significant digits.
pub fn short(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// A share as a percentage, rounded down so that only the whole is 100%.
pub fn coverage(share: f64) -> String {
    format!("{}%", (1000.0 * share).floor() / 10.0)
}

/// Such as "1 token" or "3 tokens".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as "tokens 3, 7 to 9".
pub fn listed(name: &str, indices: &[usize]) -> String {
    let runs: Vec<Range<usize>> =
        indices.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1).collect();
    let show = |run: &Range<usize>| match run.len() {
        1 => run.start.to_string(),
        _ => format!("{} to {}", run.start, run.end - 1),
    };
    let shown = runs.iter().take(RANGES_SHOWN).map(show).collect::<Vec<_>>().join(", ");
    match (indices.len(), runs.len() > RANGES_SHOWN) {
        (1, _) => format!("{name} {shown}"),
        (_, false) => format!("{name}s {shown}"),
        (count, true) => format!("{count} {name}s ({shown}, ...)"),
    }
}

/// How a module's weights are stored. In a GGUF file, that is the type's name, such as `Q8_0`.
pub fn encoding(model: &Model, module: &Module) -> String {
    match gguf::Type::of(module.encoding).filter(|_| model.format == Format::Gguf) {
        Some(kind) => kind.to_string(),
        None => module.encoding.to_string(),
    }
}

/// The runtime settings that differ from the device's defaults, as `--set` takes them.
pub fn changed_settings(options: &Options) -> Vec<String> {
    let [chosen, defaults] =
        [options, &Options::new(options.device)].map(|options| options.decisions().to_string());
    let is_changed = |setting: &&str| defaults.split(' ').all(|default| default != *setting);
    chosen.split(' ').filter(is_changed).map(String::from).collect()
}

/// Such as ", fuse.qkv=off", or nothing if every setting is at its default.
pub fn settings_clause(options: &Options) -> String {
    let changed = changed_settings(options);
    if changed.is_empty() { String::new() } else { format!(", {}", changed.join(" ")) }
}

/// Such as "on cpu in f32, fuse.qkv=off".
pub fn execution(options: &Options) -> String {
    let dtype = options.dtype.map(|dtype| format!(" in {dtype}")).unwrap_or_default();
    format!("on {}{dtype}{}", options.device, settings_clause(options))
}
