//! Log-probabilities that are stored beside the wrong tokens of a rollout.

use bloomery_checkpoint::internal::Tokenizer;

use super::tokens::{Models, tokens_of};
use crate::Result;
use crate::endpoint::Sequence;
use crate::schema::{Cause, Check, Finding};

/// Tokenizing a text again changes its length by a token or two at each place.
const MAX_SHIFT: isize = 3;
/// The share of the error that a shift may leave. Unrelated tokens' values differ by far more than
/// any precision makes them.
const SHARE_LEFT: f64 = 0.35;
/// In nats. Under that, as in a run of tokens that are all certain, any shift fits.
const LEAST_ERROR: f64 = 0.25;
/// With fewer tokens after it, a shift could fit by chance.
const LEAST_TOKENS: usize = 8;

/// A rollout's values beside the model's, by the token's index in the output.
struct Pairs {
    stored: Vec<Option<f64>>,
    expected: Vec<Option<f64>>,
}

impl Pairs {
    /// The summed error of the tokens from `start` to `end`, if each has the value `shift` places on,
    /// and their number.
    fn error(&self, start: usize, end: usize, shift: isize) -> (f64, usize) {
        let error = |at: usize| {
            let stored = (*self.stored.get(at.checked_add_signed(shift)?)?)?;
            Some((stored - self.expected[at]?).abs())
        };
        (start..end)
            .filter_map(error)
            .fold((0.0, 0), |(sum, count), error| (sum + error, count + 1))
    }

    fn mean(&self, start: usize, end: usize, shift: isize) -> Option<f64> {
        let (sum, count) = self.error(start, end, shift);
        (count >= LEAST_TOKENS).then(|| sum / count as f64)
    }

    /// The first token from which, for a while, the values lie beside other tokens.
    fn first_slip(&self) -> Option<usize> {
        let length = self.stored.len();
        let slips = |&start: &usize| {
            let end = length.min(start + 2 * LEAST_TOKENS);
            let shifts = (-MAX_SHIFT..=MAX_SHIFT).filter_map(|shift| self.mean(start, end, shift));
            let least = shifts.fold(f64::INFINITY, f64::min);
            self.mean(start, end, 0)
                .is_some_and(|own| own > LEAST_ERROR && least < SHARE_LEFT * own)
        };
        (0..length).find(slips)
    }
}

/// Puts the values beside their tokens, or drops those that cannot be, and says which it was.
pub fn realign(
    models: Models,
    tokenizer: Option<&Tokenizer>,
    sequences: &mut [Sequence],
) -> Result<Option<Finding>> {
    let tokens = tokens_of(sequences);
    let mut predicted = tokens.iter().zip(models.predict(&tokens, &[], None)?);
    let mut all = Vec::new();
    for sequence in sequences.iter() {
        let mut pairs = Pairs {
            stored: vec![None; sequence.output.len()],
            expected: vec![None; sequence.output.len()],
        };
        for (token, distribution) in predicted.by_ref().take(sequence.observations.len()) {
            let (at, id) = (token.seen.at as usize, sequence.output[token.seen.at as usize]);
            let own = token.seen.logprobs.iter().find(|(own, _)| *own == id);
            pairs.stored[at] = own.map(|(_, logprob)| f64::from(*logprob));
            pairs.expected[at] = Some(token.logprobs(&distribution, &[]).of(id));
        }
        all.push(pairs);
    }
    let mean = |shift: isize| {
        let each = all.iter().map(|pairs| pairs.error(0, pairs.stored.len(), shift));
        let (sum, count) =
            each.fold((0.0, 0), |(sum, count), (error, own)| (sum + error, count + own));
        if count >= LEAST_TOKENS { sum / count as f64 } else { f64::NAN }
    };
    if let Some(shift) = [1, -1].into_iter().find(|&shift| mean(shift) < SHARE_LEFT * mean(0)) {
        for (sequence, pairs) in sequences.iter_mut().zip(&all) {
            sequence.observations.retain_mut(|seen| {
                let stored = (seen.at as usize)
                    .checked_add_signed(shift)
                    .and_then(|at| *pairs.stored.get(at)?);
                seen.logprobs = Vec::from_iter(seen.chosen.zip(stored.map(|own| own as f32)));
                stored.is_some()
            });
        }
        let whose = if shift == 1 { "the token before it" } else { "the token after it" };
        return Ok(Some(finding(
            (
                "logprob-shift",
                "the logits at one position give the log-probability of the token at the next",
            ),
            format!("each token's log-probability is that of {whose}"),
            format!(
                "moved by one place, their mean error falls from {:.2} to {:.2} nats",
                mean(0),
                mean(shift)
            ),
        )));
    }

    let (mut slipped, mut first) = (0, None);
    for (sequence, pairs) in sequences.iter_mut().zip(&all) {
        let slip = pairs.first_slip().or((sequence.surplus != 0).then_some(0));
        let Some(slip) = slip else { continue };
        let ids = &sequence.output;
        let again = tokenizer.and_then(|own| own.encode_bare(&own.spell(ids).ok()?).ok());
        first = first.or(Some((slip, sequence.surplus, again.map(|again| again == *ids))));
        slipped += 1;
        sequence.observations.retain(|seen| seen.at < slip as isize);
    }
    Ok(first.map(|(slip, surplus, is_canonical)| {
        let lengths = match surplus {
            0 => String::new(),
            _ => format!(
                "; it has {} {} log-probabilities than tokens",
                surplus.abs(),
                if surplus > 0 { "more" } else { "fewer" }
            ),
        };
        let place = if slip > 0 {
            format!(", in the first from about token {slip}")
        } else {
            String::new()
        };
        let evidence = format!(
            "in {slipped} of {} rollouts the values lie beside other tokens{place}{lengths}",
            all.len()
        );
        if is_canonical == Some(false) && surplus != 0 && slip == 0 {
            return Finding::bare("output_ids", Check::Input, evidence);
        }
        let mut found = finding(
            (
                "retokenization",
                "train on the ids that the engine sampled, and do not tokenize its text again",
            ),
            "the ids are not those that were sampled, as when the text is tokenized again".into(),
            evidence,
        );
        // The ids that were sampled are gone, so no replay can show that they would fit.
        found.cause.iter_mut().for_each(|cause| cause.confirmed = false);
        found
    }))
}

fn finding((id, fix): (&'static str, &str), detail: String, evidence: String) -> Finding {
    let cause = Cause { id, confirmed: true, detail, fix: fix.into(), alternatives: Vec::new() };
    Finding { cause: Some(cause), ..Finding::bare("output_ids", Check::Input, evidence) }
}
