//! The operations that carry a state of fixed size from token to token.

use bloomery_checkpoint::internal::Activation;
use rayon::prelude::*;

use super::{activate, side_by_side};
use crate::{DeltaRule, Matrix, Operands};

/// `kernel` is `[channels, size]`, and its last tap meets the token itself. `state` has the inputs
/// of the `size − 1` tokens before `x`.
pub fn convolve(x: &Matrix, kernel: &[f32], state: &mut Matrix) -> Matrix {
    let size = kernel.len() / x.width();
    state.append(x);
    let mut y = Matrix::zeros(x.tokens(), x.width());
    for (token, row) in y.rows_mut().enumerate() {
        for (channel, (y, taps)) in row.iter_mut().zip(kernel.chunks(size)).enumerate() {
            *y = (token..).zip(taps).map(|(at, tap)| tap * state.row(at)[channel]).sum();
        }
    }
    *state = state.piece(x.tokens()..state.tokens());
    y
}

/// Each row of `state` is one value head's matrix `[key_dim, value_dim]`.
pub fn delta_rule(
    shape: &DeltaRule,
    operands: &Operands,
    inputs: &[&Matrix],
    state: &mut Matrix,
) -> Matrix {
    let (&[qkv, b, a], [a_log, dt_bias]) = (inputs, &operands.parameters[..]) else {
        panic!("the delta rule has three inputs and two parameters");
    };
    let DeltaRule { key_dim, value_dim, .. } = *shape;
    let one_head = |(head, s): (usize, &mut [f32])| {
        let mut y = Matrix::zeros(0, value_dim);
        for (token, row) in qkv.rows().enumerate() {
            let [q, k, v] = shape.starts(head).map(|start| &row[start..]);
            let [q, k] = [q, k].map(|x| unit(&x[..key_dim]));
            let decay = (-a_log[head].exp() * softplus(a.row(token)[head] + dt_bias[head])).exp();
            let beta = activate(Activation::Sigmoid, b.row(token)[head]);

            s.iter_mut().for_each(|s| *s *= decay);
            let known = read(s, &k);
            for (s, k) in s.chunks_mut(value_dim).zip(&k) {
                (0..value_dim).for_each(|j| s[j] += k * beta * (v[j] - known[j]));
            }
            y.append(&Matrix::new(value_dim, read(s, &q)).map(|y| y / (key_dim as f32).sqrt()));
        }
        y
    };
    let heads = state.values_mut().par_chunks_mut(key_dim * value_dim).enumerate();
    side_by_side(&heads.map(one_head).collect::<Vec<_>>())
}

/// `Sᵀx`.
fn read(s: &[f32], x: &[f32]) -> Vec<f32> {
    let mut y = vec![0.0; s.len() / x.len()];
    for (row, x) in s.chunks(y.len()).zip(x) {
        y.iter_mut().zip(row).for_each(|(y, s)| *y += s * x);
    }
    y
}

fn unit(x: &[f32]) -> Vec<f32> {
    let length = (x.iter().map(|x| x * x).sum::<f32>() + DeltaRule::EPS).sqrt();
    x.iter().map(|x| x / length).collect()
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
