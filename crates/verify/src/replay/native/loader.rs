//! Loads a replayer's stages with their weights, and with the noise that each is allowed.

use bloomery_checkpoint::internal::Category;
use bloomery_runtime::internal::{Activations, Loader};

use super::arithmetic::{Arithmetic, Inputs};
use super::{NativeReplayer, Step, assumed};
use crate::replay::StageId;
use crate::{Result, columns};

pub struct StepLoader<'r, 'a> {
    replayer: &'r NativeReplayer<'a>,
    /// The replay itself stays exact. Quantized activations are noise that it allows for.
    exact: Loader<'a>,
    simulated: Loader<'a>,
    stated: Loader<'a>,
    is_model_quantized: bool,
}

impl<'r, 'a> StepLoader<'r, 'a> {
    pub fn new(replayer: &'r NativeReplayer<'a>) -> Result<Self> {
        Ok(Self {
            replayer,
            exact: Loader::new(replayer.model, Activations::Float)?,
            simulated: Loader::new(replayer.model, replayer.quantized_activations)?,
            stated: Loader::new(replayer.model, Activations::AsStated)?,
            is_model_quantized: replayer.model.is_quantized(),
        })
    }

    pub fn load(&self, id: StageId) -> Result<Step> {
        let NativeReplayer { graph, bound, allowances, assumed, inferred, .. } = self.replayer;
        let stage = &graph.stages[id];
        let mut step = Step::new(id, stage.clone(), self.exact.load(&stage.op)?);
        step.storage_roundoff = bound.storage_roundoff(id)?;
        step.log_softmax = bound.has_log_probabilities(id);
        for (allowance, name) in step.allowances.iter_mut().zip(stage.op.modules()) {
            *allowance = allowances.get(name).copied().unwrap_or_default();
        }
        if let Some(code) = assumed.weights.filter(|_| step.is_quantized()) {
            step.assume_weights(
                step.operands.weights.iter().map(|weight| assumed::grid(weight, code)).collect(),
            );
        }
        if let Some(rows) = bound.rows(id).map(<[_]>::to_vec) {
            step.before(move |inputs| inputs[0] = columns::gather_rows(&inputs[0], &rows));
        }
        self.with_arithmetic(step, assumed.or(*inferred))
    }

    /// `step` as an engine with this `arithmetic` computes it.
    pub fn with_arithmetic(&self, mut step: Step, mut arithmetic: Arithmetic) -> Result<Step> {
        let NativeReplayer { bound, model, trace_is_reference, .. } = self.replayer;
        for (quantizer, name) in step.quantizers.iter_mut().zip(step.stage.op.modules()) {
            let own = model
                .module(name)
                .and_then(|module| bound.trace.origin.input_quantizer(module, !trace_is_reference));
            // What cannot be simulated as it is stated may still be recognised as another kind.
            let is_stated = arithmetic.activations == Some(Inputs::Stated);
            let stated = is_stated.then(|| self.stated.quantizer(name).ok()?).flatten();
            *quantizer = self.simulated.quantizer(name)?.or(own).or(stated);
        }
        // Engines quantize the input of their quantized weights, and leave the rest in floats.
        let has_codes = step.operands.weights.iter().any(|weight| weight.quantized().is_some());
        if self.is_model_quantized && !has_codes && arithmetic.activations != Some(Inputs::Stated) {
            (arithmetic.activations, arithmetic.int8_weights) = (None, false);
        }
        if step.stage.place.in_tower {
            arithmetic.cache = None;
        }
        // Attention is two products too, and a kernel that reads a 16-bit cache works in that type.
        if step.stage.op.category() == Category::Attention {
            let of_cache =
                arithmetic.cache.map(|cache| cache.rounder.to).filter(|to| to.top().is_none());
            let roundoffs = arithmetic
                .operands
                .into_iter()
                .chain(of_cache)
                .map(|narrow| narrow.unit_roundoff());
            step.storage_roundoff = roundoffs.fold(step.storage_roundoff, f32::max);
        }
        step.arithmetic = arithmetic;
        Ok(step)
    }
}
