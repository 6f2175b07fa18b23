//! Attention. It holds the scores of six queries at a time, never a tokens × tokens matrix.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::pointwise::exp;
use super::rows::Rows;
use super::simd::{Isa, LANES, Simd, with_simd};
use super::tile::{self, DEPTH, Inputs, OUTPUTS, Outputs, TOKENS};
use crate::{Attention, Matrix};

/// `inputs` are q, whose first token is at `start`, and the key and value caches.
pub fn attend(isa: Isa, shape: &Attention, inputs: &[&Matrix], start: usize) -> Matrix {
    let &[q, keys, values] = inputs else { panic!("attention has three inputs") };
    let (d, sharing) = (shape.head_dim, shape.heads / shape.kv_heads);
    let mut y = Matrix::zeros(q.tokens(), q.width());
    if q.tokens() < TOKENS {
        let queries = q.values().par_chunks(d).zip(y.values_mut().par_chunks_mut(d));
        queries.enumerate().for_each(|(index, (q, out))| {
            let (position, column) =
                (start + index / shape.heads, index % shape.heads / sharing * d);
            with_simd!(isa, |s| one(s, shape, q, [keys, values], position, column, out));
        });
        return y;
    }
    let pack = |head| Head::new(isa, &keys.slice(head * d, d), &values.slice(head * d, d));
    let heads: Vec<_> = (0..shape.kv_heads).into_par_iter().map(pack).collect();
    let run = TOKENS * q.width();
    let runs = q.values().par_chunks(run).zip(y.values_mut().par_chunks_mut(run));
    runs.enumerate().for_each_init(Vec::new, |scores, (index, (q, out))| {
        for head in 0..shape.heads {
            let queries = Queries { shape, q, position: start + index * TOKENS, column: head * d };
            with_simd!(isa, |s| queries.attend(s, &heads[head / sharing], scores, out));
        }
    });
    y
}

/// One query, on the caches as they lie. Its KV head starts at `column`.
#[inline(always)]
fn one<S: Simd>(
    s: S,
    shape: &Attention,
    q: &[f32],
    [keys, values]: [&Matrix; 2],
    position: usize,
    column: usize,
    out: &mut [f32],
) {
    let seen = shape.keys(position);
    let mut scores = vec![0.0; seen.len()];
    for (score, key) in scores.iter_mut().zip(seen.clone()) {
        *score = s.dot(q, &keys.row(key)[column..][..q.len()]);
    }
    let total = exponentiate(&mut scores, shape.scale);
    for (weight, key) in scores.iter().zip(seen) {
        out.iter_mut().zip(&values.row(key)[column..]).for_each(|(sum, v)| *sum += weight * v);
    }
    out.iter_mut().for_each(|sum| *sum /= total);
}

/// Turns scores into the numerators of their softmax, and returns its denominator.
#[inline(always)]
fn exponentiate(scores: &mut [f32], scale: f32) -> f32 {
    let (mut tops, mut totals) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    for run in scores.chunks(LANES) {
        for (top, &score) in tops.iter_mut().zip(run) {
            *top = if score * scale > *top { score * scale } else { *top };
        }
    }
    let top = tops.into_iter().fold(f32::NEG_INFINITY, f32::max);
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
    totals.iter().sum()
}

/// One KV head, as panels.
struct Head {
    /// `[keys / OUTPUTS, head_dim]`.
    keys: Vec<Outputs>,
    /// `[head_dim / OUTPUTS, keys]`.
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
        let mut values = vec![Outputs::zeroed(); d.div_ceil(OUTPUTS) * count];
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
    column: usize,
}

impl Queries<'_> {
    #[inline(always)]
    fn attend<S: Simd>(&self, s: S, head: &Head, scores: &mut Vec<f32>, out: &mut [f32]) {
        let Self { shape, q, position, column } = *self;
        let (d, width) = (shape.head_dim, shape.heads * shape.head_dim);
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
                exponentiate(&mut row[seen.start - first..seen.end - first], shape.scale);
        }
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
