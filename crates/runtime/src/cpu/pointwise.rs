//! The operations that take one token at a time.

use std::f32::consts::FRAC_1_SQRT_2;

use bloomery_checkpoint::{Activation, Rope, Weight};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::decode;
use super::linear::dots;
use crate::{Matrix, Pass};

/// Less work than this is not worth handing to another thread.
const TASK: usize = 1 << 14;

struct SumOfSquares<'a>(&'a [f32]);

impl WithSimd for SumOfSquares<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        dots(simd, [self.0], [self.0])[0][0]
    }
}

/// Normalises each run of values as long as the gain, after taking off its mean if `centred`.
pub fn norm(arch: Arch, x: &Matrix, weight: &Weight, eps: f32, centred: bool) -> Matrix {
    let (mut y, gain) = (x.clone(), decode::all(weight));
    for run in y.values_mut().chunks_mut(gain.len()) {
        if centred {
            let mean = run.iter().sum::<f32>() / run.len() as f32;
            run.iter_mut().for_each(|x| *x -= mean);
        }
        let rms = (arch.dispatch(SumOfSquares(run)) / run.len() as f32 + eps).sqrt();
        run.iter_mut().zip(&gain).for_each(|(x, gain)| *x = *x / rms * gain);
    }
    y
}

pub fn rope(x: &Matrix, rope: &Rope, head_dim: usize, pass: Pass) -> Matrix {
    let frequencies = rope.frequencies(head_dim, pass.context(pass.start));
    let (mut y, amplitude) = (x.clone(), rope.amplitude as f32);
    for (token, row) in y.rows_mut().enumerate() {
        let position = (pass.start + token) as f32;
        let turns: Vec<_> =
            frequencies.iter().map(|frequency| (position * frequency).sin_cos()).collect();
        for head in row.chunks_mut(head_dim) {
            let (first, second) = head.split_at_mut(turns.len());
            for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(&turns) {
                (*a, *b) = (amplitude * (*a * cos - *b * sin), amplitude * (*a * sin + *b * cos));
            }
        }
    }
    y
}

/// Adds `addend`, repeated down the rows as often as it fits.
pub fn add_rows(mut y: Matrix, addend: &[f32]) -> Matrix {
    for chunk in y.values_mut().chunks_mut(addend.len()) {
        chunk.iter_mut().zip(addend).for_each(|(y, addend)| *y += addend);
    }
    y
}

pub fn gated(activation: Activation, gate: &Matrix, mut up: Matrix) -> Matrix {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let pairs = up.values_mut().par_iter_mut().zip(gate.values()).with_min_len(TASK);
    pairs.for_each(|(up, &x)| {
        *up *= x * match activation {
            Activation::Silu => sigmoid(x),
            Activation::Gelu => 0.5 * libm::erfcf(-x * FRAC_1_SQRT_2),
            // (1 + tanh u) / 2 is the sigmoid of 2u, and 1.595… is 2·√(2/π).
            Activation::GeluTanh => sigmoid(1.595_769_2 * x * (1.0 + 0.044715 * x * x)),
        };
    });
    up
}
