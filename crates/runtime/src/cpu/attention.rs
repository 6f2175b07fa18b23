//! Attention. It holds the scores of six queries at a time, never a tokens × tokens matrix.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::pointwise::exp;
use super::rows::Rows;
use super::simd::{Isa, LANES, Simd, with_simd};
use super::tile::{self, DEPTH, Inputs, OUTPUTS, Outputs, TOKENS};
use crate::{Attention, Matrix};

/// `inputs` are q, whose first token is at `start`, and the key and value caches. `sinks` has a score
/// for each head, or none.
pub fn attend(
    isa: Isa,
    shape: &Attention,
    sinks: &[f32],
    inputs: &[&Matrix],
    start: usize,
) -> Matrix {
    let &[q, keys, values] = inputs else { panic!("attention has three inputs") };
    let Attention { heads, head_dim: d, value_dim, .. } = *shape;
    let sharing = heads / shape.kv_heads;
    let queries = |q, position, head| {
        let sink = sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY);
        Queries { shape, q, position, head, sink }
    };
    let mut y = Matrix::zeros(q.tokens(), heads * value_dim);
    if q.tokens() < TOKENS {
        y.values_mut().par_chunks_mut(value_dim).enumerate().for_each(|(index, out)| {
            let query = queries(q.row(index / heads), start + index / heads, index % heads);
            with_simd!(isa, |s| query.attend_alone(s, [keys, values], query.head / sharing, out));
        });
        return y;
    }
    let pack =
        |head| Head::new(isa, &keys.slice(head * d, d), &values.slice(head * value_dim, value_dim));
    let packed: Vec<_> = (0..shape.kv_heads).into_par_iter().map(pack).collect();
    let outputs = y.values_mut().par_chunks_mut(TOKENS * heads * value_dim);
    let runs = q.values().par_chunks(TOKENS * q.width()).zip(outputs);
    runs.enumerate().for_each_init(Vec::new, |scores, (index, (q, out))| {
        for head in 0..heads {
            let queries = queries(q, start + index * TOKENS, head);
            with_simd!(isa, |s| queries.attend(s, &packed[head / sharing], scores, out));
        }
    });
    y
}

/// Turns scores into the numerators of their softmax, and returns its denominator, in which `sink` counts too.
#[inline(always)]
fn exponentiate(scores: &mut [f32], scale: f32, sink: f32) -> f32 {
    let (mut tops, mut totals) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    for run in scores.chunks(LANES) {
        for (top, &score) in tops.iter_mut().zip(run) {
            *top = if score * scale > *top { score * scale } else { *top };
        }
    }
    let top = tops.into_iter().fold(sink, f32::max);
    let (runs, rest) = scores.as_chunks_mut::<LANES>();
    let mut last = [f32::NEG_INFINITY; LANES];
    last[..rest.len()].copy_from_slice(rest);
    for run in runs.iter_mut().chain([&mut last]) {
        for (total, score) in totals.iter_mut().zip(run) {
            *score = exp(*score * scale - top);
            *total += *score;
        }
    }
    rest.copy_from_slice(&last[..rest.len()]);
    totals.iter().sum::<f32>() + exp(sink - top)
}

/// One KV head, as panels.
struct Head {
    /// `[keys / OUTPUTS, head_dim]`.
    keys: Vec<Outputs>,
    /// `[value_dim / OUTPUTS, keys]`.
    values: Vec<Outputs>,
    count: usize,
}

impl Head {
    fn new(isa: Isa, k: &Matrix, v: &Matrix) -> Self {
        let (count, d) = (k.tokens(), k.width());
        let mut keys = vec![Outputs::zeroed(); count.div_ceil(OUTPUTS) * d];
        for (panel, rows) in keys.chunks_mut(d).zip(k.values().chunks(OUTPUTS * d)) {
            with_simd!(isa, |s| Rows::of_f32(d, rows).fill(s, 0, panel));
        }
        let mut values = vec![Outputs::zeroed(); v.width().div_ceil(OUTPUTS) * count];
        for (key, row) in v.rows().enumerate() {
            for (block, part) in row.chunks(OUTPUTS).enumerate() {
                cast_slice_mut(&mut values[block * count + key])[..part.len()]
                    .copy_from_slice(part);
            }
        }
        Self { keys, values, count }
    }
}

