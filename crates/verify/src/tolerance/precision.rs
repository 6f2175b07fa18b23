//! Which float type some values really passed through. Widening to f32 leaves the low bits zero,
//! so it still shows.

use std::collections::HashSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Dtype, FloatTypeExt};

/// f32 engines differ by their order of summation and their `exp`, not by one rounding. Over the
/// widest real layers that comes to some tens of units in the last place, so f32 counts as this.
const F32_ROUNDOFF: f32 = 1.0 / 131_072.0;

/// Zeros, ones and other constants fit every type, and so say nothing.
const TELLING_VALUES: usize = 12;

/// The largest relative error of one healthy operation in `dtype`.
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
    let telling =
        values.iter().any(|x| distinct.insert(x.to_bits()) && distinct.len() >= TELLING_VALUES);
    [FloatType::Bf16, FloatType::F16]
        .into_iter()
        .find(|dtype| telling && fits(dtype))
        .unwrap_or(stored)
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
