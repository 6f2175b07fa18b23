//! What should the engine have computed?
//!
//! A [`Replayer`] recomputes each recorded stage from the nearest recorded stages before it. The
//! stage's error is then its own, so one pass finds every independent fault.
//!
//! For each recorded stage a replayer gives a [`Span`]: the expected value, its noise floor, and a
//! way to replay it under an edit. Verdicts, the confirmation of causes, findings and reports are
//! written on these two traits alone. [`native`] implements them with bloomery's own graph, and
//! [`torch`] with the model's own code.

pub mod native;
mod span;
mod stage;
pub mod torch;
#[cfg(test)]
pub mod toy;
mod verdicts;

use bloomery_checkpoint::internal::Logits;
use bloomery_checkpoint::{FloatType, Progress};

pub use self::span::{Comparison, Judged, Span, SpanInfo};
pub use self::stage::{BasisChange, Categories, Category, StageId, StageInfo, categories};
pub use self::verdicts::{Judgement, Outcome, Reviewer, Verdicts};
use crate::Result;
use crate::schema::Healthy;

/// Replays one trace with one model.
pub trait Replayer {
    type Span: Span;

    /// Every stage of the model, recorded or not, in the order in which they run.
    fn stages(&self) -> &[StageInfo];

    fn trace(&self) -> TraceInfo<'_>;

    fn is_recorded(&self, stage: StageId) -> bool;

    /// Whether the noise floor of `stage` allows for quantized weights.
    fn is_quantized(&self, stage: StageId) -> bool;

    fn is_logits(&self, stage: StageId) -> bool {
        stage + 1 == self.stages().len()
    }

    /// Hands each recorded stage to [`Verdicts::enter`], in order. `task` names the work for `progress`.
    fn replay(
        &self,
        verdicts: &mut Verdicts<impl Reviewer<Self::Span>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()>;

    /// The same with only `last` recorded, so that one span leads to it from the input.
    fn replay_end_to_end(
        &self,
        last: StageId,
        verdicts: &mut Verdicts<impl Reviewer<Self::Span>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()>;

    /// The healthy differences that the replay allows for, beyond those that its stages show.
    fn allowed(&self) -> Vec<Allowed> {
        Vec::new()
    }
}

pub struct Allowed {
    pub healthy: Healthy,
    /// If it is a loss of precision that the user did not declare, the first stage that has it.
    pub loss_at: Option<StageId>,
}

/// What a report says of the trace that was replayed.
pub struct TraceInfo<'a> {
    pub name: &'a str,
    /// The type that its activations passed through, but for any stray tensors.
    pub precision: FloatType,
    /// Its tensors that record no stage.
    pub unknown: &'a [String],
    /// What turns its last stage into the model's own logits.
    pub after_head: Logits,
}
