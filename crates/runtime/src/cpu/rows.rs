//! Products with float weights, read where they lie: row by row, in their stored type.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::FloatTypeExt;
use bytemuck::cast;

use super::simd::{LANES, Simd};
use super::tile::Outputs;

/// The rows that are read side by side. One stream gets only two thirds of a core's bandwidth.
const STREAMS: usize = 4;

/// Consecutive rows of a float matrix.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub dtype: FloatType,
    pub width: usize,
    pub data: &'a [u8],
}

impl<'a> Rows<'a> {
    pub fn of_f32(width: usize, values: &'a [f32]) -> Self {
        Self { dtype: FloatType::F32, width, data: bytemuck::cast_slice(values) }
    }

    /// Each row's dot product with `x`.
    #[inline(always)]
    pub fn dots<S: Simd>(self, s: S, x: &[f32], out: &mut [f32]) {
        // Each arm is compiled for its own type.
        match self.dtype {
            dtype @ FloatType::F32 => self.dots_of(s, dtype, x, out),
            dtype @ FloatType::F16 => self.dots_of(s, dtype, x, out),
            dtype @ FloatType::Bf16 => self.dots_of(s, dtype, x, out),
        }
    }

    #[inline(always)]
    fn dots_of<S: Simd>(self, s: S, dtype: FloatType, x: &[f32], out: &mut [f32]) {
        const RUN: usize = 2 * LANES;
        let size = if dtype == FloatType::F32 { 4 } else { 2 };
        let ((whole, tail), stride) = (x.as_chunks::<RUN>(), self.width * size);
        let apart = out.len().div_ceil(STREAMS);
        for first in 0..apart {
            // Where the rows run out, the last is read again.
            let places: [_; STREAMS] =
                std::array::from_fn(|n| (first + n * apart).min(out.len() - 1));
            let rows = places.map(|row| &self.data[row * stride..][..stride]);
            let mut sums = [[s.splat(0.0); 2]; STREAMS];
            for (at, x) in whole.iter().enumerate() {
                let x: [S::V; 2] = cast(*x);
                for (sums, row) in sums.iter_mut().zip(rows) {
                    let run = &row[at * RUN * size..][..RUN * size];
                    for line in 0..size / 2 {
                        s.read_ahead(&run[64 * line]);
                    }
                    for n in 0..2 {
                        sums[n] = s.fma(s.widen(dtype, run, n * LANES), x[n], sums[n]);
                    }
                }
            }
            for ((place, row), [a, b]) in places.into_iter().zip(rows).zip(sums) {
                out[place] = s.sum(s.add(a, b));
                if !tail.is_empty() {
                    let rest = &mut [0.0; RUN][..tail.len()];
                    dtype.decode(&row[stride - tail.len() * size..], rest);
                    out[place] += s.dot(rest, tail);
                }
            }
        }
    }

    /// Writes the columns from `start` on as the rows of `panel`. Outputs past the last row are
    /// left as they are.
    #[inline(always)]
    pub fn fill<S: Simd>(self, s: S, start: usize, panel: &mut [Outputs]) {
        match self.dtype {
            dtype @ FloatType::F32 => self.fill_of(s, dtype, start, panel),
            dtype @ FloatType::F16 => self.fill_of(s, dtype, start, panel),
            dtype @ FloatType::Bf16 => self.fill_of(s, dtype, start, panel),
        }
    }

    #[inline(always)]
    fn fill_of<S: Simd>(self, s: S, dtype: FloatType, start: usize, panel: &mut [Outputs]) {
        let size = if dtype == FloatType::F32 { 4 } else { 2 };
        // A square is one cache line of each of sixteen rows, and is transposed as words.
        let (stride, wide) = (self.width * size, 64 / size);
        for (line, rows) in self.data.chunks(LANES * stride).enumerate() {
            for (block, columns) in panel.chunks_mut(wide).enumerate() {
                let at = (start + block * wide) * size;
                if rows.len() < LANES * stride || columns.len() < wide {
                    for (lane, row) in rows.chunks(stride).enumerate() {
                        let values = &mut [0.0; 2 * LANES][..columns.len()];
                        dtype.decode(&row[at..][..values.len() * size], values);
                        columns.iter_mut().zip(values).for_each(|(to, x)| to[line].0[lane] = *x);
                    }
                    continue;
                }
                let mut square = [s.splat(0.0); LANES];
                for (words, row) in square.iter_mut().zip(rows.chunks_exact(stride)) {
                    *words = s.widen(FloatType::F32, &row[at..], 0);
                }
                for (to, words) in columns.chunks_exact_mut(wide / LANES).zip(s.transpose(square)) {
                    match dtype {
                        FloatType::F32 => to[0][line] = cast(words),
                        FloatType::Bf16 => {
                            to[0][line] = cast(s.shl(words, 16));
                            to[1][line] = cast(s.and(words, s.word(0xffff_0000)));
                        }
                        FloatType::F16 => {
                            to[0][line] = cast(s.widen_f16(&s.narrow(words)));
                            to[1][line] = cast(s.widen_f16(&s.narrow(s.shr(words, 16))));
                        }
                    }
                }
            }
        }
    }
}
