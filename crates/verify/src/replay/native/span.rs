//! The native replayer's [`Span`]: steps of the graph, run on the reference backend.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Op, Role, StageKind};
use bloomery_runtime::internal::{Matrix, Pass};
use fastrand::Rng;

use super::noise::{self, Noise};
use super::nudges;
use super::routing::{self, Routes};
use super::step::Step;
use crate::replay::{Span, SpanInfo, StageId};
use crate::tolerance::thresholds::{MIN_TOKENS_FOR_OFFSET, PERTURBED_REPLAYS};
use crate::tolerance::{NoiseFloor, Quantization};

/// Changes a step, or gives `None` for one that it leaves alone.
pub type Edit<'a> = Rc<dyn Fn(&mut Step) -> Option<()> + 'a>;

/// A stage's output as later stages see it.
#[derive(Clone)]
pub struct Value {
    pub clean: Matrix,
    /// Its value in each perturbed replay. A recorded stage has none, as it is known exactly.
    pub perturbed: Vec<Matrix>,
    /// The tokens that met a near-tied router since the last recorded stage.
    pub near_tied: BTreeSet<usize>,
    /// Whether `perturbed` holds quantization noise.
    pub quantized: bool,
    /// Whether the trace showed that some token took other experts than the replay would have.
    pub rerouted: bool,
}

impl From<Matrix> for Value {
    fn from(clean: Matrix) -> Self {
        Self {
            clean,
            perturbed: Vec::new(),
            near_tied: BTreeSet::new(),
            quantized: false,
            rerouted: false,
        }
    }
}

pub type Values = HashMap<StageId, Rc<Value>>;

#[derive(Clone)]
pub struct NativeSpan<'a> {
    /// In order. The last is the one that is compared.
    pub steps: Vec<Step>,
    /// The outputs of earlier stages that the steps read.
    pub inputs: Values,
    pub pass: Pass<'a>,
    pub precision: FloatType,
    /// Whether the trace is the reference and the steps the engine's, or the other way round.
    pub trace_is_reference: bool,
    /// Whether later spans read steps of this one, and so need their perturbed values.
    pub feeds_later_spans: bool,
    /// The tokens that the last step has rows for, if not all.
    pub rows: Option<&'a [usize]>,
    /// See [`NoiseFloor::tuned_floor`].
    pub tuned_floor: Option<f64>,
    /// If set, edits change only these tokens.
    pub edited_tokens: Option<Range<usize>>,
    /// An input that was recorded with a scale on each column, which this span fails to undo. The
    /// recorded columns times these factors are the model's.
    pub folded_input: Option<(StageId, Vec<f32>)>,
}

pub struct Replayed {
    /// The span's inputs, and the output of each step.
    pub values: Values,
    last: StageId,
    /// If the last step is a mixture of experts, what [`NativeSpan::advance`] returned for it.
    routes: Vec<Routes>,
}

impl Replayed {
    fn output(&self) -> &Value {
        &self.values[&self.last]
    }

    fn inputs(&self, step: &Step) -> Vec<&Value> {
        step.stage.inputs.iter().map(|input| &*self.values[input]).collect()
    }
}

impl AsRef<Matrix> for Replayed {
    fn as_ref(&self) -> &Matrix {
        &self.output().clean
    }
}

impl<'a> Span for NativeSpan<'a> {
    type Edit = Edit<'a>;
    type Replayed = Replayed;

    fn stages(&self) -> Vec<StageId> {
        self.steps.iter().map(|step| step.id).collect()
    }

    fn info(&self) -> SpanInfo {
        let roundoffs = self.steps.iter().map(|step| noise::roundoff(step, self.precision));
        let by_token = self.rows.is_none() && self.last().stage.per_tile.is_none();
        SpanInfo {
            trace_is_reference: self.trace_is_reference,
            precision: self.precision,
            roundoff: roundoffs.fold(0.0, f32::max),
            head_dim: self.last().stage.head_dim,
            prefill: by_token.then_some(self.pass.prefill),
            feeds_later_spans: self.feeds_later_spans,
            has_lone_logits: self.last().kind() == StageKind::Head
                && self.rows.map_or(self.pass.ids.len(), <[_]>::len) < MIN_TOKENS_FOR_OFFSET
                && self.steps.iter().any(|step| step.stage.op.mixes_tokens()),
            floor_is_in_doubt: self.steps.iter().any(|step| {
                let guessed_sums =
                    step.stage.op.is_product() && step.arithmetic.accumulation.is_some();
                guessed_sums || noise::weight_roundoff(step) > self.precision.unit_roundoff()
            }),
        }
    }

