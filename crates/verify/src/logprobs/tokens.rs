//! The observed tokens of some evidence, with the model's prediction for each, and how far off each is.

use rayon::prelude::*;

use super::distribution::{Distribution, Logprobs};
use super::edit::{Edit, Kind};
use super::scorer::{Query, Scorer};
use super::thresholds::{LEAST_NOISE, NOISE_SAMPLE};
use crate::endpoint::{Observation, Sequence};
use crate::replay::torch::Numerics;
use crate::{Error, Result};

/// The probability that is left for unlisted tokens, where the listed ones seem to take all of it.
const LEAST_REST: f64 = 1e-6;

/// The model, and the one that it was tuned from.
#[derive(Clone, Copy)]
pub struct Models<'a> {
    pub reference: &'a dyn Scorer,
    pub base: Option<&'a dyn Scorer>,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    /// Its index among all the tokens.
    pub index: usize,
    pub sequence: &'a Sequence,
    pub seen: &'a Observation,
}

pub fn tokens_of(sequences: &[Sequence]) -> Vec<Token<'_>> {
    let all = sequences.iter().flat_map(|own| own.observations.iter().map(move |seen| (own, seen)));
    all.enumerate().map(|(index, (sequence, seen))| Token { index, sequence, seen }).collect()
}

impl Models<'_> {
    /// `None` if the model's code refuses `edits`.
    pub fn try_predict(
        self,
        tokens: &[Token],
        edits: &[Edit],
        noise: Option<&Numerics>,
    ) -> Result<Option<Vec<Distribution>>> {
        let find = |kind| edits.iter().find(|edit| edit.kind == kind);
        let scorer = find(Kind::Base).and(self.base).unwrap_or(self.reference);
        let kept = find(Kind::Cut).map_or(usize::MAX, |edit| edit.value as usize);
        let (queries, readers) = queries(tokens, kept, scorer);
        let (mut readers, mut all) = (&readers[..], vec![Distribution::default(); tokens.len()]);
        let own: Vec<_> = edits.iter().copied().filter(|edit| !edit.kind.is_samplers()).collect();
        scorer.score(&queries, &own, noise, &mut |logits| {
            let rows = readers.split_off(..logits.tokens()).expect("each row was asked for");
            let reduce = |(row, readers): (usize, &Vec<usize>)| {
                let seen = readers.iter().map(|&reader| tokens[reader].seen);
                let wanted = seen
                    .flat_map(|seen| seen.logprobs.iter().map(|(id, _)| *id).chain(seen.chosen));
                Distribution::new(logits.row(row), wanted)
            };
            let reduced: Vec<_> = rows.par_iter().enumerate().map(reduce).collect();
            for (readers, distribution) in rows.iter().zip(reduced) {
                readers.iter().for_each(|&reader| all[reader] = distribution.clone());
            }
        })?;
        Ok(readers.is_empty().then_some(all))
    }

    /// For `edits` that have run before.
    pub fn predict(
        self,
        tokens: &[Token],
        edits: &[Edit],
        noise: Option<&Numerics>,
    ) -> Result<Vec<Distribution>> {
        self.try_predict(tokens, edits, noise)?.ok_or(Error::Incomparable {
            problem: "the model's code failed under a setting that it had taken before".into(),
            hint: "run again with RUST_BACKTRACE=1, and report this",
        })
    }
}

/// The sequences to run, and for each of their rows the tokens that it predicts. A sequence that is
/// the start of another is not run by itself.
fn queries(tokens: &[Token], kept: usize, scorer: &dyn Scorer) -> (Vec<Query>, Vec<Vec<usize>>) {
    /// `rows` are positions, each with the index of a token that reads it.
    struct Wanted {
        ids: Vec<u32>,
        prefill: usize,
        rows: Vec<(usize, usize)>,
    }
    let (mut all, mut start) = (Vec::new(), 0);
    for run in tokens.chunk_by(|a, b| std::ptr::eq(a.sequence, b.sequence)) {
        let sequence = run[0].sequence;
        let dropped = sequence.prompt_ids.len().saturating_sub(kept);
        let row = |token: &Token| (token.position() - 1).saturating_sub(dropped);
        let rows: Vec<_> = run.iter().map(row).zip(start..).collect();
        let end = rows.iter().map(|(row, _)| row + 1).max().unwrap_or(0);
        let (ids, prefill) =
            (sequence.ids()[dropped..][..end].into(), sequence.prompt_ids.len() - dropped);
        all.push(Wanted { ids, prefill, rows });
        start += run.len();
    }
    all.sort_by_key(|own| std::cmp::Reverse(own.ids.len()));
    let mut merged: Vec<Wanted> = Vec::new();
    for own in all {
        let holds = |Wanted { ids, prefill, .. }: &&mut Wanted| {
            ids.starts_with(&own.ids)
                && (*prefill == own.prefill || scorer.ignores_prefill(ids.len().max(*prefill)))
        };
        match merged.iter_mut().find(holds) {
            Some(other) => other.rows.extend(own.rows),
            None => merged.push(own),
        }
    }
    let mut readers = Vec::new();
    let query = |Wanted { ids, prefill, mut rows }| {
        rows.sort_unstable();
        let runs = || rows.chunk_by(|a, b| a.0 == b.0);
        readers.extend(runs().map(|run| run.iter().map(|(_, reader)| *reader).collect()));
        Query { ids, prefill, rows: runs().map(|run| run[0].0).collect() }
    };
    (merged.into_iter().map(query).collect(), readers)
}

