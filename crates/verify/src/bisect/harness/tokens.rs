//! Whether an engine generated the right tokens.
//!
//! Two correct greedy runs can pick different tokens at a near tie, and then differ from there on.
//! So the engine's own tokens are fed to the model, and each must be the model's top choice or tie
//! with it.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::Tokenizer;
use bloomery_runtime::internal::{Activations, Matrix, OptionsExt, Pass, Session, check_ids};
use bloomery_runtime::{Device, Options};

use super::{Host, Proof, ProofStatus, Result, counted};
use crate::compare::stops::Stops;
use crate::diff::Side;
use crate::eval::predictor::Predictor;
use crate::replay::torch::{Numerics, Server, TorchModel};

/// Tokens tie if their logits are within this many standard deviations of the error that bf16
/// activations cause in a difference of two logits. No engine has coarser activations, so the same
/// case works for every engine.
const TIE_DEVIATIONS: f32 = 4.0;
/// However unstable the logits, a token that is less than half as likely as the best is wrong.
const WIDEST_TIE: f32 = std::f32::consts::LN_2;
/// The deviation is measured over this many of the likeliest tokens.
const CONTENDERS: usize = 32;

/// What an engine printed.
#[derive(Clone)]
pub(crate) enum Reply {
    Ids(Vec<u32>),
    Text(String),
}

/// Uses the model to decide which tokens may follow a prompt.
pub(crate) struct TokenChecker<'a> {
    model: Predictor<'a>,
    prompt: &'a [u32],
    quantize_activations: Activations,
    tokenizer: Option<Tokenizer>,
    stops: BTreeSet<u32>,
    /// Rows of the head past this are padding.
    limit: usize,
}

impl<'a> TokenChecker<'a> {
    pub fn new(
        model: Side<'a>,
        prompt: &'a [u32],
        quantize_activations: Activations,
        host: &Host,
    ) -> Result<Self> {
        let tokenizer = model.tokenizer()?;
        let (model, stops) = match model {
            Side::Model(model) => (Predictor::Native(model), model.stop_ids(tokenizer.as_ref())?),
            _ => {
                let stored = model.generic().expect("a case's model is a checkpoint");
                let Stops { stated, named, .. } = Stops::of_generic(stored, tokenizer.as_ref())?;
                let server = Server::start(&host.python, host.options.device)?;
                (
                    Predictor::Torch(TorchModel::load(&server, Some(stored))?),
                    stated.into_iter().chain(named).collect(),
                )
            }
        };
        let limit = tokenizer.as_ref().map_or(usize::MAX, Tokenizer::id_limit);
        let limit = limit.min(model.vocabulary()).max(1);
        Ok(Self { model, prompt, quantize_activations, tokenizer, stops, limit })
    }

    fn options(&self, dtype: FloatType) -> Options {
        let mut options = Options::new(Device::Reference);
        options.dtype = Some(dtype);
        options.decisions_mut().quantize_activations = self.quantize_activations;
        options
    }

    /// The greedy tokens that every correct engine generates: up to `count`, and up to a near tie.
    pub fn certain_tokens(&self, count: usize) -> Result<Vec<u32>> {
        let (options, capacity) = (self.options(FloatType::F32), self.prompt.len() + count);
        let start = |model| Session::new(model, &options, capacity, None, false);
        let mut session = self.model.native().map(start).transpose()?;
        let mut ids: Vec<u32> = Vec::new();
        while ids.len() < count && !ids.last().is_some_and(|id| self.stops.contains(id)) {
            let fed = ids.last().map_or(self.prompt, std::slice::from_ref);
            let next = match &mut session {
                Some(session) => Some(session.feed(fed, self.limit)?),
                None => self.choices(&ids)?.last().and_then(|choices| choices.first().copied()),
            };
            let Some(next) = next else { break };
            ids.push(next);
        }
        let steps = ids.iter().zip(self.choices(&ids)?);
        Ok(steps.take_while(|(id, choices)| *choices == [**id]).map(|(id, _)| *id).collect())
    }

