//! Weights that nothing was ever loaded into.
//!
//! An initialiser draws every element independently from one distribution. Training leaves heavy
//! tails, rows and columns of different sizes, or correlated rows. A matrix with any of those
//! is taken to be trained.

use std::fmt;

use bloomery_checkpoint::internal::{Class, Weight};

use super::{mean, spread_rows, variance};
use crate::cause::thresholds::{
    MIN_RANDOM_ROWS, MIN_RANDOM_WEIGHTS, QUANTIZATION_SLACK, SIGNIFICANT_DEVIATIONS,
};
use crate::columns::dot;

const SAMPLED_ROWS: usize = 512;
const PAIRED_ROWS: usize = 96;
/// Each initialiser's kurtosis. The truncated normal is cut at two deviations.
const KINDS: [(&str, f64); 3] = [("uniform", 1.8), ("truncated normal", 2.37), ("normal", 3.0)];

/// Whether a matrix is as an initialiser left it, or a norm's gains are all ones or all zeros.
pub fn looks_initialised(weight: &Weight, class: Class) -> Option<String> {
    let all_are = |value: f32| {
        let mut row = vec![0.0; weight.shape()[1]];
        (0..weight.shape()[0]).all(|index| {
            weight.decode_row(index, &mut row);
            row.iter().all(|&x| x == value)
        })
    };
    match class {
        Class::Parameter => None,
        Class::Norm if all_are(1.0) => Some("every weight is exactly 1".into()),
        _ if all_are(0.0) => Some("every weight is exactly 0".into()),
        Class::Norm => None,
        _ => Draw::of(weight).map(|draw| draw.to_string()),
    }
}

/// The distribution that a matrix seems to be drawn from.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    kind: &'static str,
    pub deviation: f64,
}

impl Draw {
    /// `None` if the matrix shows any structure, or is too small to tell.
    pub fn of(weight: &Weight) -> Option<Self> {
        let [count, width] = weight.shape();
        let decode = |index| {
            let mut row = vec![0.0; width];
            weight.decode_row(index, &mut row);
            row
        };
        // An embedding's initialiser zeroes the padding token's row.
        let mut rows: Vec<Vec<f32>> = spread_rows(count, SAMPLED_ROWS).map(decode).collect();
        rows.retain(|row| row.iter().any(|&x| x != 0.0));
        if rows.len() * width < MIN_RANDOM_WEIGHTS || rows.len().min(width) < MIN_RANDOM_ROWS {
            return None;
        }
        let total = (rows.len() * width) as f64;
        let centre = rows.iter().flatten().map(|&x| f64::from(x)).sum::<f64>() / total;
        rows.iter_mut().flatten().for_each(|x| *x -= centre as f32);

        let (mut by_row, mut by_column, mut fourth) = (Vec::new(), vec![0.0; width], 0.0);
        for row in &rows {
            let mut sum = 0.0;
            for (x, column) in row.iter().zip(&mut by_column) {
                let square = f64::from(*x).powi(2);
                sum += square;
                fourth += square * square;
                *column += square / rows.len() as f64;
            }
            by_row.push(sum / width as f64);
        }
        let power = mean(&by_row);
        let kurtosis = fourth / total / power.powi(2);

        let slack = if weight.quantized().is_some() { QUANTIZATION_SLACK } else { 0.0 };
        let margin = SIGNIFICANT_DEVIATIONS * (24.0 / total).sqrt() + slack;
        // A ratio of variances that is 1 by chance, from `count` samples. NaN is not by chance.
        let by_chance = |ratio: f64, count: usize| {
            (ratio - 1.0).abs()
                <= SIGNIFICANT_DEVIATIONS * (2.0 / (count - 1) as f64).sqrt() + slack
        };
        let alike = |powers: &[f64], length: usize| {
            let expected = (kurtosis - 1.0) * power.powi(2) / length as f64;
            by_chance(variance(powers) / expected, powers.len())
        };
        let unrelated = || {
            let squares = squared_cosines(&rows);
            by_chance(mean(&squares) * width as f64, squares.len())
        };
        let random = (KINDS[0].1 - margin..=KINDS[2].1 + margin).contains(&kurtosis)
            && alike(&by_row, width)
            && alike(&by_column, rows.len())
            && unrelated();
        let distance = |kind: &(&str, f64)| (kind.1 - kurtosis).abs();
        let (kind, _) = KINDS.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
        random.then(|| Self { kind, deviation: power.sqrt() })
    }
}

impl fmt::Display for Draw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "its weights are like independent {} draws of deviation {:.4}, with no structure in \
             rows or columns",
            self.kind, self.deviation
        )
    }
}

/// The squared cosine of each pair among some of `rows`.
fn squared_cosines(rows: &[Vec<f32>]) -> Vec<f64> {
    let with_square = |index: usize| (&rows[index], dot(&rows[index], &rows[index]));
    let rows: Vec<_> = spread_rows(rows.len(), PAIRED_ROWS).map(with_square).collect();
    let mut squares = Vec::new();
    for (index, (a, a_square)) in rows.iter().enumerate() {
        let with_a = |(b, b_square): &(&Vec<f32>, f64)| dot(a, b).powi(2) / (a_square * b_square);
        squares.extend(rows[..index].iter().map(with_a));
    }
    squares
}
