//! Matrix products. Each task widens a panel of weight rows and takes it over every token.

use bloomery_checkpoint::Weight;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::decode;
use crate::Matrix;

/// Four rows by three tokens keeps twelve sums, and their operands, in sixteen registers.
const ROWS: usize = 4;
const TOKENS: usize = 3;
/// The weight rows of one task.
const PANEL: usize = 64;

/// `x · Wᵀ`, with `weights` stacked along the output.
pub fn product(arch: Arch, x: &Matrix, weights: &[Weight]) -> Matrix {
    let tokens = x.tokens();
    let outputs = weights.iter().map(|weight| weight.shape()[0]).sum();
    let mut by_output = vec![0.0; outputs * tokens];
    let mut rest = &mut by_output[..];
    let mut panels = Vec::new();
    for weight in weights {
        let own = rest.split_off_mut(..weight.shape()[0] * tokens).expect("sized above");
        let chunks = own.chunks_mut(PANEL * tokens).enumerate();
        panels.extend(chunks.map(|(index, out)| (weight, index * PANEL, out)));
    }
    panels.into_par_iter().for_each_init(Vec::new, |scratch, (weight, first, out)| {
        arch.dispatch(Panel { x, weight, first, out, scratch });
    });

    let mut y = Matrix::zeros(tokens, outputs);
    for (token, row) in y.rows_mut().enumerate() {
        row.iter_mut()
            .zip(by_output[token..].iter().step_by(tokens))
            .for_each(|(y, &sum)| *y = sum);
    }
    y
}

struct Panel<'a> {
    x: &'a Matrix,
    weight: &'a Weight,
    first: usize,
    /// `[rows, tokens]`.
    out: &'a mut [f32],
    scratch: &'a mut Vec<f32>,
}

impl WithSimd for Panel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { x, weight, first, out, scratch } = self;
        let (tokens, width) = (x.tokens(), x.width());
        // With few tokens each weight is used at once, so widen no more than stays in L1.
        let band = if tokens <= TOKENS { ROWS } else { PANEL };
        scratch.resize(band * width, 0.0);
        for (index, out) in out.chunks_mut(band * tokens).enumerate() {
            for (row, widened) in scratch.chunks_mut(width).take(out.len() / tokens).enumerate() {
                decode::row(weight, first + index * band + row, widened);
            }
            let whole = tokens - tokens % TOKENS;
            for token in (0..whole).step_by(TOKENS) {
                tiles::<S, TOKENS>(simd, scratch, x, token, out);
            }
            for token in whole..tokens {
                tiles::<S, 1>(simd, scratch, x, token, out);
            }
        }
    }
}

/// Takes `N` tokens over the widened rows. Sums for rows past the end of `out` are dropped.
#[inline(always)]
fn tiles<S: Simd, const N: usize>(
    simd: S,
    widened: &[f32],
    x: &Matrix,
    token: usize,
    out: &mut [f32],
) {
    let (tokens, width) = (x.tokens(), x.width());
    let xs = std::array::from_fn(|n| x.row(token + n));
    for (w, out) in widened.chunks(ROWS * width).zip(out.chunks_mut(ROWS * tokens)) {
        let sums = dots::<S, ROWS, N>(simd, std::array::from_fn(|r| &w[r * width..][..width]), xs);
        for (out, sums) in out.chunks_mut(tokens).zip(sums) {
            out[token..token + N].copy_from_slice(&sums);
        }
    }
}

/// The dot product of each of `a` with each of `b`.
#[inline(always)]
pub fn dots<S: Simd, const M: usize, const N: usize>(
    simd: S,
    a: [&[f32]; M],
    b: [&[f32]; N],
) -> [[f32; N]; M] {
    let count = S::as_simd_f32s(a[0]).0.len();
    let wide_a: [_; M] = std::array::from_fn(|m| &S::as_simd_f32s(a[m]).0[..count]);
    let wide_b: [_; N] = std::array::from_fn(|n| &S::as_simd_f32s(b[n]).0[..count]);
    let mut sums = [[simd.splat_f32s(0.0); N]; M];
    for at in 0..count {
        for m in 0..M {
            for n in 0..N {
                sums[m][n] = simd.mul_add_e_f32s(wide_a[m][at], wide_b[n][at], sums[m][n]);
            }
        }
    }
    let mut out = [[0.0; N]; M];
    for m in 0..M {
        for n in 0..N {
            out[m][n] = simd.reduce_sum_f32s(sums[m][n]);
            for (a, b) in S::as_simd_f32s(a[m]).1.iter().zip(S::as_simd_f32s(b[n]).1) {
                out[m][n] += a * b;
            }
        }
    }
    out
}