    /// After the prompt, and after each of `ids`: the best token, and those that tie with it.
    fn choices(&self, ids: &[u32]) -> Result<Vec<Vec<u32>>> {
        let all = [self.prompt, ids].concat();
        let logits = |dtype| -> Result<Matrix> {
            match &self.model {
                Predictor::Native(model) => {
                    let pass = Pass { prefill: self.prompt.len(), ..Pass::together(&all, 0) };
                    let mut recording = Session::record(model, &self.options(dtype), pass)?;
                    Ok(recording.stages.pop().expect("a graph ends in its head").1)
                }
                Predictor::Torch(model) => {
                    let noise =
                        (dtype != FloatType::F32).then(|| Numerics::new(dtype, Default::default()));
                    Ok(model.logits(&all, noise.as_ref())?)
                }
            }
        };
        let (exact, rounded) = (logits(FloatType::F32)?, logits(FloatType::Bf16)?);
        let rows = exact.rows().zip(rounded.rows()).skip(self.prompt.len() - 1);
        Ok(rows.map(|(exact, rounded)| tied(&exact[..self.limit], rounded)).collect())
    }

    /// The text that `ids` add to the prompt.
    fn text(&self, ids: &[u32]) -> Result<Option<String>> {
        let Some(tokenizer) = &self.tokenizer else { return Ok(None) };
        Ok(Some(tokenizer.continuation(self.prompt, ids)?))
    }

    /// What is left of `reply` after `ids`, if it begins with them. Programs add and trim space
    /// around a text, so that is ignored.
    fn rest(&self, reply: &Reply, ids: &[u32]) -> Result<Option<Reply>> {
        let Reply::Text(text) = reply else { return Ok(reply.after_ids(ids)) };
        let Some(begun) = self.text(ids)? else { return Ok(None) };
        let (text, begun) = (text.trim(), begun.trim_start());
        // A token may end within a character.
        let whole = begun.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let rest = text.strip_prefix(whole).or((whole.trim_end() == text).then_some(""));
        Ok(rest.map(|rest| Reply::Text(rest.into())))
    }

    /// A guess at the tokens of `rest`. A wrong one only costs another pass.
    fn guess(&self, rest: &Reply) -> Result<Vec<u32>> {
        let ids = match (rest, &self.tokenizer) {
            (Reply::Ids(ids), _) => ids.clone(),
            (Reply::Text(text), Some(tokenizer)) => {
                let added = tokenizer.encode("")?.len();
                tokenizer.encode(text)?.into_iter().skip(added).collect()
            }
            (Reply::Text(_), None) => Vec::new(),
        };
        Ok(ids.into_iter().take_while(|&id| (id as usize) < self.limit).collect())
    }

    /// Checks the first `count` tokens of `reply` against `expected`, and after those against the
    /// model's own choices.
    pub(super) fn judge(&self, reply: Reply, expected: &[u32], count: usize) -> Result<Proof> {
        if matches!(reply, Reply::Text(_)) && self.tokenizer.is_none() {
            return Ok(
                ProofStatus::Error.with("the engine prints text, and the model has no tokenizer")
            );
        }
        if let Some(model) = self.model.native() {
            check_ids(&[self.prompt, expected].concat(), &model.settings)?;
        }
        let mut checked = Checked { ids: Vec::new(), rest: reply.clone(), ties: 0 };
        while let Some(&id) = expected.get(checked.ids.len()) {
            let Some((_, rest)) = self.step(&reply, &checked.ids, &[id])? else { break };
            checked.ids.push(id);
            checked.rest = rest;
        }
        let mut due = expected.get(checked.ids.len()).copied();
        let unfinished = |ids: &[u32]| {
            ids.len() < count && !ids.last().is_some_and(|id| self.stops.contains(id))
        };
        while unfinished(&checked.ids) {
            let mut draft = [checked.ids.clone(), self.guess(&checked.rest)?].concat();
            draft.truncate(count - 1);
            for (at, choices) in
                self.choices(&draft)?.into_iter().enumerate().skip(checked.ids.len())
            {
                let wanted = due.take().or(choices.first().copied());
                // The engine may differ from an expected token only if that token is part of the
                // tie.
                let excusable = wanted.is_some_and(|id| choices.contains(&id));
                let taken = self.step(&reply, &checked.ids, &choices)?.filter(|_| excusable);
                let Some((id, rest)) = taken else { return self.wrong(&checked, wanted) };
                checked.ids.push(id);
                checked = Checked {
                    rest,
                    ties: checked.ties + usize::from(Some(id) != wanted),
                    ..checked
                };
                if draft.get(at) != Some(&id) || !unfinished(&checked.ids) {
                    break;
                }
            }
        }
        let standard = if expected.is_empty() { "the model's greedy choice" } else { "expected" };
        let mut detail = format!("{} as {standard}", counted(checked.ids.len(), "token"));
        if checked.ties > 0 {
            detail += &format!(", except at {}", counted(checked.ties, "near tie"));
        }
        Ok(ProofStatus::Passed.with(detail))
    }

