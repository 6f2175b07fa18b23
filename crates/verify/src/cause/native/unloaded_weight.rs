//! A weight was left as it was initialised: random, zero, or a norm of ones.

use bloomery_checkpoint::internal::{Class, Weight};
use bloomery_runtime::internal::Matrix;

use super::codes::edit_weights;
use super::sites::{is_linear, is_norm};
use super::{Case, Hypothesis, Kind, at, norm_offset, tied_head};
use crate::cause::signs::looks_initialised;
use crate::cause::thresholds::{RANDOM_GAIN_SPREAD, UNRELATED_COSINE};
use crate::columns;
use crate::replay::native::Step;
use crate::tolerance::measure;
use crate::tolerance::pattern::{confined_to, is_reordered};

pub(super) const KIND: Kind = Kind {
    id: "unloaded-weight",
    fix: "find the key that the loader missed, and make a missing key an error",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    if case.undoing() {
        if let Some((edit, false)) = tied_head::tie(case) {
            found.push(Hypothesis::new(
                edit,
                "the reference's head is its embedding, and the engine's is something else",
            ));
        }
        for (step, target) in case.targets(is_norm).into_iter().filter(|(step, _)| is_ones(step)) {
            let detail = format!(
                "the engine's {} has a gain of 1 in every channel, as if it was never loaded",
                step.name()
            );
            found.push(Hypothesis { detail, ..norm_offset::by_channel(case, step, &target) });
        }
        return found;
    }
    for sites in case.sites("the norms", is_norm) {
        let ones = edit_weights(&sites, |gain| {
            Some(Weight::from_f32(gain.shape(), &vec![1.0; gain.shape()[1]]))
        });
        found.push(Hypothesis::new(
            ones,
            format!("{} has a gain of 1 in every channel, as if it was never loaded", sites.name),
        ));
    }
    found
}

fn is_ones(step: &Step) -> bool {
    is_norm(step) && step.weight().to_f32().iter().all(|&gain| gain == 1.0)
}

/// Random weights cannot be reproduced, so this cause is only ever suspected of them.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    // A random weight would leave no column right, and none of the right values.
    let (replayed, variance) = (case.judged.expected(), &case.judged.variance);
    let in_part = || confined_to(replayed, case.recorded, variance, 1).is_some();
    if !case.undoing()
        && !case.judged.quantized
        && (is_reordered(replayed, case.recorded, variance) || in_part())
    {
        return Vec::new();
    }
    let weighted = case.span.steps.iter().filter(|step| !step.operands.weights.is_empty());
    let suspicion = |step: &Step| {
        let sign = match case.undoing() {
            true if is_norm(step) => {
                return is_ones(step).then(|| {
                    format!("the engine's {} has a gain of 1 in every channel", step.name())
                });
            }
            true => looks_initialised(step.weight(), Class::Linear)?,
            false if is_norm(step) => return None,
            false => random_output(case, step)?,
        };
        is_unrelated(case, step).then(|| {
            format!(
                "the engine's {} has nothing in common with the reference's: {sign}",
                step.name()
            )
        })
    };
    weighted.filter_map(suspicion).take(1).map(Hypothesis::suspicion).collect()
}

/// Whether the recorded output holds nothing of `step`'s output.
fn is_unrelated(case: &Case, step: &Step) -> bool {
    if let Some((_, target)) = case.targets(|_| true).iter().find(|(other, _)| other.id == step.id)
        && measure::distance(case.output(step), target).1.abs() < UNRELATED_COSINE
    {
        return true;
    }
    let gain = |gain: f64| at(step, move |step| step.after(move |y, _| y.map(|x| x * gain as f32)));
    let fitted = case.fit([vec![0.0], vec![1.0]], |p| gain(p[0]));
    step.id != case.span.last().id && fitted.is_some_and(|(p, _)| p[0].abs() < UNRELATED_COSINE)
}

/// In an engine's trace, what shows that `step`'s weights are random.
fn random_output(case: &Case, step: &Step) -> Option<String> {
    let (true, [only]) = (is_linear(step), &case.span.steps[..]) else {
        return Some("it may be random".into());
    };
    let norms = |x: &Matrix| x.rows().map(|row| columns::dot(row, row).sqrt()).collect::<Vec<_>>();
    let width = (case.recorded.width() as f64).sqrt();
    let spreads = norms(case.recorded).into_iter().zip(norms(case.input(only, 0)));
    let spreads: Vec<_> = spreads.map(|(output, input)| output / input / width).collect();
    let mean = spreads.iter().sum::<f64>() / spreads.len() as f64;
    let variance =
        spreads.iter().map(|spread| (spread - mean).powi(2)).sum::<f64>() / spreads.len() as f64;
    (case.span.rows.is_none() && variance.sqrt() < RANDOM_GAIN_SPREAD * mean)
        .then(|| format!("its output is what random weights of deviation {mean:.3} would give"))
}
