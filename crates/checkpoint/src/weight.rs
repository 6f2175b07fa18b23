//! The one weight type. Every format is a codec to and from it, so moving between two formats
//! moves codes and never passes through floats.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use rayon::prelude::*;

use crate::{FloatType, bits};

/// What one stored code means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// An unsigned integer of 2 to 8 bits, less its zero point.
    Int(u8),
    /// FP8 E4M3.
    Fp8,
}

impl Code {
    pub fn bits(self) -> u8 {
        match self {
            Self::Int(bits) => bits,
            Self::Fp8 => 8,
        }
    }

    /// The zero point of a symmetric integer code.
    pub fn midpoint(self) -> u8 {
        1 << (self.bits() - 1)
    }
}

/// Which weights share a scale. The last group or block may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Granularity {
    Tensor,
    Channel,
    Group(usize),
    Block(usize, usize),
}

/// How a matrix is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub code: Code,
    pub granularity: Granularity,
    pub scale_type: FloatType,
    /// Whether each scale has a zero point of its own.
    pub zero_point: bool,
    /// Whether a table assigns columns to groups (`g_idx`).
    pub group_index: bool,
}

impl Scheme {
    /// The rows and columns that share a scale, in a matrix of `shape`.
    pub fn block(&self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        match self.granularity {
            Granularity::Tensor => [rows, cols],
            Granularity::Channel => [1, cols],
            Granularity::Group(size) => [1, size],
            Granularity::Block(height, width) => [height, width],
        }
    }

    /// The shape of the scales, and of the zero points.
    pub fn grid(&self, shape: [usize; 2]) -> [usize; 2] {
        let [height, width] = self.block(shape);
        [shape[0].div_ceil(height), shape[1].div_ceil(width)]
    }

    /// The scheme of a selection of rows. One that cuts through blocks needs scales for each row.
    pub(crate) fn of_rows(self, ranges: &[Range<usize>]) -> Self {
        match self.granularity {
            Granularity::Block(height, width)
                if ranges.iter().any(|r| r.start % height != 0 || r.end % height != 0) =>
            {
                Self { granularity: Granularity::Group(width), ..self }
            }
            _ => self,
        }
    }
}

/// How a weight is stored, known without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Dense(FloatType),
    Quantized(Scheme),
}

impl Encoding {
    pub fn scheme(self) -> Option<Scheme> {
        match self {
            Self::Dense(_) => None,
            Self::Quantized(scheme) => Some(scheme),
        }
    }

    /// The type of the weights or, if they are quantized, of their scales.
    pub fn float_type(self) -> FloatType {
        match self {
            Self::Dense(dtype) => dtype,
            Self::Quantized(scheme) => scheme.scale_type,
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(scheme) = self.scheme() else { return self.float_type().fmt(f) };
        match scheme.code {
            Code::Int(bits) => write!(f, "int{bits}")?,
            Code::Fp8 => write!(f, "fp8")?,
        }
        if scheme.zero_point {
            write!(f, " asymmetric")?;
        }
        match scheme.granularity {
            Granularity::Tensor => write!(f, " per tensor")?,
            Granularity::Channel => write!(f, " per channel")?,
            Granularity::Group(size) => write!(f, " group {size}")?,
            Granularity::Block(height, width) => write!(f, " block {height}x{width}")?,
        }
        if scheme.group_index {
            write!(f, " with g_idx")?;
        }
        Ok(())
    }
}

/// A matrix `[out, in]`. A norm's gain or a bias is one row.
#[derive(Clone, Debug, PartialEq)]
pub enum Weight {
    Dense(Dense),
    Quantized(Quantized),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub shape: [usize; 2],
    pub dtype: FloatType,
    pub data: Bytes,
}

/// `W[o,i] = (code[o,i] − zero) · scale`, with the zero point and scale of that element's block.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantized {
    pub shape: [usize; 2],
    pub scheme: Scheme,
    /// Each row is a bit stream, padded to whole 32-bit words.
    pub(crate) codes: Bytes,
    /// Widened exactly from `scheme.scale_type`; shaped as `scheme.grid`.
    pub(crate) scales: Vec<f32>,
    pub(crate) zeros: Option<Vec<u8>>,
    pub(crate) g_idx: Option<Vec<u32>>,
}

impl Dense {
    /// Rounds `values` to `dtype`.
    pub fn from_f32(dtype: FloatType, shape: [usize; 2], values: &[f32]) -> Self {
        assert_eq!(values.len(), shape[0] * shape[1]);
        Self { shape, dtype, data: dtype.encode(values).into() }
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let stride = self.shape[1] * self.dtype.bytes();
        &self.data[row * stride..][..stride]
    }
}

