//! The native replayer. It runs bloomery's own graph on the reference backend.

pub mod basis;
mod basis_tracker;
mod compensation;
mod lockstep;
mod noise;
mod routing;
mod span;
mod step;
mod sweep;

use std::collections::HashMap;

use bloomery_checkpoint::internal::{Encoding, Graph, Module, Role, Stage};
use bloomery_checkpoint::{Model, Progress};
use bloomery_runtime::internal::{Activations, Loader};

pub use self::lockstep::lockstep;
pub use self::span::{Edit, NativeSpan};
pub use self::step::Step;
use super::{Judgement, Outcome, Replayer, Reviewer, StageId, StageInfo};
use super::{TraceInfo, Verdicts};
use crate::tolerance::Allowance;
use crate::tolerance::measure::Measure;
use crate::tolerance::thresholds::SAME_CODES_ERROR;
use crate::trace::BoundTrace;
use crate::{Result, columns};

#[derive(Clone)]
pub struct NativeReplayer<'a> {
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub bound: &'a BoundTrace<'a>,
    /// Whether the trace is the reference and the model the engine, or the other way round.
    pub trace_is_reference: bool,
    /// The model that made the trace, if it is at hand.
    pub source: Option<&'a Model>,
    /// By module. One that is absent has exactly the weights that the trace was made with.
    pub allowances: HashMap<String, Allowance>,
    /// How the engine quantized activations.
    quantized_activations: Activations,
    stages: Vec<StageInfo>,
}

impl<'a> NativeReplayer<'a> {
    /// Replays the reference's trace with the engine's `model`.
    pub fn of_reference(model: &'a Model, graph: &'a Graph, bound: &'a BoundTrace) -> Self {
        Self {
            model,
            graph,
            bound,
            trace_is_reference: true,
            source: None,
            allowances: HashMap::new(),
            quantized_activations: Activations::Float,
            stages: stages(graph, model),
        }
    }

    /// Replays the engine's trace with the `model` that it should have run.
    pub fn of_engine(
        model: &'a Model,
        graph: &'a Graph,
        bound: &'a BoundTrace,
        quantized_activations: Activations,
    ) -> Self {
        Self {
            trace_is_reference: false,
            quantized_activations,
            ..Self::of_reference(model, graph, bound)
        }
    }

    /// For a trace that `source` made, whose weights differ from the model's by `allowances`.
    pub fn with_source(self, source: &'a Model, allowances: HashMap<String, Allowance>) -> Self {
        Self { source: Some(source), allowances, ..self }
    }

    /// For a trace whose weights are unknown. They may be the model's before it was rounded or
    /// quantized.
    pub fn with_unknown_weights(self) -> Self {
        let allow = |module: &Module| {
            let rounding = Some(module.encoding.float_type());
            let quantization = module.encoding.scheme().is_some();
            (module.role.name.clone(), Allowance { rounding, quantization, from_codes: false })
        };
        Self { allowances: self.model.modules().iter().map(allow).collect(), ..self }
    }

    /// Stops allowing for quantization noise where `outcomes` show that the trace was made from the
    /// model's own codes. Returns whether they do anywhere, and so call for another replay.
    pub fn tighten(&mut self, outcomes: &[Outcome]) -> bool {
        // The embedding and the head may have been quantized apart from the rest.
        let kind =
            |module: &Module| (module.encoding, module.role.class, module.role.name == Role::HEAD);
        let mut votes = HashMap::new();
        for Judgement { measure, span, .. } in outcomes.iter().filter_map(Outcome::judgement) {
            let modules = span.iter().flat_map(|&id| self.modules(id));
            for module in modules.filter(|module| matches!(module.encoding, Encoding::Quantized(_)))
            {
                *votes.entry(kind(module)).or_insert(0) +=
                    if measure.error < SAME_CODES_ERROR * measure.noise_floor { 1 } else { -1 };
            }
        }
        votes.retain(|_, votes| *votes >= 0);
        for module in self.model.modules().iter().filter(|module| votes.contains_key(&kind(module)))
        {
            self.allowances
                .entry(module.role.name.clone())
                .and_modify(|allowed| allowed.quantization = false);
        }
        !votes.is_empty()
    }

