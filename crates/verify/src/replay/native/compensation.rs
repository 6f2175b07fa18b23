//! The allowance for GPTQ's error compensation.
//!
//! GPTQ cancels each weight's rounding error by adjusting the rest of its row. If one token has
//! massive activations, GPTQ minimises that token's error at the cost of all others. This shows in
//! the one output column where the massive token's value is largest.

use bloomery_checkpoint::internal::Code;
use bloomery_runtime::internal::Matrix;

use super::span::{NativeSpan, Values};
use crate::columns;
use crate::tolerance::thresholds::{MASSIVE_TOKEN_MARGIN, MASSIVE_TOKEN_RATIO, MIN_COLUMN_SHARE};

/// `variance`, widened to cover that one column, if the error has exactly this shape. The massive
/// token itself is still held to its own noise floor.
pub fn widen(
    span: &NativeSpan,
    values: &Values,
    recorded: &Matrix,
    variance: &Matrix,
) -> Option<Matrix> {
    let squares = values[&span.last().id].clean.zip(recorded, |a, b| (a - b).powi(2));
    let by_column = columns::weighted_sums(recorded, &squares);
    span.steps.iter().find_map(|step| {
        let integers = step.is_linear() && matches!(step.noisy_codes(0)?.scheme.code, Code::Int(_));
        if !integers || step.stage.width != recorded.width() || span.rows.is_some() {
            return None;
        }
        let norms =
            values[&step.stage.inputs[0]].clean.rows().map(|row| columns::dot(row, row).sqrt());
        let mut norms: Vec<_> = norms.zip(0..).collect();
        norms.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (largest, token) = norms[norms.len() - 1];
        let output = values[&step.id].clean.row(token);
        let column =
            (0..output.len()).max_by(|&a, &b| output[a].abs().total_cmp(&output[b].abs()))?;
        let fits = largest > MASSIVE_TOKEN_RATIO * norms[(norms.len() - 1) / 2].0
            && by_column[column] > MIN_COLUMN_SHARE * by_column.iter().sum::<f64>();
        let widened = |t: usize, c: usize, v: f32| {
            if c == column && t != token { v + squares.row(t)[c] } else { v }
        };
        let [error, floor] = [&squares, variance].map(|x| x.row(token).iter().sum::<f32>());
        (fits && error <= MASSIVE_TOKEN_MARGIN * floor)
            .then(|| columns::edit(variance.clone(), widened))
    })
}
