//! Moves, scales and sums the columns and rows of a stage's output.

use bloomery_checkpoint::internal::Logits;
use bloomery_runtime::internal::Matrix;

/// Column `n` of the result is column `order[n]` of `x`.
pub fn gather(x: &Matrix, order: &[usize]) -> Matrix {
    Matrix::new(order.len(), x.rows().flat_map(|row| order.iter().map(|&from| row[from])).collect())
}

pub fn gather_rows(x: &Matrix, rows: &[usize]) -> Matrix {
    Matrix::new(x.width(), rows.iter().flat_map(|&row| x.row(row)).copied().collect())
}

/// `x` with each value replaced by `f(token, column, value)`.
pub fn edit(mut x: Matrix, f: impl Fn(usize, usize, f32) -> f32) -> Matrix {
    for (token, row) in x.rows_mut().enumerate() {
        row.iter_mut().enumerate().for_each(|(column, x)| *x = f(token, column, *x));
    }
    x
}

pub fn scale(x: &Matrix, factors: &[f32]) -> Matrix {
    edit(x.clone(), |_, column, x| x * factors[column])
}

/// The order that turns adjacent pairs, in each run of `run` columns, into two halves.
pub fn deinterleave(width: usize, run: usize) -> Vec<usize> {
    let within = |n: usize| if n < run / 2 { 2 * n } else { 2 * (n - run / 2) + 1 };
    (0..width).map(|column| column / run * run + within(column % run)).collect()
}

/// The order that undoes the permutation `order`.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    inverse
}

/// The order of columns that puts runs of `run` of them in the given order.
pub fn by_runs(order: &[usize], run: usize) -> Vec<usize> {
    order.iter().flat_map(|&from| from * run..(from + 1) * run).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn squared_distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a - b).powi(2)).sum()
}

/// For each token, the weight that makes it count like any other: one over its squared norm.
pub fn token_weights(x: &Matrix) -> Vec<f64> {
    x.rows()
        .map(|row| dot(row, row))
        .map(|norm| if norm > 0.0 { norm.recip() } else { 0.0 })
        .collect()
}

/// The sum of each column of `x`, with the token weights of `like`.
pub fn weighted_sums(like: &Matrix, x: &Matrix) -> Vec<f64> {
    let mut sums = vec![0.0; x.width()];
    for (row, weight) in x.rows().zip(token_weights(like)) {
        sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += weight * f64::from(x));
    }
    sums
}

/// The logarithm of the sum of the exponentials.
pub fn log_sum_exp(row: &[f32]) -> f64 {
    let top = f64::from(row.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    top + row.iter().map(|&x| (f64::from(x) - top).exp()).sum::<f64>().ln()
}

/// The model's logits, from its head's output.
pub fn finish_logits(mut x: Matrix, logits: Logits) -> Matrix {
    if logits != Logits::UNCHANGED {
        x.values_mut().iter_mut().for_each(|x| *x = logits.finish(*x));
    }
    x
}

pub fn log_softmax(mut logits: Matrix) -> Matrix {
    for row in logits.rows_mut() {
        let total = log_sum_exp(row);
        row.iter_mut().for_each(|x| *x = (f64::from(*x) - total) as f32);
    }
    logits
}

/// The middle value, or the upper of the middle two.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

pub fn is_constant(x: &Matrix) -> bool {
    x.values().windows(2).all(|pair| pair[0] == pair[1])
}
