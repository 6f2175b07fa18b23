//! What native causes may ask of a failing span, beyond what every replayer's can.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use bloomery_checkpoint::internal::{Op, StageId, StageKind};
use bloomery_runtime::internal::Matrix;

use super::{Case, Edit, Sites};
use crate::replay::native::{NativeReplayer, Step};

impl<'c> Case<'_, 'c> {
    pub fn tokens(&self) -> usize {
        self.span.pass.ids.len()
    }

    /// The positions at which a fault that spares the first tokens may begin: where the error first
    /// stands out, just before that, and where decoding began.
    pub fn onsets(&self) -> Vec<usize> {
        let errors = self.errors(self.judged.expected());
        let mut mean = 0.0;
        let mut jump = (0.0, 0);
        for (token, error) in errors.iter().enumerate() {
            let ratio = error / (mean + self.resolution);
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
        &self.judged.replayed.values[&step.stage.inputs[slot]].clean
    }

    pub fn output(&self, step: &Step) -> &'c Matrix {
        &self.judged.replayed.values[&step.id].clean
    }

    /// The output of any earlier stage: as it was recorded, or else computed from those that were.
    pub fn value_of(&self, id: StageId) -> Option<Matrix> {
        let NativeReplayer { graph, bound, .. } = self.catalog.replayer;
        let (mut values, mut wanted, mut steps) =
            (HashMap::new(), BTreeSet::from([id]), Vec::new());
        while let Some(next) = wanted.pop_last() {
            let replayed = self.judged.replayed.values.get(&next).map(|value| value.clean.clone());
            match replayed.or_else(|| bound.read(next, None).ok()?) {
                Some(value) => _ = values.insert(next, value),
                None => {
                    wanted.extend(&graph.stages[next].inputs);
                    steps.push(next);
                }
            }
        }
        for next in steps.into_iter().rev().take_while(|_| !self.budget.is_spent()) {
            let step = self.catalog.load(next)?;
            let inputs: Vec<_> = step.stage.inputs.iter().map(|input| &values[input]).collect();
            values.insert(next, step.eval(&inputs, self.span.pass));
        }
        values.remove(&id)
    }

    /// The steps that `pick` takes: all together, and then each alone.
    pub fn sites(&self, plural: &str, pick: fn(&Step) -> bool) -> Vec<Sites> {
        Sites::of(&self.span.steps, plural, pick)
    }

    /// The steps that `pick` takes, each with the output that the recorded one implies for it. That is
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
                _ if step.has_hooks() => break,
                Op::Copy | Op::Cache => 0,
                // The experts come first, and a shared one that was recorded second.
                Op::Add if step.kind() == StageKind::Ffn && own(step.stage.inputs[1]).is_none() => {
                    target = target.zip(self.input(step, 1), |sum, shared| sum - shared);
                    0
                }
                Op::Times(factor) => {
                    target = target.map(|x| x / factor);
                    0
                }
                Op::Scale { .. } if step.kind() == StageKind::Layer => {
                    let scalar = step.weight().to_f32()[0];
                    target = target.map(|x| x / scalar);
                    0
                }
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

    /// Whether a search that replays the span many times can be skipped, as every step that `pick`
    /// takes has a target to fit directly.
    pub fn is_direct(&self, pick: fn(&Step) -> bool) -> bool {
        self.targets(pick).len() == self.span.steps.iter().filter(|step| pick(step)).count()
    }
}

/// An edit to `step` alone.
pub fn at<'a>(step: &Step, change: impl Fn(&mut Step) + 'a) -> Edit<'a> {
    let id = step.id;
    Rc::new(move |step| (step.id == id).then(|| change(step)))
}
