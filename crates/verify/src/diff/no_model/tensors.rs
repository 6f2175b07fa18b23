//! Measures how far apart two traces are in each tensor that both have, under whatever name.

use std::collections::BTreeSet;
use std::ops::Range;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::family::known_names;
use bloomery_checkpoint::internal::{Role, Tensor};
use bloomery_runtime::internal::Matrix;

use super::order::{Position, is_lookup};
use crate::diff::drift::Agreement;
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
        match is_shared.then(|| compare_one(reference, engine, name)).transpose()?.flatten() {
            Some(one) => compared.push(one),
            None => left_out.push(name.to_owned()),
        }
    }
    Ok((compared, left_out))
}

fn compare_one(reference: &Trace, engine: &Trace, name: &str) -> Result<Option<Compared>> {
    let are_logits = name == Role::HEAD;
    let mut pieces = vec![None];
    if are_logits && reference.rows(name)? == engine.rows(name)? {
        let [ours, theirs] = [reference.logit_pieces()?, engine.logit_pieces()?];
        if ours.len() > 1 && theirs.len() > 1 {
            pieces = ours.into_iter().map(Some).collect();
        }
    }
    let (mut rows, mut tokens, mut agreement) = (Vec::new(), Vec::new(), Agreement::default());
    // The first piece shows the form of the logits, and the value that a constant tensor has.
    let (mut form, mut constants, mut is_constant) = (None, None, true);
    for piece in pieces {
        let Some((mut both, own_tokens)) = read(reference, engine, name, piece)? else {
            return Ok(None);
        };
        let form = form.get_or_insert_with(|| {
            let is_log = |rows| are_logits && logits::are_log_probabilities(rows);
            both.each_ref().map(|rows| is_log(rows).then(|| logits::type_before_softmax(rows)))
        });
        if form.iter().any(Option::is_some) {
            both = both.map(columns::log_softmax);
        }
        if are_logits {
            agreement.add(&both[0], &both[1]);
        }
        // Each type masks with a number of its own.
        let unmasked = |x: &Matrix| {
            let masked =
                |token, column| both.iter().all(|side| side.row(token)[column] <= LEAST_VALUE);
            columns::edit(x.clone(), |token, column, x| if masked(token, column) { 0.0 } else { x })
        };
        let both = both.each_ref().map(unmasked);
        rows.extend(measure::plain_sums(&both[0], &both[1]));
        tokens.extend(own_tokens);
        let firsts = both.each_ref().map(|x| x.values().first().copied());
        is_constant &=
            firsts == *constants.get_or_insert(firsts) && both.iter().all(columns::is_constant);
    }

    let mut precisions =
        [reference.precision(name, is_lookup(name))?, engine.precision(name, is_lookup(name))?];
    for (precision, before_softmax) in precisions.iter_mut().zip(form.into_iter().flatten()) {
        *precision = before_softmax.flatten().unwrap_or(*precision);
    }
    let errors = || rows.iter().map(|row| (row.error / row.norm()).sqrt());
    let gain = |row: &Sums| if row.error == 0.0 { 1.0 } else { row.cross / row.norm() };
    let (drift, cosine) = measure::distance_of(&rows);
    Ok(Some(Compared {
        name: name.into(),
        position: Position::of(name),
        precisions,
        by_token: tokens.into_iter().zip(errors()).collect(),
        median: columns::median(errors()).unwrap_or(0.0),
        gain: columns::median(rows.iter().map(gain)).unwrap_or(1.0),
        drift,
        cosine,
        is_constant,
        logits: are_logits.then(|| agreement.finish()),
    }))
}

/// Both sides of one tensor, or of a `piece` of the logits, and the token of each row. `None` if they
/// cannot be paired.
fn read(
    reference: &Trace,
    engine: &Trace,
    name: &str,
    piece: Option<Range<usize>>,
) -> Result<Option<([Matrix; 2], Vec<usize>)>> {
    if known_names::kind(name).is_none() {
        return Ok(read_unknown(
            name,
            [reference.tensor(name)?, engine.tensor(name)?],
            reference.ids.len(),
        ));
    }
    // Other architectures use a known name for a tensor of another shape.
    let readings = |trace: &Trace| match piece.clone() {
        Some(rows) => Ok(vec![trace.logit_rows(rows)?]),
        None => trace.readings(name),
    };
    let readings = match [reference, engine].map(readings) {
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
    let all = reference.rows(name)?;
    let tokens = Some(piece.map_or(&all[..], |rows| &all[rows]).to_vec())
        .filter(|tokens| tokens.len() == ours.tokens());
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
