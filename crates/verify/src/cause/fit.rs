//! Fits an edit's parameters by replaying the span, so that a fit needs to know nothing of the
//! stages between the edit and the recorded output.

use std::ops::{Range, RangeInclusive};

use bloomery_runtime::internal::Matrix;

use super::thresholds::{LOSS_TOLERANCE, MIN_LOSS_FALL, ROUNDING_LOSS};
use super::{Case, Catalog, Edit};
use crate::linalg::Normal;

/// The step of a numerical derivative: far above f32's noise, far below any curvature.
const DERIVATIVE_STEP: f64 = 1e-3;
/// The longest step of a parameter, most of which are logarithms.
const MAX_STEP: f64 = 2.0;
const MAX_ITERATIONS: usize = 24;
/// The values of a whole number that are tried at each scale.
const POINTS_PER_SCAN: i64 = 12;

impl<C: Catalog> Case<'_, C> {
    /// The positive number in `range` with which `edit` fits best, in as few digits as will do.
    /// The search begins at the best of `near` and of `points` spread over the range.
    pub fn fit_number(
        &self,
        range: RangeInclusive<f64>,
        points: usize,
        near: f64,
        edit: impl Fn(f64) -> Edit<C>,
    ) -> Option<f64> {
        let (low, high) = (range.start().ln(), range.end().ln());
        let grid = (0..points).map(|n| low + (high - low) * (n as f64 + 0.5) / points as f64);
        let starts = grid.chain([near.ln().clamp(low, high)]).map(|start| vec![start]);
        let (fitted, loss) = self.fit(starts, |p| edit(p[0].clamp(low, high).exp()))?;
        Some(self.round(fitted[0].clamp(low, high).exp(), loss, edit))
    }

    /// The same for an edit that jumps as the number moves, and so has no slope to follow. It tries
    /// `points` over the range, and then ever finer ones around the best.
    pub fn scan_number(
        &self,
        range: RangeInclusive<f64>,
        points: usize,
        edit: impl Fn(f64) -> Edit<C>,
    ) -> Option<f64> {
        let best_of = |logs: Vec<f64>| {
            let losses = logs.into_iter().map(|log| (self.loss_with(&edit(log.exp())), log));
            losses.min_by(|a, b| a.0.total_cmp(&b.0)).expect("some are tried")
        };
        let (low, mut stride) =
            (range.start().ln(), (range.end() / range.start()).ln() / points as f64);
        let mut best = best_of((0..=points).map(|n| low + stride * n as f64).collect());
        while stride > DERIVATIVE_STEP && best.0 < self.loss - MIN_LOSS_FALL {
            stride /= 3.0;
            best = best_of((-2..=2).map(|n| best.1 + stride * f64::from(n)).collect());
        }
        (best.0 < self.loss - MIN_LOSS_FALL).then(|| best.1.exp())
    }

    /// The run within `0..len` with which `edit` fits best, and its loss. It is grown from the best of
    /// `blocks` equal ones, an end at a time.
    pub fn fit_run(
        &self,
        len: usize,
        blocks: usize,
        edit: impl Fn(Range<usize>) -> Edit<C>,
    ) -> Option<(Range<usize>, f64)> {
        let size = len.div_ceil(blocks).max(1);
        let starts = (0..len)
            .step_by(size)
            .map(|start| start..len.min(start + size))
            .chain([0..len / 2, len / 2..len]);
        let scored = starts
            .filter(|run| !run.is_empty())
            .map(|run| (self.loss_with(&edit(run.clone())), run));
        let (mut loss, mut run) = scored
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .filter(|best| best.0 < self.loss - LOSS_TOLERANCE)?;
        let mut stride = size.next_power_of_two();
        while stride > 0 {
            let Range { start, end } = run;
            let moves = [
                start.saturating_sub(stride)..end,
                start + stride..end,
                start..end.saturating_sub(stride),
                start..len.min(end + stride),
            ];
            let moves = moves.into_iter().filter(|other| !other.is_empty() && *other != run);
            match moves
                .map(|other| (self.loss_with(&edit(other.clone())), other))
                .min_by(|a, b| a.0.total_cmp(&b.0))
            {
                Some(better) if better.0 < loss => (loss, run) = better,
                _ => stride /= 2,
            }
        }
        Some((run, loss))
    }

    /// `value` in the fewest digits with which the loss stays near `loss`.
    pub fn round(&self, value: f64, loss: f64, edit: impl Fn(f64) -> Edit<C>) -> f64 {
        let allowed = loss + (ROUNDING_LOSS * (self.loss - loss)).min(MIN_LOSS_FALL);
        let rounded = (0..7).filter_map(|digits| format!("{value:.digits$e}").parse().ok());
        rounded.into_iter().find(|&x| self.loss_with(&edit(x)) <= allowed).unwrap_or(value)
    }

    /// Gauss–Newton from the best of `starts`. Gives the parameters and their loss, unless they are
    /// no better than no edit.
    pub fn fit(
        &self,
        starts: impl IntoIterator<Item = Vec<f64>>,
        edit: impl Fn(&[f64]) -> Edit<C>,
    ) -> Option<(Vec<f64>, f64)> {
        let attempt = |p: Vec<f64>| self.replay(&edit(&p)).map(|y| (self.loss_of(&y), p, y));
        let (mut loss, mut p, mut y) =
            starts.into_iter().filter_map(attempt).min_by(|a, b| a.0.total_cmp(&b.0))?;
        for _ in 0..MAX_ITERATIONS {
            let slope = |n: usize| {
                let mut moved = p.clone();
                moved[n] += DERIVATIVE_STEP;
                Some(self.replay(&edit(&moved))?.zip(&y, |a, b| (a - b) / DERIVATIVE_STEP as f32))
            };
            let slopes: Vec<_> = (0..p.len()).map(slope).collect::<Option<_>>()?;
            let step = self.least_squares(&slopes, &y);
            let longest = step.iter().fold(MAX_STEP, |longest, x| x.abs().max(longest));
            let stride = |share: f64| {
                attempt(
                    p.iter()
                        .zip(&step)
                        .map(|(p, step)| p + share * step * MAX_STEP / longest)
                        .collect(),
                )
            };
            let Some(better) = [1.0, 0.3].into_iter().filter_map(stride).find(|next| next.0 < loss)
            else {
                break;
            };
            let fall = loss - better.0;
            (loss, p, y) = better;
            if fall < LOSS_TOLERANCE {
                break;
            }
        }
        (loss < self.loss - MIN_LOSS_FALL).then_some((p, loss))
    }

    /// The amounts of `slopes` that bring `output` nearest to the recorded one.
    pub fn least_squares(&self, slopes: &[Matrix], output: &Matrix) -> Vec<f64> {
        let residual = self.recorded.zip(output, |a, b| a - b);
        let errors = self.errors(output).into_iter().zip(&self.weights);
        let weights: Vec<_> =
            errors.map(|(error, weight)| weight * self.fit_weight(error)).collect();
        let dot = |a: &Matrix, b: &Matrix| {
            let rows = a.rows().zip(b.rows()).zip(&weights);
            rows.map(|((a, b), weight)| weight * crate::columns::dot(a, b))
                .filter(|x| x.is_finite())
                .sum()
        };
        let gram = slopes.iter().map(|a| slopes.iter().map(|b| dot(a, b)).collect()).collect();
        Normal::new(gram).solve(slopes.iter().map(|slope| dot(slope, &residual)).collect())
    }

    /// The whole number in `range` with which `edit` fits best, found from coarse to fine.
    pub fn fit_whole(
        &self,
        range: RangeInclusive<i64>,
        edit: impl Fn(i64) -> Edit<C>,
    ) -> Option<i64> {
        let (mut low, mut high) = range.into_inner();
        loop {
            let stride = ((high - low) / POINTS_PER_SCAN).max(0) + 1;
            let tried =
                (low..=high).step_by(stride as usize).map(|n| (self.loss_with(&edit(n)), n));
            let (loss, best) = tried.min_by(|a, b| a.0.total_cmp(&b.0))?;
            if stride == 1 {
                return (loss < self.loss - MIN_LOSS_FALL).then_some(best);
            }
            (low, high) = (low.max(best - stride + 1), high.min(best + stride - 1));
        }
    }
}