impl Quantized {
    /// Builds a weight from one byte per code.
    ///
    /// # Panics
    /// If a part does not have the size that `scheme` gives it.
    pub fn new(
        shape: [usize; 2],
        scheme: Scheme,
        codes: &[u8],
        scales: Vec<f32>,
        zeros: Option<Vec<u8>>,
        g_idx: Option<Vec<u32>>,
    ) -> Self {
        let [bands, groups] = scheme.grid(shape);
        assert_eq!(codes.len(), shape[0] * shape[1]);
        assert_eq!(scales.len(), bands * groups);
        assert_eq!(zeros.as_ref().map(Vec::len), scheme.zero_point.then_some(scales.len()));
        assert_eq!(g_idx.as_ref().map(Vec::len), scheme.group_index.then_some(shape[1]));
        let codes = bits::pack_rows(codes, shape[1], scheme.code.bits()).into();
        Self { shape, scheme, codes, scales, zeros, g_idx }
    }

    /// One row's codes as a bit stream, lowest bit first, padded to whole 32-bit words.
    pub fn packed_row(&self, row: usize) -> &[u8] {
        let stride = bits::padded_bytes(self.shape[1], self.scheme.code.bits());
        &self.codes[row * stride..][..stride]
    }

    /// One row's codes, a byte each.
    pub fn row_codes(&self, row: usize, out: &mut [u8]) {
        bits::unpack(self.packed_row(row), self.scheme.code.bits(), out);
    }

    /// Every code, a byte each.
    pub fn codes(&self) -> Vec<u8> {
        bits::unpack_rows(&self.codes, self.shape[1], self.scheme.code.bits())
    }

    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// The scale of each group of one row.
    pub fn row_scales(&self, row: usize) -> &[f32] {
        &self.scales[self.grid_row(row)]
    }

    /// The zero point of each group of one row. `None` means [`Code::midpoint`] for integers.
    pub fn row_zeros(&self, row: usize) -> Option<&[u8]> {
        self.zeros.as_ref().map(|zeros| &zeros[self.grid_row(row)])
    }

    /// The group of each column. `None` means consecutive runs of [`Self::group_size`].
    pub fn g_idx(&self) -> Option<&[u32]> {
        self.g_idx.as_deref()
    }

    pub fn group_size(&self) -> usize {
        self.scheme.block(self.shape)[1]
    }

    /// The same weights under a scheme that differs only in its scale type or in spelling out
    /// symmetric zero points. Scales are rounded to the new type.
    pub fn restated(mut self, scheme: Scheme) -> Self {
        let Scheme { scale_type, zero_point, .. } = self.scheme;
        assert_eq!(Scheme { scale_type, zero_point, ..scheme }, self.scheme);
        assert!(scheme.zero_point || !zero_point, "zero points are never dropped");
        self.scales.iter_mut().for_each(|scale| *scale = scheme.scale_type.round(*scale));
        if scheme.zero_point && !zero_point {
            self.zeros = Some(vec![scheme.code.midpoint(); self.scales.len()]);
        }
        Self { scheme, ..self }
    }

    fn grid_row(&self, row: usize) -> Range<usize> {
        let groups = self.scheme.grid(self.shape)[1];
        let band = row / self.scheme.block(self.shape)[0];
        band * groups..(band + 1) * groups
    }

    /// Sets each element of `out` to `f(code, zero point, scale)`.
    fn map_row(&self, row: usize, out: &mut [f32], f: impl Fn(u8, u8, f32) -> f32) {
        let mut codes = vec![0; self.shape[1]];
        self.row_codes(row, &mut codes);
        let (scales, zeros) = (self.row_scales(row), self.row_zeros(row));
        let zero = |group: usize| zeros.map_or(self.scheme.code.midpoint(), |zeros| zeros[group]);
        if let Some(g_idx) = &self.g_idx {
            for ((x, &code), &group) in out.iter_mut().zip(&codes).zip(g_idx) {
                *x = f(code, zero(group as usize), scales[group as usize]);
            }
            return;
        }
        let size = self.group_size();
        for (group, (out, codes)) in out.chunks_mut(size).zip(codes.chunks(size)).enumerate() {
            let (zero, scale) = (zero(group), scales[group]);
            out.iter_mut().zip(codes).for_each(|(x, &code)| *x = f(code, zero, scale));
        }
    }

    /// The distance from each weight of one row to the next value that its code could take.
    pub fn row_steps(&self, row: usize, out: &mut [f32]) {
        match self.scheme.code {
            Code::Int(_) => self.map_row(row, out, |_, _, scale| scale.abs()),
            Code::Fp8 => self.map_row(row, out, |code, _, scale| e4m3_step(code) * scale.abs()),
        }
    }

    fn select_rows(&self, ranges: &[Range<usize>]) -> Self {
        let rows: Vec<usize> = ranges.iter().cloned().flatten().collect();
        let shape = [rows.len(), self.shape[1]];
        let scheme = self.scheme.of_rows(ranges);
        let bands = || rows.iter().step_by(scheme.block(shape)[0]).map(|&row| self.grid_row(row));
        Self {
            shape,
            scheme,
            codes: rows.iter().map(|&row| self.packed_row(row)).collect::<Vec<_>>().concat().into(),
            scales: bands().flatten().map(|at| self.scales[at]).collect(),
            zeros: self.zeros.as_ref().map(|zeros| bands().flatten().map(|at| zeros[at]).collect()),
            g_idx: self.g_idx.clone(),
        }
    }
}