pub fn norm(residual: &[f64]) -> f64 {
    residual.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// What the candidates' differences have in common counts once, and not once for each. The norm of
/// the result is their root mean square.
fn centred(differences: impl Iterator<Item = f64>) -> Vec<f64> {
    let all: Vec<_> = differences.collect();
    let count = all.len() as f64;
    let mean = all.iter().sum::<f64>() / count;
    all.iter().map(|x| x - mean).chain([mean]).map(|x| x / count.sqrt()).collect()
}

impl Token<'_> {
    pub fn position(&self) -> usize {
        self.sequence.position(self.seen)
    }

    /// Whether only its greedy choice is known.
    pub fn is_choice(&self) -> bool {
        self.seen.logprobs.is_empty()
    }

    pub fn logprobs(&self, predicted: &Distribution, edits: &[Edit]) -> Logprobs {
        // No sampler sees a prompt.
        let Ok(generated) = usize::try_from(self.seen.at) else {
            return predicted.logprobs(&[], &[], 0);
        };
        let has_penalty = edits.iter().any(|edit| edit.kind.is_penalty());
        let context = has_penalty.then(|| self.sequence.ids()[..self.position()].to_vec());
        predicted.logprobs(edits, &context.unwrap_or_default(), generated)
    }

    /// The engine's log-probabilities less the model's, or how far the model prefers another token
    /// to its choice. Its [`norm`] is the token's error, in nats.
    pub fn residual(&self, expected: &Logprobs) -> Vec<f64> {
        match self.seen.chosen.filter(|_| self.is_choice()) {
            Some(id) => vec![expected.0[0].1 - expected.of(id)],
            None => centred(
                self.seen.logprobs.iter().map(|&(id, own)| f64::from(own) - expected.of(id)),
            ),
        }
    }

    /// The error that an engine as noisy as `perturbed` is expected to have.
    ///
    /// One replay says little of one value. So what it shows is averaged with what follows from its
    /// spread over the likeliest tokens, if each logit errs by itself.
    pub fn noise_floor(&self, exact: &Logprobs, perturbed: &Logprobs) -> f64 {
        let moved = |id: u32| perturbed.of(id) - exact.of(id);
        let likeliest = exact.0.iter().take(NOISE_SAMPLE).map(|&(id, _)| moved(id));
        let mut spread = centred(likeliest.filter(|x| x.is_finite()));
        spread.pop();
        let variance = norm(&spread).powi(2);
        let (shown, predicted) = if self.is_choice() {
            let rival = self.seen.chosen.filter(|&id| id != exact.0[0].0);
            (
                moved(exact.0[0].0) - moved(rival.unwrap_or(exact.0[1.min(exact.0.len() - 1)].0)),
                2.0 * variance,
            )
        } else {
            let ids = || self.seen.logprobs.iter().map(|&(id, _)| id);
            let count = ids().count() as f64;
            // Their mean differs from the normalizer as far as their weights in the two do.
            let weight = |id: u32| if ids().any(|own| own == id) { 1.0 / count } else { 0.0 };
            let common: f64 =
                exact.0.iter().map(|&(id, own)| (weight(id) - own.exp()).powi(2)).sum();
            (norm(&centred(ids().map(moved))), variance * (count - 1.0 + common) / count)
        };
        let mean = if shown.is_finite() { shown.powi(2).midpoint(predicted) } else { predicted };
        mean.sqrt().max(LEAST_NOISE)
    }

    /// KL(model ‖ engine), with all unlisted tokens as one. From a sampled token alone, it is
    /// Schulman's estimate of the other direction.
    pub fn kl(&self, expected: &Logprobs) -> Option<f64> {
        let pairs = self.seen.logprobs.iter().map(|&(id, own)| (expected.of(id), f64::from(own)));
        let pairs: Vec<_> = pairs.collect();
        if let [(ours, theirs)] = pairs[..]
            && self.seen.at >= 0
            && !self.sequence.is_greedy
        {
            return Some((ours - theirs).exp_m1() - (ours - theirs));
        }
        let rest = |side: fn(&(f64, f64)) -> f64| {
            (1.0 - pairs.iter().map(|pair| side(pair).exp()).sum::<f64>()).max(LEAST_REST).ln()
        };
        let rests = (rest(|pair| pair.0), rest(|pair| pair.1));
        // Each term is at least 0, even where rounding leaves the sums unequal.
        let term = |&(ours, theirs): &(f64, f64)| ours.exp() * (ours - theirs - 1.0) + theirs.exp();
        (!pairs.is_empty()).then(|| pairs.iter().chain([&rests]).map(term).sum())
    }

    /// The engine's likeliest token, if it was asked for that and chose another.
    pub fn passed_over(&self) -> Option<u32> {
        let of = |id| self.seen.logprobs.iter().find(|(own, _)| *own == id).map(|own| own.1);
        let chosen = self.seen.chosen.filter(|_| self.sequence.is_greedy && self.seen.at >= 0)?;
        self.likeliest().filter(|&id| of(id) > of(chosen))
    }

    /// The engine's likeliest token, where that is known.
    pub fn likeliest(&self) -> Option<u32> {
        let best = self.seen.logprobs.iter().max_by(|a, b| a.1.total_cmp(&b.1));
        match self.seen.logprobs.len() {
            0 | 1 => self.seen.chosen.filter(|_| self.sequence.is_greedy && self.seen.at >= 0),
            // The server's own choice could not be read, and so is not among them.
            _ if self.seen.chosen.is_none() => None,
            _ => best.map(|&(id, _)| id),
        }
    }
}
