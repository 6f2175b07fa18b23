//! The tensor layouts of compressed-tensors.
//!
//! ```text
//! pack-quantized   weight_packed     I32 [out, ⌈in·b/32⌉]  bit stream of code + 2^(b−1)
//!                  weight_shape      I64 [2]
//!                  weight_zero_point I32 [⌈out·b/32⌉, groups]  bit stream along the output
//! int-quantized    weight            I8 [out, in]; weight_zero_point I8, shaped as the scales
//! float-quantized  weight            F8_E4M3 [out, in]
//! all              weight_scale; weight_g_idx I32 [in] with `actorder: group`
//! ```

use super::{Activations, Codec, floats};
use crate::bits::{pack_rows, padded_bytes, transpose, unpack_rows};
use crate::container::Spec;
use crate::tensor::aligned;
use crate::{Code, Dtype, Granularity, Quantized, Scheme, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Packed,
    Int,
    Float,
}

impl Layout {
    /// The library's own choice: integers are packed unless activations are quantized too.
    pub fn choose(scheme: Scheme, activations: &Activations) -> Self {
        match scheme.code {
            Code::Fp8 => Self::Float,
            Code::Int(_) if activations.input.is_some() => Self::Int,
            _ => Self::Packed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Packed => "pack-quantized",
            Self::Int => "int-quantized",
            Self::Float => "float-quantized",
        }
    }

    pub fn codec(self) -> &'static dyn Codec {
        match self {
            Self::Packed => &Self::Packed,
            Self::Int => &Self::Int,
            Self::Float => &Self::Float,
        }
    }

    /// Only zero points that come one to a row are packed.
    fn packs_zeros(self, scheme: Scheme) -> bool {
        self == Self::Packed
            && matches!(scheme.granularity, Granularity::Channel | Granularity::Group(_))
    }
}

impl Codec for Layout {
    fn specs(&self, scheme: Scheme, shape: [usize; 2]) -> Vec<Spec> {
        let grid = scheme.grid(shape);
        let words = |count| padded_bytes(count, scheme.code.bits()) / 4;
        let scales: &[usize] = if scheme.granularity == Granularity::Tensor { &[1] } else { &grid };
        let mut specs = match self {
            Self::Packed => vec![
                Spec::new("weight_packed", Dtype::I32, &[shape[0], words(shape[1])]),
                Spec::new("weight_shape", Dtype::I64, &[2]),
            ],
            Self::Int => vec![Spec::new("weight", Dtype::I8, &shape)],
            Self::Float => vec![Spec::new("weight", Dtype::F8_E4M3, &shape)],
        };
        specs.push(Spec::new("weight_scale", scheme.scale_type.dtype(), scales));
        if scheme.zero_point && self.packs_zeros(scheme) {
            specs.push(Spec::new("weight_zero_point", Dtype::I32, &[words(grid[0]), grid[1]]));
        } else if scheme.zero_point {
            specs.push(Spec::new("weight_zero_point", Dtype::I8, scales));
        }
        if scheme.group_index {
            specs.push(Spec::new("weight_g_idx", Dtype::I32, &[shape[1]]));
        }
        specs
    }

    fn decode(
        &self,
        scheme: Scheme,
        shape: [usize; 2],
        tensors: Vec<Tensor>,
    ) -> Result<Quantized, String> {
        let mut tensors = tensors.into_iter();
        let mut next = || tensors.next().expect("one tensor for each spec");
        let (bits, [bands, groups]) = (scheme.code.bits(), scheme.grid(shape));
        let stored = next().data;
        let codes = match self {
            Self::Packed if next().to_i64() == Some(shape.map(|n| n as i64).into()) => stored,
            Self::Packed => return Err(format!("has a `weight_shape` other than {shape:?}")),
            Self::Int => pack_rows(&to_unsigned(&stored, scheme.code)?, shape[1], bits).into(),
            Self::Float if shape[1].is_multiple_of(4) => stored,
            Self::Float => pack_rows(&stored, shape[1], bits).into(),
        };
        let scales = floats(&next());
        let zeros = match scheme.zero_point.then(&mut next) {
            Some(zeros) if self.packs_zeros(scheme) => {
                let by_group = transpose(&aligned::<u32>(&zeros.data), groups);
                Some(transpose(&unpack_rows(bytemuck::cast_slice(&by_group), bands, bits), bands))
            }
            Some(zeros) => Some(to_unsigned(&zeros.data, scheme.code)?),
            None => None,
        };
        let g_idx = scheme.group_index.then(|| aligned::<u32>(&next().data).into_owned());
        if let Some(&group) = g_idx.iter().flatten().find(|&&group| group as usize >= groups) {
            return Err(format!(
                "has group {} in its `weight_g_idx`, but {groups} groups",
                group as i32
            ));
        }
        Ok(Quantized { zeros, g_idx, ..Quantized::from_packed(shape, scheme, codes, scales) })
    }

    fn encode(&self, weight: &Quantized) -> Vec<Tensor> {
        let Quantized { scheme, shape, .. } = *weight;
        let (bits, [bands, groups]) = (scheme.code.bits(), scheme.grid(shape));
        let mut parts = match self {
            Self::Packed => {
                vec![weight.codes.clone(), Tensor::from_i64(&shape.map(|n| n as i64)).data]
            }
            Self::Int => vec![to_signed(&weight.codes(), scheme.code).into()],
            Self::Float => vec![weight.codes().into()],
        };
        parts.push(scheme.scale_type.encode(&weight.scales).into());
        parts.extend(weight.zeros.as_ref().map(|zeros| {
            if !self.packs_zeros(scheme) {
                return to_signed(zeros, scheme.code).into();
            }
            let by_group = pack_rows(&transpose(zeros, groups), bands, bits);
            let words = transpose(&aligned::<u32>(&by_group), padded_bytes(bands, bits) / 4);
            bytemuck::cast_slice::<_, u8>(&words).to_vec().into()
        }));
        parts.extend(
            weight.g_idx().map(|g_idx| bytemuck::cast_slice::<_, u8>(g_idx).to_vec().into()),
        );
        let specs = self.specs(scheme, shape).into_iter();
        specs.zip(parts).map(|(spec, data)| Tensor::new(spec.dtype, &spec.shape, data)).collect()
    }
}

fn to_unsigned(signed: &[u8], code: Code) -> Result<Vec<u8>, String> {
    let unsigned: Vec<u8> =
        signed.iter().map(|value| value.wrapping_add(code.midpoint())).collect();
    if unsigned.iter().any(|&value| u16::from(value) >> code.bits() != 0) {
        return Err(format!("has values that do not fit its {} bits", code.bits()));
    }
    Ok(unsigned)
}

fn to_signed(unsigned: &[u8], code: Code) -> Vec<u8> {
    unsigned.iter().map(|value| value.wrapping_sub(code.midpoint())).collect()
}