impl Weight {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Dense(dense) => dense.shape,
            Self::Quantized(quantized) => quantized.shape,
        }
    }

    pub fn encoding(&self) -> Encoding {
        match self {
            Self::Dense(dense) => Encoding::Dense(dense.dtype),
            Self::Quantized(quantized) => Encoding::Quantized(quantized.scheme),
        }
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        match self {
            Self::Dense(_) => None,
            Self::Quantized(quantized) => Some(quantized),
        }
    }

    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        match self {
            Self::Dense(dense) => dense.dtype.decode(dense.row(row), out),
            Self::Quantized(weight) => match weight.scheme.code {
                Code::Int(_) => weight.map_row(row, out, |code, zero, scale| {
                    (i32::from(code) - i32::from(zero)) as f32 * scale
                }),
                Code::Fp8 => weight.map_row(row, out, |code, _, scale| e4m3_to_f32(code) * scale),
            },
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let [rows, cols] = self.shape();
        let mut values = vec![0.0; rows * cols];
        values.par_chunks_mut(cols).enumerate().for_each(|(row, out)| self.decode_row(row, out));
        values
    }

    /// `f(row, values)` of each decoded row, in parallel, without decoding the whole.
    pub fn map_rows<T: Send>(&self, f: impl Fn(usize, &[f32]) -> T + Sync) -> Vec<T> {
        let [rows, cols] = self.shape();
        let one = |values: &mut Vec<f32>, row| {
            self.decode_row(row, values);
            f(row, values)
        };
        (0..rows).into_par_iter().map_init(|| vec![0.0; cols], one).collect()
    }

    /// The given rows, in order. Codes move as they are.
    pub(crate) fn select_rows(&self, ranges: &[Range<usize>]) -> Self {
        match self {
            Self::Dense(dense) => {
                let rows: Vec<_> = ranges.iter().cloned().flatten().map(|r| dense.row(r)).collect();
                let shape = [rows.len(), dense.shape[1]];
                Self::Dense(Dense { shape, dtype: dense.dtype, data: rows.concat().into() })
            }
            Self::Quantized(quantized) => Self::Quantized(quantized.select_rows(ranges)),
        }
    }
}

/// Decodes FP8 E4M3: `s eeee mmm`, bias 7, no infinity, and NaN where all seven bits are set.
pub fn e4m3_to_f32(code: u8) -> f32 {
    let steps = (code & 7) + if code & 0x78 == 0 { 0 } else { 8 };
    let magnitude = if code & 0x7f == 0x7f { f32::NAN } else { f32::from(steps) * e4m3_step(code) };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// The value of the lowest mantissa bit, `2^(exponent − 7 − 3)`.
fn e4m3_step(code: u8) -> f32 {
    let exponent = u32::from(code >> 3 & 15).max(1);
    f32::from_bits((exponent + 127 - 10) << 23)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn random(rng: &mut fastrand::Rng, shape: [usize; 2], scheme: Scheme) -> Quantized {
        let [bands, groups] = scheme.grid(shape);
        let mut draw = |count| -> Vec<u8> {
            let codes = (0..count).map(|_| rng.u8(..) >> (8 - scheme.code.bits()));
            codes
                .map(|c| if scheme.code == Code::Fp8 && c & 0x7f == 0x7f { 0 } else { c })
                .collect()
        };
        let codes = draw(shape[0] * shape[1]);
        let zeros = scheme.zero_point.then(|| draw(bands * groups));
        let scales =
            (0..bands * groups).map(|_| scheme.scale_type.round(rng.f32() + 0.1)).collect();
        let index = || (0..shape[1]).map(|_| rng.u32(..groups as u32)).collect();
        Quantized::new(shape, scheme, &codes, scales, zeros, scheme.group_index.then(index))
    }

    #[test]
    fn e4m3_has_its_published_values() {
        let values = [0x01, 0x08, 0x38, 0x7e, 0xc4].map(e4m3_to_f32);
        assert_eq!(values, [2f32.powi(-9), 2f32.powi(-6), 1.0, 448.0, -3.0]);
        assert!(e4m3_to_f32(0xff).is_nan());
    }

    #[test]
    fn selected_rows_decode_as_they_did_in_place() {
        use Granularity::*;
        let rng = &mut fastrand::Rng::with_seed(2);
        for granularity in [Tensor, Channel, Group(4), Block(4, 4), Block(3, 5)] {
            let scheme = Scheme {
                code: Code::Int(3),
                granularity,
                scale_type: FloatType::F16,
                zero_point: true,
                group_index: granularity == Group(4),
            };
            let whole = Weight::Quantized(random(rng, [16, 11], scheme));
            let all = whole.to_f32();
            let part = whole.select_rows(&[8..12, 0..4]).to_f32();
            assert_eq!(part, [&all[88..132], &all[..44]].concat(), "{granularity:?}");
        }
    }
}
