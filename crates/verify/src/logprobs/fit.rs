//! Finds the value of one kind of edit that best reproduces some tokens.

use super::assess::{Assessment, Judge};
use super::edit::{Axis, Edit, Kind, Range};
use super::thresholds::{LEAST_NOISE, LEAST_SHARE, ROUNDER_RATIO};
use super::tokens::{Token, norm};
use crate::Result;

const MAX_STEPS: usize = 6;
/// A step that promises to leave more of the error than this is not taken.
const WORTHWHILE: f64 = 0.98;
/// How far a step may go, in units of the distance to the nearest other value that was tried.
const MAX_STRIDE: f64 = 3.0;
/// In a step, no token counts as fitting better than this share of the mean.
const LEAST_ERROR_SHARE: f64 = 0.3;
const NEARBY: f64 = 1.05;
/// A rounder number is tried if it is within this ratio of the fitted one.
const NEAR_RATIO: f64 = 1.6;

/// Some tokens under one edit.
#[derive(Clone)]
pub struct Trial {
    pub edit: Edit,
    /// For each token, in units of its noise floor.
    residuals: Vec<Vec<f64>>,
}

impl Trial {
    pub fn errors(&self) -> impl Iterator<Item = f64> {
        self.residuals.iter().map(|residual| norm(residual))
    }

    /// The mean error. NaN counts as the worst.
    pub fn error(&self) -> f64 {
        let mean = self.errors().sum::<f64>() / self.residuals.len() as f64;
        if mean.is_nan() { f64::INFINITY } else { mean }
    }

    /// The mean error of the residuals `share` of the way to those of `other`, or of that move alone.
    fn towards(&self, other: &Self, share: f64, own: f64) -> f64 {
        let moved = |(a, b): (&Vec<f64>, &Vec<f64>)| {
            norm(&Vec::from_iter(a.iter().zip(b).map(|(a, b)| own * a + share * (b - a))))
        };
        let pairs = self.residuals.iter().zip(&other.residuals);
        pairs.map(moved).sum::<f64>() / self.residuals.len() as f64
    }

    /// The share of the way to `other` with the least error, by reweighted least squares.
    fn best_share(&self, other: &Self) -> f64 {
        let (least, mut along, mut length) = (LEAST_ERROR_SHARE * self.error(), 0.0, 0.0);
        for (a, b) in self.residuals.iter().zip(&other.residuals) {
            let weight = norm(a).max(least).recip();
            for (a, b) in a.iter().zip(b) {
                (along, length) = (along - weight * a * (b - a), length + weight * (b - a).powi(2));
            }
        }
        (along / length).clamp(-MAX_STRIDE, MAX_STRIDE)
    }
}

/// `edits` with `edit`, in the place of another of its kind.
pub fn with(edits: &[Edit], edit: Edit) -> Vec<Edit> {
    let mut all = edits.to_vec();
    match all.iter_mut().find(|own| own.kind == edit.kind) {
        Some(own) => *own = edit,
        None => all.push(edit),
    }
    all
}

pub struct Fitter<'a> {
    pub judge: Judge<'a>,
    /// The edits so far, and what they give.
    pub state: &'a Assessment,
    /// What each trial adds to: the state's, or others that differ only in the sampler.
    pub edits: &'a [Edit],
    pub tokens: Vec<Token<'a>>,
}

