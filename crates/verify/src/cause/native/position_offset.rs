//! Tokens are rotated or embedded at the wrong position, most often those decoded after the prefill.

use super::rotation::{phasors, rope_of, with_angles};
use super::sites::is_rope;
use super::{Case, Hypothesis, Kind, at};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "position-offset",
    fix: "give each token the number of tokens before it, cached ones included, as its position",
    propose: |case| propose(case, false).into_iter().chain(in_table(case)).collect(),
    search: Some(|case| if case.is_direct(is_rope) { Vec::new() } else { propose(case, true) }),
};

/// How far a recorded rope's position is searched beyond the sequence.
const MAX_OFFSET: i64 = 8192;
/// Rope's fastest pair turns a radian for each position, so a coarse search can step over the
/// answer. A `thorough` one tries every offset up to this.
const MAX_SCANNED_OFFSET: i64 = 24;

fn propose<'a>(case: &Case<'a, '_>, thorough: bool) -> Vec<Hypothesis<'a>> {
    let (tokens, prefill, side) =
        (case.tokens() as i64, case.span.pass.prefill, case.recorded_side());
    let mut found = Vec::new();
    let Some(sites) = case.sites("rope", is_rope).into_iter().next() else { return found };
    let target = case.targets(is_rope).pop();
    // Attention cannot see an offset that all tokens share.
    for onset in case.onsets().into_iter().chain(target.as_ref().map(|_| 0)) {
        let moved = |stride: i64, first: i64| {
            with_angles(&sites, prefill, move |position, f| match position.checked_sub(onset) {
                Some(later) => (first + stride * later as i64) as f32 * f,
                None => position as f32 * f,
            })
        };
        let from = since(onset, prefill);
        for stride in [1, 0] {
            let first = match &target {
                Some((step, target)) => {
                    let (rope, head_dim) = rope_of(step);
                    let frequencies = rope.frequencies(head_dim, case.span.pass.context(onset));
                    let phasors = phasors(case.input(step, 0), target, head_dim, frequencies.len());
                    let likeness = |position: &i64| {
                        let pairs = phasors[onset].iter().zip(&frequencies);
                        pairs
                            .map(|((re, im), &f)| {
                                (*position as f64 * f64::from(f) - im.atan2(*re)).cos()
                                    * re.hypot(*im).sqrt()
                            })
                            .sum::<f64>()
                    };
                    let scored = (-tokens..2 * tokens + MAX_OFFSET)
                        .map(|position| (likeness(&position), position));
                    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
                }
                None if case.is_right_before(onset) => {
                    let reach = if thorough && stride == 1 { MAX_SCANNED_OFFSET } else { 1 };
                    let likely = (onset as i64 - reach..=onset as i64 + reach).chain([0]);
                    let fitted = case.fit_whole(-tokens..=3 * tokens, |first| moved(stride, first));
                    let losses = likely
                        .chain(fitted)
                        .map(|first| (case.loss_with(&moved(stride, first)), first));
                    losses.min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
                }
                None => None,
            };
            let Some(first) = first else { continue };
            let detail = match stride {
                0 => format!("{from}, the {side} rotates every token at position {first}"),
                _ => {
                    format!("{from}, the {side}'s positions are off by {:+}", first - onset as i64)
                }
            };
            found.push(Hypothesis::new(moved(stride, first), detail).fitted(1));
        }
    }
    found
}

fn is_table(step: &Step) -> bool {
    step.stage.op.lookup().is_some_and(|lookup| lookup.by_position)
}

/// The same faults where positions are learned, and the one that only they have: none are added.
fn in_table<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let Some(step) = case.span.steps.iter().find(|step| is_table(step)) else { return Vec::new() };
    let (side, target) = (case.recorded_side(), case.targets(is_table).pop());
    let dropped = at(step, |step| step.after(|y, _| y.map(|_| 0.0)));
    let mut found =
        vec![Hypothesis::new(dropped, format!("the {side} adds no position embedding"))];
    for onset in case.onsets().into_iter().chain([0]) {
        let moved = |stride: usize, first: usize| {
            at(step, move |step| {
                let table = step.weight().clone();
                step.after(move |mut y, _| {
                    for (later, row) in y.rows_mut().skip(onset).enumerate() {
                        table.decode_row((first + stride * later).min(table.shape()[0] - 1), row);
                    }
                    y
                });
            })
        };
        let nearest = target.as_ref().and_then(|(_, target)| {
            let distances =
                step.weight().map_rows(|_, row| columns::squared_distance(row, target.row(onset)));
            (0..distances.len()).min_by(|&a, &b| distances[a].total_cmp(&distances[b]))
        });
        // With no record of the table's rows, the usual slips are tried: a restart, or one or two off.
        let likely = nearest.into_iter().chain([0]).chain(onset.saturating_sub(2)..=onset + 2);
        for stride in [1, 0] {
            let losses = likely.clone().map(|first| (case.loss_with(&moved(stride, first)), first));
            let Some((_, first)) = losses.min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
            let from = since(onset, case.span.pass.prefill);
            let detail = match stride {
                0 => format!("{from}, the {side} embeds every token at position {first}"),
                _ => format!(
                    "{from}, the {side}'s positions are off by {:+}",
                    first as i64 - onset as i64
                ),
            };
            found.push(Hypothesis::new(moved(stride, first), detail).fitted(1));
        }
    }
    found
}

fn since(onset: usize, prefill: usize) -> String {
    if onset == prefill { "in decode".into() } else { format!("from token {onset} on") }
}
