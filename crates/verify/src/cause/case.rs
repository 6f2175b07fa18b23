//! A divergence as causes see it: steps to edit, and a record to reproduce.

use std::collections::HashMap;
use std::rc::Rc;

use bloomery_runtime::internal::{Matrix, Op, StageId};

use super::fit::PROGRESS;
use super::{Edit, Sites};
use crate::columns;
use crate::replay::native::Steps;
use crate::replay::native::span::{Judged, Span};
use crate::replay::native::step::Step;
use crate::tolerance::pattern::wrong_tokens;
use crate::tolerance::precision;

/// The share of the floor under which a token's error stops mattering to a fit.
const FINE_ENOUGH: f64 = 0.5;
/// The squared error of a token that is not finite.
const HOPELESS: f64 = 1e30;

pub struct Case<'a, 'c> {
    pub library: &'a Steps<'a>,
    pub span: &'c Span<'a>,
    pub recorded: &'c Matrix,
    pub judged: &'c Judged,
    /// The tokens that are clearly wrong, in order.
    pub wrong: Vec<usize>,
    /// By token, what makes a squared error relative.
    pub weights: Vec<f64>,
    /// The loss with no edit.
    pub loss: f64,
    fine: f64,
}

impl<'a, 'c> Case<'a, 'c> {
    pub fn new(
        library: &'a Steps<'a>,
        span: &'c Span<'a>,
        recorded: &'c Matrix,
        judged: &'c Judged,
    ) -> Self {
        let replayed = &judged.output().clean;
        let either =
            |(recorded, replayed): (f64, f64)| if recorded > 0.0 { recorded } else { replayed };
        let weights =
            columns::token_weights(recorded).into_iter().zip(columns::token_weights(replayed));
        // A wrong scale can inflate the floor, so it counts only up to what INT4 has.
        let floor = judged.measure.floor.min(0.2).max(precision::roundoff(span.precision).into());
        let mut case = Self {
            library,
            span,
            recorded,
            judged,
            wrong: wrong_tokens(replayed, recorded, &judged.variance),
            weights: weights.map(either).collect(),
            loss: 0.0,
            fine: (FINE_ENOUGH * floor).powi(2),
        };
        case.loss = case.loss_of(replayed);
        case
    }

    /// Whether the steps are the engine's, so that an edit undoes the fault instead of making it.
    pub fn undoing(&self) -> bool {
        self.span.trace_is_reference
    }

    /// The engine's and the reference's, of what the steps have and what the record shows.
    pub fn sides<T>(&self, own: T, shown: T) -> (T, T) {
        if self.undoing() { (own, shown) } else { (shown, own) }
    }

