//! A norm's gain is off: `w` against `1 + w`, or a smoothing scale that some projection does not undo.

use bloomery_runtime::internal::Matrix;

use super::codes::edit_weights;
use super::sites::is_norm;
use super::{Case, Hypothesis, Kind, at, number};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "norm-offset",
    fix: "store the gain as the engine's norm expects it (`w` or `1 + w`), and undo a folded scale in every projection that reads it",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::from_iter(missed_fold(case));
    for sites in case.sites("every norm", is_norm) {
        let edit = |shift: f64| edit_weights(&sites, move |gain| Some(gain.shifted(shift as f32)));
        let Some((p, loss)) = case.fit([-1.0, 0.0, 1.0].map(|start| vec![start]), |p| edit(p[0]))
        else {
            continue;
        };
        let shift = case.round(p[0], loss, edit);
        let engine = if case.undoing() { -shift } else { shift };
        let detail = match engine {
            1.0 => format!(
                "the engine's {} multiplies by 1 + w where the reference multiplies by w",
                sites.name
            ),
            -1.0 => format!(
                "the engine's {} multiplies by w where the reference multiplies by 1 + w",
                sites.name
            ),
            _ => format!("every gain of the engine's {} is off by {}", sites.name, number(engine)),
        };
        found.push(Hypothesis::new(edit(shift), detail).fitted(1));
    }
    found
}

/// The span reads a scaled input, which its other readers undo and it does not.
fn missed_fold<'a>(case: &Case<'a, '_>) -> Option<Hypothesis<'a>> {
    let (input, factors) = case.span.folded_input.as_ref()?;
    let step = case.span.steps.iter().find(|step| step.stage.inputs.first() == Some(input))?;
    let as_recorded: Vec<_> = factors.iter().map(|factor| factor.recip()).collect();
    let edit = at(step, move |step| {
        let factors = as_recorded.clone();
        step.before(move |inputs| inputs[0] = columns::scale(&inputs[0], &factors));
    });
    let producer = case.catalog.load(*input)?;
    let detail = format!(
        "a smoothing scale is folded into {}, and {} misses it, though the other readers undo it",
        producer.name(),
        step.name()
    );
    Some(Hypothesis::new(edit, detail).corroborated())
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    case.targets(is_norm).iter().map(|(step, target)| by_channel(case, step, target)).collect()
}

/// A factor for each of the norm's channels.
pub(super) fn by_channel<'a>(case: &Case<'a, '_>, step: &Step, target: &Matrix) -> Hypothesis<'a> {
    let run = step.weight().shape()[1];
    let [own, target] = [case.output(step), target].map(|x| Matrix::new(run, x.values().to_vec()));
    let cross = columns::weighted_sums(&own, &own.zip(&target, |a, b| a * b));
    let squares = columns::weighted_sums(&own, &own.map(|x| x * x));
    let ratios: Vec<_> = cross
        .iter()
        .zip(squares)
        .map(|(cross, squares)| if squares > 0.0 { (cross / squares) as f32 } else { 1.0 })
        .collect();
    let shown = ratios.iter().map(|&ratio| if case.undoing() { ratio.recip() } else { ratio });
    let (low, high) =
        shown.fold((f32::INFINITY, f32::NEG_INFINITY), |(low, high), x| (low.min(x), high.max(x)));
    let detail = format!(
        "each channel of the engine's {} is off by a factor of its own, from {low:.3} to {high:.3}, and not every projection that reads it undoes that",
        step.name()
    );
    let factors = ratios.repeat(step.stage.width / run);
    let edit = at(step, move |step| {
        let factors = factors.clone();
        step.after(move |y, _| columns::scale(&y, &factors));
    });
    Hypothesis::new(edit, detail).fitted(run)
}