    fn replay(&self, recorded: &Matrix) -> Replayed {
        self.replay_last(self.replay_earlier(Some(recorded)), recorded)
    }

    fn noise_floor(&self, replayed: &Replayed) -> NoiseFloor {
        let (step, output) = (self.last(), replayed.output());
        let (noise, inputs) = (self.noise(step), replayed.inputs(step));
        let predicted = noise.quantization_variance(&cleans(&inputs), &output.clean);
        let mut variance = noise.recorded_variance(&output.clean);
        let is_quantized_cache = step.is_cache() && step.arithmetic.cache.is_some();
        if let Some(predicted) = &predicted {
            variance = variance.zip(predicted, |a, b| a + b);
        }
        let quantization = if inputs.iter().any(|input| input.quantized) {
            Quantization::Inherited
        } else if step.loses_precision() || is_quantized_cache {
            Quantization::Simulated
        } else if predicted.is_some() {
            // The rows of lm_head are much alike, so their errors are too, and add up to a gain.
            let has_gain_test = !step.allowances[0].from_codes && step.label() != Role::HEAD;
            Quantization::Predicted { clipping: has_gain_test.then(|| noise.clipping()) }
        } else if step.is_quantized() {
            Quantization::Simulated
        } else {
            Quantization::None
        };
        let near_tied = match self.rows {
            Some(rows) => {
                (0..rows.len()).filter(|&at| output.near_tied.contains(&rows[at])).collect()
            }
            None => output.near_tied.clone(),
        };
        NoiseFloor { variance, quantization, near_tied, tuned_floor: self.tuned_floor }
    }

    fn perturbed(&self, replayed: &Replayed) -> impl Iterator<Item = Matrix> {
        let step = self.last();
        let (noise, inputs) = (self.noise(step), replayed.inputs(step));
        let weight_errors = !noise.predicts_quantization();
        let mut rng = Rng::with_seed(step.id as u64);
        (0..).map(move |n| {
            let routes = routes_of(&replayed.routes, n);
            noise.perturb(&perturbed(&inputs, n), routes, weight_errors, &mut rng)
        })
    }

