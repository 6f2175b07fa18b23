//! Zero points are off by a whole number, wrapped or dropped: GPTQ v1 read as v2, or the reverse.

use bloomery_runtime::internal::Matrix;

use super::codes::{Parts, edit_codes};
use super::sites::{has_codes, is_linear};
use super::{Case, Hypothesis, Kind, Sites};
use crate::columns;
use crate::linalg::Normal;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "zero-point-offset",
    fix: "read the zero points as they were written: GPTQ v1 stores z − 1, and `checkpoint_format: gptq_v2` stores z",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("every projection", has_codes) {
        let name = &sites.name;
        let rezero = |change: &'static (dyn Fn(f32, f32, f32) -> f32 + Sync), shift: f32| {
            edit_codes(&sites, move |parts, _| {
                let count = f32::from(parts.top()?) + 1.0;
                parts.zeros.iter_mut().for_each(|zero| *zero = change(*zero, count, shift));
                Some(())
            })
        };
        let fitted = case.fit([vec![0.0]], |p| rezero(&|zero, _, shift| zero + shift, p[0] as f32));
        let fitted = fitted.map(|(p, _)| p[0].round() as f32).filter(|shift| shift.abs() > 1.0);
        for shift in [1.0, -1.0].into_iter().chain(fitted) {
            let engine = if case.undoing() { -shift } else { shift };
            let detail = format!("the engine's zero points in {name} are off by {engine:+}");
            found.push(
                Hypothesis::new(rezero(&|zero, _, shift| zero + shift, shift), &detail).fitted(1),
            );
            let wrapped = rezero(&|zero, count, shift| (zero + shift).rem_euclid(count), shift);
            found.push(Hypothesis::new(wrapped, detail + ", and wrap around").fitted(1));
        }
        let wrapped = rezero(&|zero, count, _| if zero == 0.0 { count } else { zero }, 0.0);
        found.push(Hypothesis::new(
            wrapped,
            format!("zero points of 0 in {name} wrap around, to one past the top code"),
        ));
        for (share, what) in [(0.5, "the middle code"), (0.0, "0")] {
            let dropped = rezero(&|_, count, share| count * share, share);
            found.push(Hypothesis::new(
                dropped,
                format!("the zero points of {name} are dropped, and taken to be {what}"),
            ));
        }
    }
    found
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let targets = case.targets(|step| has_codes(step) && is_linear(step));
    targets.iter().filter_map(|(step, target)| by_group(case, step, target)).collect()
}

/// A whole number for each group. It multiplies the sum of that group's inputs.
fn by_group<'a>(case: &Case<'a, '_>, step: &Step, target: &Matrix) -> Option<Hypothesis<'a>> {
    let mut parts = Parts::of(step.weight().quantized()?);
    parts.top()?;
    let (x, weights) = (case.input(step, 0), columns::token_weights(target));
    let mut sums = vec![vec![0f32; target.tokens()]; parts.groups];
    for (token, row) in x.rows().enumerate().take(target.tokens()) {
        for (column, x) in row.iter().enumerate() {
            sums[parts.g_idx[column]][token] +=
                x * parts.column_scale(column) * weights[token].sqrt() as f32;
        }
    }
    let normal = Normal::new(
        sums.iter().map(|a| sums.iter().map(|b| columns::dot(a, b)).collect()).collect(),
    );
    let errors = columns::edit(target.zip(case.output(step), |a, b| a - b), |token, _, x| {
        x * weights[token].sqrt() as f32
    });
    let mut moved = 0;
    for (row, errors) in errors.transposed().rows().enumerate() {
        let offsets = normal.solve(sums.iter().map(|sums| columns::dot(sums, errors)).collect());
        for (at, offset) in (row * parts.groups..).zip(offsets) {
            let shift = (offset as f32 / parts.scales[at]).round();
            if shift.is_normal() {
                (parts.zeros[at], moved) = (parts.zeros[at] - shift, moved + 1);
            }
        }
    }
    let detail = format!(
        "{moved} of the {} zero points of {} are off by a whole number",
        parts.zeros.len(),
        step.name()
    );
    let (sites, weight) = (Sites::only(step), parts.build());
    Some(
        Hypothesis::new(super::codes::edit_weights(&sites, move |_| Some(weight.clone())), detail)
            .fitted(moved),
    )
}
