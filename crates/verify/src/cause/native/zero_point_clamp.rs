//! Zero points were folded into the codes, `clamp(q − z + 8, 0, 15)`, which cuts one tail off each
//! group whose zero point is not 8.

use bloomery_checkpoint::internal::Weight;
use bloomery_runtime::internal::Matrix;
use rayon::prelude::*;

use super::codes::{Parts, edit_codes, edit_weights};
use super::sites::{has_codes, is_linear};
use super::{Case, Hypothesis, Kind, Sites};
use crate::cause::signs::Clamp;
use crate::columns;
use crate::phrase::percent;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "zero-point-clamp",
    fix: "keep each group's zero point, and subtract it at run time; it cannot be folded into 4-bit codes",
    propose,
    search: None,
};

const DETAIL: &str =
    "the zero points were folded into the codes and clamped, which cuts one tail off most groups";
const ITERATIONS: usize = 60;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    if !case.undoing() {
        let fold = |sites: Sites| {
            let edit = edit_codes(&sites, |parts, _| {
                let (top, middle) = (f32::from(parts.top()?), f32::from(parts.code.midpoint()));
                for (at, code) in parts.codes.iter_mut().enumerate() {
                    let zero = parts.zeros
                        [at / parts.columns * parts.groups + parts.g_idx[at % parts.columns]];
                    *code = (f32::from(*code) - zero + middle).clamp(0.0, top) as u8;
                }
                parts.zeros.fill(middle);
                Some(())
            });
            Hypothesis::new(edit, DETAIL)
        };
        let folded = case.sites("every projection", has_codes).into_iter().map(fold);
        return folded.chain(cut_to_range(case)).collect();
    }
    let signs = |step: &Step| {
        let own = step.operands.weights.iter().find_map(|weight| Clamp::of(weight.quantized()?))?;
        own.evidence().or_else(|| case.catalog.clamp().evidence())
    };
    let Some(sign) = case.span.steps.iter().find_map(signs) else { return Vec::new() };
    let targets = case.targets(|step| has_codes(step) && is_linear(step));
    let mut found: Vec<_> =
        targets.iter().filter_map(|(step, target)| restore(case, step, target)).collect();
    // Clamping leaves an output roughly right.
    found.extend(
        (case.judged.measure.error < 1.0)
            .then(|| Hypothesis::suspicion(format!("{DETAIL}: {sign}"))),
    );
    found
}

/// With the float weights and the engine's codes both at hand: each weight is cut off at the ends
/// of its group's range.
fn cut_to_range<'a>(case: &Case<'a, '_>) -> Option<Hypothesis<'a>> {
    let step = Some(case.span.last()).filter(|step| is_linear(step) && !has_codes(step))?;
    let parts = Parts::of(step.noisy_codes(0)?);
    let (top, middle) = (f32::from(parts.top()?), f32::from(parts.code.midpoint()));
    let mut values = step.weight().to_f32();
    for (at, value) in values.iter_mut().enumerate() {
        let (row, column) = (at / parts.columns, at % parts.columns);
        let unit =
            parts.scales[row * parts.groups + parts.g_idx[column]] * parts.column_scale(column);
        *value = (*value / unit).clamp(-middle, top - middle) * unit;
    }
    let weight = Weight::from_f32([parts.rows, parts.columns], &values);
    let edit = edit_weights(&Sites::only(step), move |_| Some(weight.clone()));
    parts.zeros.iter().all(|&zero| zero == middle).then(|| Hypothesis::new(edit, DETAIL))
}

/// Fits, by least squares, how far beyond the range each weight at the lowest or highest code lay.
fn restore<'a>(case: &Case<'a, '_>, step: &Step, target: &Matrix) -> Option<Hypothesis<'a>> {
    let parts = Parts::of(step.weight().quantized()?);
    let (top, weights) = (parts.top()?, columns::token_weights(target));
    let weighted =
        |x: Matrix| columns::edit(x, |token, _, x| x * weights[token].sqrt() as f32).transposed();
    let (x, errors) = (
        weighted(case.input(step, 0).clone()),
        weighted(target.zip(case.output(step), |a, b| a - b)),
    );
    let energies: Vec<_> = x.rows().map(|x| columns::dot(x, x) as f32).collect();
    let (mut values, budget) = (step.weight().to_f32(), case.budget);
    let restore_row = |(row, values): (usize, &mut [f32])| {
        let step = |column: usize| {
            parts.scales[row * parts.groups + parts.g_idx[column]] * parts.column_scale(column)
        };
        let outward = |column: usize| match parts.codes[row * parts.columns + column] {
            _ if energies[column] == 0.0 => None,
            0 => Some((column, -step(column), 0.0)),
            code => (code == top).then(|| (column, step(column), 0f32)),
        };
        let (mut ends, mut left): (Vec<_>, _) =
            ((0..parts.columns).filter_map(outward).collect(), errors.row(row).to_vec());
        for _ in (0..ITERATIONS).take_while(|_| !budget.is_spent()) {
            for (column, step, excess) in &mut ends {
                let x = x.row(*column);
                let wanted =
                    (*excess + columns::dot(x, &left) as f32 / energies[*column] / *step).max(0.0);
                left.iter_mut()
                    .zip(x)
                    .for_each(|(left, x)| *left -= (wanted - *excess) * *step * x);
                *excess = wanted;
            }
        }
        // What was cut off was whole codes.
        ends.retain(|end| end.2.round() > 0.0);
        ends.iter().for_each(|&(column, step, excess)| values[column] += excess.round() * step);
        ends.len()
    };
    let moved: usize = values.par_chunks_mut(parts.columns).enumerate().map(restore_row).sum();
    let detail = format!(
        "{DETAIL}: {} of the weights of {} were cut off by the clamp",
        percent(moved as f64 / values.len() as f64),
        step.name()
    );
    let weight = Weight::from_f32([parts.rows, parts.columns], &values);
    Some(
        Hypothesis::new(edit_weights(&Sites::only(step), move |_| Some(weight.clone())), detail)
            .fitted(moved)
            .corroborated(),
    )
}
