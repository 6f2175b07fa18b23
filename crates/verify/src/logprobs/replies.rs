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
        let mut lost = tokens.iter().find_map(|token| self.passed_over(token));
        let choices: Vec<_> = tokens.into_iter().filter(Token::is_choice).collect();
        let mut ends = vec![isize::MAX; sequences.len()];
        for (token, predicted) in choices.iter().zip(self.models.predict(&choices, &[], None)?) {
            let index = sequences.iter().position(|own| std::ptr::eq(own, token.sequence));
            let (end, expected) =
                (&mut ends[index.expect("it is one of them")], token.logprobs(&predicted, &[]));
            let (likeliest, lead) = (expected.0[0].0, token.residual(&expected)[0]);
            if token.seen.at < *end
                && (self.stop_ids.contains(&likeliest) && lead > 0.0
                    || self.is_in_doubt(token, &expected))
            {
                *end = token.seen.at;
                // A text does not show a special token.
                let is_lost =
                    self.stop_ids.contains(&likeliest) && lead > CLEAR_LEAD && token.seen.at > 0;
                lost = lost.or(is_lost.then_some((
                    likeliest,
                    "goes on where the model is sure of",
                    false,
                )));
            }
        }
        for (sequence, end) in sequences.iter_mut().zip(ends) {
            sequence.observations.retain(|seen| seen.at < end);
        }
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

    /// A stop token that the server's own numbers show here, and how it treats it.
    fn passed_over(&self, token: &Token) -> Option<(u32, &'static str, bool)> {
        let Token { sequence, seen, .. } = token;
        let is_stop = |id: &u32| self.stop_ids.contains(id) && seen.at >= 0;
        let is_followed = sequence.observations.last().is_some_and(|last| last.at > seen.at);
        match (seen.chosen.filter(is_stop), token.likeliest().filter(is_stop)) {
            (Some(id), _) => is_followed.then_some((id, "goes on after", true)),
            (None, Some(id)) if sequence.is_greedy && seen.chosen.is_some() => {
                let of =
                    |id| seen.logprobs.iter().find(|(own, _)| Some(*own) == id).map(|own| own.1);
                (of(Some(id)) > of(seen.chosen)).then_some((id, "passes over", true))
            }
            _ => None,
        }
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
