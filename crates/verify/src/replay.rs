//! Replay: each recorded stage is recomputed from the nearest recorded stages before it. Its error
//! is then its own, so one sweep finds every independent fault.

use std::collections::{BTreeSet, HashMap};

use bloomery_checkpoint::{Encoding, Model, Module, Progress, Role, Unit};
use bloomery_runtime::{Graph, Loader, Matrix, Op, StageId, reference};
use fastrand::Rng;

use crate::Result;
use crate::measure::{self, Measure, Test};
use crate::noise::{Allowance, Noise, TWINS};
use crate::routing;
use crate::taps::Taps;

/// Healthy GPTQ has an outlier in one projection of fourteen, and clamping in most, so outliers
/// count only when this share of the quantized projections has one.
const OUTLIER_SHARE: f64 = 0.5;
/// No quantizer gets an error this far below the predicted noise: the codes must be the same.
const SAME_CODES: f64 = 0.1;

#[derive(Clone, Debug)]
pub enum Outcome {
    /// Not recorded, and no recorded stage depends on it.
    Unreached,
    /// Not recorded, but part of a recorded stage's span.
    Spanned,
    /// Recorded, but an earlier fault reaches it through stages that were not.
    Shadowed,
    Judged(Judgement),
}

#[derive(Clone, Debug)]
pub struct Judgement {
    pub measure: Measure,
    /// The stages that were recomputed, in order. The last is the one that was compared.
    pub span: Vec<StageId>,
    /// The worst element, where the noise is that of one quantized product.
    tail: Option<Test>,
}

impl Outcome {
    pub fn judgement(&self) -> Option<&Judgement> {
        match self {
            Self::Judged(judgement) => Some(judgement),
            _ => None,
        }
    }

    /// The judgement, if it is a divergence.
    pub fn divergence(&self) -> Option<&Judgement> {
        self.judgement().filter(|judgement| !judgement.measure.test.passes())
    }
}

pub struct Replay<'a> {
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub taps: &'a Taps<'a>,
    /// Whether the trace is the reference and the model the engine, or the other way round.
    pub trace_is_reference: bool,
    /// By module. One that is absent has the very weights that the trace was made with.
    pub allowances: HashMap<String, Allowance>,
    /// Whether the engine quantized activations as its checkpoint asks.
    pub quantized_activations: bool,
}

/// A stage's output as later stages see it. A recorded one has no twins: it is known exactly.
struct Value {
    clean: Matrix,
    twins: Vec<Matrix>,
    /// The tokens that met a near-tied router since the last recorded stage.
    near_tied: BTreeSet<usize>,
}

