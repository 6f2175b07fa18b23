//! Replays a trace with the model's own PyTorch code, so that any architecture can be checked.
//!
//! Python runs the model in f32, and puts each recorded value in the place of its own, so that every
//! stage starts from the engine's values. Its side is `python/bloomery/_replay`.

mod binding;
mod model;
mod numerics;
mod process;
mod reference;
mod server;
mod span;
pub mod weights;

use std::rc::Rc;

use bloomery_checkpoint::{Progress, Unit};
use bloomery_runtime::internal::Matrix;
use serde::Deserialize;
use serde_json::json;

pub use self::binding::Binding;
pub use self::model::{ModelInfo, Module, Outline, Parameter, Recording, TorchModel, outline};
pub use self::numerics::Numerics;
pub use self::process::{Python, end_all};
pub use self::reference::TorchReference;
pub use self::server::{Server, keep_python, time_in_python};
pub use self::span::TorchSpan;
use super::{
    Allowed, Category, Comparison, Replayer, Reviewer, StageId, StageInfo, TraceInfo, Verdicts,
};
use crate::Result;
use crate::replay::native::arithmetic::Arithmetic;
use crate::tolerance::thresholds::{
    MAX_EXPERT_SWAPS, MAX_TIE_ROUNDS, PERTURBED_REPLAYS, ROUTER_DEVIATIONS, SWAP_ERROR_LEFT,
};

#[derive(Clone)]
pub struct TorchReplayer<'a> {
    pub binding: Rc<Binding<'a>>,
    pub numerics: Rc<Numerics>,
    /// What the user declared of the engine.
    pub assumed: Arithmetic,
    /// Whether the trace is the reference and the model the engine, or the other way round.
    pub trace_is_reference: bool,
    pub about: Rc<About>,
    stages: Rc<[StageInfo]>,
    id: usize,
}

#[derive(Deserialize)]
pub struct About {
    pub stages: Vec<Stage>,
    /// The id and the detail of each thing that the input cannot show.
    pub untested: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub struct Stage {
    name: String,
    category: String,
    inputs: Vec<StageId>,
    /// The stages whose modules gave it a second output, which no trace records.
    other_inputs: Vec<StageId>,
    stored_as: Option<String>,
    is_quantized: bool,
    /// Whether it is the output of a whole layer or of the model, which no change of basis touches.
    pub is_outermost: bool,
    pub recorded: Option<Recorded>,
}

#[derive(Deserialize)]
pub struct Recorded {
    stored: String,
    span: Vec<StageId>,
    head_dim: Option<usize>,
    has_token_rows: bool,
    pub is_logits: bool,
    /// Whether its own weights or inputs are quantized, and whether those of unrecorded stages are.
    has_own_noise: bool,
    inherits_noise: bool,
    /// The stored weight of a stage that is one quantized product of a recorded input.
    predicted: Option<String>,
    /// Whether more than lookups and copies lead to it.
    pub is_computed: bool,
}

impl<'a> TorchReplayer<'a> {
    /// Replays the whole of `binding` once, or `only` the stages with these names.
    pub fn new(
        binding: Rc<Binding<'a>>,
        numerics: Numerics,
        trace_is_reference: bool,
        only: Option<Vec<&str>>,
    ) -> Result<Self> {
        let server = &binding.model.server;
        let id = server.new_id(None);
        server.assumed_codes.set(numerics.arithmetic.weights);
        let ties = json!({
            "perturbed_replays": PERTURBED_REPLAYS,
            "deviations": ROUTER_DEVIATIONS,
            "swaps_per_row": MAX_EXPERT_SWAPS,
            "rounds": MAX_TIE_ROUNDS,
            "error_left": SWAP_ERROR_LEFT,
        });
        let request = json!({"id": id, "binding": binding.id, "numerics": numerics.to_json(), "ties": ties, "only": only});
        let about: About = server.call("replay", request)?.0;
        let info = |stage: &Stage| StageInfo {
            name: stage.name.clone(),
            category: category(&stage.category),
            inputs: [&stage.inputs[..], &stage.other_inputs].concat(),
            stored_as: stage.stored_as.clone(),
        };
        let (stages, assumed) = (about.stages.iter().map(info).collect(), numerics.arithmetic);
        Ok(Self {
            binding,
            numerics: Rc::new(numerics),
            assumed,
            trace_is_reference,
            about: Rc::new(about),
            stages,
            id,
        })
    }