/// Mixes the tokens of a product's `input` and `output` alike, so that the input's are orthogonal.
/// Otherwise, what all tokens have in common makes every column of the input look the same.
pub fn whiten(input: &Matrix, output: &Matrix) -> [Matrix; 2] {
    let tokens = input.tokens().min(output.tokens()).min(input.width() / 2).max(1);
    let rows = || input.rows().take(tokens);
    let Normal(factor) =
        Normal::new(rows().map(|a| rows().map(|b| crate::columns::dot(a, b)).collect()).collect());
    [input, output].map(|x| {
        let mut mixed = Matrix::zeros(0, x.width());
        for (token, shares) in factor.iter().enumerate() {
            let mut row = x.row(token).to_vec();
            for (earlier, &share) in mixed.rows().zip(shares) {
                row.iter_mut().zip(earlier).for_each(|(x, earlier)| *x -= share as f32 * earlier);
            }
            mixed.append(&Matrix::new(x.width(), row).map(|x| x / shares[token] as f32));
        }
        mixed
    })
}

/// For each of `count` places, the one of `choices` sources that `distance(place, source)` puts
/// nearest. A place keeps its own unless another is clearly nearer.
pub fn nearest(count: usize, choices: usize, distance: impl Fn(usize, usize) -> f64) -> Vec<usize> {
    let pick = |place: usize| {
        let handicap = |source| distance(place, source) * if source == place { 0.5 } else { 1.0 };
        let ranked = (0..choices).map(|source| (handicap(source), source != place, source));
        ranked.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map_or(place, |best| best.2)
    };
    (0..count).map(pick).collect()
}