impl Replay<'_> {
    /// Replays a trace whose weights are unknown. They may be the model's before it was rounded or
    /// quantized, unless the trace shows that it was made from these very codes.
    pub fn run_with_unknown_weights(
        &mut self,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<Vec<Outcome>> {
        let allow = |module: &Module| {
            let rounding = Some(module.encoding.float_type());
            (
                module.role.name.clone(),
                Allowance {
                    rounding,
                    quantization: module.encoding.scheme().is_some(),
                    from_codes: false,
                },
            )
        };
        self.allowances = self.model.modules().iter().map(allow).collect();
        let outcomes = self.run(task, progress)?;

        // The embedding and the head may have been quantized apart from the rest.
        let kind =
            |module: &Module| (module.encoding, module.role.class, module.role.name == Role::HEAD);
        let mut votes = HashMap::new();
        for Judgement { measure, span, .. } in outcomes.iter().filter_map(Outcome::judgement) {
            let modules = span.iter().flat_map(|&id| self.modules(id));
            for module in modules.filter(|module| matches!(module.encoding, Encoding::Quantized(_)))
            {
                *votes.entry(kind(module)).or_insert(0) +=
                    if measure.error < SAME_CODES * measure.floor { 1 } else { -1 };
            }
        }
        votes.retain(|_, votes| *votes >= 0);
        if votes.is_empty() {
            return Ok(outcomes);
        }
        for module in self.model.modules().iter().filter(|module| votes.contains_key(&kind(module)))
        {
            self.allowances
                .entry(module.role.name.clone())
                .and_modify(|allowed| allowed.quantization = false);
        }
        self.run(task, progress)
    }

    pub fn run(&self, task: &str, progress: &dyn Progress) -> Result<Vec<Outcome>> {
        let stages = &self.graph.stages;
        let (needed, last_uses) = (self.needed(), self.graph.last_uses());
        let mut outcomes = vec![Outcome::Unreached; stages.len()];
        let mut values: HashMap<StageId, Value> = HashMap::new();
        // Unrecorded stages that may hold a fault already found.
        let mut suspect: BTreeSet<StageId> = BTreeSet::new();
        // The replay itself stays exact. Quantized activations are noise that it allows for.
        let loaders =
            [Loader::new(self.model, false)?, Loader::new(self.model, self.quantized_activations)?];
        progress.start(task, needed.len() as u64, Unit::Steps);
        for id in needed {
            let inputs: Vec<_> = stages[id].inputs.iter().map(|input| &values[input]).collect();
            let (value, mut outcome) = self.step(id, &inputs, &loaders)?;
            if let Some(Judgement { span, .. }) = outcome.divergence() {
                let unrecorded = &span[..span.len() - 1];
                let shadowed = unrecorded.iter().any(|id| suspect.contains(id));
                suspect.extend(unrecorded);
                if shadowed || self.follows_non_finite(span, &outcomes) {
                    outcome = Outcome::Shadowed;
                }
            }
            outcomes[id] = outcome;
            values.insert(id, value);
            values.retain(|&held, _| last_uses[held] > id);
            progress.advance(1);
        }
        count_outliers(&mut outcomes);
        Ok(outcomes)
    }

    fn step(
        &self,
        id: StageId,
        inputs: &[&Value],
        [exact, simulated]: &[Loader; 2],
    ) -> Result<(Value, Outcome)> {
        let (stage, pass) = (&self.graph.stages[id], self.taps.trace.pass());
        let operands = exact.load(&stage.op)?;
        let quantizers = stage
            .op
            .modules()
            .iter()
            .map(|module| simulated.quantizer(module))
            .collect::<Result<_, _>>()?;
        let storage = self.taps.storage_roundoff(id)?;
        let noise = Noise::new(
            stage,
            &operands,
            pass,
            self.taps.precision,
            storage,
            &self.allowances(id),
            quantizers,
        );
        let clean: Vec<_> = inputs.iter().map(|input| &input.clean).collect();
        let twin_inputs =
            |twin| inputs.iter().map(|x| x.twins.get(twin).unwrap_or(&x.clean)).collect::<Vec<_>>();
        let mut replayed = reference::eval(stage, &operands, &clean, pass);
        let recorded = self.taps.read(id, Some(&replayed))?;
        let rng = &mut Rng::with_seed(id as u64);

        let mut routes = Vec::new();
        if let Op::Experts(shape) = &stage.op {
            routes = routing::candidates(
                shape,
                clean[1],
                &noise.logit_variance(clean[1], &inputs[1].twins),
            );
            if let (Some(recorded), true) = (&recorded, routes.len() > 1) {
                let replay = |routes: &_| routing::replay(shape, &operands, &clean, routes);
                routes = vec![routing::nearest(&routes, recorded, replay)];
                replayed = replay(&routes[0]);
            }
        }
        let mut near_tied: BTreeSet<_> =
            inputs.iter().flat_map(|input| &input.near_tied).copied().collect();
        if let [first, second, ..] = &routes[..] {
            near_tied.extend((0..first.len()).filter(|&token| first[token] != second[token]));
        }
        // Where no record shows which way a near tie went, the twins take the other ways.
        let routes_of = |twin: usize| routes.get((twin + 1) % routes.len().max(1));
        let Some(recorded) = recorded else {
            let twins = (0..TWINS)
                .map(|twin| noise.carried_twin(&twin_inputs(twin), routes_of(twin), rng))
                .collect();
            return Ok((Value { clean: replayed, twins, near_tied }, Outcome::Spanned));
        };
        let (reference, engine) =
            if self.trace_is_reference { (&recorded, &replayed) } else { (&replayed, &recorded) };
        let span = self.span(id);
        // The formula covers one product. Any other quantization in the span needs twins.
        let has_formula = noise.single_quantized().is_some();
        let needs_twins =
            span[..span.len() - usize::from(has_formula)].iter().any(|&id| self.is_quantized(id));

        let mut variance = noise.output_variance(&replayed);
        if let Some(quantization) = noise.quantization_variance(&clean) {
            variance = variance.zip(&quantization, |a, b| a + b);
        }
        let judge = |variance: &Matrix| {
            let mut measure = Measure::of(reference, engine, variance, stage.head_dim, &near_tied);
            if needs_twins && span.len() > 1 {
                measure.cap();
            }
            if !has_formula || needs_twins {
                return (measure, None);
            }
            // A head's rows are much alike, so their errors are too, and add up to a gain.
            if !self.allowances(id)[0].from_codes && stage.label() != Role::HEAD {
                measure.also(Some(measure::gain_test(
                    reference,
                    engine,
                    variance,
                    measure.floor,
                    noise.clipping(),
                )));
            }
            (measure, measure::tail_test(reference, engine, variance))
        };
        let (mut measure, mut tail) = judge(&variance);
        // Most stages pass without the cost of twins.
        if needs_twins || !measure.test.passes() || tail.is_some_and(|tail| !tail.passes()) {
            for twin in 0..TWINS {
                let spread = noise
                    .twin(&twin_inputs(twin), routes_of(twin), rng)
                    .zip(&replayed, |a, b| (a - b).powi(2) / TWINS as f32);
                variance = variance.zip(&spread, |a, b| a + b);
            }
            (measure, tail) = judge(&variance);
        }
        Ok((
            Value { clean: recorded, twins: Vec::new(), near_tied: BTreeSet::new() },
            Outcome::Judged(Judgement { measure, span, tail }),
        ))
    }

    fn modules(&self, id: StageId) -> impl Iterator<Item = &Module> {
        self.graph.stages[id].op.modules().iter().filter_map(|name| self.model.module(name))
    }

    fn allowances(&self, id: StageId) -> Vec<Allowance> {
        self.modules(id)
            .map(|module| self.allowances.get(&module.role.name).copied().unwrap_or_default())
            .collect()
    }

    /// Whether quantization noise is allowed for in stage `id`.
    pub fn is_quantized(&self, id: StageId) -> bool {
        self.allowances(id).iter().any(|allowance| allowance.quantization)
    }

    /// The recorded stages and all that they depend on, in order.
    fn needed(&self) -> BTreeSet<StageId> {
        let recorded = (0..self.graph.stages.len()).filter(|&id| self.taps.has(id));
        recorded.flat_map(|id| self.span(id)).collect()
    }

    /// `id` and the unrecorded stages that lead to it, in order.
    fn span(&self, id: StageId) -> Vec<StageId> {
        let (mut span, mut pending) = (BTreeSet::from([id]), vec![id]);
        while let Some(next) = pending.pop() {
            let inputs = self.graph.stages[next].inputs.iter().copied();
            pending.extend(inputs.filter(|&input| !self.taps.has(input) && span.insert(input)));
        }
        span.into_iter().collect()
    }

    /// Whether a recorded input of `span` holds a NaN or an infinity, so that nothing can be said.
    fn follows_non_finite(&self, span: &[StageId], outcomes: &[Outcome]) -> bool {
        let mut inputs = span.iter().flat_map(|&id| &self.graph.stages[id].inputs);
        inputs.any(|&input| {
            let failed = outcomes[input].divergence().is_some() || matches!(outcomes[input], Outcome::Shadowed);
            failed && matches!(self.taps.read(input, None), Ok(Some(recorded)) if !recorded.is_finite())
        })
    }
}

/// Fails the projections that have an outlier, if too many do.
fn count_outliers(outcomes: &mut [Outcome]) {
    let tails: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.judgement()?.tail).collect();
    let outliers = tails.iter().filter(|tail| !tail.passes()).count();
    if outliers < 2 || (outliers as f64) < OUTLIER_SHARE * tails.len() as f64 {
        return;
    }
    for outcome in outcomes {
        if let Outcome::Judged(Judgement { measure, tail, .. }) = outcome {
            measure.also(*tail);
        }
    }
}
