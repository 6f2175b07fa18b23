//! Finds the type and the scale that a KV cache was rounded with.
//!
//! There are hundreds of scales to try, too many to replay. The trace's error is carried back to the
//! keys and values instead, where each candidate's rounding errors can be matched with it directly.

use std::collections::BTreeMap;
use std::ops::Range;

use bloomery_checkpoint::internal::{Attention, Op, StageKind};
use bloomery_runtime::internal::{Matrix, Pass, reference};

use crate::replay::native::Step;
use crate::replay::native::arithmetic::Cache;
use crate::replay::native::narrow::{Group, Narrow, Rounder, Scaling};
use crate::tolerance::thresholds::{
    MAX_CACHE_HEADROOM, MIN_CACHE_EVIDENCE, MIN_REPRODUCED_VALUES, REPRODUCED_COSINE,
};
use crate::{columns, linalg};

/// The most queries of the prefill, and of the decode steps, whose error is carried back.
const MAX_QUERIES: usize = 64;
/// The scales that are tried within a factor of two. One step moves a typical value by a fifth of the
/// distance between codes: about 12 of those for E4M3, and 30 for INT8.
const FP8_SCALES: i32 = 32;
const INT8_SCALES: i32 = 128;
/// compressed-tensors puts a group's peak at 127.5, and most engines at 127.
const INT8_HEADROOMS: [f32; 2] = [1.0, 127.0 / 127.5];
const GGML_BLOCK: usize = 32;
/// The largest cache that is replayed, and the scales of its keys, and of its values, that are.
const MAX_REPLAYED_VALUES: usize = 2048;
const REPLAYED_SCALES: usize = 8;

/// Keys or values, and the direction in which the trace says that they are off.
struct Clue {
    exact: Matrix,
    head_dim: usize,
    /// By the queries of the prefill, and by the decoded ones.
    guides: [Matrix; 2],
}

/// An attention whose values were not recorded, and the projection after it.
struct Pending {
    shape: Attention,
    inputs: [Matrix; 3],
    output_weight: Option<Matrix>,
}

/// Such an attention, the error that was recorded after it, and the index of its keys' clue.
struct Seen(Pending, Matrix, usize);

pub struct CacheErrors<'a> {
    pass: Pass<'a>,
    clues: Vec<Clue>,
    are_values_recorded: bool,
    pending: Option<Pending>,
    seen: Vec<Seen>,
}

impl<'a> CacheErrors<'a> {
    pub fn new(pass: Pass<'a>) -> Self {
        Self {
            pass,
            clues: Vec::new(),
            are_values_recorded: false,
            pending: None,
            seen: Vec::new(),
        }
    }

    /// Takes each stage in turn, with its exact output and its recorded one.
    pub fn see(
        &mut self,
        step: &Step,
        inputs: &[&Matrix],
        exact: &Matrix,
        recorded: Option<&Matrix>,
    ) {
        use StageKind::*;
        if step.stage.place.in_tower {
            return;
        }
        let error = || {
            recorded
                .filter(|x| x.width() == exact.width())
                .map(|x| unit_rows(x.zip(exact, |a, b| a - b)))
        };
        match (&step.stage.op, &mut self.pending) {
            (Op::Cache, _) => {
                // A dump may hold what was written to the cache, before it was rounded.
                self.are_values_recorded = recorded.is_some_and(|recorded| recorded != exact);
                if let Some((error, head_dim)) = error().zip(step.stage.head_dim) {
                    self.clues.push(Clue {
                        exact: exact.clone(),
                        head_dim,
                        guides: [error, exact.map(|_| 0.0)],
                    });
                }
                return;
            }
            (Op::Attention(shape), pending) => {
                let inputs = [0, 1, 2].map(|slot| inputs[slot].clone());
                *pending = (!self.are_values_recorded
                    && shape.sinks.is_none()
                    && shape.value_dim == shape.head_dim)
                    .then(|| Pending { shape: shape.clone(), inputs, output_weight: None });
            }
            (_, Some(pending)) if step.kind() == AttentionOutput => {
                pending.output_weight = Some(linalg::of_weight(step.weight()));
            }
            _ => {}
        }
        // The residual stream carries the attention's error to these as it is.
        let carries = matches!(
            step.kind(),
            Attention | AttentionOutput | MixerPostNorm | MixerResidual | FfnNorm | Layer
        );
        if carries
            && let Some(error) = error()
            && let Some(pending) = self.pending.take()
        {
            let Pending { shape, inputs, output_weight } = &pending;
            let carried = output_weight
                .as_ref()
                .map_or(error.clone(), |weight| linalg::times(&error, weight));
            let [[prefill_keys, prefill_values], [decode_keys, decode_values]] =
                self.phases().map(|queries| {
                    through_attention(shape.clone(), inputs, &carried, queries.take(MAX_QUERIES))
                });
            for (exact, guides) in [
                (&inputs[1], [prefill_keys, decode_keys]),
                (&inputs[2], [prefill_values, decode_values]),
            ] {
                self.clues.push(Clue { exact: exact.clone(), head_dim: shape.head_dim, guides });
            }
            self.seen.push(Seen(pending, error, self.clues.len() - 2));
        }
        if step.kind() == Layer {
            self.pending = None;
        }
    }

