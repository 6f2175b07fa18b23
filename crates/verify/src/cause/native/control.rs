//! A random error to compare a fit with.
//!
//! A real model's inputs are much alike from token to token, so a fit with many parameters can match
//! almost any wrong weight. It is believed only if it does clearly worse on this control.

use bloomery_runtime::internal::{Matrix, reference};
use fastrand::Rng;

use super::sites::is_linear;
use super::{Case, at};
use crate::tolerance::measure;

/// The output that random errors in the span's last projection would give, as far from the replay
/// as the recorded one is.
pub fn recorded(case: &Case) -> Option<Matrix> {
    let step = case.span.steps.iter().rfind(|step| is_linear(step))?;
    let noise = reference::product(case.input(step, 0), step.stage.width, |row, out| {
        let mut rng = Rng::with_seed(row as u64);
        out.iter_mut().for_each(|weight| *weight = rng.f32() - 0.5);
    });
    let own = case.output(step);
    if (noise.tokens(), noise.width()) != (own.tokens(), own.width()) {
        return None;
    }
    let with_noise = |amount: f64| {
        let noise = noise.map(|x| x * amount as f32);
        case.replay(&at(step, move |step| {
            let noise = noise.clone();
            step.after(move |y, _| y.zip(&noise, |y, noise| y + noise));
        }))
    };
    let replayed = case.judged.expected();
    let slight = 0.01 / measure::distance(own, &own.zip(&noise, |y, noise| y + noise)).0;
    let moved = measure::distance(replayed, &with_noise(slight)?).0;
    with_noise(slight * measure::distance(replayed, case.recorded).0 / moved)
        .filter(Matrix::is_finite)
}
