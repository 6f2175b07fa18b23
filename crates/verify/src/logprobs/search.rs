//! Seeks the edits that explain an engine's errors. Each is fitted to some tokens, and must then
//! remove the error of others.
//!
//! Errors that pass are searched too. Quantization noise can be larger than a fault, but no edit
//! removes it.

use bloomery_checkpoint::Progress;

use super::assess::{Assessment, Group, Judge, Precision};
use super::edit::{Edit, Kind};
use super::fit::{Fitter, Trial, with};
use super::sampler::fit_together;
use super::thresholds::{
    LEAST_SHARE, LEAST_SIGNIFICANCE, LONG_FROM, RIVAL_RATIO, SUSPICIOUS_RATIO,
};
use super::tokens::Token;
use crate::Result;
use crate::endpoint::Purpose;

/// Enough for three faults, and to fit two of them again.
const MAX_ROUNDS: usize = 5;
/// More would make a fit slower and no surer.
const MAX_FITTED_TOKENS: usize = 192;
/// Of the kinds that fit, those within this ratio of the best error go on to all the tokens.
const CONTENDER_RATIO: f64 = 1.5;
const MAX_CONTENDERS: usize = 3;

pub struct Explanation {
    /// Under the edits that were found.
    pub after: Assessment,
    /// A kind that was found, and another that fits as well.
    pub rivals: Vec<(Kind, Kind)>,
}

/// `None` if no edit explains any of `before`.
pub fn explain(
    judge: Judge,
    before: &Assessment,
    progress: &dyn Progress,
) -> Result<Option<Explanation>> {
    let mut found: Option<Explanation> = None;
    for _ in 0..MAX_ROUNDS {
        let state = found.as_ref().map_or(before, |found| &found.after);
        let is_exact = state.precision_of(|_| true) == Some(Precision::F16);
        if is_exact || state.errors.iter().any(|error| !error.is_finite()) {
            break;
        }
        let search = Search { judge, state, progress };
        let Some((edit, others)) = search.next_edit()? else { break };
        let mut after = judge.assess(&with(&state.edits, edit))?;
        let together = fit_together(judge, &after)?;
        if together != after.edits {
            after = judge.assess(&together)?;
        }
        // The likeliest tokens of a very noisy engine are so partly by chance, which a temperature
        // would seem to explain.
        if !lowers_kl(judge, state, &after) {
            break;
        }
        let mut rivals = found.map(|found| found.rivals).unwrap_or_default();
        rivals.extend(others.into_iter().map(|other| (edit.kind, other)));
        found = Some(Explanation { after, rivals });
    }
    let Some(mut found) = found else { return Ok(None) };
    // Each was fitted to a part of the tokens, and all but the last while others were still missing.
    let mut unsure = found.after.edits.clone();
    unsure.pop_if(|last| is_round(last.value));
    for edit in unsure.into_iter().rev() {
        let ranges = judge.models.reference.settings().ranges(0, false, &[]);
        let Some(fit) = ranges.iter().find(|range| range.kind == edit.kind).and_then(|own| own.fit)
        else {
            continue;
        };
        let fitter = Fitter {
            judge,
            state: &found.after,
            edits: &found.after.edits,
            tokens: judge.tokens.to_vec(),
        };
        let better = fitter.refit(edit, fit)?.map_or(edit, |trial| trial.edit);
        if better != edit {
            found.after = judge.assess(&with(&found.after.edits, better))?;
        }
    }
    without_spare_edits(judge, found).map(Some)
}

/// Whether it has one significant digit or is a power of two, which a fit seldom gives by chance.
fn is_round(value: f64) -> bool {
    format!("{value:.0e}").parse() == Ok(value) || value.log2().fract() == 0.0
}

/// Whether KL falls too, in the groups whose error does.
fn lowers_kl(judge: Judge, before: &Assessment, after: &Assessment) -> bool {
    let groups = after.improved_on(before);
    let total = |state: &Assessment| -> f64 {
        let own = judge.tokens.iter().filter(|token| groups.contains(&Group::of(token)));
        own.filter_map(|token| token.kl(&state.expected[token.index])).sum()
    };
    total(after) <= (1.0 - LEAST_SHARE) * total(before)
}

/// An early edit may only have stood in for a later one.
fn without_spare_edits(judge: Judge, mut found: Explanation) -> Result<Explanation> {
    for edit in found.after.edits.clone() {
        let others: Vec<_> = found.after.edits.iter().copied().filter(|own| *own != edit).collect();
        if others.is_empty() {
            break;
        }
        let without = judge.assess(&others)?;
        let total = |errors: &[f64]| {
            errors.iter().zip(&found.after.floors).map(|(e, floor)| e / floor).sum::<f64>()
        };
        if total(&without.errors) <= RIVAL_RATIO * total(&found.after.errors)
            && without.passes() >= found.after.passes()
        {
            found.after = without;
        }
    }
    Ok(found)
}

struct Search<'a> {
    judge: Judge<'a>,
    state: &'a Assessment,
    progress: &'a dyn Progress,
}

