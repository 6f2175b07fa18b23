//! Replay: each recorded stage is recomputed from the nearest recorded stages before it. Its error
//! is then its own, so one sweep finds every independent fault.

pub mod basis;
mod compensation;
mod lockstep;
mod noise;
pub mod reading;
mod routing;
pub mod span;
pub mod step;
mod sweep;

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};

use bloomery_checkpoint::internal::{Encoding, Module, Role};
use bloomery_checkpoint::{Model, Progress};
use bloomery_runtime::internal::{Activations, Graph, Loader, StageId};

use self::lockstep::lockstep;
use self::sweep::Swept;
use crate::cause::Diagnosis;
use crate::cause::signs::Clamp;
use crate::replay::native::basis::Kind;
use crate::replay::native::step::Step;
use crate::tolerance::Allowance;
use crate::tolerance::measure::{Measure, Test};
use crate::tolerance::pattern::Pattern;
use crate::trace::{BoundTrace, Run};
use crate::{Result, columns};

/// No quantizer gets an error this far below the predicted noise: the codes must be the same.
const SAME_CODES: f64 = 0.1;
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
    pub taps: &'a BoundTrace<'a>,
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

impl<'a> Steps<'a> {
    fn new(replay: &'a Replay<'a>, yielding: &'a [&'static str]) -> Result<Self> {
        Ok(Self {
            replay,
            yielding,
            exact: Loader::new(replay.model, Activations::Float)?,
            simulated: Loader::new(replay.model, replay.quantized_activations)?,
            clamp: OnceCell::new(),
        })
    }

    pub fn load(&self, id: StageId) -> Result<Step> {
        let Replay { graph, taps, model, allowances, trace_is_reference, .. } = self.replay;
        let stage = &graph.stages[id];
        let mut step = Step::new(id, stage.clone(), self.exact.load(&stage.op)?);
        step.storage = taps.storage_roundoff(id)?;
        for (index, name) in stage.op.modules().iter().enumerate().take(step.allowances.len()) {
            step.allowances[index] = allowances.get(name).copied().unwrap_or_default();
            let own = model
                .module(name)
                .and_then(|module| taps.trace.origin.input_quantizer(module, !trace_is_reference));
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

impl Replay<'_> {
    /// Allows for a trace whose weights are unknown. They may be the model's before it was rounded
    /// or quantized, unless the trace shows that it was made from these very codes.
    pub fn with_unknown_weights(self) -> Self {
        let allow = |module: &Module| {
            let rounding = Some(module.encoding.float_type());
            let quantization = module.encoding.scheme().is_some();
            (module.role.name.clone(), Allowance { rounding, quantization, from_codes: false })
        };
        Self { allowances: self.model.modules().iter().map(allow).collect(), ..self }
    }

    /// Where `outcomes` show that the trace was made from these very codes, replays it without
    /// allowing for their noise.
    pub fn tighten(
        &mut self,
        outcomes: Vec<Outcome>,
        progress: &dyn Progress,
    ) -> Result<Vec<Outcome>> {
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
        self.run("replaying with the same codes", progress)
    }

    pub fn run(&self, task: &str, progress: &dyn Progress) -> Result<Vec<Outcome>> {
        Ok(together(&[self], None, task, progress)?.remove(0))
    }

    /// Two causes can be one and the same at a stage, and differ only in the unrecorded values that
    /// it hands on. The wrong one then makes later stages fail, so the other gets its turn.
    fn try_rivals(&self, first: Swept, progress: &dyn Progress) -> Result<Vec<Outcome>> {
        let (Swept { outcomes: mut best, mut tied }, mut yielding) = (first, Vec::new());
        while let Some(winner) = tied.filter(|id| !yielding.contains(id))
            && count_faults(&best) > 1
            && yielding.len() < RIVALS
        {
            yielding.push(winner);
            let steps = Steps::new(self, &yielding)?;
            let swept = lockstep(&[steps], None, "trying another cause", progress)?.remove(0);
            tied = swept.tied;
            if count_faults(&swept.outcomes) < count_faults(&best) {
                best = swept.outcomes;
            }
        }
        Ok(best)
    }

    fn modules(&self, id: StageId) -> impl Iterator<Item = &Module> {
        self.graph.stages[id].op.modules().iter().filter_map(|name| self.model.module(name))
    }

    /// Whether quantization noise is allowed for in stage `id`.
    pub fn is_quantized(&self, id: StageId) -> bool {
        let allowance = |module: &Module| self.allowances.get(&module.role.name);
        self.modules(id).filter_map(allowance).any(|allowance| allowance.quantization)
    }
}

/// The outcomes of several replays of one model, which share each read of its weights. `run` fills
/// its trace on the way.
pub fn together(
    replays: &[&Replay],
    run: Option<(Run, &BoundTrace)>,
    task: &str,
    progress: &dyn Progress,
) -> Result<Vec<Vec<Outcome>>> {
    let steps: Vec<_> =
        replays.iter().map(|replay| Steps::new(replay, &[])).collect::<Result<_>>()?;
    let swept = lockstep(&steps, run, task, progress)?;
    replays.iter().zip(swept).map(|(replay, swept)| replay.try_rivals(swept, progress)).collect()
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
