//! Numbers and lists as they are written in messages.

use std::ops::Range;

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