impl<'a> Search<'a> {
    fn fitter(&self, tokens: Vec<Token<'a>>) -> Fitter<'a> {
        Fitter { judge: self.judge, state: self.state, edits: &self.state.edits, tokens }
    }

    /// The best edit, and other kinds that fit as well.
    fn next_edit(&self) -> Result<Option<(Edit, Vec<Kind>)>> {
        for tokens in self.scopes() {
            if let Some(found) = self.search(tokens)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The short sequences, which are cheap to run again, and any group that is worse than they are.
    fn scopes(&self) -> Vec<Vec<Token<'a>>> {
        let Self { judge, state, .. } = *self;
        let those = |chosen: &dyn Fn(&Token) -> bool| {
            judge.tokens.iter().copied().filter(chosen).collect::<Vec<_>>()
        };
        let short = those(&|token| {
            token.sequence.purpose == Purpose::Short || Group::of(token) == Group::Rollouts
        });
        let ratio = |tokens: &[Token]| {
            judge.ratio(&Vec::from_iter(tokens), &state.errors, &state.floors, false)
        };
        let is_short_wrong = short.iter().any(|token| state.fails(Group::of(token)));
        let is_worse = |&group: &Group| {
            let own = those(&|token| Group::of(token) == group);
            state.fails(group) || ratio(&own) > SUSPICIOUS_RATIO * ratio(&short)
        };
        let worse = [Group::Long, Group::Own, Group::Chat].into_iter().find(is_worse);
        let worse = worse.map(|group| those(&|token| Group::of(token) == group));
        let scopes = if is_short_wrong { [Some(short), None] } else { [Some(short), worse] };
        scopes.into_iter().flatten().filter(|tokens| tokens.len() > 1).collect()
    }

    fn search(&self, tokens: Vec<Token<'a>>) -> Result<Option<(Edit, Vec<Kind>)>> {
        let is_long = tokens.iter().all(|token| token.position() >= LONG_FROM);
        let (fitted, held_out) = split(tokens);
        let (fitter, checker) = (self.fitter(fitted), self.fitter(held_out));
        let longest = fitter.tokens.iter().map(Token::position).max().unwrap_or(0);
        let models = self.judge.models;
        let mut ranges =
            models.reference.settings().ranges(longest, models.base.is_some(), &self.state.edits);
        let only_choices = fitter.tokens.iter().all(Token::is_choice);
        ranges.retain(|range| match range.kind.is_samplers() {
            true => range.kind.is_penalty() || !only_choices,
            // Each trial on a long prompt is dear, and short ones show the other kinds as well.
            false => range.kind.grows_with_length() || !is_long || self.has_only_long_tokens(),
        });
        self.progress.start("trying causes", ranges.len() as u64, bloomery_checkpoint::Unit::Steps);
        let mut fits = Vec::new();
        for range in &ranges {
            fits.extend(fitter.fit(range)?);
            self.progress.advance(1);
        }
        fits.sort_by(|a, b| a.error().total_cmp(&b.error()));
        let least = fits.first().map_or(0.0, Trial::error);
        fits.retain(|fit| fit.error() <= CONTENDER_RATIO * least);

        let (everything, mut confirmed) = (self.fitter(self.judge.tokens.to_vec()), Vec::new());
        for Trial { edit, .. } in fits.into_iter().take(MAX_CONTENDERS) {
            let Some(after) = checker.try_edit(edit)? else { continue };
            if is_improved(&checker.unchanged(edit), &after) {
                let whole = everything.try_edit(edit)?;
                confirmed.extend(
                    whole.filter(|whole| whole.error() < everything.unchanged(edit).error()),
                );
            }
        }
        let least = confirmed.iter().map(Trial::error).fold(f64::INFINITY, f64::min);
        confirmed.retain(|trial| trial.error() <= RIVAL_RATIO * least);
        confirmed.sort_by(|a, b| a.error().total_cmp(&b.error()));
        let Some((best, others)) = confirmed.split_first() else { return Ok(None) };
        Ok(Some((best.edit, others.iter().map(|other| other.edit.kind).collect())))
    }

    fn has_only_long_tokens(&self) -> bool {
        self.judge.tokens.iter().all(|token| token.position() >= LONG_FROM)
    }
}

/// Tokens to fit to, and the others. They come from different sequences, if there are several.
fn split(tokens: Vec<Token>) -> (Vec<Token>, Vec<Token>) {
    let runs: Vec<_> = tokens.chunk_by(|a, b| std::ptr::eq(a.sequence, b.sequence)).collect();
    let parts = if runs.len() > 1 { runs } else { tokens.chunks(1).collect() };
    let (mut fitted, mut held_out) = (Vec::new(), Vec::new());
    for (index, part) in parts.into_iter().enumerate() {
        let room = if index % 2 == 0 { MAX_FITTED_TOKENS - fitted.len() } else { 0 };
        let (taken, left) = part.split_at(room.min(part.len()));
        fitted.extend(taken);
        held_out.extend(left);
    }
    (fitted, held_out)
}

/// Whether enough of the error is gone, and from enough tokens.
fn is_improved(before: &Trial, after: &Trial) -> bool {
    // Bounded, so that no one token decides.
    let gains =
        before.errors().zip(after.errors()).filter(|(a, b)| a != b).map(|(a, b)| (a - b) / (a + b));
    let (sum, squares, count) =
        gains.fold((0.0, 0.0, 0.0), |(s, q, n), gain| (s + gain, q + gain * gain, n + 1.0));
    let standard_error =
        ((squares / count - (sum / count).powi(2)).max(0.0) / (count - 1.0)).sqrt();
    after.error() <= (1.0 - LEAST_SHARE) * before.error()
        && count >= LEAST_SIGNIFICANCE
        && sum / count >= LEAST_SIGNIFICANCE * standard_error
}