    fn modules(&self, id: StageId) -> impl Iterator<Item = &Module> {
        self.graph.stages[id].op.modules().iter().filter_map(|name| self.model.module(name))
    }
}

impl<'a> Replayer for NativeReplayer<'a> {
    type Span = NativeSpan<'a>;

    fn stages(&self) -> &[StageInfo] {
        &self.stages
    }

    fn trace(&self) -> TraceInfo<'_> {
        let BoundTrace { trace, precision, unknown, .. } = self.bound;
        TraceInfo { name: &trace.name, precision: *precision, unknown }
    }

    fn is_recorded(&self, stage: StageId) -> bool {
        self.bound.has(stage)
    }

    fn is_quantized(&self, stage: StageId) -> bool {
        let allowance = |module: &Module| self.allowances.get(&module.role.name);
        self.modules(stage).filter_map(allowance).any(|allowance| allowance.quantization)
    }

    fn replay(
        &self,
        verdicts: &mut Verdicts<impl Reviewer<Self::Span>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        lockstep(&[self], std::slice::from_mut(verdicts), None, task, progress)
    }

    fn replay_end_to_end(
        &self,
        last: StageId,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<Option<Measure>> {
        let (bound, mut verdicts) = (self.bound.only(last), Verdicts::new(&self.stages, ()));
        NativeReplayer { bound: &bound, ..self.clone() }.replay(&mut verdicts, task, progress)?;
        Ok(verdicts.finish().0[last].divergence().map(|found| found.measure.clone()))
    }
}

/// The stages of `graph`, with the weights of `model`.
pub fn stages(graph: &Graph, model: &Model) -> Vec<StageInfo> {
    let describe = |stage: &Stage| StageInfo {
        name: stage.label().into(),
        category: stage.op.category(),
        inputs: stage.inputs.clone(),
        stored_as: model.module(stage.label()).map(|module| module.stored_as.clone()),
    };
    graph.stages.iter().map(describe).collect()
}

/// Loads a replayer's stages with their weights.
pub struct StepLoader<'r, 'a> {
    replayer: &'r NativeReplayer<'a>,
    /// The replay itself stays exact. Quantized activations are noise that it allows for.
    exact: Loader<'a>,
    simulated: Loader<'a>,
}

impl<'r, 'a> StepLoader<'r, 'a> {
    pub fn new(replayer: &'r NativeReplayer<'a>) -> Result<Self> {
        Ok(Self {
            replayer,
            exact: Loader::new(replayer.model, Activations::Float)?,
            simulated: Loader::new(replayer.model, replayer.quantized_activations)?,
        })
    }

    pub fn load(&self, id: StageId) -> Result<Step> {
        let NativeReplayer { graph, bound, model, allowances, trace_is_reference, .. } =
            self.replayer;
        let stage = &graph.stages[id];
        let mut step = Step::new(id, stage.clone(), self.exact.load(&stage.op)?);
        step.storage_roundoff = bound.storage_roundoff(id)?;
        for (index, name) in stage.op.modules().iter().enumerate().take(step.allowances.len()) {
            step.allowances[index] = allowances.get(name).copied().unwrap_or_default();
            let own = model
                .module(name)
                .and_then(|module| bound.trace.origin.input_quantizer(module, !trace_is_reference));
            step.quantizers[index] = self.simulated.quantizer(name)?.or(own);
        }
        if let Some(rows) = bound.rows(id).map(<[_]>::to_vec) {
            step.before(move |inputs| inputs[0] = columns::gather_rows(&inputs[0], &rows));
        }
        Ok(step)
    }
}
