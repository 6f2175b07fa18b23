//! Fits a sampler's temperature and its cut-offs together. Each sharpens the distribution, so one that
//! is fitted alone takes up a part of the others.

use super::assess::{Assessment, Judge};
use super::edit::{Axis, Edit, Kind, TOP_K, TOP_P};
use super::fit::{Fitter, Trial, with};
use super::thresholds::LEAST_SHARE;
use crate::Result;

/// Each of a hundred combinations is fitted to this many tokens, evenly spread.
const FITTED_TOKENS: usize = 256;
const TOGETHER: [Kind; 3] = [Kind::Temperature, Kind::TopP, Kind::TopK];

/// The edits of `state`, with the best of these three.
pub fn fit_together(judge: Judge, state: &Assessment) -> Result<Vec<Edit>> {
    let (own, others): (Vec<Edit>, Vec<_>) =
        state.edits.iter().partition(|edit| TOGETHER.contains(&edit.kind));
    if own.is_empty() {
        return Ok(others);
    }
    let step = judge.tokens.len().div_ceil(FITTED_TOKENS);
    let tokens: Vec<_> = judge.tokens.iter().copied().step_by(step).collect();
    let start = own.iter().copied().find(|edit| edit.kind == Kind::Temperature);
    let unchanged = Edit { kind: Kind::Temperature, value: 1.0 };
    let choices = |kind, values: &'static [f64]| {
        [None].into_iter().chain(values.iter().map(move |&value| Some(Edit { kind, value })))
    };
    let mut best = (f64::INFINITY, Vec::new());
    for (top_p, top_k) in
        choices(Kind::TopP, &TOP_P).flat_map(|p| choices(Kind::TopK, &TOP_K).map(move |k| (p, k)))
    {
        let edits: Vec<_> = others.iter().copied().chain(top_p).chain(top_k).collect();
        let fitter = Fitter { judge, state, edits: &edits, tokens: tokens.clone() };
        let fitted = fitter.refit(start.unwrap_or(unchanged), (Axis::Logarithm, 1.0))?;
        for trial in fitted.into_iter().chain(fitter.try_edit(unchanged)?) {
            let Trial { edit, .. } = trial;
            let all = if edit == unchanged { edits.clone() } else { with(&edits, edit) };
            // Each further edit must earn its place.
            let cost = trial.error() / (1.0 - LEAST_SHARE / 2.0).powi(all.len() as i32);
            if cost < best.0 {
                best = (cost, all);
            }
        }
    }
    Ok(best.1)
}
