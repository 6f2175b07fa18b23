//! Attention, one task for each query head, with an online softmax.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::linear::dots;
use crate::{Attention, Matrix};

/// `inputs` are q, whose first token is at `start`, and the key and value caches.
pub fn attend(arch: Arch, shape: &Attention, inputs: &[&Matrix], start: usize) -> Matrix {
    let d = shape.head_dim;
    let mut y = Matrix::zeros(inputs[0].tokens(), inputs[0].width());
    let queries = inputs[0].values().par_chunks(d).zip(y.values_mut().par_chunks_mut(d));
    queries.enumerate().for_each(|(index, (q, out))| {
        let position = start + index / shape.heads;
        let column = index % shape.heads * shape.kv_heads / shape.heads * d;
        arch.dispatch(Query {
            shape,
            q,
            keys: inputs[1],
            values: inputs[2],
            position,
            column,
            out,
        });
    });
    y
}

struct Query<'a> {
    shape: &'a Attention,
    q: &'a [f32],
    keys: &'a Matrix,
    values: &'a Matrix,
    position: usize,
    /// Where the query's KV head starts in a cache row.
    column: usize,
    out: &'a mut [f32],
}

impl WithSimd for Query<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { shape, q, keys, values, position, column, out } = self;
        let (mut top, mut total) = (f32::NEG_INFINITY, 0.0);
        for key in shape.keys(position) {
            let [[score]] = dots(simd, [q], [&keys.row(key)[column..][..q.len()]]);
            let score = score * shape.scale;
            if score > top {
                let shrink = (top - score).exp();
                out.iter_mut().for_each(|sum| *sum *= shrink);
                (top, total) = (score, total * shrink);
            }
            let weight = (score - top).exp();
            total += weight;
            out.iter_mut().zip(&values.row(key)[column..]).for_each(|(sum, v)| *sum += weight * v);
        }
        out.iter_mut().for_each(|sum| *sum /= total);
    }
}
