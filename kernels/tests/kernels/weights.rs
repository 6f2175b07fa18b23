//! Seeded matrices of every encoding, with their values decoded by the formats' definitions.

use bloomery_kernels::{Codes, DType, Gpu, Groups, Layout, Matrix, Result, Row};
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
pub const AFFINE4: Codes = Codes::Affine { bits: 4 };
pub const NVFP4: Codes = Codes::Nvfp4;
/// In no order, and with both ends of the range.
pub const TABLE: Codes =
    Codes::Table([3, -128, 127, 0, -1, 90, -77, 12, 64, -64, 1, 33, -5, 101, -19, 8]);

pub struct Weights {
    pub matrix: Matrix,
    pub layout: Layout,
    /// `[rows][cols]`: the scaled code and the offset, which a kernel sums apart.
    pub values: Vec<Vec<[f64; 2]>>,
}

pub fn e4m3(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size =
        if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f64.powi(exponent - 7) };
    if code < 128 { size } else { -size }
}

pub fn e2m1(code: u8) -> f64 {
    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code < 8 { size } else { -size }
}

impl Weights {
    pub fn new(gpu: &Gpu, rng: &mut Rng, kind: Kind, shape: [usize; 2]) -> Self {
        Self::with(gpu, rng, kind, shape, Ok)
    }

    /// `adjust` changes the layout, and not `values`.
    pub fn with(
        gpu: &Gpu,
        rng: &mut Rng,
        kind: Kind,
        [rows, cols]: [usize; 2],
        adjust: impl FnOnce(Layout) -> Result<Layout>,
    ) -> Self {
        let (codes, mut index): (_, Vec<u32>) = match kind {
            Kind::Dense(dtype) => {
                let values: Vec<_> = (0..rows).map(|_| random(rng, dtype, cols, 0.3)).collect();
                let layout = Layout::dense(rows, cols, dtype).and_then(adjust).unwrap();
                let matrix = Matrix::upload(gpu, layout.clone(), |r, row| {
                    row.values.copy_from_slice(&values[r])
                });
                let values =
                    values.iter().map(|row| row.iter().map(|&x| [x.into(), 0.0]).collect());
                return Self { matrix: matrix.unwrap(), layout, values: values.collect() };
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
        let layout = Layout::quantized(rows, cols, codes, groups).and_then(adjust).unwrap();
        let count = *index.iter().max().unwrap() as usize + 1;
        let rows: Vec<_> = (0..rows).map(|_| random_row(rng, codes, cols, count)).collect();
        let matrix = Matrix::upload(gpu, layout.clone(), |r, row| {
            let from = &rows[r];
            row.codes.copy_from_slice(&from.codes);
            row.scales.iter_mut().zip(&from.scales).for_each(|(to, from)| *to = *from);
            row.offsets.iter_mut().zip(&from.offsets).for_each(|(to, from)| *to = *from);
            row.zeros.iter_mut().zip(&from.zeros).for_each(|(to, from)| *to = *from);
            row.e4m3_scales.iter_mut().zip(&from.e4m3_scales).for_each(|(to, from)| *to = *from);
            row.global_scale = from.global_scale;
        });
        let values = rows.iter().map(|row| decode(row, codes, &index)).collect();
        Self { matrix: matrix.unwrap(), layout, values }
    }

    /// The terms of one row's product with `x`.
    pub fn terms(
        &self,
        row: usize,
        x: impl IntoIterator<Item = impl Into<f64>>,
    ) -> impl Iterator<Item = f64> {
        self.values[row].iter().zip(x).flat_map(|(parts, x)| {
            let x = x.into();
            parts.map(|part| part * x)
        })
    }
}

/// Codes and zero points cover their whole range, and each row has its own global scale.
fn random_row(rng: &mut Rng, encoding: Codes, cols: usize, groups: usize) -> Row {
    let top = match encoding {
        Codes::Int { bits } | Codes::Affine { bits } => u8::MAX >> (8 - bits),
        Codes::Fp8 => 255,
        Codes::Nvfp4 | Codes::Table(_) => 15,
    };
    let largest = if encoding == TABLE { 128.0 } else { f32::from(top) };
    let is_nan = |code: &u8| encoding == Codes::Fp8 && code & 0x7f == 0x7f;
    let codes = std::iter::repeat_with(|| rng.u8(..=top)).filter(|code| !is_nan(code));
    Row {
        values: Vec::new(),
        codes: codes.take(cols).collect(),
        scales: random(rng, DType::F32, groups, 1.0 / largest),
        zeros: (0..groups).map(|_| rng.u8(..=top)).collect(),
        offsets: random(rng, DType::F32, groups, 0.5),
        e4m3_scales: (0..groups).map(|_| rng.u8(..=0x7e)).collect(),
        global_scale: 0.0007 * rng.f32(),
    }
}

fn decode(row: &Row, encoding: Codes, index: &[u32]) -> Vec<[f64; 2]> {
    let weight = |(&code, &group): (&u8, &u32)| {
        let (group, scale) = (group as usize, f64::from(row.scales[group as usize]));
        match encoding {
            Codes::Int { .. } => [(f64::from(code) - f64::from(row.zeros[group])) * scale, 0.0],
            Codes::Affine { .. } => [f64::from(code) * scale, row.offsets[group].into()],
            Codes::Table(table) => [f64::from(table[usize::from(code)]) * scale, 0.0],
            Codes::Fp8 => [e4m3(code) * scale, 0.0],
            Codes::Nvfp4 => {
                [e2m1(code) * e4m3(row.e4m3_scales[group]) * f64::from(row.global_scale), 0.0]
            }
        }
    };
    row.codes.iter().zip(index).map(weight).collect()
}
