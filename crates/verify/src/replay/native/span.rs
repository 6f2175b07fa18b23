//! A span: the steps that lead to one recorded stage from what is already known, replayed with
//! their healthy noise and judged against the record.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::Role;
use bloomery_runtime::internal::{Matrix, Op, Pass, StageId};
use fastrand::Rng;

use crate::replay::native::compensation;
use crate::replay::native::noise::{self, Noise, TWINS};
use crate::replay::native::routing::{self, Routes};
use crate::replay::native::step::Step;
use crate::tolerance::measure::{self, Measure, Test};

/// A stage's output as later stages see it. A recorded one has no twins: it is known exactly.
#[derive(Clone)]
pub struct Value {
    pub clean: Matrix,
    pub twins: Vec<Matrix>,
    /// The tokens that met a near-tied router since the last recorded stage.
    pub near_tied: BTreeSet<usize>,
    /// Whether the twins carry quantization noise.
    pub quantized: bool,
    /// Whether the record showed that some token took other experts than the replay would have.
    pub rerouted: bool,
}

impl From<Matrix> for Value {
    fn from(clean: Matrix) -> Self {
        Self {
            clean,
            twins: Vec::new(),
            near_tied: BTreeSet::new(),
            quantized: false,
            rerouted: false,
        }
    }
}

pub type Values = HashMap<StageId, Rc<Value>>;

#[derive(Clone)]
pub struct Span<'a> {
    /// In order. The last is the one that is compared.
    pub steps: Vec<Step>,
    /// The outputs of earlier stages that the steps read.
    pub inputs: Values,
    pub pass: Pass<'a>,
    pub precision: FloatType,
    /// Whether the trace is the reference and the steps the engine's, or the other way round.
    pub trace_is_reference: bool,
    /// Whether later spans read steps of this one, and so need their twins.
    pub carries: bool,
    /// The tokens that the last step has rows for, if not all.
    pub rows: Option<&'a [usize]>,
}

/// A span's replay, and what it says of the record.
pub struct Judged {
    pub measure: Measure,
    /// The worst element, where the noise is that of one quantized product.
    pub tail: Option<Test>,
    /// That of each element of the output.
    pub variance: Matrix,
    /// The inputs, and the output of each step.
    pub values: Values,
    /// Whether it passes only as GPTQ's compensation for a massive token.
    pub compensated: bool,
    last: StageId,
}

impl Judged {
    pub fn output(&self) -> &Value {
        &self.values[&self.last]
    }

    pub fn passes(&self) -> bool {
        self.measure.test.passes()
    }
}

