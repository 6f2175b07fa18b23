//! The reference backend: each operation of the plain graph, written to be checked by eye. It is
//! plain f32 and shares no kernel with the backends that it judges.

use bloomery_checkpoint::{Activation, Rope, Weight};
use rayon::prelude::*;

use crate::{Attention, Epilogue, Matrix, Op, Operands, Pass, Stage};

/// Weight rows decoded at a time, so that no whole matrix is ever widened.
const PANEL: usize = 128;
/// Queries scored at a time, so that no tokens × tokens matrix is ever held.
const QUERIES: usize = 64;

/// Computes one stage. A cache stage passes its new rows through; attention takes whole caches.
///
/// # Panics
/// On a stage that only a fusion creates.
pub fn eval(stage: &Stage, operands: &Operands, inputs: &[&Matrix], pass: Pass) -> Matrix {
    match &stage.op {
        Op::Embed { .. } => embed(&operands.weights[0], pass.ids),
        Op::RmsNorm { eps, .. } => rms_norm(inputs[0], &operands.weights[0].to_f32(), *eps),
        Op::Linear { modules, epilogues } => {
            assert!(modules.len() == 1 && epilogues.iter().all(|&e| e == Epilogue::Bias));
            let weight = &operands.weights[0];
            let mut y = product(inputs[0], stage.width, |row, out| weight.decode_row(row, out));
            for row in y.rows_mut() {
                row.iter_mut().zip(&operands.bias).for_each(|(y, bias)| *y += bias);
            }
            y
        }
        Op::Rope { rope, head_dim } => rotate(inputs[0], rope, *head_dim, pass),
        Op::Attention(shape) => attend(shape, inputs, pass, |_, score| score),
        Op::Gated(activation) => {
            inputs[0].zip(inputs[1], |gate, up| activate(*activation, gate) * up)
        }
        Op::Add => inputs[0].zip(inputs[1], |a, b| a + b),
        Op::Cache | Op::Copy => inputs[0].clone(),
        Op::Bias { .. } | Op::Slice { .. } => panic!("the reference runs only the plain graph"),
    }
}

fn embed(table: &Weight, ids: &[u32]) -> Matrix {
    let mut y = Matrix::zeros(ids.len(), table.shape()[1]);
    y.rows_mut().zip(ids).for_each(|(row, &id)| table.decode_row(id as usize, row));
    y
}

fn rms_norm(x: &Matrix, gain: &[f32], eps: f32) -> Matrix {
    let mut y = x.clone();
    for row in y.rows_mut() {
        let mean_square = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64;
        let scale = (mean_square + f64::from(eps)).sqrt().recip() as f32;
        row.iter_mut().zip(gain).for_each(|(x, gain)| *x = *x * scale * gain);
    }
    y
}

/// `x · Wᵀ`, where `fill(o, row)` writes row `o` of the `outputs` rows of `W`.
pub fn product(x: &Matrix, outputs: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
    let panel = |first: usize| {
        let mut w = Matrix::zeros(PANEL.min(outputs - first), x.width());
        w.rows_mut().enumerate().for_each(|(row, out)| fill(first + row, out));
        matmul(x, &w, true)
    };
    side_by_side(&(0..outputs).into_par_iter().step_by(PANEL).map(panel).collect::<Vec<_>>())
}

fn rotate(x: &Matrix, rope: &Rope, head_dim: usize, pass: Pass) -> Matrix {
    let mut y = x.clone();
    for (position, row) in (pass.start..).zip(y.rows_mut()) {
        for (j, frequency) in
            rope.frequencies(head_dim, pass.context(position)).into_iter().enumerate()
        {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            for head in row.chunks_mut(head_dim) {
                let (a, b) = (head[j], head[j + head_dim / 2]);
                head[j] = a * cos - b * sin;
                head[j + head_dim / 2] = b * cos + a * sin;
            }
        }
    }
    y
}

/// Attention over `inputs`: q, the keys and the values. Each score passes through
/// `on_score([head, query position, key position], score)` on its way to the softmax.
pub fn attend(
    shape: &Attention,
    inputs: &[&Matrix],
    pass: Pass,
    on_score: impl Fn([usize; 3], f32) -> f32 + Sync,
) -> Matrix {
    let Attention { heads, kv_heads, head_dim: d, scale, window } = *shape;
    let one_head = |head: usize| {
        let kv_head = head / (heads / kv_heads);
        let q = inputs[0].slice(head * d, d);
        let [k, v] = [1, 2].map(|input| inputs[input].slice(kv_head * d, d));
        let mut y = Matrix::zeros(0, d);
        for queries in q.values().chunks(QUERIES * d) {
            let mut weights = matmul(&Matrix::new(d, queries.to_vec()), &k, true);
            for (position, row) in (pass.start + y.tokens()..).zip(weights.rows_mut()) {
                let seen = (position + 1).saturating_sub(window.unwrap_or(usize::MAX))..=position;
                for (key, score) in row.iter_mut().enumerate() {
                    let admitted = seen.contains(&key);
                    *score = if admitted {
                        on_score([head, position, key], *score * scale)
                    } else {
                        0.0
                    };
                }
                softmax(&mut row[seen]);
            }
            y.append(&matmul(&weights, &v, false));
        }
        y
    };
    side_by_side(&(0..heads).into_par_iter().map(one_head).collect::<Vec<_>>())
}

fn softmax(scores: &mut [f32]) {
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - top).exp());
    let total = scores.iter().map(|&weight| f64::from(weight)).sum::<f64>() as f32;
    scores.iter_mut().for_each(|weight| *weight /= total);
}

fn activate(activation: Activation, x: f32) -> f32 {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};
    let x = f64::from(x);
    (match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => 0.5 * x * (1.0 + libm::erf(x / SQRT_2)),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    }) as f32
}

fn side_by_side(parts: &[Matrix]) -> Matrix {
    let rows =
        (0..parts[0].tokens()).flat_map(|token| parts.iter().map(move |part| part.row(token)));
    Matrix::new(parts.iter().map(Matrix::width).sum(), rows.collect::<Vec<_>>().concat())
}

/// `a · b`, or `a · bᵀ`.
fn matmul(a: &Matrix, b: &Matrix, transposed: bool) -> Matrix {
    let (m, k, stride) = (a.tokens(), a.width(), b.width() as isize);
    let (b_rows, n, row_stride, column_stride) = match transposed {
        true => (b.width(), b.tokens(), 1, stride),
        false => (b.tokens(), b.width(), stride, 1),
    };
    assert_eq!(b_rows, k);
    let mut c = Matrix::zeros(m, n);
    let (dst, lhs, rhs) = (c.values_mut().as_mut_ptr(), a.values().as_ptr(), b.values().as_ptr());
    // SAFETY: `a` holds m × k values and `c` m × n, both row-major, and `b` holds the k × n values
    // that its strides address. `c` is a fresh allocation, so it aliases neither.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            dst, 1, n as isize, false,
            lhs, 1, k as isize,
            rhs, column_stride, row_stride,
            0.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    };
    c
}
