//! Signs of damage that one weight shows by itself. Each gives its evidence in words.

mod clamp;
mod initialised;
mod shift;

pub(crate) use clamp::Clamp;
pub(crate) use initialised::{Draw, looks_initialised};
pub(crate) use shift::Shift;

use bloomery_checkpoint::internal::Quantized;

/// At most `limit` of `count` rows, evenly spread.
fn spread_rows(count: usize, limit: usize) -> impl ExactSizeIterator<Item = usize> {
    let taken = count.min(limit);
    (0..taken).map(move |index| index * count / taken)
}

/// The group of each column.
fn groups_of(weight: &Quantized) -> Vec<usize> {
    (0..weight.shape[1]).map(|column| weight.group_of(column)).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / (values.len() - 1).max(1) as f64
}

#[cfg(test)]
mod tests;