impl Fitter<'_> {
    fn scaled(&self, token: &Token, residual: Vec<f64>) -> Vec<f64> {
        residual.into_iter().map(|x| x / self.state.floors[token.index]).collect()
    }

    /// The tokens with no further edit, which is as if `edit` were made.
    pub fn unchanged(&self, edit: Edit) -> Trial {
        let own =
            |token: &Token| self.scaled(token, token.residual(&self.state.expected[token.index]));
        Trial { edit, residuals: self.tokens.iter().map(own).collect() }
    }

    /// `None` if the model's code refuses it.
    pub fn try_edit(&self, edit: Edit) -> Result<Option<Trial>> {
        let edits = with(self.edits, edit);
        let run = match edit.kind.is_samplers() {
            true => None,
            false => match self.judge.models.try_predict(&self.tokens, &edits, None)? {
                None => return Ok(None),
                run => run,
            },
        };
        let residual = |(at, token): (usize, &Token)| {
            let predicted = run.as_ref().map_or(&self.state.predicted[token.index], |run| &run[at]);
            self.scaled(token, token.residual(&token.logprobs(predicted, &edits)))
        };
        Ok(Some(Trial { edit, residuals: self.tokens.iter().enumerate().map(residual).collect() }))
    }

    /// The best value of `range`, if it removes enough of the error to be worth confirming.
    pub fn fit(&self, range: &Range) -> Result<Option<Trial>> {
        let kind = range.kind;
        let present = self.state.edits.iter().find(|edit| edit.kind == kind);
        let value = present.map(|edit| edit.value).or(range.fit.map(|(_, own)| own));
        let start = self.unchanged(Edit { kind, value: value.unwrap_or(f64::NAN) });
        let (error, mut trials) = (start.error(), vec![start]);
        for ray in &range.rays {
            for &value in ray {
                let Some(trial) = self.try_edit(Edit { kind, value })? else { break };
                let is_past = trials[0].towards(&trial, 1.0, 0.0) > error && present.is_none();
                let is_worse = trial.error() >= error;
                trials.push(trial);
                if is_past && is_worse {
                    break;
                }
            }
        }
        let wanted = (1.0 - LEAST_SHARE / 2.0) * error;
        if let Some((axis, _)) = range.fit {
            self.refine(&mut trials, axis, wanted)?;
        }
        let best = trials.into_iter().min_by(|a, b| a.error().total_cmp(&b.error()));
        match (best.filter(|best| best.error() < wanted), range.fit) {
            (Some(best), Some((_, own))) => self.rounded(best, own).map(Some),
            (best, _) => Ok(best),
        }
    }

    /// The value of `edit` once more, now that other edits have been made.
    pub fn refit(&self, edit: Edit, (axis, own): (Axis, f64)) -> Result<Option<Trial>> {
        let nearby = Edit { value: NEARBY * edit.value, ..edit };
        let Some((start, nearby)) = self.try_edit(edit)?.zip(self.try_edit(nearby)?) else {
            return Ok(None);
        };
        let mut trials = vec![start, nearby];
        self.refine(&mut trials, axis, f64::INFINITY)?;
        let best = trials.into_iter().min_by(|a, b| a.error().total_cmp(&b.error()));
        best.map(|best| self.rounded(best, own)).transpose()
    }

    /// Takes secant steps from the best of `trials`, unless they promise more error than `wanted`.
    fn refine(&self, trials: &mut Vec<Trial>, axis: Axis, wanted: f64) -> Result<()> {
        let place = |trial: &Trial| match axis {
            Axis::Plain => trial.edit.value,
            Axis::Logarithm | Axis::Whole => trial.edit.value.ln(),
        };
        for _ in 0..MAX_STEPS {
            trials.sort_by(|a, b| a.error().total_cmp(&b.error()));
            let (best, others) = trials.split_first().expect("there is the start");
            let distance = |other: &&Trial| (place(other) - place(best)).abs();
            let nearest = |is_above: bool| {
                let side = others.iter().filter(|other| (place(other) > place(best)) == is_above);
                side.min_by(|a, b| distance(a).total_cmp(&distance(b)))
            };
            let step = |other: &Trial| {
                let share = best.best_share(other);
                (
                    best.towards(other, share, 1.0),
                    place(best) + share * (place(other) - place(best)),
                )
            };
            let steps = [true, false].into_iter().filter_map(nearest).map(step);
            let steps =
                steps.filter(|(promised, _)| *promised < wanted.min(WORTHWHILE * best.error()));
            let Some((_, place)) = steps.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
            let value = match axis {
                Axis::Plain => place.max(0.0),
                Axis::Logarithm => place.exp(),
                Axis::Whole => place.exp().round().max(1.0),
            };
            if trials.iter().any(|trial| trial.edit.value == value) {
                break;
            }
            trials.extend(self.try_edit(Edit { value, ..trials[0].edit })?);
        }
        Ok(())
    }

    /// The roundest value that fits as well as `best`, other than the model's `own`.
    fn rounded(&self, best: Trial, own: f64) -> Result<Trial> {
        let Edit { kind, value } = best.edit;
        let nearest = |base: f64| base.powf((value.ln() / base.ln()).round());
        let digits = |count: usize| format!("{value:.*e}", count - 1).parse().unwrap_or(value);
        let mut values = match kind {
            Kind::Theta | Kind::Eps => vec![nearest(10.0)],
            Kind::Linear | Kind::Yarn | Kind::Window | Kind::Cut => vec![nearest(2.0)],
            _ => Vec::new(),
        };
        values.extend([1, 2, 3].map(digits));
        values.dedup();
        let is_near = |other: &f64| (other / value).ln().abs() < NEAR_RATIO.ln() && *other != own;
        let unseen = self.tokens.iter().map(|token| LEAST_NOISE / self.state.floors[token.index]);
        let most = ROUNDER_RATIO * best.error() + unseen.sum::<f64>() / self.tokens.len() as f64;
        for other in values.into_iter().filter(is_near) {
            if other == value {
                break;
            }
            let trial = self.try_edit(Edit { kind, value: other })?;
            if let Some(trial) = trial.filter(|trial| trial.error() <= most) {
                return Ok(trial);
            }
        }
        Ok(best)
    }
}
