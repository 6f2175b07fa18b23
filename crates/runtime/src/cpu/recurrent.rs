//! The short convolution and the delta rule.

use rayon::prelude::*;

use super::simd::{Isa, LANES, Simd, with_simd};
use crate::{DeltaRule, Matrix};

/// The columns of a head's state that one walk over its rows takes, in vectors. Their two sums and
/// their update fill the registers of AVX2.
const VECTORS: usize = 2;

/// `taps` is `[size, channels]`. `state` has the inputs of the `size − 1` tokens before `x`.
pub fn convolve(isa: Isa, x: &Matrix, taps: &[f32], state: &mut Matrix) -> Matrix {
    let (width, kept) = (x.width(), state.tokens());
    let input = |at: usize| if at < kept { state.row(at) } else { x.row(at - kept) };
    let mut y = Matrix::zeros(x.tokens(), width);
    y.values_mut().par_chunks_mut(width).enumerate().for_each(|(token, y)| {
        with_simd!(isa, |_s| for (at, taps) in (token..).zip(taps.chunks(width)) {
            for ((y, x), tap) in y.iter_mut().zip(input(at)).zip(taps) {
                *y += x * tap;
            }
        })
    });
    *state =
        Matrix::new(width, (x.tokens()..x.tokens() + kept).map(input).collect::<Vec<_>>().concat());
    y
}

/// One token's work on one head.
struct Update<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    /// With `k` as it is given, the state gains `k ⊗ (of_value · v − of_known · Sᵀk)`.
    of_value: f32,
    of_known: f32,
    /// Multiplies `Sᵀq`.
    scale: f32,
}

/// Each row of `state` is one value head's matrix `[key_dim, value_dim]`.
pub fn delta_rule(
    isa: Isa,
    shape: &DeltaRule,
    parameters: &[Vec<f32>],
    inputs: &[&Matrix],
    state: &mut Matrix,
) -> Matrix {
    let (&[qkv, b, a], [a_log, dt_bias]) = (inputs, parameters) else {
        panic!("the delta rule has three inputs and two parameters");
    };
    let DeltaRule { key_dim, value_dim, value_heads, .. } = *shape;
    let mut y = Matrix::zeros(qkv.tokens(), value_heads * value_dim);
    let mut outputs: Vec<_> = (0..value_heads).map(|_| Vec::with_capacity(qkv.tokens())).collect();
    for (at, out) in y.values_mut().chunks_mut(value_dim).enumerate() {
        outputs[at % value_heads].push(out);
    }
    let heads = state.values_mut().par_chunks_mut(key_dim * value_dim).zip(outputs).enumerate();
    heads.for_each(|(head, (state, outputs))| {
        let rate = a_log[head].exp();
        with_simd!(isa, |s| for (token, out) in outputs.into_iter().enumerate() {
            let (row, [q, k, v]) = (qkv.row(token), shape.starts(head));
            let (q, k, v) = (&row[q..][..key_dim], &row[k..][..key_dim], &row[v..][..value_dim]);
            let time = a.row(token)[head] + dt_bias[head];
            let decay = (-rate * (time.max(0.0) + (-time.abs()).exp().ln_1p())).exp();
            let beta = 1.0 / (1.0 + (-b.row(token)[head]).exp());
            let square = s.dot(k, k) + DeltaRule::EPS;
            let scale = ((s.dot(q, q) + DeltaRule::EPS) * key_dim as f32).sqrt().recip();
            let (of_value, of_known) = (beta / square.sqrt(), beta * decay / square);
            Update { q, k, v, decay, of_value, of_known, scale }.apply(s, state, out);
        })
    });
    y
}

impl Update<'_> {
    /// The columns of the state do not meet, so each run of them is read, and then written while it
    /// is still in the first cache.
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, state: &mut [f32], out: &mut [f32]) {
        const RUN: usize = VECTORS * LANES;
        let Self { q, k, v, decay, of_value, of_known, scale } = *self;
        let width = v.len();
        for start in (0..width / RUN * RUN).step_by(RUN) {
            let mut known = [s.splat(0.0); VECTORS];
            for (row, &k) in state.chunks_exact(width).zip(k) {
                let row = load::<S>(&row[start..]);
                for at in 0..VECTORS {
                    known[at] = s.fma(row[at], s.splat(k), known[at]);
                }
            }
            let (mut delta, mut sums) = (load::<S>(&v[start..]), [s.splat(0.0); VECTORS]);
            for at in 0..VECTORS {
                delta[at] =
                    s.fma(known[at], s.splat(-of_known), s.mul(delta[at], s.splat(of_value)));
            }
            for ((stored, &k), &q) in state.chunks_exact_mut(width).zip(k).zip(q) {
                let mut row = load::<S>(&stored[start..]);
                for at in 0..VECTORS {
                    row[at] = s.fma(delta[at], s.splat(k), s.mul(row[at], s.splat(decay)));
                    sums[at] = s.fma(row[at], s.splat(q), sums[at]);
                }
                stored[start..][..RUN].copy_from_slice(bytemuck::cast_slice(&row));
            }
            out[start..][..RUN].copy_from_slice(bytemuck::cast_slice(&sums));
        }
        for column in width / RUN * RUN..width {
            let known: f32 = state[column..].iter().step_by(width).zip(k).map(|(x, k)| x * k).sum();
            let delta = of_value * v[column] - of_known * known;
            for ((x, k), q) in state[column..].iter_mut().step_by(width).zip(k).zip(q) {
                *x = *x * decay + k * delta;
                out[column] += *x * q;
            }
        }
        out.iter_mut().for_each(|y| *y *= scale);
    }
}

#[inline(always)]
fn load<S: Simd>(values: &[f32]) -> [S::V; VECTORS] {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..VECTORS * LANES]))
}
