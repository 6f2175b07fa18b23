//! Which float type some values really passed through. Widening to f32 leaves the low bits zero,
//! so it still shows.

use std::collections::HashSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Dtype, FloatTypeExt, Weight};

use super::thresholds::{F32_ROUNDOFF, MIN_DISTINCT_VALUES};

/// The number of values sampled to find the float type that a weight was really rounded to.
const SAMPLE: usize = 1 << 14;

/// The largest relative error of one correct operation in `dtype`.
pub fn roundoff(dtype: FloatType) -> f32 {
    dtype.unit_roundoff().max(F32_ROUNDOFF)
}

/// Half the spacing of `dtype`'s subnormals, where that is large enough to matter.
pub fn underflow(dtype: FloatType) -> f32 {
    if dtype == FloatType::F16 { 2f32.powi(-25) } else { 0.0 }
}

/// The unit roundoff of an 8-bit float type, and 0 for the others.
pub fn narrow_roundoff(dtype: Dtype) -> f32 {
    match dtype {
        Dtype::F8_E4M3 => 1.0 / 16.0,
        Dtype::F8_E5M2 => 1.0 / 8.0,
        _ => 0.0,
    }
}

pub fn coarser(a: FloatType, b: FloatType) -> FloatType {
    if b.unit_roundoff() > a.unit_roundoff() { b } else { a }
}

/// The coarsest type that holds all of `values`, which are stored as `stored`.
pub fn of_values(values: &[f32], stored: FloatType) -> FloatType {
    let fits = |dtype: &FloatType| values.iter().all(|&x| x.is_nan() || dtype.round(x) == x);
    let mut distinct = HashSet::new();
    let varied = values
        .iter()
        .any(|x| distinct.insert(x.to_bits()) && distinct.len() >= MIN_DISTINCT_VALUES);
    [FloatType::Bf16, FloatType::F16]
        .into_iter()
        .find(|dtype| varied && fits(dtype))
        .unwrap_or(stored)
}

/// The type that a weight's values were last rounded to.
pub fn of_weight(weight: &Weight) -> FloatType {
    match weight {
        Weight::Dense(dense) => {
            let [rows, cols] = dense.shape;
            let mut sample = vec![0.0; rows.min(SAMPLE.div_ceil(cols)) * cols];
            sample.chunks_mut(cols).enumerate().for_each(|(row, out)| weight.decode_row(row, out));
            of_values(&sample, dense.dtype)
        }
        // A code times its scale is exact in f32.
        Weight::Quantized(_) => FloatType::F32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widened_values_show_their_type_and_constants_do_not() {
        let values: Vec<f32> = (1..100).map(|n| (n as f32).sqrt()).collect();
        for dtype in [FloatType::F32, FloatType::F16, FloatType::Bf16] {
            let rounded: Vec<_> = values.iter().map(|&x| dtype.round(x)).collect();
            assert_eq!(of_values(&rounded, FloatType::F32), dtype);
        }
        assert_eq!(of_values(&[0.0; 100], FloatType::F32), FloatType::F32);
    }
}
