//! The forms that engines give their logits: padded, or as log-probabilities.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Logits};
use bloomery_runtime::internal::Matrix;

use crate::columns;
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::{LOG_PROBABILITY_SUM, MASKED_LOGIT, MIN_SHARE_ON_GRID};

/// The rows that are looked at to tell the form.
const SAMPLED_ROWS: usize = 4;

/// The columns up to the last that holds a real logit for some token.
pub fn unmasked_width(logits: &Matrix) -> usize {
    let of_row = |row: &[f32]| {
        row.iter().rposition(|&x| x > MASKED_LOGIT || x.is_nan()).map_or(0, |last| last + 1)
    };
    logits.rows().map(of_row).max().unwrap_or(0)
}

pub fn are_log_probabilities(logits: &Matrix) -> bool {
    logits
        .rows()
        .take(SAMPLED_ROWS)
        .all(|row| columns::log_sum_exp(row).abs() < LOG_PROBABILITY_SUM)
}

/// The 16-bit type that the logits behind some f32 log-probabilities were in, if any.
///
/// The softmax shifts them off their type's grid, but all by the same amount. So the differences
/// between them are still whole steps of that type.
pub fn type_before_softmax(log_probabilities: &Matrix) -> Option<FloatType> {
    let row = &log_probabilities.row(0)[..unmasked_width(log_probabilities)];
    let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mean = row.iter().sum::<f32>() / row.len() as f32;
    let spread = (row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / row.len() as f32).sqrt();
    [FloatType::Bf16, FloatType::F16].into_iter().find(|dtype| {
        // The step of a logit that is an eighth to a quarter of the spread. Most are larger.
        let step = (spread.log2().floor() - 2.0).exp2() * 2.0 * dtype.unit_roundoff();
        let is_on_grid = |&&x: &&f32| {
            let steps = (top - x) / step;
            (steps - steps.round()).abs() * step <= 2.0 * f32::EPSILON * x.abs().max(1.0)
        };
        row.iter().filter(is_on_grid).count() as f64 >= MIN_SHARE_ON_GRID * row.len() as f64
    })
}

/// The 16-bit type of the head's output, if `logits` was applied to that in f32 to give `finished`.
pub fn type_before_finish(finished: &Matrix, logits: Logits) -> Option<FloatType> {
    let row = &finished.row(0)[..unmasked_width(&finished.piece(0..1))];
    let undo = |&y: &f32| logits.divisor * logits.soft_cap.map_or(y, |cap| cap * (y / cap).atanh());
    let types = [FloatType::Bf16, FloatType::F16].into_iter();
    types.filter(|_| logits != Logits::UNCHANGED && !columns::is_constant(finished)).find(|dtype| {
        let is_on_grid =
            |&x: &f32| (dtype.round(x) - x).abs() <= roundoff(FloatType::F32) * x.abs();
        row.iter().map(undo).filter(is_on_grid).count() as f64
            >= MIN_SHARE_ON_GRID * row.len() as f64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_probabilities_show_the_type_of_their_logits() {
        let mut rng = fastrand::Rng::with_seed(0);
        let logits = Matrix::zeros(1, 500).map(|_| 6.0 * (rng.f32() + rng.f32() - 1.0));
        assert!(!are_log_probabilities(&logits));
        for dtype in [FloatType::Bf16, FloatType::F16, FloatType::F32] {
            let shifted = columns::log_softmax(logits.map(|x| dtype.round(x)));
            assert!(are_log_probabilities(&shifted));
            assert_eq!(type_before_softmax(&shifted).unwrap_or(FloatType::F32), dtype);
        }
    }
}
