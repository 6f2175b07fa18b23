//! The float types of activations and dense weights.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    BF16,
}

impl DType {
    /// Bytes to a value.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Rounds `values` to this type, as bytes.
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        let mut halves = vec![0u16; values.len()];
        match self {
            Self::F32 => return bytemuck::cast_slice(values).to_vec(),
            _ => self.narrow(values, &mut halves),
        }
        bytemuck::cast_slice(&halves).to_vec()
    }

    /// Rounds `values` to the bits of this 16-bit type.
    pub(crate) fn narrow(self, values: &[f32], bits: &mut [u16]) {
        match self {
            Self::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(values),
            Self::BF16 => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(values),
            Self::F32 => unreachable!("f32 is not a 16-bit type"),
        }
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytemuck::pod_collect_to_vec(bytes),
            Self::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
            Self::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(bytes).to_f32_vec(),
        }
    }
}
