//! Replay: each recorded stage is recomputed from the nearest recorded stages before it. Its error
//! is then its own, so one sweep finds every independent fault.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use bloomery_checkpoint::{Encoding, Model, Module, Progress, Role, Unit};
use bloomery_runtime::{Activations, Graph, Loader, Matrix, StageId};

use crate::basis::Kind;
use crate::cause::{Diagnosis, Search};
use crate::evidence::Pattern;
use crate::inspect::signs::Clamp;
use crate::measure::{Measure, Test};
use crate::noise::Allowance;
use crate::reading::{Readings, Ruling, Trial};
use crate::span::{Span, Value, Values};
use crate::step::Step;
use crate::taps::Taps;
use crate::{Result, columns};

/// Healthy GPTQ has an outlier in one projection of fourteen, and clamping in most, so outliers
/// count only when this share of the quantized projections has one.
const OUTLIER_SHARE: f64 = 0.5;
/// No quantizer gets an error this far below the predicted noise: the codes must be the same.
const SAME_CODES: f64 = 0.1;
/// The stages that are held at once: two layers and a little more. Causes are sought among them.
const LONGEST_SPAN: usize = 48;
/// How many further sweeps may go to causes that lost a tie.
const RIVALS: usize = 2;

#[derive(Clone, Debug)]
pub enum Outcome {
    /// Not recorded and no recorded stage depends on it, or recorded with nothing to confirm it.
    Unreached,
    /// Not recorded, but part of a recorded stage's span.
    Spanned,
    /// Recorded, but an earlier fault reaches it through stages that were not.
    Shadowed,
    Judged(Box<Judgement>),
}

#[derive(Clone, Debug)]
pub struct Judgement {
    pub measure: Measure,
    /// The stages that were recomputed, in order. The last is the one that was compared.
    pub span: Vec<StageId>,
    pub diagnosis: Diagnosis,
    /// Where the error lies, if any test fails.
    pub pattern: Option<Pattern>,
    /// The healthy other basis that it was recorded in.
    pub basis: Option<Kind>,
    /// Whether a router chose other experts for some token.
    pub near_tied: bool,
    pub compensated: bool,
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
    /// The model that made the trace, if it is at hand.
    pub source: Option<&'a Model>,
    /// By module. One that is absent has the very weights that the trace was made with.
    pub allowances: HashMap<String, Allowance>,
    /// How the engine quantized activations.
    pub quantized_activations: Activations,
    /// Whether to look for the cause of each divergence.
    pub diagnose: bool,
}

/// Loads a replay's steps.
pub struct Steps<'a> {
    pub replay: &'a Replay<'a>,
    /// The causes that give way to another that fits as well.
    pub yielding: &'a [&'static str],
    /// The replay itself stays exact. Quantized activations are noise that it allows for.
    exact: Loader<'a>,
    simulated: Loader<'a>,
    clamp: OnceCell<Clamp>,
}

impl Steps<'_> {
    pub fn load(&self, id: StageId) -> Result<Step> {
        let Replay { graph, taps, model, allowances, .. } = self.replay;
        let stage = &graph.stages[id];
        let mut step = Step::new(id, stage.clone(), self.exact.load(&stage.op)?);
        step.storage = taps.storage_roundoff(id)?;
        for (index, name) in stage.op.modules().iter().enumerate().take(step.allowances.len()) {
            step.allowances[index] = allowances.get(name).copied().unwrap_or_default();
            let own = model.module(name).and_then(|module| taps.input_quantizer(module));
            step.quantizers[index] = self.simulated.quantizer(name)?.or(own);
        }
        if let Some(rows) = taps.rows(id).map(<[_]>::to_vec) {
            step.before(move |inputs| inputs[0] = columns::gather_rows(&inputs[0], &rows));
        }
        Ok(step)
    }

    /// The signs of clamped zero points in the model as a whole.
    pub fn clamp(&self) -> &Clamp {
        self.clamp.get_or_init(|| Clamp::pooled(self.replay.model))
    }

    /// The step with this label, if there is one and it can be read.
    pub fn named(&self, label: &str) -> Option<Step> {
        self.load(self.replay.graph.stages.iter().position(|stage| stage.label() == label)?).ok()
    }
}