/// One head of up to [`TOKENS`] consecutive tokens.
struct Queries<'a> {
    shape: &'a Attention,
    /// The tokens' whole rows.
    q: &'a [f32],
    position: usize,
    head: usize,
    sink: f32,
}

impl Queries<'_> {
    /// One query, on the caches as they lie.
    #[inline(always)]
    fn attend_alone<S: Simd>(
        &self,
        s: S,
        [keys, values]: [&Matrix; 2],
        kv_head: usize,
        out: &mut [f32],
    ) {
        let (d, seen) = (self.shape.head_dim, self.shape.keys(self.position));
        let (q, mut scores) = (&self.q[self.head * d..][..d], vec![0.0; seen.len()]);
        for (score, key) in scores.iter_mut().zip(seen.clone()) {
            *score = s.dot(q, &keys.row(key)[kv_head * d..][..d]);
        }
        let (total, column) = (self.weigh(&mut scores, self.position), kv_head * out.len());
        for (weight, key) in scores.iter().zip(seen) {
            out.iter_mut().zip(&values.row(key)[column..]).for_each(|(sum, v)| *sum += weight * v);
        }
        out.iter_mut().for_each(|sum| *sum /= total);
    }

    /// [`exponentiate`] for the dot products of the query at `position`.
    #[inline(always)]
    fn weigh(&self, scores: &mut [f32], position: usize) -> f32 {
        let scale = self.shape.scale_at(position);
        let Some(cap) = self.shape.soft_cap else { return exponentiate(scores, scale, self.sink) };
        scores.iter_mut().for_each(|score| *score = (*score * scale / cap).tanh());
        exponentiate(scores, cap, self.sink)
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, s: S, head: &Head, scores: &mut Vec<f32>, out: &mut [f32]) {
        let Self { shape, q, position, .. } = *self;
        let (d, width, column) =
            (shape.head_dim, shape.heads * shape.head_dim, self.head * shape.head_dim);
        let first = shape.keys(position).start / OUTPUTS * OUTPUTS;
        let end = shape.keys(position + q.len() / width - 1).end;
        let (stride, mut x) = ((end - first).next_multiple_of(OUTPUTS), Inputs::zeroed());
        scores.clear();
        scores.resize(TOKENS * stride, 0.0);
        for start in (0..d).step_by(DEPTH) {
            tile::gather(&mut x, q.chunks(width).map(|row| &row[column + start..column + d]));
            for key in (first..end).step_by(OUTPUTS) {
                let mut sums = Zeroable::zeroed();
                tile::accumulate(s, &x, &head.keys[key / OUTPUTS * d..][start..d], &mut sums);
                for (row, sums) in scores.chunks_mut(stride).zip(&sums) {
                    let pairs = row[key - first..].iter_mut().zip(cast_slice::<_, f32>(sums));
                    pairs.for_each(|(score, sum)| *score += sum);
                }
            }
        }
        let mut totals = [1.0; TOKENS];
        for (token, row) in scores.chunks_mut(stride).take(q.len() / width).enumerate() {
            let seen = shape.keys(position + token);
            row[..seen.start - first].fill(0.0);
            row[seen.end - first..].fill(0.0);
            totals[token] =
                self.weigh(&mut row[seen.start - first..seen.end - first], position + token);
        }
        let (d, width, column) =
            (shape.value_dim, shape.heads * shape.value_dim, self.head * shape.value_dim);
        for (block, values) in head.values.chunks(head.count).enumerate() {
            let mut sums = Zeroable::zeroed();
            for key in (first..end).step_by(DEPTH) {
                tile::gather(&mut x, scores.chunks(stride).map(|row| &row[key - first..]));
                tile::accumulate(s, &x, &values[key..end], &mut sums);
            }
            for ((row, sums), total) in out.chunks_mut(width).zip(&sums).zip(totals) {
                let own = row[column + block * OUTPUTS..column + d].iter_mut();
                own.zip(cast_slice::<_, f32>(sums)).for_each(|(y, sum)| *y = sum / total);
            }
        }
    }
}
