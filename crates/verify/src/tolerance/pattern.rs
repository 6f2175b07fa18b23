//! Where a stage's error lies: which tokens, heads and columns. If no cause is found, this is
//! what the report has to offer.

use bloomery_runtime::internal::Matrix;

use super::Pair;
use super::measure::{self, Sums};
use super::thresholds::{NOTABLE_OFFSET, REORDERED_ERROR, WRONG_PART_MARGIN};
use crate::columns;
use crate::phrase::listed;
use crate::schema::HeatMap;

/// The most cells along either side of a heat map.
const MAX_CELLS: usize = 64;

#[derive(Clone, Debug)]
pub struct Pattern {
    pub clues: Vec<String>,
    /// The heads or columns that are wrong, where many others are right.
    pub confined: Option<String>,
    pub heat_map: HeatMap,
}

impl Pattern {
    /// `prefill` is the number of tokens before decoding began, or `None` if the rows are not tokens.
    pub fn of(pair: Pair, variance: &Matrix, prefill: Option<usize>) -> Self {
        let (reference, engine) = pair.sides();
        let (mut clues, errors) = (Vec::new(), engine.zip(reference, |a, b| (a - b).powi(2)));

        let tokens = wrong_tokens(reference, engine, variance);
        match (&tokens[..], prefill) {
            ([], _) | (_, None) => {}
            _ if tokens.len() == engine.tokens() => clues.push("every token is wrong".into()),
            ([first, .., last] | [first @ last], Some(prefill)) => {
                let phase = match (prefill < engine.tokens(), *first >= prefill, *last < prefill) {
                    (true, true, _) => ", all in decode",
                    (true, _, true) => ", all in prefill",
                    _ => "",
                };
                clues.push(format!("wrong at {}{phase}", listed("token", &tokens)));
            }
        }

        let run = pair.head_dim.unwrap_or(1);
        let mut parts = [("head", run), ("column", 1)].into_iter().skip(usize::from(run == 1));
        let confined = parts.find_map(|(name, run)| {
            Some(listed(name, &confined_to(reference, engine, variance, run)?))
        });
        clues.extend(confined.as_ref().map(|parts| format!("only in {parts}")));
        if is_reordered(reference, engine, variance) {
            clues.push("each token has the right values, in the wrong columns".into());
        }

        let pairs = || engine.values().iter().zip(reference.values());
        let count = |test: fn(f32, f32) -> bool| pairs().filter(|&(&e, &r)| test(e, r)).count();
        for (what, count) in [
            ("NaN", count(|e, r| e.is_nan() != r.is_nan())),
            ("infinite", count(|e, r| e.is_infinite() != r.is_infinite())),
        ] {
            clues.extend(
                (count > 0).then(|| format!("{count} of {} values are {what}", pairs().len())),
            );
        }
        let zeros = count(|e, r| e == 0.0 && r != 0.0);
        if zeros >= engine.width().min(engine.tokens()).max(2) {
            clues.push(format!("{zeros} of the engine's {} values are zero", pairs().len()));
        }
        let mean = |f: fn(f64) -> f64| {
            pairs().map(|(e, r)| f(f64::from(e - r))).sum::<f64>() / pairs().len() as f64
        };
        let offset = mean(|error| error);
        if offset.abs() > NOTABLE_OFFSET * mean(|error| error * error).sqrt() {
            clues.push(format!("the engine's values are off by {offset:+.3e} on average"));
        }
        Self { clues, confined, heat_map: heat_map(reference, &errors, pair.head_dim) }
    }
}

/// The runs of columns whose error is well above their noise floor, if a quarter of all are right.
pub fn confined_to(
    reference: &Matrix,
    engine: &Matrix,
    variance: &Matrix,
    run: usize,
) -> Option<Vec<usize>> {
    let errors = engine.zip(reference, |a, b| (a - b).powi(2));
    let [errors, floors] = [&errors, variance].map(|x| columns::weighted_sums(reference, x));
    let typical = floors.iter().sum::<f64>() / floors.len() as f64;
    let passes = |(_, (errors, floors)): &(_, (&[f64], &[f64]))| {
        let floor: f64 = floors.iter().map(|floor| floor + typical).sum();
        errors.iter().sum::<f64>() <= WRONG_PART_MARGIN * WRONG_PART_MARGIN * floor
    };
    let parts = errors.chunks(run).zip(floors.chunks(run)).enumerate();
    let wrong: Vec<_> = parts.filter(|part| !passes(part)).map(|(index, _)| index).collect();
    (!wrong.is_empty() && wrong.len() * run <= engine.width() * 3 / 4).then_some(wrong)
}

/// Whether the error goes once each token's values are sorted.
pub fn is_reordered(reference: &Matrix, engine: &Matrix, variance: &Matrix) -> bool {
    let sorted = |x: &Matrix| {
        let mut x = x.clone();
        x.rows_mut().for_each(|row| row.sort_by(f32::total_cmp));
        x
    };
    let (a, b) = (sorted(reference), sorted(engine));
    measure::distance(&a, &b).0 < REORDERED_ERROR * measure::distance(reference, engine).0
        && wrong_tokens(&a, &b, variance).is_empty()
}

/// The tokens whose error is well above their noise floor.
pub fn wrong_tokens(reference: &Matrix, engine: &Matrix, variance: &Matrix) -> Vec<usize> {
    let right = |&token: &usize| {
        let sums =
            Sums::of(reference.row(token), engine.row(token), variance.row(token).iter().copied());
        sums.error <= WRONG_PART_MARGIN * WRONG_PART_MARGIN * sums.variance
    };
    (0..reference.tokens()).filter(|token| !right(token)).collect()
}

/// Each cell shows its worst token, so that one wrong token among thousands stays visible.
fn heat_map(reference: &Matrix, squared_errors: &Matrix, head_dim: Option<usize>) -> HeatMap {
    let (tokens, width) = (reference.tokens(), reference.width());
    let heads = head_dim.filter(|&d| (2..=MAX_CELLS).contains(&(width / d)));
    let (tokens_per_row, columns_per_cell) =
        (tokens.div_ceil(MAX_CELLS), heads.unwrap_or(width.div_ceil(MAX_CELLS)));
    let mut rows =
        vec![vec![0f32; width.div_ceil(columns_per_cell)]; tokens.div_ceil(tokens_per_row)];
    for (token, weight) in columns::token_weights(reference).into_iter().enumerate() {
        let parts = squared_errors.row(token).chunks(columns_per_cell);
        for (cell, errors) in rows[token / tokens_per_row].iter_mut().zip(parts) {
            let mean = errors.iter().map(|&x| f64::from(x)).sum::<f64>() / errors.len() as f64;
            let error = (mean * weight * width as f64).sqrt() as f32;
            *cell = if error.is_finite() && !cell.is_nan() { cell.max(error) } else { f32::NAN };
        }
    }
    HeatMap { tokens_per_row, columns_per_cell, heads: heads.is_some(), rows }
}