    /// The cache that the errors show, among the types whose unit roundoff is above `precision`.
    pub fn best(&self, precision: f32) -> Option<Cache> {
        let families = families(self.clues.first()?.head_dim);
        let coarse = families.iter().filter(|family| family[0].to.unit_roundoff() > precision);
        let weighed = coarse
            .clone()
            .map(|family| self.weigh(family))
            .filter(|(evidence, _)| *evidence >= MIN_CACHE_EVIDENCE);
        let best = weighed.max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1);
        // A few values give too little evidence one by one, but are quick to replay together.
        let few =
            self.seen.iter().filter(|seen| seen.0.inputs[2].values().len() <= MAX_REPLAYED_VALUES);
        best.or_else(|| {
            few.flat_map(|seen| coarse.clone().map(move |family| (seen, family)))
                .find_map(|(seen, family)| self.reproduce(seen, family))
        })
    }

    fn phases(&self) -> [Range<usize>; 2] {
        [0..self.pass.prefill, self.pass.prefill..self.pass.ids.len()]
    }

    /// The cache, if the likeliest of `family` for the keys and for the values reproduce the error.
    fn reproduce(&self, Seen(pending, error, clue): &Seen, family: &[Rounder]) -> Option<Cache> {
        let Pending { shape, inputs: [q, k, v], output_weight } = pending;
        let attend = |k: &Matrix, v: &Matrix| {
            let y =
                reference::attend(shape, &Default::default(), &[q, k, v], self.pass, |_, score| {
                    score
                });
            output_weight.as_ref().map(|weight| linalg::times_transposed(&y, weight)).unwrap_or(y)
        };
        let exact = attend(k, v);
        let mut phases = self
            .phases()
            .into_iter()
            .enumerate()
            .filter(|(_, rows)| rows.len() * error.width() >= MIN_REPRODUCED_VALUES);
        phases.find_map(|(phase, rows)| {
            let [keys, values] = [0, 1].map(|half| {
                let Clue { exact, guides, .. } = &self.clues[clue + half];
                let likeness = |index: usize| {
                    self.deviations(
                        &family[index].round(exact).zip(exact, |a, b| a - b),
                        &guides[phase],
                    )
                };
                let mut ranked: Vec<_> =
                    (0..family.len()).map(|index| (likeness(index), index)).collect();
                ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
                ranked.into_iter().take(REPLAYED_SCALES).map(|(_, index)| index).collect::<Vec<_>>()
            });
            let reproduces = |&(of_keys, of_values): &(usize, usize)| {
                let moved = unit_rows(
                    attend(&family[of_keys].round(k), &family[of_values].round(v))
                        .zip(&exact, |a, b| a - b),
                );
                let cosines = rows.clone().map(|row| columns::dot(moved.row(row), error.row(row)));
                cosines.sum::<f64>() >= REPRODUCED_COSINE * rows.len() as f64
            };
            let (of_keys, of_values) = keys
                .iter()
                .flat_map(|&key| values.iter().map(move |&value| (key, value)))
                .find(reproduces)?;
            Some(Cache { first_reader: rows.start, ..Cache::new(family[of_keys.max(of_values)]) })
        })
    }

    /// The logarithm of the odds that each clue was rounded by one of `family`, and the coarsest such.
    fn weigh(&self, family: &[Rounder]) -> (f64, Cache) {
        let (mut by_phase, mut coarsest) = ([0.0; 2], 0);
        for clue in &self.clues {
            let odds = family.iter().map(|rounder| {
                let errors = rounder.round(&clue.exact).zip(&clue.exact, |a, b| a - b);
                let odds = |guide| self.deviations(&errors, guide).max(0.0).powi(2) / 2.0;
                clue.guides.each_ref().map(odds)
            });
            let total = |odds: &[f64; 2]| odds[0] + odds[1];
            let best = odds.enumerate().max_by(|a, b| total(&a.1).total_cmp(&total(&b.1)));
            let (index, odds) = best.expect("no family is empty");
            let chance = (family.len() as f64).ln();
            if total(&odds) > chance {
                by_phase = [0, 1]
                    .map(|phase| by_phase[phase] + odds[phase] * (1.0 - chance / total(&odds)));
                coarsest = if total(&odds) > 2.0 * chance { coarsest.max(index) } else { coarsest };
            }
        }
        // The prefill has the more tokens, so if it read the cache, it shows that no less.
        let [prefill, decode] = by_phase;
        let first_reader =
            if prefill < MIN_CACHE_EVIDENCE.min(decode / 4.0) { self.pass.prefill } else { 0 };
        (prefill + decode, Cache { first_reader, ..Cache::new(family[coarsest]) })
    }

    /// How far the product of `errors` with `guide` lies above zero, in standard deviations of chance.
    /// Equal tokens may have equal values and so equal errors, and count as one.
    fn deviations(&self, errors: &Matrix, guide: &Matrix) -> f64 {
        let mut by_id = BTreeMap::new();
        for ((errors, guide), id) in errors.rows().zip(guide.rows()).zip(self.pass.ids) {
            let sums = by_id.entry(id).or_insert_with(|| vec![0.0; errors.len()]);
            sums.iter_mut()
                .zip(errors)
                .zip(guide)
                .for_each(|((sum, error), guide)| *sum += error * guide);
        }
        let terms = || by_id.values().flatten().map(|&term| f64::from(term));
        terms().sum::<f64>()
            / terms().map(|term| term * term).sum::<f64>().sqrt().max(f64::MIN_POSITIVE)
    }
}