    /// The side that the record comes from.
    pub fn recorder(&self) -> &'static str {
        if self.undoing() { "reference" } else { "engine" }
    }

    /// Any step of the model, in or out of the span.
    pub fn named(&self, label: &str) -> Option<Step> {
        self.library.named(label)
    }

    /// Whether the tokens before `onset` are right, but for the odd one that took another expert.
    pub fn is_right_before(&self, onset: usize) -> bool {
        10 * self.wrong.iter().filter(|&&token| token < onset).count() <= onset
    }

    pub fn tokens(&self) -> usize {
        self.span.pass.ids.len()
    }

    /// The positions at which a fault that spares the first tokens may begin: where the error first
    /// stands out, just before that, and where decoding began.
    pub fn onsets(&self) -> Vec<usize> {
        let errors = self.errors(&self.judged.output().clean);
        let mut mean = 0.0;
        let mut jump = (0.0, 0);
        for (token, error) in errors.iter().enumerate() {
            let ratio = error / (mean + self.fine);
            if token > 0 && ratio > jump.0 {
                jump = (ratio, token);
            }
            mean += (error - mean) / (token + 1) as f64;
        }
        let first = self.wrong.first().copied().unwrap_or(0);
        let mut onsets = vec![first, first.saturating_sub(1), jump.1, self.span.pass.prefill];
        onsets.retain(|&onset| onset > 0 && onset < self.tokens() && self.span.rows.is_none());
        onsets.sort_unstable();
        onsets.dedup();
        onsets
    }

    pub fn input(&self, step: &Step, slot: usize) -> &'c Matrix {
        &self.judged.values[&step.stage.inputs[slot]].clean
    }

    pub fn output(&self, step: &Step) -> &'c Matrix {
        &self.judged.values[&step.id].clean
    }

    /// The steps that `pick` takes: all together, and then each alone.
    pub fn sites(&self, plural: &str, pick: fn(&Step) -> bool) -> Vec<Sites> {
        Sites::of(&self.span.steps, plural, pick)
    }

    /// The steps that `pick` takes, each with the output that the record implies for it. That is
    /// known where only copies, sums and rope lie between the two.
    pub fn targets(&self, pick: fn(&Step) -> bool) -> Vec<(&'c Step, Matrix)> {
        let own = |id: StageId| self.span.steps.iter().find(|step| step.id == id);
        let (mut step, mut target, mut found) =
            (self.span.last(), self.recorded.clone(), Vec::new());
        while target.width() == step.stage.width && target.is_finite() {
            if pick(step) {
                found.push((step, target.clone()));
            }
            let slot = match &step.stage.op {
                _ if !step.is_plain() => break,
                Op::Copy | Op::Cache => 0,
                Op::Add => {
                    target = target.zip(self.input(step, 0), |sum, residual| sum - residual);
                    1
                }
                Op::Rope { rope, head_dim } => {
                    let gain = rope.amplitude.recip() as f32;
                    target = super::rotation::turn(
                        target,
                        rope,
                        *head_dim,
                        self.span.pass,
                        gain,
                        |position, f| -f64::from(position as f32 * f),
                    );
                    0
                }
                _ => break,
            };
            let Some(earlier) = own(step.stage.inputs[slot]) else { break };
            step = earlier;
        }
        found
    }

    /// Whether a search that replays the span many times can be spared, as every step that `pick`
    /// takes has a target to fit directly.
    pub fn is_direct(&self, pick: fn(&Step) -> bool) -> bool {
        self.targets(pick).len() == self.span.steps.iter().filter(|step| pick(step)).count()
    }

    /// The span's output under `edit`, or `None` if that changes no step.
    pub fn replay(&self, edit: &Edit) -> Option<Matrix> {
        let mut changed: HashMap<StageId, Matrix> = HashMap::new();
        for step in &self.span.steps {
            let mut step = step.clone();
            if edit(&mut step).is_some()
                || step.stage.inputs.iter().any(|id| changed.contains_key(id))
            {
                let input = |id| changed.get(id).unwrap_or_else(|| &self.judged.values[id].clean);
                let inputs: Vec<_> = step.stage.inputs.iter().map(input).collect();
                let output = step.eval(&inputs, self.span.pass);
                changed.insert(step.id, output);
            }
        }
        changed.remove(&self.span.last().id)
    }

    pub fn edited(&self, edits: &[&Edit]) -> Span<'a> {
        let mut span = self.span.clone();
        for step in &mut span.steps {
            edits.iter().for_each(|edit| _ = edit(step));
        }
        span
    }

    /// Each token's relative squared error.
    pub fn errors(&self, output: &Matrix) -> Vec<f64> {
        let rows = output.rows().zip(self.recorded.rows()).zip(&self.weights);
        rows.map(|((a, b), weight)| (columns::squared_distance(a, b) * weight).min(HOPELESS))
            .collect()
    }

    /// How much a token with this error counts in a fit.
    pub fn trust(&self, error: f64) -> f64 {
        (self.fine + error).recip()
    }

    /// The sum of the logarithms of the tokens' errors. A token that took another expert, or whose
    /// angle has wrapped, then cannot outweigh the rest.
    pub fn loss_of(&self, output: &Matrix) -> f64 {
        self.errors(output).into_iter().map(|error| (error / self.fine).ln_1p()).sum()
    }

    pub fn loss_with(&self, edit: &Edit) -> f64 {
        self.replay(edit).map_or(self.loss, |output| self.loss_of(&output))
    }

    /// Whether the record cannot tell `other` from the `fitted` edit.
    pub fn fits_alike(&self, fitted: &Edit, other: &Edit) -> bool {
        self.loss_with(other) <= self.loss_with(fitted) + PROGRESS
    }
}

/// An edit to `step` alone.
pub fn at<'a>(step: &Step, change: impl Fn(&mut Step) + 'a) -> Edit<'a> {
    let id = step.id;
    Rc::new(move |step| (step.id == id).then(|| change(step)))
}
