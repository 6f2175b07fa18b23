//! GPTQ cancels a weight's rounding error with the rest of its row. Where one token's activations
//! are massive, it cancels theirs at the other tokens' cost, in the row that makes them.

use bloomery_checkpoint::internal::Code;
use bloomery_runtime::internal::{Matrix, Op};

use crate::columns;
use crate::replay::native::span::{Span, Values};

/// A token's input is massive at this many times the median token's. SmolLM2's reach 100 and more.
const MASSIVE: f64 = 30.0;
/// The share of the squared error that the one column must hold. GPTQ on SmolLM2 puts 74% and 83%
/// there, and a fault puts about one part in the width.
const CONCENTRATED: f64 = 0.3;

/// `variance` with that one column excused, if the error has this very shape. The massive token
/// itself stays held to its own noise.
pub fn excuse(
    span: &Span,
    values: &Values,
    recorded: &Matrix,
    variance: &Matrix,
) -> Option<Matrix> {
    let squares = values[&span.last().id].clean.zip(recorded, |a, b| (a - b).powi(2));
    let by_column = columns::weighted_sums(recorded, &squares);
    span.steps.iter().find_map(|step| {
        let integers = matches!(step.stage.op, Op::Linear { .. })
            && matches!(step.noisy(0)?.scheme.code, Code::Int(_));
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
        let fits = largest > MASSIVE * norms[(norms.len() - 1) / 2].0
            && by_column[column] > CONCENTRATED * by_column.iter().sum::<f64>();
        let excused = |t: usize, c: usize, v: f32| {
            if c == column && t != token { v + squares.row(t)[c] } else { v }
        };
        let [error, floor] = [&squares, variance].map(|x| x.row(token).iter().sum::<f32>());
        (fits && error <= 4.0 * floor).then(|| columns::edit(variance.clone(), excused))
    })
}