    fn edited(&self, edits: &[&Edit<'a>]) -> Self {
        let mut span = self.clone();
        for step in &mut span.steps {
            edits.iter().for_each(|edit| _ = self.apply(edit, step));
        }
        span
    }

    fn output_with(&self, replayed: &Replayed, edits: &[&Edit<'a>]) -> Option<Matrix> {
        let mut changed: HashMap<StageId, Matrix> = HashMap::new();
        for step in &self.steps {
            let mut step = step.clone();
            if edits.iter().filter_map(|edit| self.apply(edit, &mut step)).count() > 0
                || step.stage.inputs.iter().any(|id| changed.contains_key(id))
            {
                let input = |id| changed.get(id).unwrap_or_else(|| &replayed.values[id].clean);
                let inputs: Vec<_> = step.stage.inputs.iter().map(input).collect();
                let output = step.eval(&inputs, self.pass);
                changed.insert(step.id, output);
            }
        }
        changed.remove(&self.last().id)
    }

    fn nudges(&self) -> Vec<Edit<'a>> {
        nudges::of(self)
    }

    fn is_rerouted(&self, replayed: &Replayed) -> bool {
        replayed.output().rerouted
    }
}

impl NativeSpan<'_> {
    pub fn last(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    /// The inputs, and the output of each step but the last.
    pub fn replay_earlier(&self, recorded: Option<&Matrix>) -> Values {
        let last = self.steps.len() - 1;
        let earlier = &self.steps[..last];
        let perturb = self.feeds_later_spans
            || self.inputs.values().any(|input| input.quantized || !input.perturbed.is_empty())
            || earlier.iter().any(Step::is_quantized)
            || earlier.iter().any(Step::loses_precision)
            || earlier.iter().any(|step| !step.stage.op.only_copies());
        let mut values = self.inputs.clone();
        (0..last).for_each(|at| drop(self.advance(at, &mut values, recorded, perturb)));
        values
    }

    /// Completes a replay from the `values` of [`Self::replay_earlier`].
    pub fn replay_last(&self, mut values: Values, recorded: &Matrix) -> Replayed {
        let routes = self.advance(self.steps.len() - 1, &mut values, Some(recorded), false);
        Replayed { values, last: self.last().id, routes }
    }

    /// Every step's output, clean and perturbed, for a span whose last stage was not recorded.
    pub fn run(&self) -> Values {
        let mut values = self.inputs.clone();
        (0..self.steps.len()).for_each(|at| drop(self.advance(at, &mut values, None, true)));
        values
    }

    fn apply(&self, edit: &Edit, step: &mut Step) -> Option<()> {
        match &self.edited_tokens {
            Some(tokens) => edit_tokens(step, tokens, edit),
            None => edit(step),
        }
    }

    fn noise<'s>(&'s self, step: &'s Step) -> Noise<'s> {
        Noise::new(step, self.pass, self.precision)
    }

    /// Adds the output of step `at` to `values`. For experts, returns the routes that it took, and
    /// then those that a correct engine may have taken instead.
    fn advance(
        &self,
        at: usize,
        values: &mut Values,
        recorded: Option<&Matrix>,
        perturb: bool,
    ) -> Vec<Routes> {
        let step = &self.steps[at];
        let noise = self.noise(step);
        let inputs: Vec<_> = step.stage.inputs.iter().map(|input| &*values[input]).collect();
        let clean_inputs = cleans(&inputs);
        let mut near_tied: BTreeSet<_> =
            inputs.iter().flat_map(|input| &input.near_tied).copied().collect();
        let (mut routes, mut rerouted) = (Vec::new(), inputs.iter().any(|input| input.rerouted));
        let clean = if let Op::Experts(shape) = &step.stage.op {
            let logits = inputs[1];
            let variance = noise.logit_variance(&logits.clean, &logits.perturbed);
            routes = routing::candidates(step, shape, &logits.clean, &variance, self.precision);
            // Until the next attention, the recorded output shows which experts each token took.
            let apart = |step: &Step| !step.stage.op.mixes_tokens();
            if let Some(recorded) = recorded
                && routes.len() > 1
                && self.rows.is_none()
                && self.steps[at..].iter().all(apart)
            {
                let finish = |routes: &Routes| {
                    self.finish(at, step.eval_routed(shape, &clean_inputs, routes), values)
                };
                let resolved =
                    routing::resolve(&routes, recorded, finish, logits.perturbed.is_empty());
                rerouted |= resolved[0] != routes[0];
                routes = resolved;
            }
            let tied = |&token: &usize| routes.iter().any(|other| other[token] != routes[0][token]);
            near_tied.extend((0..routes[0].len()).filter(tied));
            step.eval_routed(shape, &clean_inputs, &routes[0])
        } else {
            step.eval(&clean_inputs, self.pass)
        };
        let rng = &mut Rng::with_seed(step.id as u64);
        let one = |n| noise.perturb_and_round(&perturbed(&inputs, n), routes_of(&routes, n), rng);
        let perturbed = (0..if perturb { PERTURBED_REPLAYS } else { 0 }).map(one).collect();
        let quantized = step.is_quantized()
            || step.loses_precision()
            || inputs.iter().any(|input| input.quantized);
        values.insert(step.id, Rc::new(Value { clean, perturbed, near_tied, quantized, rerouted }));
        routes
    }

    /// The span's output, given that of step `at` and the `values` before it.
    fn finish(&self, at: usize, output: Matrix, values: &Values) -> Matrix {
        let mut later = HashMap::from([(self.steps[at].id, output)]);
        for step in &self.steps[at + 1..] {
            let input = |id| later.get(id).unwrap_or_else(|| &values[id].clean);
            let output =
                step.eval(&step.stage.inputs.iter().map(input).collect::<Vec<_>>(), self.pass);
            later.insert(step.id, output);
        }
        later.remove(&self.last().id).expect("the last step has run")
    }
}

/// Applies `edit` to `step` for `tokens` alone.
pub fn edit_tokens(step: &mut Step, tokens: &Range<usize>, edit: &Edit) -> Option<()> {
    let unedited = Arc::new(step.clone());
    edit(step).map(|()| step.split = Some((tokens.clone(), unedited)))
}

fn cleans<'v>(values: &[&'v Value]) -> Vec<&'v Matrix> {
    values.iter().map(|value| &value.clean).collect()
}

/// `values` as perturbed replay `n` has them.
fn perturbed<'v>(values: &[&'v Value], n: usize) -> Vec<&'v Matrix> {
    values.iter().map(|value| value.perturbed.get(n).unwrap_or(&value.clean)).collect()
}

/// Where the trace does not show how a near tie went, the perturbed replays take the other experts.
fn routes_of(routes: &[Routes], n: usize) -> Option<&Routes> {
    routes.get((n + 1) % routes.len().max(1))
}