/// The ways to round a cache. Each layer may take another member of a family, and later ones are coarser.
fn families(head_dim: usize) -> Vec<Vec<Rounder>> {
    use Narrow::*;
    let scaled = |to, group, headroom| Rounder { to, scaling: Scaling::Peak(group, headroom) };
    let calibrated = |to, per_octave: i32, octaves: f32| {
        let steps = -per_octave / 8..(octaves * per_octave as f32) as i32;
        steps
            .map(|step| scaled(to, Group::Tensor, (step as f32 / per_octave as f32).exp2()))
            .collect()
    };
    let mut families = Vec::from([E4M3, E5M2, Bf16, Tf32].map(|to| vec![Rounder::unscaled(to)]));
    families.extend([E4M3, E5M2].map(|to| calibrated(to, FP8_SCALES, 1.0)));
    families.push(calibrated(Int8, INT8_SCALES, MAX_CACHE_HEADROOM.log2()));
    for group in [Group::Token, Group::Columns(head_dim), Group::Columns(GGML_BLOCK)] {
        families.extend([E4M3, E5M2].map(|to| vec![Rounder::by_peak(to, group)]));
        families.push(INT8_HEADROOMS.map(|headroom| scaled(Int8, group, headroom)).into());
        families.push(vec![Rounder { to: Int8, scaling: Scaling::Range(group) }]);
    }
    families
}

/// Makes every token count alike, so that a fault in a few cannot drown the rest.
fn unit_rows(x: Matrix) -> Matrix {
    let factors: Vec<_> =
        columns::token_weights(&x).into_iter().map(|weight| weight.sqrt() as f32).collect();
    columns::edit(
        x,
        |token, _, x| if factors[token].is_normal() { x * factors[token] } else { 0.0 },
    )
}

/// The gradients, in the keys and in the values, of the product of attention's output with `error`.
fn through_attention(
    shape: Attention,
    [q, k, v]: &[Matrix; 3],
    error: &Matrix,
    queries: impl Iterator<Item = usize>,
) -> [Matrix; 2] {
    let (d, width, mut gradients) = (shape.head_dim, k.width(), [k, v].map(|x| x.map(|_| 0.0)));
    for (query, head) in queries.flat_map(|query| (0..shape.heads).map(move |head| (query, head))) {
        let [own_query, own_error] = [q, error].map(|x| &x.row(query)[head * d..][..d]);
        let first = head / (shape.heads / shape.kv_heads) * d;
        let with = |own: &[f32], x: &Matrix| {
            shape
                .keys(query)
                .map(|key| columns::dot(own, &x.row(key)[first..][..d]) as f32)
                .collect::<Vec<_>>()
        };
        let scores = Matrix::new(shape.keys(query).len(), with(own_query, k))
            .map(|score| score * shape.scale);
        let (shares, pulls) = (columns::log_softmax(scores).map(f32::exp), with(own_error, v));
        let mean_pull = columns::dot(shares.values(), &pulls) as f32;
        for ((key, share), pull) in shape.keys(query).zip(shares.values()).zip(pulls) {
            let terms = [(share * (pull - mean_pull), own_query), (*share, own_error)];
            for (gradient, (factor, direction)) in gradients.iter_mut().zip(terms) {
                let row = &mut gradient.values_mut()[key * width + first..][..d];
                row.iter_mut().zip(direction).for_each(|(sum, x)| *sum += factor * x);
            }
        }
    }
    gradients
}
