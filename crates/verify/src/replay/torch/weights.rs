//! A checkpoint's tensors as Python takes them: decoded by bloomery's codecs, whole or by rows.

use std::ops::Range;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Code, Dense, Dtype, FloatTypeExt, Generic, Tensor, Weight};
use rayon::prelude::*;

use crate::Result;
use crate::replay::native::assumed;

/// The entry `name` as a matrix, whose rows are all of its axes but the last. `None` unless it holds
/// floats or codes.
pub fn matrix(model: &Generic, name: &str) -> Result<Option<Weight>> {
    if let Some(codes) = model.quantized(name)? {
        return Ok(Some(Weight::Quantized(codes)));
    }
    let Tensor { dtype, shape, data } = model.tensor(name)?;
    let (&columns, rows) = shape.split_last().unwrap_or((&1, &[]));
    let dense = |dtype| {
        Weight::Dense(Dense { shape: [rows.iter().product(), columns], dtype, data: data.clone() })
    };
    Ok(FloatType::of(dtype).filter(|_| !data.is_empty()).map(dense))
}

pub fn values(model: &Generic, name: &str, rows: Option<Range<usize>>) -> Result<Tensor> {
    let is_transposed = model.entry(name).is_some_and(|entry| entry.transposed);
    match (model.quantized(name)?.filter(|_| !is_transposed), rows) {
        (Some(codes), Some(rows)) => {
            let weight = Weight::Quantized(codes);
            Ok(by_rows(rows, weight.shape()[1], |row, out| weight.decode_row(row, out)))
        }
        (_, rows) => Ok(cut(model.tensor(name)?, rows)),
    }
}

/// The distance between the codes around each value: the checkpoint's own, or else those of the
/// `assumed` grid. Zero for what is not quantized.
pub fn steps(
    model: &Generic,
    name: &str,
    rows: Option<Range<usize>>,
    assumed: Option<Code>,
) -> Result<Tensor> {
    let (weight, entry) = (matrix(model, name)?, model.entry(name).expect("it was just read"));
    let weight = match (weight, assumed) {
        (Some(dense @ Weight::Dense(_)), Some(code)) => Some(assumed::grid(&dense, code)),
        (weight, _) => weight,
    };
    let Some(Weight::Quantized(codes)) = weight else {
        let zeros = vec![0; 4 * entry.shape.iter().product::<usize>()];
        return Ok(cut(Tensor::new(Dtype::F32, &entry.shape, zeros), rows));
    };
    let data =
        by_rows(0..codes.shape[0], codes.shape[1], |row, out| codes.row_steps(row, out)).data;
    let steps = Dense { shape: codes.shape, dtype: FloatType::F32, data };
    let steps = if entry.transposed { steps.each_transposed(entry.matrices()) } else { steps };
    Ok(cut(Tensor::new(Dtype::F32, &entry.shape, steps.data), rows))
}

fn by_rows(rows: Range<usize>, columns: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Tensor {
    let mut values = vec![0.0; rows.len() * columns];
    values.par_chunks_mut(columns).enumerate().for_each(|(n, out)| fill(rows.start + n, out));
    Tensor::from_f32(FloatType::F32, &[rows.len(), columns], &values)
}

fn cut(tensor: Tensor, rows: Option<Range<usize>>) -> Tensor {
    let (Some(rows), &[count, columns]) = (rows, &tensor.shape[..]) else { return tensor };
    let bytes = tensor.data.len() / count;
    Tensor::new(
        tensor.dtype,
        &[rows.len(), columns],
        tensor.data.slice(rows.start * bytes..rows.end * bytes),
    )
}