/// The state of one pass over the graph.
struct Sweep<'a> {
    steps: &'a Steps<'a>,
    values: Values,
    /// By stage, how many reads of its output are still to come.
    readers: Vec<usize>,
    /// Stages whose values may hold a fault already found, or hold a NaN.
    suspect: BTreeSet<StageId>,
    non_finite: BTreeSet<StageId>,
    outcomes: Vec<Outcome>,
    readings: Readings<'a>,
    search: Search<'a>,
    /// The first cause that won a tie, and whose edit later stages inherit.
    tied: Option<&'static str>,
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
            let quantization = module.encoding.scheme().is_some();
            (module.role.name.clone(), Allowance { rounding, quantization, from_codes: false })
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

    /// Two causes can be one and the same at a stage, and differ only in the unrecorded values that
    /// it hands on. The wrong one then makes later stages fail, so the other gets its turn.
    pub fn run(&self, task: &str, progress: &dyn Progress) -> Result<Vec<Outcome>> {
        let mut yielding = Vec::new();
        let (mut best, mut tied) = self.sweep(&yielding, task, progress)?;
        while let Some(winner) = tied.filter(|id| !yielding.contains(id))
            && count_faults(&best) > 1
            && yielding.len() < RIVALS
        {
            yielding.push(winner);
            let outcomes;
            (outcomes, tied) = self.sweep(&yielding, task, progress)?;
            if count_faults(&outcomes) < count_faults(&best) {
                best = outcomes;
            }
        }
        Ok(best)
    }

    fn sweep(
        &self,
        yielding: &[&'static str],
        task: &str,
        progress: &dyn Progress,
    ) -> Result<(Vec<Outcome>, Option<&'static str>)> {
        let (stages, spans) = (&self.graph.stages, self.spans());
        let steps = Steps {
            replay: self,
            yielding,
            exact: Loader::new(self.model, Activations::Float)?,
            simulated: Loader::new(self.model, self.quantized_activations)?,
            clamp: OnceCell::new(),
        };
        let mut sweep = Sweep {
            steps: &steps,
            values: Values::new(),
            readers: vec![0; stages.len()],
            suspect: BTreeSet::new(),
            non_finite: BTreeSet::new(),
            outcomes: vec![Outcome::Unreached; stages.len()],
            readings: Readings::new(self.graph, self.model.float_type()),
            search: Search::new(&steps),
            tied: None,
        };
        let needed = spans.iter().flatten();
        needed.clone().flat_map(|&id| &stages[id].inputs).for_each(|&id| sweep.readers[id] += 1);
        progress.start(task, needed.count() as u64, Unit::Steps);
        for span in &spans {
            sweep.advance(span, progress)?;
        }

        let mut outcomes = sweep.outcomes;
        mark_bases(&mut outcomes, &sweep.readings.healthy);
        count_outliers(&mut outcomes);
        Ok((outcomes, sweep.tied))
    }

    fn modules(&self, id: StageId) -> impl Iterator<Item = &Module> {
        self.graph.stages[id].op.modules().iter().filter_map(|name| self.model.module(name))
    }

    /// Whether quantization noise is allowed for in stage `id`.
    pub fn is_quantized(&self, id: StageId) -> bool {
        let allowance = |module: &Module| self.allowances.get(&module.role.name);
        self.modules(id).filter_map(allowance).any(|allowance| allowance.quantization)
    }

    /// For each recorded stage, the stages that lead to it and to no earlier one, in order.
    fn spans(&self) -> Vec<Vec<StageId>> {
        let mut reached = vec![false; self.graph.stages.len()];
        let span = |id: StageId| {
            let (mut span, mut pending) = (Vec::new(), vec![id]);
            while let Some(next) = pending.pop() {
                if !std::mem::replace(&mut reached[next], true) {
                    span.push(next);
                    pending.extend(&self.graph.stages[next].inputs);
                }
            }
            span.sort_unstable();
            span
        };
        (0..self.graph.stages.len()).filter(|&id| self.taps.has(id)).map(span).collect()
    }
}

impl<'a> Sweep<'a> {
    /// Replays the stages `ids`, and judges the last.
    fn advance(&mut self, ids: &[StageId], progress: &dyn Progress) -> Result<()> {
        let Replay { graph, taps, .. } = self.steps.replay;
        let reads = |set: &BTreeSet<StageId>| {
            ids.iter().flat_map(|&id| &graph.stages[id].inputs).any(|input| set.contains(input))
        };
        let (shadowed, follows_nan) = (reads(&self.suspect), reads(&self.non_finite));
        let (early, late) = ids.split_at(ids.len().saturating_sub(LONGEST_SPAN));
        for &id in early {
            let values = self.span(&[id])?.carry();
            self.keep(values);
            progress.advance(1);
        }

        let (id, span) = (ids[ids.len() - 1], self.span(late)?);
        // With as many heads as tokens, only the replay tells a tensor's axes apart.
        let expected = taps.has_square_heads(id).then(|| span.carry()[&id].clean.clone());
        let recorded = taps.read(id, expected.as_ref())?.expect("a span ends in a recorded stage");
        let mut trial = self.readings.judge(fit_width(span, &recorded), recorded);
        ids.iter().for_each(|&id| self.outcomes[id] = Outcome::Spanned);
        let failed = !trial.judged.passes();
        let mut mended = false;
        if failed && (shadowed || follows_nan) {
            self.outcomes[id] = Outcome::Shadowed;
        } else {
            mended = self.conclude(&mut trial, ids.to_vec());
        }
        if shadowed || (failed && !mended) {
            self.suspect.extend(&ids[..ids.len() - 1]);
        }
        if failed && !trial.recorded.is_finite() {
            self.non_finite.insert(id);
        }

        trial.judged.values.insert(id, Rc::new(Value::from(trial.recorded)));
        self.keep(trial.judged.values);
        for ruling in self.readings.settle(|id| self.values.contains_key(&id)) {
            match ruling {
                Ruling::Fault(mut trial) => {
                    let Some(judgement) = self.outcomes[trial.span.last().id].judgement() else {
                        continue;
                    };
                    self.conclude(&mut trial, judgement.span.clone());
                }
                Ruling::Unconfirmed(id) => self.outcomes[id] = Outcome::Unreached,
            }
        }
        progress.advance(late.len() as u64);
        Ok(())
    }

