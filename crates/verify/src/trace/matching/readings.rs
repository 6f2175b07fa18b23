//! The ways in which an unknown tensor could hold a stage, and how far each is from one.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::gguf::ValueHeads;
use bloomery_runtime::internal::Matrix;

use crate::Result;
use crate::trace::Trace;
use crate::trace::layout::{Layout, Ranks, rows_along, usual_axis};

/// A factor of e counts as this much error. Scale only tells like tensors apart, such as a norm's
/// input from its unweighted output, and a tensor with a wrong gain is still its stage's.
const SCALE_WEIGHT: f32 = 0.1;
/// llama.cpp's least rotation of a quantized cache.
const ROTATION: usize = 64;
/// Tensors of these names hold a KV cache.
const CACHE_WORDS: [&str; 3] = ["cache", "present", "past"];

/// What decides the ways in which a tensor may hold a stage.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub width: usize,
    pub head_dim: Option<usize>,
    pub tiled: Option<ValueHeads>,
}

/// An unknown tensor, at the sampled tokens.
pub struct Source {
    pub name: String,
    /// The stage that it is named as, if each rank has a part of it.
    pub named: Option<String>,
    pub is_cache: bool,
    may_be_rotated: bool,
    /// For each axis that may be the tokens', the rows in each rank.
    axes: Vec<(Option<usize>, Vec<Matrix>)>,
}

impl Source {
    /// Those of `names` that have a row for each token, in the order in which they were made.
    pub fn all(trace: &Trace, names: BTreeSet<&str>, sampled: &[usize]) -> Result<Vec<Self>> {
        let tokens = trace.stored_tokens.unwrap_or(trace.ids.len());
        let mut sources = Vec::new();
        for name in names {
            let parts = trace.parts_of(name);
            if !trace.stores(&parts[0]) {
                continue;
            }
            let tensors: Vec<_> =
                parts.iter().map(|part| trace.stored_tensor(part)).collect::<Result<_>>()?;
            let shape = &tensors[0].shape;
            let usual = usual_axis(shape, tokens);
            let is_padded =
                |axis: usize| usual.is_none() && axis + 1 < shape.len() && shape[axis] > tokens;
            let may_be_tokens = |&axis: &usize| match tokens {
                1 if usual.is_some() => Some(axis) == usual,
                _ => shape[axis] == tokens || is_padded(axis),
            };
            let sample = |axis: usize| {
                let of_rank = |tensor| {
                    let row = |&token: &usize| rows_along(tensor, axis, token..token + 1);
                    let rows = sampled.iter().map(row).collect::<Option<Vec<_>>>()?;
                    Some(Matrix::new(
                        rows[0].width(),
                        rows.iter().flat_map(Matrix::values).copied().collect(),
                    ))
                };
                let ranks = tensors.iter().filter(|own| own.shape == *shape).map(of_rank);
                let ranks =
                    ranks.collect::<Option<Vec<_>>>().filter(|all| all.len() == parts.len())?;
                let is_plain = Some(axis) == usual && shape[..axis].iter().all(|&size| size == 1);
                Some(((!is_plain).then_some(axis), ranks))
            };
            let axes: Vec<_> = (0..shape.len()).filter(may_be_tokens).filter_map(sample).collect();
            let source = Self {
                name: name.into(),
                named: (parts.len() > 1).then(|| canonical_name(name)),
                is_cache: CACHE_WORDS.iter().any(|word| name.to_lowercase().contains(word)),
                may_be_rotated: trace
                    .origin
                    .captured()
                    .is_some_and(|captured| captured.caches.contains_key(name)),
                axes,
            };
            let place = trace.order.iter().position(|own| *own == parts[0]);
            sources.extend((!source.axes.is_empty()).then_some((place, source)));
        }
        sources.sort_by_key(|(place, _)| *place);
        Ok(sources.into_iter().map(|(_, source)| source).collect())
    }

    pub fn may_hold(&self, width: usize) -> bool {
        self.axes.iter().any(|(_, ranks)| ranks.len() * ranks[0].width() >= width)
    }

    /// Its number of columns, on the first axis that may be the tokens'.
    pub fn width(&self) -> usize {
        self.axes[0].1[0].width()
    }