    /// The same trace and model, under other `numerics` or with `only` some stages.
    pub fn again(&self, numerics: Numerics, only: Option<Vec<&str>>) -> Result<Self> {
        let other = Self::new(self.binding.clone(), numerics, self.trace_is_reference, only)?;
        Ok(Self { assumed: self.assumed, ..other })
    }

    pub fn server(&self) -> &Server<'a> {
        &self.binding.model.server
    }

    pub fn recorded_stages(&self) -> impl DoubleEndedIterator<Item = (StageId, &Recorded)> {
        let stages = self.about.stages.iter().enumerate();
        stages.filter_map(|(id, stage)| Some((id, stage.recorded.as_ref()?)))
    }

    pub fn recorded(&self, stage: StageId) -> Result<Matrix> {
        self.fetch("recorded", stage)
    }

    /// A recorded stage in the model's own run, with no recorded value put in.
    pub fn own(&self, stage: StageId) -> Result<Matrix> {
        self.fetch("own", stage)
    }

    fn fetch(&self, what: &str, stage: StageId) -> Result<Matrix> {
        Ok(self.server().call::<()>(what, json!({"replay": self.id, "stage": stage}))?.1.remove(0))
    }

    pub fn span(&self, stage: StageId) -> Result<(TorchSpan<'a>, Matrix)> {
        let recorded = self.recorded(stage)?;
        Ok((TorchSpan::new(self.clone(), stage, recorded.tokens()), recorded))
    }

    pub fn stage_named(&self, name: &str) -> Option<StageId> {
        self.stages.iter().position(|stage| stage.name == name)
    }
}

fn category(name: &str) -> Category {
    match name {
        "embedding" => Category::Embedding,
        "norm" => Category::Norm,
        "projection" => Category::Projection,
        "rope" => Category::Rope,
        "attention" => Category::Attention,
        "experts" => Category::Experts,
        "activation" => Category::Activation,
        "cache" => Category::Cache,
        "copy" => Category::Copy,
        _ => Category::Residual,
    }
}

impl<'a> Replayer for TorchReplayer<'a> {
    type Span = TorchSpan<'a>;

    fn stages(&self) -> &[StageInfo] {
        &self.stages
    }

    fn trace(&self) -> TraceInfo<'_> {
        let Binding { name, precision, unknown, .. } = &*self.binding;
        TraceInfo {
            name,
            precision: *precision,
            unknown,
            after_head: bloomery_checkpoint::internal::Logits::UNCHANGED,
        }
    }

    fn is_recorded(&self, stage: StageId) -> bool {
        self.about.stages[stage].recorded.is_some()
    }

    fn is_quantized(&self, stage: StageId) -> bool {
        self.about.stages[stage].is_quantized
    }

    fn is_logits(&self, stage: StageId) -> bool {
        self.about.stages[stage].recorded.as_ref().is_some_and(|recorded| recorded.is_logits)
    }

    fn replay(
        &self,
        verdicts: &mut Verdicts<impl Reviewer<Self::Span>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        progress.start(task, self.recorded_stages().count() as u64, Unit::Steps);
        for (id, Recorded { span: members, .. }) in self.recorded_stages() {
            let (span, recorded) = self.span(id)?;
            verdicts.enter(members, &mut Comparison::new(span, recorded));
            if self.about.stages.iter().any(|stage| stage.other_inputs.contains(&id)) {
                verdicts.taint_if_failed(id);
            }
            self.server().check()?;
            progress.advance(1);
            if verdicts.is_done() {
                break;
            }
        }
        Ok(())
    }

    fn replay_end_to_end(
        &self,
        last: StageId,
        verdicts: &mut Verdicts<impl Reviewer<Self::Span>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        progress.start(task, 0, Unit::Steps);
        let name = self.stages[last].name.as_str();
        let whole = self.again((*self.numerics).clone(), Some(vec![name]))?;
        let (span, recorded) = whole.span(whole.stage_named(name).expect("it is recorded"))?;
        // The other replay lists fewer stages, so its ids are not this one's.
        verdicts.enter(&Vec::from_iter(0..=last), &mut Comparison::new(span, recorded));
        self.server().check()
    }

    fn allowed(&self) -> Vec<Allowed> {
        let declared: Vec<_> =
            self.assumed.describe().into_iter().map(|(healthy, _)| healthy).collect();
        let first = |category| self.stages.iter().position(|stage| stage.category == category);
        let allowed = |(healthy, category)| Allowed {
            loss_at: first(category).filter(|_| !declared.contains(&healthy)),
            healthy,
        };
        self.numerics.arithmetic.describe().into_iter().map(allowed).collect()
    }
}