impl Span<'_> {
    pub fn last(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    /// Every step's output, with twins, for a span that ends in no record.
    pub fn carry(&self) -> Values {
        let mut values = self.inputs.clone();
        (0..self.steps.len()).for_each(|at| drop(self.advance(at, &mut values, None, true)));
        values
    }

    pub fn judge(&self, recorded: &Matrix) -> Judged {
        let last = self.steps.len() - 1;
        let (step, earlier) = (&self.steps[last], &self.steps[..last]);
        let twinned = self.carries
            || self.inputs.values().any(|input| input.quantized)
            || earlier.iter().any(Step::is_quantized)
            || earlier.iter().any(|step| !matches!(step.stage.op, Op::Cache | Op::Copy));
        let mut values = self.inputs.clone();
        (0..last).for_each(|at| drop(self.advance(at, &mut values, Some(recorded), twinned)));
        let routes = self.advance(last, &mut values, Some(recorded), false);

        let (noise, output) = (self.noise(step), &values[&step.id]);
        let inputs: Vec<_> = step.stage.inputs.iter().map(|input| &*values[input]).collect();
        let (reference, engine) = match self.trace_is_reference {
            true => (recorded, &output.clean),
            false => (&output.clean, recorded),
        };
        // The formula covers one product. Any other quantization in the span needs twins.
        let formula = noise.quantization_variance(&cleans(&inputs), &output.clean);
        let carried = inputs.iter().any(|input| input.quantized);
        let needs_twins = carried || (formula.is_none() && step.is_quantized());
        let mut variance = noise.output_variance(&output.clean);
        if let Some(quantization) = &formula {
            variance = variance.zip(quantization, |a, b| a + b);
        }
        let excused = match self.rows {
            Some(rows) => {
                (0..rows.len()).filter(|&at| output.near_tied.contains(&rows[at])).collect()
            }
            None => output.near_tied.clone(),
        };
        let judge = |variance: &Matrix| {
            let mut measure =
                Measure::of(reference, engine, variance, step.stage.head_dim, &excused);
            if carried {
                measure.cap();
            }
            if formula.is_none() || carried {
                return (measure, None);
            }
            // A head's rows are much alike, so their errors are too, and add up to a gain.
            if !step.allowances[0].from_codes && step.label() != Role::HEAD {
                let floor = measure.floor;
                measure.also(Some(measure::gain_test(
                    reference,
                    engine,
                    variance,
                    floor,
                    noise.clipping(),
                )));
            }
            (measure, measure::tail_test(reference, engine, variance))
        };
        let (mut measure, mut tail) = judge(&variance);
        // Most stages pass without the cost of twins.
        if needs_twins
            || !measure.test.passes()
            || (formula.is_none() && !measure.is_quiet())
            || tail.is_some_and(|tail| !tail.passes())
        {
            let rng = &mut Rng::with_seed(step.id as u64);
            for twin in 0..TWINS {
                let twin = noise.twin(
                    &twins(&inputs, twin),
                    routes_of(&routes, twin),
                    formula.is_none(),
                    rng,
                );
                let spread = twin.zip(&output.clean, |a, b| (a - b).powi(2) / TWINS as f32);
                variance = variance.zip(&spread, |a, b| a + b);
            }
            (measure, tail) = judge(&variance);
        }
        let excuse = (!measure.test.passes() && output.quantized)
            .then(|| compensation::excuse(self, &values, recorded, &variance));
        let excuse = excuse.flatten().map(|variance| (judge(&variance).0, variance));
        let excuse = excuse.filter(|(measure, _)| measure.test.passes());
        let compensated = excuse.is_some();
        let (measure, variance) = excuse.unwrap_or((measure, variance));
        Judged { measure, tail, variance, values, compensated, last: step.id }
    }

    /// The largest relative error of one rounding, of an activation or a weight.
    pub fn roundoff(&self) -> f32 {
        self.steps.iter().map(|step| noise::roundoff(step, self.precision)).fold(0.0, f32::max)
    }

    fn noise<'s>(&'s self, step: &'s Step) -> Noise<'s> {
        Noise::new(step, self.pass, self.precision)
    }

    /// Adds the output of step `at` to `values`. For experts, returns the routes that it took, and
    /// then those that a healthy engine may have taken instead.
    fn advance(
        &self,
        at: usize,
        values: &mut Values,
        recorded: Option<&Matrix>,
        twinned: bool,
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
            let variance = noise.logit_variance(&logits.clean, &logits.twins);
            routes = routing::candidates(shape, &logits.clean, &variance);
            // Until the next attention, the record shows which way each token went.
            let apart = |step: &Step| !matches!(step.stage.op, Op::Attention(_));
            if let Some(recorded) = recorded
                && routes.len() > 1
                && self.rows.is_none()
                && self.steps[at..].iter().all(apart)
            {
                let finish = |routes: &Routes| {
                    self.finish(at, step.eval_routed(shape, &clean_inputs, routes), values)
                };
                let resolved = routing::resolve(&routes, recorded, finish, logits.twins.is_empty());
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
        let twin = |twin| noise.carried_twin(&twins(&inputs, twin), routes_of(&routes, twin), rng);
        let twins = (0..if twinned { TWINS } else { 0 }).map(twin).collect();
        let quantized = step.is_quantized() || inputs.iter().any(|input| input.quantized);
        values.insert(step.id, Rc::new(Value { clean, twins, near_tied, quantized, rerouted }));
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

fn cleans<'v>(values: &[&'v Value]) -> Vec<&'v Matrix> {
    values.iter().map(|value| &value.clean).collect()
}

fn twins<'v>(values: &[&'v Value], twin: usize) -> Vec<&'v Matrix> {
    values.iter().map(|value| value.twins.get(twin).unwrap_or(&value.clean)).collect()
}

/// Where no record shows which way a near tie went, the twins take the other ways.
fn routes_of(routes: &[Routes], twin: usize) -> Option<&Routes> {
    routes.get((twin + 1) % routes.len().max(1))
}
