//! Finds the type and the scale that a KV cache was rounded with.
//!
//! There are hundreds of scales to try, too many to replay. The trace's error is carried back to the
//! keys and values instead, where each candidate's rounding errors can be matched with it directly.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bloomery_checkpoint::internal::{Attention, Op, Run, StageKind};
use bloomery_runtime::internal::{Matrix, Operands, Pass, reference};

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
    operands: Arc<Operands>,
    inputs: [Matrix; 3],
    /// What its output is multiplied by, if it has a gate.
    gate: Option<Matrix>,
    output_weight: Option<Matrix>,
}

impl Pending {
    fn gated(&self, x: Matrix) -> Matrix {
        self.gate.as_ref().map(|gate| x.zip(gate, |x, gate| x * gate)).unwrap_or(x)
    }
}

/// What latent attention caches, and the weight that makes keys and values of the first.
struct Latents {
    latent: Matrix,
    weight: Matrix,
    rotary: Option<Matrix>,
}

impl Latents {
    /// The clues to the two caches, from those to the heads that are made of them.
    fn clues(self, shape: &Attention, [keys, values]: [Clue; 2]) -> Option<[Clue; 2]> {
        let (rotary, &Attention { heads, head_dim, value_dim, .. }) = (self.rotary?, shape);
        let still = head_dim - rotary.width();
        let of_latent = |phase: usize| {
            let runs = [
                Run::of_each_head(0..still, head_dim),
                Run { input: 1, ..Run::of_each_head(0..value_dim, value_dim) },
            ];
            let both = Matrix::gather(&[&keys.guides[phase], &values.guides[phase]], heads, &runs);
            linalg::times(&both, &self.weight)
        };
        let of_rotary = |phase: usize| {
            let parts = (0..heads)
                .map(|head| keys.guides[phase].slice(head * head_dim + still, rotary.width()));
            parts.fold(rotary.map(|_| 0.0), |sum, part| sum.zip(&part, |a, b| a + b))
        };
        let (of_latent, of_rotary) = ([0, 1].map(of_latent), [0, 1].map(of_rotary));
        Some([(self.latent, of_latent), (rotary, of_rotary)].map(|(exact, guides)| Clue {
            head_dim: exact.width(),
            exact,
            guides,
        }))
    }
}

/// Such an attention, the error that was recorded after it, and the index of its keys' clue.
struct Seen(Pending, Matrix, usize);

pub struct CacheErrors<'a> {
    pass: Pass<'a>,
    clues: Vec<Clue>,
    are_values_recorded: bool,
    pending: Option<Pending>,
    latents: Option<Latents>,
    seen: Vec<Seen>,
}

impl<'a> CacheErrors<'a> {
    pub fn new(pass: Pass<'a>) -> Self {
        Self {
            pass,
            clues: Vec::new(),
            are_values_recorded: false,
            pending: None,
            latents: None,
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
            _ if step.kind() == KvUp => {
                let weight = linalg::of_weight(step.weight());
                self.latents = Some(Latents { latent: inputs[0].clone(), weight, rotary: None });
            }
            _ if step.kind() == Keys => {
                self.latents.iter_mut().for_each(|own| own.rotary = Some(inputs[1].clone()))
            }
            (Op::Cache, _) if self.latents.is_some() && recorded.is_none() => return,
            _ if step.is_cache() => {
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
                let (shape, operands) = (shape.clone(), step.operands.clone());
                *pending = (!self.are_values_recorded).then_some(Pending {
                    shape,
                    operands,
                    inputs,
                    gate: None,
                    output_weight: None,
                });
            }
            (_, Some(pending)) if step.kind() == GatedAttention => {
                pending.gate = Some(step.eval(&[inputs[0], &inputs[1].map(|_| 1.0)], self.pass));
            }
            (_, Some(pending)) if step.kind() == AttentionOutput => {
                pending.output_weight = Some(linalg::of_weight(step.weight()));
            }
            _ => {}
        }
        // The residual stream carries the attention's error to these as it is.
        let carries = matches!(
            step.kind(),
            Attention
                | GatedAttention
                | AttentionOutput
                | MixerPostNorm
                | MixerResidual
                | FfnNorm
                | Layer
        );
        if carries
            && let Some(error) = error()
            && let Some(pending) = self.pending.take()
        {
            let Pending { shape, inputs, output_weight, .. } = &pending;
            let carried = output_weight
                .as_ref()
                .map_or(error.clone(), |weight| linalg::times(&error, weight));
            let carried = pending.gated(carried);
            let [[prefill_keys, prefill_values], [decode_keys, decode_values]] = self
                .phases()
                .map(|queries| through_attention(&pending, &carried, queries.take(MAX_QUERIES)));
            let clues = [
                (&inputs[1], [prefill_keys, decode_keys]),
                (&inputs[2], [prefill_values, decode_values]),
            ]
            .map(|(exact, guides)| Clue {
                exact: exact.clone(),
                head_dim: shape.head_dim,
                guides,
            });
            match self.latents.take() {
                Some(latents) => {
                    self.clues.extend(latents.clues(shape, clues).into_iter().flatten())
                }
                None => {
                    self.clues.extend(clues);
                    self.seen.push(Seen(pending, error, self.clues.len() - 2));
                }
            }
        }
        if step.kind() == Layer {
            (self.pending, self.latents) = (None, None);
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
        let Pending { shape, operands, inputs: [q, k, v], output_weight, .. } = pending;
        let attend = |k: &Matrix, v: &Matrix| {
            let y = pending.gated(reference::attend(
                shape,
                operands,
                &[q, k, v],
                self.pass,
                |_, score| score,
            ));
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
    Pending { shape, operands, inputs: [q, k, v], .. }: &Pending,
    error: &Matrix,
    queries: impl Iterator<Item = usize>,
) -> [Matrix; 2] {
    let mut gradients = [k, v].map(|x| x.map(|_| 0.0));
    for (query, head) in queries.flat_map(|query| (0..shape.heads).map(move |head| (query, head))) {
        let [own_query, own_error] = [(q, shape.head_dim), (error, shape.value_dim)]
            .map(|(x, d)| &x.row(query)[head * d..][..d]);
        let kv_head = head / (shape.heads / shape.kv_heads);
        let with = |own: &[f32], x: &Matrix| {
            let of_key =
                |key| columns::dot(own, &x.row(key)[kv_head * own.len()..][..own.len()]) as f32;
            shape.keys(query).map(of_key).collect::<Vec<_>>()
        };
        let scores = with(own_query, k).into_iter().map(|score| score * shape.scale_at(query));
        let scores = scores.map(|score| shape.capped(score));
        let scores: Vec<_> =
            scores.chain(shape.sinks.as_ref().map(|_| operands.parameters[0][head])).collect();
        let (shares, pulls) = (
            columns::log_softmax(Matrix::new(scores.len(), scores)).map(f32::exp),
            with(own_error, v),
        );
        let mean_pull = columns::dot(shares.values(), &pulls) as f32;
        for ((key, share), pull) in shape.keys(query).zip(shares.values()).zip(pulls) {
            let terms = [(share * (pull - mean_pull), own_query), (*share, own_error)];
            for (gradient, (factor, direction)) in gradients.iter_mut().zip(terms) {
                let first = key * gradient.width() + kv_head * direction.len();
                let row = &mut gradient.values_mut()[first..];
                row.iter_mut().zip(direction).for_each(|(sum, x)| *sum += factor * x);
            }
        }
    }
    gradients
}