    /// Enters the outcome of `trial`. Where a cause is confirmed, `trial` is left with it applied,
    /// so that later stages are judged for their own faults. Returns whether that happened.
    fn conclude(&mut self, trial: &mut Trial<'a>, span: Vec<StageId>) -> bool {
        let judged = &trial.judged;
        let (mut measure, tail) = (judged.measure.clone(), judged.tail);
        let (near_tied, compensated) = (judged.output().rerouted, judged.compensated);
        let (diagnosis, mended) = match self.steps.replay.diagnose {
            true => self.search.diagnose(trial),
            false => Default::default(),
        };
        if trial.span.carries && self.tied.is_none() {
            let mut causes = diagnosis.causes.iter().map(|explanation| &explanation.cause);
            self.tied = causes.find(|cause| !cause.alternatives.is_empty()).map(|cause| cause.id);
        }
        measure.also(diagnosis.test);
        let failed = [Some(measure.test), tail].into_iter().flatten().any(|test| !test.passes());
        let pattern = failed.then(|| Pattern::of(trial));
        let judgement = Judgement {
            measure,
            span,
            diagnosis,
            pattern,
            basis: None,
            near_tied,
            compensated,
            tail,
        };
        self.outcomes[trial.span.last().id] = Outcome::Judged(Box::new(judgement));
        mended.map(|mended| trial.judged = mended).is_some()
    }

    fn span(&mut self, ids: &[StageId]) -> Result<Span<'a>> {
        let replay = self.steps.replay;
        let steps: Vec<_> = ids.iter().map(|&id| self.steps.load(id)).collect::<Result<_>>()?;
        let reads = || steps.iter().flat_map(|step| &step.stage.inputs);
        reads().for_each(|&input| self.readers[input] -= 1);
        let (&last, earlier) = ids.split_last().expect("a span has a stage");
        Ok(Span {
            inputs: reads().filter_map(|id| Some((*id, self.values.get(id)?.clone()))).collect(),
            steps,
            pass: replay.taps.trace.pass(),
            precision: replay.taps.precision,
            trace_is_reference: replay.trace_is_reference,
            carries: earlier.iter().any(|&id| self.readers[id] > 0),
            rows: replay.taps.rows(last),
        })
    }

    /// Takes the new ones of `values`, and lets go of all that no stage will read again.
    fn keep(&mut self, values: Values) {
        for (id, value) in values {
            self.values.entry(id).or_insert(value);
        }
        self.values.retain(|&id, _| self.readers[id] > 0);
    }
}

/// Vocabularies get padded, so logits are replayed as wide as they were recorded. Columns that the
/// model lacks are taken as they are.
fn fit_width<'a>(mut span: Span<'a>, recorded: &Matrix) -> Span<'a> {
    let step = span.steps.last_mut().expect("a span has a stage");
    if recorded.width() != step.stage.width {
        let recorded = recorded.clone();
        step.after(move |y, _| {
            columns::edit(recorded.clone(), |token, column, x| {
                *y.row(token).get(column).unwrap_or(&x)
            })
        });
    }
    span
}

/// How many causes are confirmed, and one more if a divergence has none.
fn count_faults(outcomes: &[Outcome]) -> usize {
    let mut faults = BTreeSet::new();
    for Judgement { diagnosis, .. } in outcomes.iter().filter_map(Outcome::divergence) {
        let causes = diagnosis.causes.iter().map(|explanation| &explanation.cause);
        faults.extend(causes.map(|cause| cause.confirmed.then_some(cause.id)));
        faults.extend(diagnosis.causes.is_empty().then_some(None));
    }
    faults.len()
}

fn mark_bases(outcomes: &mut [Outcome], healthy: &BTreeMap<StageId, Kind>) {
    for (&id, &kind) in healthy {
        if let Outcome::Judged(judgement) = &mut outcomes[id] {
            judgement.basis = Some(kind);
        }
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
        if let Outcome::Judged(judgement) = outcome {
            judgement.measure.also(judgement.tail);
        }
    }
}
