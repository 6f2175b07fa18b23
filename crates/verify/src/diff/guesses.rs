//! Tells a stage that is wrong from a tensor that only looks like it, such as a product before its bias.
//!
//! The engine computed its later stages from the real one. So if those are explained better without
//! a tensor than with it, it is not the stage.

use std::collections::{BTreeMap, BTreeSet};

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::some_of;

use crate::Result;
use crate::schema::{Report, Status};
use crate::trace::Trace;
use crate::trace::matching::{Matched, kind_and_layer};

/// Each is a replay of the whole trace.
const MAX_TRIALS: usize = 12;
/// A scale that is folded into q shows in its projection, its norm and its rope.
const MAX_CHAIN: usize = 3;
/// A longer span adds roundings, which change an error by less than this factor.
const CLEAR_CHANGE: f64 = 1.25;
/// They do not show in a stage that fails. Without one of five like errors, it errs this much less.
const CLEAR_CHANGE_IN_FAILURE: f64 = 1.1;

/// `report` is that on `matched`, and `judge` makes one for other bindings.
pub fn drop_look_alikes(
    mut matched: Matched,
    mut report: Report,
    trace: &Trace,
    judge: impl Fn(&Matched) -> Result<Report>,
) -> Result<Matched> {
    let (mut tried, mut trials) = (BTreeSet::new(), 0);
    loop {
        let failing = self::failing(&report, &matched, trace);
        let Some(kind) = failing
            .iter()
            .map(|stage| kind_and_layer(stage).0)
            .find(|kind| tried.insert(kind.clone()))
        else {
            return Ok(matched);
        };
        let mut dropped: BTreeSet<_> =
            failing.iter().filter(|stage| kind_and_layer(stage).0 == kind).cloned().collect();
        let is_alone = dropped.len()
            == report.stages.iter().filter(|own| own.status == Status::Diverged).count();
        for _ in 0..if is_alone { 1 } else { MAX_CHAIN } {
            trials += 1;
            if trials > MAX_TRIALS {
                return Ok(matched);
            }
            let fewer = matched.without(&dropped, trace);
            // With nothing left to compare, they stay.
            let Ok(other) = judge(&fewer) else { break };
            if explains_more(&other, &report) {
                (matched, report) = (fewer, other);
                let names = some_of(&Vec::from_iter(&dropped), 2);
                matched.notes.push(format!("the tensors for {names} are left out, as the later stages do not follow from them"));
                tried.clear();
                break;
            }
            let moved_to = self::failing(&other, &fewer, trace)
                .into_iter()
                .filter(|stage| !failing.contains(stage));
            let before = dropped.len();
            dropped.extend(moved_to);
            if dropped.len() == before {
                break;
            }
        }
    }
}

/// The stages that diverge, and that were bound by value or by a capture's own names. A name that is
/// right in other layers is no guess.
pub fn failing(report: &Report, matched: &Matched, trace: &Trace) -> Vec<String> {
    let source = |stage: &String| {
        let by_value =
            matched.bindings.iter().find(|own| own.stage == *stage).map(|own| &own.source);
        let by_value = by_value.filter(|&source| canonical_name(source) != *stage);
        by_value.or(trace.origin.is_capture().then_some(stage)).map(|source| {
            (kind_and_layer(stage).0, source.replace(|c: char| c.is_ascii_digit(), ""))
        })
    };
    let with =
        |status| report.stages.iter().filter(move |own| own.status == status).map(|own| &own.name);
    let proven: BTreeSet<_> = with(Status::Ok).filter_map(source).collect();
    with(Status::Diverged)
        .filter(|stage| source(stage).is_some_and(|own| !proven.contains(&own)))
        .cloned()
        .collect()
}

/// Whether the stages that both judge err less in `new`, and no more of them fail.
fn explains_more(new: &Report, old: &Report) -> bool {
    let before: BTreeMap<_, _> = old.stages.iter().map(|own| (&own.name, own)).collect();
    let (mut sums, mut failures) = ([0.0; 2], [0; 2]);
    for pair in new.stages.iter().filter_map(|own| Some([own, before.get(&own.name)?])) {
        let [Some(after), Some(before)] = pair.map(|own| own.error) else { continue };
        let factor =
            if pair[1].status == Status::Diverged { CLEAR_CHANGE_IN_FAILURE } else { CLEAR_CHANGE };
        let is_changed =
            after.max(before) > factor * after.min(before) || after.is_nan() != before.is_nan();
        for (side, (own, error)) in pair.into_iter().zip([after, before]).enumerate() {
            sums[side] += if is_changed { error } else { 0.0 };
            failures[side] += usize::from(own.status == Status::Diverged);
        }
    }
    CLEAR_CHANGE_IN_FAILURE * sums[0] < sums[1] && failures[0] <= failures[1]
}
