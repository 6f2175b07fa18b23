//! The operations that take one token at a time.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use bloomery_checkpoint::internal::{Activation, ClampedSwiglu, Rope};
use rayon::prelude::*;

use super::simd::{Isa, Simd, with_simd};
use crate::{Matrix, Pass};

/// Less work than this is not worth handing to another thread.
const TASK: usize = 1 << 14;

/// `eˣ` to within two roundings, in a form that vectorizes. Subnormal results are zero.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts. The first has so few bits that its product is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let clamped = x.clamp(-87.0, 89.0);
    let shifted = clamped * LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = clamped - n * LN_2[0] - n * LN_2[1];
    let factorials = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series = factorials.iter().fold(1.0 / 5040.0, |sum, factorial| sum * r + 1.0 / factorial);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Normalises each run of values as long as the gain, after taking off its mean if `centred`.
pub fn norm(isa: Isa, x: &Matrix, gain: &[f32], eps: f32, centred: bool) -> Matrix {
    let mut y = x.clone();
    y.values_mut().par_chunks_mut(TASK.next_multiple_of(gain.len())).for_each(|runs| {
        with_simd!(isa, |s| for run in runs.chunks_mut(gain.len()) {
            if centred {
                let mean = run.iter().sum::<f32>() / run.len() as f32;
                run.iter_mut().for_each(|x| *x -= mean);
            }
            let rms = (s.dot(run, run) / run.len() as f32 + eps).sqrt();
            run.iter_mut().zip(gain).for_each(|(x, gain)| *x = *x / rms * gain);
        })
    });
    y
}

pub fn rope(x: &Matrix, rope: &Rope, head_dim: usize, pass: Pass) -> Matrix {
    let frequencies = rope.frequencies(head_dim, pass.context(pass.start));
    let (mut y, amplitude) = (x.clone(), rope.amplitude as f32);
    y.values_mut().par_chunks_mut(x.width()).enumerate().for_each(|(token, row)| {
        let position = (pass.start + token) as f32;
        let turns: Vec<_> =
            frequencies.iter().map(|frequency| (position * frequency).sin_cos()).collect();
        for head in row.chunks_mut(head_dim) {
            let (first, second) = head.split_at_mut(turns.len());
            for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(&turns) {
                (*a, *b) = (amplitude * (*a * cos - *b * sin), amplitude * (*a * sin + *b * cos));
            }
        }
    });
    y
}

/// Adds `addend`, repeated down the rows as often as it fits.
pub fn add_rows(mut y: Matrix, addend: &[f32]) -> Matrix {
    for chunk in y.values_mut().chunks_mut(addend.len()) {
        chunk.iter_mut().zip(addend).for_each(|(y, addend)| *y += addend);
    }
    y
}

pub fn gated(isa: Isa, activation: Activation, gate: &Matrix, mut up: Matrix) -> Matrix {
    let runs = up.values_mut().par_chunks_mut(TASK).zip(gate.values().par_chunks(TASK));
    runs.for_each(|(up, gate)| {
        with_simd!(isa, |_s| for (up, &x) in up.iter_mut().zip(gate) {
            *up *= match activation {
                Activation::Silu => x / (1.0 + exp(-x)),
                Activation::Sigmoid => 1.0 / (1.0 + exp(-x)),
                Activation::Gelu => x * 0.5 * libm::erfcf(-x * FRAC_1_SQRT_2),
                // (1 + tanh u) / 2 is the sigmoid of 2u, and 1.595… is 2·√(2/π).
                Activation::GeluTanh => {
                    x / (1.0 + exp(-1.595_769_2 * x * (1.0 + 0.044715 * x * x)))
                }
            }
        })
    });
    up
}

pub fn clamped_swiglu(isa: Isa, settings: ClampedSwiglu, gate: &Matrix, mut up: Matrix) -> Matrix {
    let ClampedSwiglu { alpha, limit } = settings;
    let runs = up.values_mut().par_chunks_mut(TASK).zip(gate.values().par_chunks(TASK));
    runs.for_each(|(up, gate)| {
        with_simd!(isa, |_s| for (up, &x) in up.iter_mut().zip(gate) {
            let x = if x > limit { limit } else { x };
            *up = (up.clamp(-limit, limit) + 1.0) * x / (1.0 + exp(-alpha * x));
        })
    });
    up
}