    /// The one of `choices` that comes next in `reply` after `ids`, and the rest of the reply after
    /// it.
    fn step(&self, reply: &Reply, ids: &[u32], choices: &[u32]) -> Result<Option<(u32, Reply)>> {
        let mut fitting = Vec::new();
        for &id in choices {
            // An engine need not print the token that stops it, but it must stop.
            let rest = match self.stops.contains(&id) {
                true => reply
                    .after_ids(&[ids, &[id]].concat())
                    .or(self.rest(reply, ids)?.filter(|rest| rest.len() == 0)),
                false => self.rest(reply, &[ids, &[id]].concat())?,
            };
            fitting.extend(rest.map(|rest| (id, rest)));
        }
        Ok(fitting.into_iter().min_by_key(|(_, rest)| rest.len()))
    }

    fn wrong(&self, checked: &Checked, wanted: Option<u32>) -> Result<Proof> {
        let Some(id) = wanted else {
            return Ok(ProofStatus::Error.with("the model's own logits are not finite"));
        };
        let word = self.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(&[id])).transpose()?;
        let word = word.map(|word| format!(" ({word:?})")).unwrap_or_default();
        let mismatch = checked.rest.mismatch(checked.ids.len(), id);
        Ok(ProofStatus::Failed.with(format_args!("{mismatch}{word}")))
    }
}

/// How much of a reply has been checked.
struct Checked {
    ids: Vec<u32>,
    rest: Reply,
    /// The tokens that were not the best, and tied with it.
    ties: usize,
}

impl Reply {
    fn len(&self) -> usize {
        match self {
            Self::Ids(ids) => ids.len(),
            Self::Text(text) => text.len(),
        }
    }

    fn after_ids(&self, begun: &[u32]) -> Option<Self> {
        let Self::Ids(ids) = self else { return None };
        ids.strip_prefix(begun).map(|rest| Self::Ids(rest.into()))
    }

    /// The message for a reply that has this instead of `wanted`, after `right` correct tokens.
    fn mismatch(&self, right: usize, wanted: u32) -> String {
        let found = match self {
            _ if self.len() == 0 => "stops".into(),
            Self::Ids(ids) => format!("gives {}", ids[0]),
            Self::Text(text) => format!("gives {:?}", text.chars().take(40).collect::<String>()),
        };
        format!("at token {} the engine {found}, expected {wanted}", right + 1)
    }

    /// Checks it without a model, and so with no allowance for a tie.
    pub(super) fn judge_exactly(&self, expected: &[u32]) -> Proof {
        let Self::Ids(ids) = self else {
            return ProofStatus::Error
                .with("the engine prints text, and no `model` gives a tokenizer");
        };
        let right = ids.iter().zip(expected).take_while(|(a, b)| a == b).count();
        match expected.get(right) {
            None => {
                ProofStatus::Passed.with(format_args!("{} as expected", counted(right, "token")))
            }
            Some(&id) => ProofStatus::Failed.with(format_args!(
                "{}; with no `model`, a near tie cannot be told from a fault",
                Self::Ids(ids[right..].into()).mismatch(right, id)
            )),
        }
    }
}

/// The best token of `exact`, and then those that rounding like that of `rounded` could put first.
fn tied(exact: &[f32], rounded: &[f32]) -> Vec<u32> {
    let mut ids: Vec<usize> = (0..exact.len()).collect();
    ids.sort_by(|&a, &b| exact[b].total_cmp(&exact[a]));
    ids.truncate(CONTENDERS);
    // A shift of all logits changes no choice.
    let errors = ids.iter().map(|&id| rounded[id] - exact[id]);
    let mean = errors.clone().sum::<f32>() / ids.len() as f32;
    let variance = errors.map(|error| (error - mean).powi(2)).sum::<f32>() / ids.len() as f32;
    let margin = (TIE_DEVIATIONS * (2.0 * variance).sqrt()).min(WIDEST_TIE);
    let best = exact[ids[0]];
    ids.into_iter().filter(|&id| best - exact[id] <= margin).map(|id| id as u32).collect()
}
