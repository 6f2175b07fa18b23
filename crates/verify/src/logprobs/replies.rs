//! What the generated tokens themselves show: a stop token that did not stop, and texts that the
//! server may have split into other tokens than the tokenizer does.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::Tokenizer;

use super::distribution::Logprobs;
use super::tokens::{Models, Token, tokens_of};
use crate::Result;
use crate::endpoint::Sequence;
use crate::schema::{Cause, Check, Finding};
use crate::trace::input::show_ids;

/// The nats by which a stop token must lead a greedy choice, where only the model's logits show that.
/// It is more than the noise of 4-bit weights.
const CLEAR_LEAD: f64 = 3.0;

pub struct Replies<'a> {
    pub models: Models<'a>,
    pub tokenizer: &'a Tokenizer,
    pub stop_ids: &'a BTreeSet<u32>,
}

impl Replies<'_> {
    /// Finds a lost stop token. Of a reply that is only text, it drops the tokens that are in doubt.
    pub fn review(&self, sequences: &mut [Sequence]) -> Result<Option<Finding>> {
        let tokens = tokens_of(sequences);
        let is_stop = |id: &u32| self.stop_ids.contains(id);
        let is_followed = |token: &&Token| {
            token.seen.at >= 0
                && token.sequence.observations.last().is_some_and(|last| last.at > token.seen.at)
        };
        let overrun =
            tokens.iter().filter(is_followed).find_map(|token| token.seen.chosen.filter(is_stop));
        let mut passed_over: Vec<_> = tokens.iter().filter_map(Token::passed_over).collect();
        let is_stated = !passed_over.is_empty();

        let choices: Vec<_> = tokens.into_iter().filter(Token::is_choice).collect();
        let mut ends = vec![isize::MAX; sequences.len()];
        for (token, predicted) in choices.iter().zip(self.models.predict(&choices, &[], None)?) {
            let index = sequences.iter().position(|own| std::ptr::eq(own, token.sequence));
            let (end, expected) =
                (&mut ends[index.expect("it is one of them")], token.logprobs(&predicted, &[]));
            let (likeliest, lead) = (expected.0[0].0, token.residual(&expected)[0]);
            if token.seen.at < *end {
                // A text does not show a special token, so one may lie before this.
                let is_in_doubt = self.is_in_doubt(token, &expected);
                *end = if is_in_doubt { token.seen.at } else { *end };
                let counts = lead > CLEAR_LEAD && (!is_in_doubt || is_stop(&likeliest));
                passed_over.extend(counts.then_some(likeliest));
            }
        }
        for (sequence, end) in sequences.iter_mut().zip(ends) {
            sequence.observations.retain(|seen| seen.at < end);
        }
        // A penalty passes over any token that has come before.
        let avoided = passed_over.first().filter(|_| passed_over.iter().all(is_stop));
        let lost = overrun
            .map(|id| (id, "goes on after", true))
            .or(avoided.map(|&id| (id, "passes over", is_stated)));
        Ok(lost.map(|(id, how, confirmed)| {
            let detail = format!(
                "the server {how} the stop token {}",
                show_ids(&[id], Some(self.tokenizer))
            );
            let (id, fix) = (
                "stop-token",
                "add it to the ids at which the server stops, and turn `ignore_eos` off".into(),
            );
            let cause = Cause { id, confirmed, detail, fix, alternatives: Vec::new() };
            let evidence = "a reply does not end where the model's does".into();
            Finding {
                cause: Some(cause),
                ..Finding::bare("eos_token_id", Check::Settings, evidence)
            }
        }))
    }

    /// Whether a token that the model prefers could have given the same text.
    fn is_in_doubt(&self, token: &Token, expected: &Logprobs) -> bool {
        let (sequence, at) = (token.sequence, token.seen.at as usize);
        let spelling = |at, id| sequence.spelling(self.tokenizer, at, id).unwrap_or_default();
        let rest: String =
            (at..sequence.output.len()).map(|at| spelling(at, sequence.output[at])).collect();
        let mut preferred = expected.0.iter().take_while(|(id, _)| Some(*id) != token.seen.chosen);
        // Servers trim a reply, and leave special tokens out of it.
        let fits = |id: u32| {
            let text = spelling(at, id);
            let is_hidden = self.tokenizer.decode(&[id]).is_ok_and(|shown| shown.is_empty());
            is_hidden || rest.starts_with(if at == 0 { text.trim_start() } else { &text })
        };
        preferred.by_ref().take(2).any(|&(id, _)| fits(id))
    }
}
