//! Seeded matrices of every encoding, with their values decoded by the formats' definitions.

use bloomery_kernels::{Codes, DType, Gpu, Groups, Layout, Matrix};
use fastrand::Rng;

use crate::support::random;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Dense(DType),
    Grouped(Codes, usize),
    /// With a group index: this many uneven groups, scattered over the columns.
    Scattered(Codes, usize),
    /// With a group index: groups of this size, in shuffled columns.
    Shuffled(Codes, usize),
}

pub const INT4: Codes = Codes::Int { bits: 4 };
pub const INT8: Codes = Codes::Int { bits: 8 };
pub const NVFP4: Codes = Codes::Nvfp4 { global_scale: 0.0007 };

pub struct Weights {
    pub matrix: Matrix,
    pub scratch_cols: Option<usize>,
    /// `[rows][cols]`.
    pub values: Vec<Vec<f64>>,
}

fn e4m3(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size =
        if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f64.powi(exponent - 7) };
    if code < 128 { size } else { -size }
}

fn e2m1(code: u8) -> f64 {
    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code < 8 { size } else { -size }
}

impl Weights {
    pub fn new(gpu: &Gpu, rng: &mut Rng, kind: Kind, shape: [usize; 2], paired: bool) -> Self {
        let [rows, cols] = shape;
        let pair = |layout: Layout| if paired { layout.paired().unwrap() } else { layout };
        let (encoding, mut index): (_, Vec<u32>) = match kind {
            Kind::Dense(dtype) => {
                let values: Vec<_> = (0..rows).map(|_| random(rng, dtype, cols, 0.3)).collect();
                let layout = pair(Layout::dense(rows, cols, dtype).unwrap());
                let matrix =
                    Matrix::upload(gpu, layout, |r, row| row.values.copy_from_slice(&values[r]));
                let values = values.iter().map(|row| row.iter().map(|&x| x.into()).collect());
                return Self {
                    matrix: matrix.unwrap(),
                    scratch_cols: None,
                    values: values.collect(),
                };
            }
            Kind::Grouped(codes, size) | Kind::Shuffled(codes, size) => {
                (codes, (0..cols).map(|column| (column / size) as u32).collect())
            }
            Kind::Scattered(codes, count) => {
                (codes, (0..cols).map(|_| rng.u32(..count as u32)).collect())
            }
        };
        let groups = match kind {
            Kind::Grouped(_, size) => Groups::Size(size),
            _ => {
                rng.shuffle(&mut index);
                Groups::Index(&index)
            }
        };
        let layout = pair(Layout::quantized(rows, cols, encoding, groups).unwrap());
        let count = *index.iter().max().unwrap() as usize + 1;
        let rows: Vec<_> = (0..rows).map(|_| Quantized::new(rng, encoding, cols, count)).collect();
        let scratch_cols = layout.scratch_cols();
        let matrix = Matrix::upload(gpu, layout, |r, row| {
            let from = &rows[r];
            row.codes.copy_from_slice(&from.codes);
            match encoding {
                Codes::Nvfp4 { .. } => row.e4m3_scales.copy_from_slice(&from.bytes),
                Codes::Fp8 => row.scales.copy_from_slice(&from.scales),
                Codes::Int { .. } => {
                    row.scales.copy_from_slice(&from.scales);
                    row.zeros.copy_from_slice(&from.bytes);
                }
            }
        });
        let values = rows.iter().map(|row| row.decode(encoding, &index)).collect();
        Self { matrix: matrix.unwrap(), scratch_cols, values }
    }
}

/// One row. Codes and zero points cover their whole range.
struct Quantized {
    codes: Vec<u8>,
    scales: Vec<f32>,
    bytes: Vec<u8>,
}

impl Quantized {
    fn new(rng: &mut Rng, encoding: Codes, cols: usize, groups: usize) -> Self {
        let (top_code, top_byte) = match encoding {
            Codes::Int { bits } => (u8::MAX >> (8 - bits), u8::MAX >> (8 - bits)),
            Codes::Fp8 => (255, 0),
            Codes::Nvfp4 { .. } => (15, 0x7e),
        };
        let is_nan = |code: &u8| encoding == Codes::Fp8 && code & 0x7f == 0x7f;
        let codes = std::iter::repeat_with(|| rng.u8(..=top_code)).filter(|code| !is_nan(code));
        Self {
            codes: codes.take(cols).collect(),
            scales: random(rng, DType::F32, groups, 1.0 / f32::from(top_code)),
            bytes: (0..groups).map(|_| rng.u8(..=top_byte)).collect(),
        }
    }

    fn decode(&self, encoding: Codes, index: &[u32]) -> Vec<f64> {
        let weight = |(&code, &group): (&u8, &u32)| {
            let (scale, byte) =
                (f64::from(self.scales[group as usize]), self.bytes[group as usize]);
            match encoding {
                Codes::Int { .. } => (f64::from(code) - f64::from(byte)) * scale,
                Codes::Fp8 => e4m3(code) * scale,
                Codes::Nvfp4 { global_scale } => e2m1(code) * e4m3(byte) * f64::from(global_scale),
            }
        };
        self.codes.iter().zip(index).map(weight).collect()
    }
}
