//! Measures how far apart two traces are in each tensor that both have, under whatever name.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::family::known_names;
use bloomery_checkpoint::internal::{Role, Tensor};
use bloomery_runtime::internal::Matrix;

use super::order::{Position, is_lookup};
use crate::diff::drift;
use crate::schema::Logits;
use crate::tolerance::measure::{self, Sums};
use crate::trace::{Trace, logits};
use crate::{Error, Result, columns};

/// At or below the least f16, a value that both sides have is a mask.
const LEAST_VALUE: f32 = -65504.0;

pub struct Compared {
    pub name: String,
    pub position: Position,
    pub precisions: [FloatType; 2],
    /// Each token with its error. Empty if the rows are not tokens.
    pub by_token: Vec<(usize, f64)>,
    /// The medians, over rows, of the error and of the engine's gain.
    pub median: f64,
    pub gain: f64,
    pub drift: f64,
    pub cosine: f64,
    pub is_constant: bool,
    pub logits: Option<Logits>,
}

/// The tensors that can be compared, and the names of the rest.
pub fn compare(reference: &Trace, engine: &Trace) -> Result<(Vec<Compared>, Vec<String>)> {
    let (mut compared, mut left_out) = (Vec::new(), Vec::new());
    for name in reference.stages().chain(engine.stages()).collect::<BTreeSet<_>>() {
        let is_shared = reference.has(name) && engine.has(name);
        let Some((mut both, tokens)) =
            is_shared.then(|| read(reference, engine, name)).transpose()?.flatten()
        else {
            left_out.push(name.to_owned());
            continue;
        };
        let mut precisions =
            [reference.precision(name, is_lookup(name))?, engine.precision(name, is_lookup(name))?];
        if name == Role::HEAD && both.iter().any(logits::are_log_probabilities) {
            for (precision, rows) in precisions
                .iter_mut()
                .zip(&both)
                .filter(|(_, rows)| logits::are_log_probabilities(rows))
            {
                *precision = logits::type_before_softmax(rows).unwrap_or(*precision);
            }
            both = both.map(columns::log_softmax);
        }
        let found_logits = (name == Role::HEAD).then(|| drift::logits(&both[0], &both[1]));
        // Each type masks with a number of its own.
        let unmasked = |x: &Matrix| {
            let masked =
                |token, column| both.iter().all(|side| side.row(token)[column] <= LEAST_VALUE);
            columns::edit(x.clone(), |token, column, x| if masked(token, column) { 0.0 } else { x })
        };
        let [ours, theirs] = both.each_ref().map(unmasked);
        let rows =
            measure::by_row(&ours, &theirs, |_, r, e| Sums::of(r, e, std::iter::repeat(0.0)));
        let errors = || rows.iter().map(|row| (row.error / row.norm()).sqrt());
        let (drift, cosine) = measure::distance(&ours, &theirs);
        compared.push(Compared {
            name: name.into(),
            position: Position::of(name),
            precisions,
            by_token: tokens.into_iter().zip(errors()).collect(),
            median: columns::median(errors()).unwrap_or(0.0),
            gain: columns::median(
                rows.iter().map(|row| if row.error == 0.0 { 1.0 } else { row.cross / row.norm() }),
            )
            .unwrap_or(1.0),
            drift,
            cosine,
            is_constant: columns::is_constant(&ours) && columns::is_constant(&theirs),
            logits: found_logits,
        });
    }
    Ok((compared, left_out))
}

/// Both sides of one tensor, and the token of each row. `None` if they cannot be paired.
fn read(
    reference: &Trace,
    engine: &Trace,
    name: &str,
) -> Result<Option<([Matrix; 2], Vec<usize>)>> {
    if known_names::kind(name).is_none() {
        return Ok(read_unknown(
            name,
            [reference.tensor(name)?, engine.tensor(name)?],
            reference.ids.len(),
        ));
    }
    // Other architectures use a known name for a tensor of another shape.
    let readings = match [reference, engine].map(|trace| trace.readings(name)) {
        [Ok(ours), Ok(theirs)] => [ours, theirs],
        [Err(error), _] | [_, Err(error)] => {
            let tensors = [reference.tensor(name)?, engine.tensor(name)?];
            return read_unknown(name, tensors, reference.ids.len()).map(Some).ok_or(error);
        }
    };
    let [ours, theirs] = readings;
    let theirs = measure::nearest(theirs, ours.first());
    let ours = measure::nearest(ours, Some(&theirs));
    let width = ours.width().min(theirs.width());
    let is_masked_beyond = [&ours, &theirs].iter().all(|x| logits::unmasked_width(x) <= width);
    let is_padded = name == Role::HEAD
        && (measure::is_padding(ours.width(), theirs.width()) || is_masked_beyond);
    if ours.width() != theirs.width() && !is_padded {
        return Err(Error::Incomparable {
            problem: format!(
                "`{name}` is {} wide in one trace and {} in the other",
                ours.width(),
                theirs.width()
            ),
            hint: "the traces must come from models of the same shape",
        });
    }
    let tokens = Some(reference.rows(name)?).filter(|tokens| tokens.len() == ours.tokens());
    Ok(Some(([ours, theirs].map(|x| x.slice(0, width)), tokens.unwrap_or_default())))
}

/// The tokens are along the first axis that is as long as the input. With none, the last axis is a row.
fn read_unknown(
    name: &str,
    [ours, theirs]: [Tensor; 2],
    tokens: usize,
) -> Option<([Matrix; 2], Vec<usize>)> {
    let axes = |tensor: &Tensor| {
        tensor.shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>()
    };
    let (shape, values) = (axes(&ours), [ours.to_f32()?, theirs.to_f32()?]);
    // An expert's rows are the tokens that chose it, and those may rightly differ.
    let is_routed = name.contains("experts.") && !name.contains("shared");
    if shape != axes(&theirs) || values[0].is_empty() || is_routed {
        return None;
    }
    let Some(axis) = shape.iter().position(|&size| size == tokens) else {
        let width = if tokens == 1 { values[0].len() } else { shape.last().copied().unwrap_or(1) };
        let is_gathered =
            shape.first().is_some_and(|rows| rows % tokens == 0) && shape.len() == 2 && tokens > 1;
        return (!is_gathered)
            .then(|| (values.map(|values| Matrix::new(width, values)), Vec::new()));
    };
    let run: usize = shape[axis + 1..].iter().product();
    let by_token = |values: Vec<f32>| {
        let of_token = |token| values.chunks(run).skip(token).step_by(tokens).flatten();
        Matrix::new(values.len() / tokens, (0..tokens).flat_map(of_token).copied().collect())
    };
    Some((values.map(by_token), (0..tokens).collect()))
}