    /// Each way to read it as a stage of this shape: as a whole, or else `in_part`.
    pub fn readings(
        &self,
        Shape { width, head_dim, tiled }: Shape,
        in_part: bool,
    ) -> Vec<(Layout, Vec<Rows>)> {
        let mut found = Vec::new();
        for (axis, ranks) in &self.axes {
            let (count, stored) = (ranks.len(), ranks[0].width());
            let shards = (1..count)
                .filter(|step| count.is_multiple_of(*step) && width.is_multiple_of(count / step));
            let joins = [(Ranks::Copies, width)]
                .into_iter()
                .chain((count > 1).then_some((Ranks::PartialSums, width)))
                .chain(shards.map(|step| (Ranks::Shards(step), width / (count / step))));
            for (join, own) in
                joins.filter(|&(_, own)| if in_part { own < stored } else { own == stored })
            {
                // A stage comes first, second, last or second to last, as k does in q, k and v.
                let starts = [Some(0), Some(own), stored.checked_sub(2 * own), Some(stored - own)];
                for start in BTreeSet::from_iter(
                    starts.into_iter().flatten().filter(|start| start + own <= stored),
                ) {
                    for (rotation, pairs) in self.orders(width, head_dim) {
                        let columns = in_part.then_some(start..start + own);
                        let layout =
                            Layout { axis: *axis, columns, ranks: join, rotation, pairs, tiled };
                        let shards = width / own;
                        let copies = if join == Ranks::Copies { count } else { 1 };
                        let rows =
                            (0..copies).map(|rank| Rows::of(&layout.undo(ranks, rank), shards));
                        let rows = rows.collect();
                        found.push((layout, rows));
                    }
                }
            }
        }
        found
    }

    fn orders(&self, width: usize, head_dim: Option<usize>) -> Vec<(Option<usize>, Option<usize>)> {
        let largest =
            head_dim.map(|size| 1 << size.trailing_zeros()).filter(|&size| size > ROTATION);
        let rotations = [Some(ROTATION), largest].into_iter().filter(|size| {
            self.may_be_rotated && size.is_some_and(|size| width.is_multiple_of(size))
        });
        let paired = head_dim
            .filter(|&size| size > 2 && size.is_multiple_of(2) && width.is_multiple_of(size));
        let pairings = || [None].into_iter().chain(paired.map(Some));
        [None]
            .into_iter()
            .chain(rotations)
            .flat_map(|rotation| pairings().map(move |pairs| (rotation, pairs)))
            .collect()
    }
}

/// A few tokens' values, cut into the shards of the ranks that computed them.
#[derive(Clone)]
pub struct Rows {
    pub values: Matrix,
    shards: usize,
}

impl Rows {
    pub fn of(values: &Matrix, shards: usize) -> Self {
        Self { values: values.clone(), shards }
    }

    /// Other values, cut as these are.
    pub fn with(&self, values: &Matrix) -> Self {
        Self::of(values, self.shards)
    }

    /// [`Self::squared_distance`] over all tokens. It is infinite for another width.
    pub fn distance_to(&self, other: &Matrix) -> f32 {
        let is_alike = other.width() == self.values.width();
        if is_alike { self.squared_distance(other, 0..other.tokens()) } else { f32::INFINITY }
    }

    /// The squared [`distance`] of the nearest shard, as one rank may be wrong.
    pub fn squared_distance(
        &self,
        other: &Matrix,
        tokens: impl Iterator<Item = usize> + Clone,
    ) -> f32 {
        let width = self.values.width() / self.shards;
        let of_shard = |shard: usize| {
            let columns = shard * width..(shard + 1) * width;
            let of_token = |token| {
                distance(
                    &self.values.row(token)[columns.clone()],
                    &other.row(token)[columns.clone()],
                )
            };
            tokens.clone().map(of_token).sum::<f32>() / tokens.clone().count() as f32
        };
        (0..self.shards).map(of_shard).fold(f32::INFINITY, f32::min)
    }
}

/// The squared distance between two rows once both have length 1, plus a little for their ratio of
/// lengths. It is 2 for unrelated rows, and for those that are zero or not finite.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    let [ab, aa, bb] = [(a, b), (a, a), (b, b)].map(|(x, y)| crate::columns::dot(x, y));
    let squared = 2.0 - 2.0 * ab / (aa * bb).sqrt()
        + (f64::from(SCALE_WEIGHT) * (aa / bb).ln() / 2.0).powi(2);
    if squared.is_finite() { squared.max(0.0) as f32 } else { 2.0 }
}
