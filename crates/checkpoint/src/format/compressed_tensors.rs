//! The tensor layouts of compressed-tensors.
//!
//! ```text
//! pack-quantized   weight_packed     I32 [out, ⌈in·b/32⌉]  bit stream of code + 2^(b−1)
//!                  weight_shape      I64 [2]
//!                  weight_zero_point I32 [⌈out·b/32⌉, groups]  bit stream along the output
//! int-quantized    weight            I8 [out, in]; weight_zero_point I8, shaped as the scales
//! float-quantized  weight            F8_E4M3 [out, in]
//! nvfp4-, mxfp4-pack-quantized  see floats.rs
//! all              weight_scale; weight_g_idx I32 [in] with `actorder: group`
//! ```

use bytes::Bytes;

use super::floats::Fp4;
use super::{Activations, Codec, floats, read_g_idx, tensors_of};
use crate::container::Spec;
use crate::weight::bits::{pack_rows, padded_bytes, transpose, transpose_words, unpack_rows};
use crate::{Code, Dtype, FloatTypeExt, Granularity, Quantized, Scaling, Scheme, Tensor};

pub(super) static FP4: Fp4 =
    Fp4 { codes: "weight_packed", global_scale: ("weight_global_scale", &[1]) };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Packed,
    /// `pack-quantized` up to 0.12: ⌊32/b⌋ values in each word.
    Unstraddled,
    Int,
    Float,
}

/// The name of the format that holds `scheme`, and its codec. As in the library, integers are
/// packed unless activations are quantized too.
pub fn choose(scheme: Scheme, activations: &Activations) -> (&'static str, &'static dyn Codec) {
    match (scheme.code, scheme.scaling) {
        (Code::Fp4, Scaling::PowerOfTwo) => ("mxfp4-pack-quantized", &FP4),
        (Code::Fp4, _) => ("nvfp4-pack-quantized", &FP4),
        (Code::Fp8, _) => ("float-quantized", &Layout::Float),
        _ if activations.input.is_some() => ("int-quantized", &Layout::Int),
        _ => ("pack-quantized", &Layout::Packed),
    }
}

impl Layout {
    /// The words that a row of `count` values takes.
    pub fn words(self, count: usize, bits: u8) -> usize {
        match self {
            Self::Unstraddled => count.div_ceil(usize::from(32 / bits)),
            _ => padded_bytes(count, bits) / 4,
        }
    }

    /// Turns stored rows of `count` values into bit streams.
    fn to_streams(self, stored: Bytes, count: usize, bits: u8) -> Bytes {
        if self != Self::Unstraddled {
            return stored;
        }
        let per_word = usize::from(32 / bits);
        let padded = unpack_rows(&stored, per_word, bits);
        let rows = padded.chunks(count.next_multiple_of(per_word));
        rows.flat_map(|row| pack_rows(&row[..count], count, bits)).collect()
    }

    fn to_stored(self, streams: Bytes, count: usize, bits: u8) -> Bytes {
        if self != Self::Unstraddled {
            return streams;
        }
        let values = unpack_rows(&streams, count, bits);
        let words = values.chunks(count).flat_map(|row| row.chunks(usize::from(32 / bits)));
        words.flat_map(|word| pack_rows(word, word.len(), bits)).collect()
    }

    /// Only zero points that come one to a row are packed.
    fn packs_zeros(self, scheme: Scheme) -> bool {
        matches!(self, Self::Packed | Self::Unstraddled)
            && matches!(scheme.granularity, Granularity::Channel | Granularity::Group(_))
    }
}

impl Codec for Layout {
    fn specs(&self, scheme: Scheme, shape: [usize; 2]) -> Vec<Spec> {
        let grid = scheme.grid(shape);
        let words = |count| self.words(count, scheme.code.bits());
        let scales: &[usize] = if scheme.granularity == Granularity::Tensor { &[1] } else { &grid };
        let mut specs = match self {
            Self::Packed | Self::Unstraddled => vec![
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
            Self::Packed | Self::Unstraddled => {
                if next().to_i64() != Some(shape.map(|n| n as i64).into()) {
                    return Err(format!("has a `weight_shape` other than {shape:?}"));
                }
                self.to_streams(stored, shape[1], bits)
            }
            Self::Int => pack_rows(&to_unsigned(&stored, scheme.code)?, shape[1], bits).into(),
            Self::Float if shape[1].is_multiple_of(4) => stored,
            Self::Float => pack_rows(&stored, shape[1], bits).into(),
        };
        let scales = floats(&next());
        let zeros = match scheme.zero_point.then(&mut next) {
            Some(zeros) if self.packs_zeros(scheme) => {
                let by_group =
                    self.to_streams(transpose_words(&zeros.data, groups).into(), bands, bits);
                Some(transpose(&unpack_rows(&by_group, bands, bits), bands))
            }
            Some(zeros) => Some(to_unsigned(&zeros.data, scheme.code)?),
            None => None,
        };
        let g_idx = scheme.group_index.then(|| read_g_idx(&next(), groups)).transpose()?;
        Ok(Quantized { zeros, g_idx, ..Quantized::from_packed(shape, scheme, codes, scales) })
    }

    fn encode(&self, weight: &Quantized) -> Vec<Tensor> {
        let Quantized { scheme, shape, .. } = *weight;
        let (bits, [bands, groups]) = (scheme.code.bits(), scheme.grid(shape));
        let mut parts = match self {
            Self::Packed | Self::Unstraddled => {
                let codes = self.to_stored(weight.codes.clone(), shape[1], bits);
                vec![codes, Tensor::from_i64(&shape.map(|n| n as i64)).data]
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
            let by_group = self.to_stored(by_group.into(), bands, bits);
            transpose_words(&by_group, self.words(bands, bits)).into()
        }));
        parts.extend(
            weight.g_idx().map(|g_idx| bytemuck::cast_slice::<_, u8>(g_idx).to_vec().into()),
        );
        tensors_of(self.specs(scheme, shape), parts)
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
