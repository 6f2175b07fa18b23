//! One recorded stage of a PyTorch replay. Python computes its values, and this file its noise floor.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use bloomery_checkpoint::FloatType;
use bloomery_runtime::internal::Matrix;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Recorded, TorchReplayer};
use crate::Result;
use crate::replay::{Category, Span, SpanInfo, StageId};
use crate::tolerance::thresholds::{MIN_TOKENS_FOR_OFFSET, ROUNDINGS_PER_OP};
use crate::tolerance::{NoiseFloor, Quantization, precision};

/// Far above f32's noise, and small enough for the output to follow in a straight line.
const NUDGE: f64 = 1.01;

#[derive(Clone)]
pub struct TorchSpan<'a> {
    pub replayer: TorchReplayer<'a>,
    pub id: StageId,
    rows: usize,
    /// As `proposals.py` makes them.
    edits: Vec<Value>,
    /// Python's quick proposals for this span, and its thorough ones.
    pub proposals: Rc<[OnceCell<Vec<Value>>; 2]>,
}

pub struct Replayed {
    expected: Matrix,
    choices: Choices,
    /// What quantizing the span's one weight adds.
    variance: Option<Matrix>,
}

#[derive(Default, Deserialize)]
struct Choices {
    near_tied: BTreeSet<usize>,
    rerouted: bool,
}

impl AsRef<Matrix> for Replayed {
    fn as_ref(&self) -> &Matrix {
        &self.expected
    }
}

impl<'a> TorchSpan<'a> {
    pub(super) fn new(replayer: TorchReplayer<'a>, id: StageId, rows: usize) -> Self {
        Self { replayer, id, rows, edits: Vec::new(), proposals: Rc::default() }
    }

    pub fn name(&self) -> &str {
        &self.replayer.stages[self.id].name
    }

    fn about(&self) -> &Recorded {
        self.replayer.about.stages[self.id]
            .recorded
            .as_ref()
            .expect("a span ends in a recorded stage")
    }

    /// Calls Python about this span. The model's code may refuse an edit, but any other failure ends
    /// the diff, as [`super::Server::check`] then reports it.
    pub fn call<T: DeserializeOwned>(
        &self,
        action: &str,
        mut request: Value,
    ) -> Option<(T, Vec<Matrix>)> {
        let server = self.replayer.server();
        (request["replay"], request["stage"]) = (self.replayer.id.into(), self.id.into());
        request["edits"] = json!(self.edits);
        let reply: Result<_> = server.call(action, request);
        reply.map_err(|error| self.edits.is_empty().then(|| server.give_up(error))).ok()
    }

    fn precision(&self) -> FloatType {
        let binding = &self.replayer.binding;
        let own = binding.precisions.get(&self.about().stored).copied();
        own.into_iter().fold(binding.precision, precision::coarser)
    }

    fn quantization(&self) -> Quantization {
        let about = self.about();
        let model = self.replayer.binding.model.stored;
        let entry = about.predicted.as_ref().zip(model).and_then(|(name, model)| model.entry(name));
        match entry.and_then(|entry| entry.scheme) {
            Some(scheme) if self.edits.is_empty() => {
                let is_tested = !self.replayer.numerics.is_calibrated && !about.is_logits;
                Quantization::Predicted {
                    clipping: is_tested
                        .then(|| crate::tolerance::clipping(scheme, !scheme.zero_point)),
                }
            }
            _ if about.inherits_noise => Quantization::Inherited,
            _ if about.has_own_noise => Quantization::Simulated,
            _ => Quantization::None,
        }
    }
}

impl Span for TorchSpan<'_> {
    type Edit = Value;
    type Replayed = Replayed;

    fn stages(&self) -> Vec<StageId> {
        self.about().span.clone()
    }

    fn info(&self) -> SpanInfo {
        let (about, binding) = (self.about(), &self.replayer.binding);
        let trace = binding
            .recording
            .trace
            .filter(|trace| about.has_token_rows && trace.ids.len() == self.rows);
        let may_be_rounded = self.replayer.numerics.same_weights.is_some();
        let of_weights = if may_be_rounded { FloatType::Bf16 } else { FloatType::F32 };
        SpanInfo {
            trace_is_reference: self.replayer.trace_is_reference,
            precision: self.precision(),
            roundoff: precision::roundoff(precision::coarser(self.precision(), of_weights)),
            head_dim: about.head_dim,
            prefill: trace.map(|trace| trace.prefill()),
            feeds_later_spans: false,
            floor_is_in_doubt: false,
            has_lone_logits: about.is_logits
                && self.rows < MIN_TOKENS_FOR_OFFSET
                && about.span.len() > 2,
        }
    }

    fn replay(&self, recorded: &Matrix) -> Replayed {
        let Some((choices, mut matrices)) = self.call("expected", json!({})) else {
            return Replayed {
                expected: recorded.map(|_| f32::NAN),
                choices: Choices::default(),
                variance: None,
            };
        };
        Replayed { expected: matrices.remove(0), choices, variance: matrices.pop() }
    }

    fn noise_floor(&self, replayed: &Replayed) -> NoiseFloor {
        let numerics = &self.replayer.numerics;
        // A uniform error within ±u has the variance u²/3.
        let relative = ROUNDINGS_PER_OP * precision::roundoff(self.precision()).powi(2) / 3.0;
        let underflow = precision::underflow(self.precision());
        let own = replayed.expected.map(|y| relative * y * y + underflow * underflow);
        let is_cache = self.replayer.stages[self.id].category == Category::Cache;
        let cached = numerics
            .arithmetic
            .cache
            .filter(|_| is_cache)
            .map(|cache| cache.rounder.variance(&replayed.expected));
        let variance = cached
            .iter()
            .chain(&replayed.variance)
            .fold(own, |sum, more| sum.zip(more, |a, b| a + b));
        NoiseFloor {
            variance,
            quantization: self.quantization(),
            near_tied: replayed.choices.near_tied.clone(),
            tuned_floor: numerics.is_calibrated.then_some(0.0),
        }
    }

    fn perturbed(&self, _: &Replayed) -> impl Iterator<Item = Matrix> {
        (0..).map_while(|seed: usize| self.call::<()>("perturbed", json!({"seed": seed}))?.1.pop())
    }

    fn edited(&self, edits: &[&Value]) -> Self {
        let edits = self.edits.iter().chain(edits.iter().copied()).cloned().collect();
        Self { edits, proposals: Rc::default(), ..self.clone() }
    }

    fn output_with(&self, replayed: &Replayed, edits: &[&Value]) -> Option<Matrix> {
        let output = match edits {
            [edit] if edit["do"] == "gain" && edit["name"] == self.name() => {
                let gain = edit["value"].as_f64()? as f32;
                return Some(replayed.expected.map(|y| gain * y));
            }
            _ => self.edited(edits).call::<()>("output", json!({}))?.1.pop()?,
        };
        Some(output)
    }

    fn nudges(&self) -> Vec<Value> {
        vec![json!({"do": "gain", "name": self.name(), "value": NUDGE})]
    }

    fn is_rerouted(&self, replayed: &Replayed) -> bool {
        replayed.choices.rerouted
    }

    fn passes_corrections_on(&self) -> bool {
        false
    }
}
