//! The verdicts of a PyTorch replay, after allowing for what its failures show of the engine.

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::FloatTypeExt;
use bloomery_runtime::internal::Matrix;

use crate::replay::native::arithmetic::{Arithmetic, Inputs};
use crate::replay::native::narrow::Narrow;
use crate::replay::torch::{Numerics, TorchReplayer};
use crate::replay::{Category, Judgement, Outcome, Replayer, StageId, Verdicts};
use crate::tolerance::measure;
use crate::tolerance::thresholds::{
    CALIBRATED_SHARE, FAILING_BASIS_RATIO, MAX_STRAY_ERROR, MAX_TUNED_EFFECT,
    MIN_CALIBRATED_STAGES, MIN_SIZE_SUPPORT,
};
use crate::{Result, columns};

pub struct Replay<'a> {
    pub replayer: TorchReplayer<'a>,
    pub outcomes: Vec<Outcome>,
    /// Whether the stages within layers were left out, as the checkpoint has scales folded into them.
    pub has_folded_scales: bool,
}

impl<'a> Replay<'a> {
    /// Changes one assumption at a time where the outcomes call for it, and keeps it if it helps.
    /// `has_moved_codes` is what the weights show of a calibrated quantizer, if they were compared.
    pub fn refined(
        replayer: TorchReplayer<'a>,
        has_moved_codes: Option<bool>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut best = Self::of(replayer, task, progress)?;
        for change in [Self::stated_activations, Self::narrow_operands] {
            let Some(more) = change(&best) else { continue };
            let own = &best.replayer.numerics;
            let numerics = Numerics { arithmetic: own.arithmetic.or(more), ..(**own).clone() };
            let other = Self::of(best.replayer.again(numerics, None)?, task, progress)?;
            if 2 * other.failures().count() < best.failures().count() {
                best = other;
            }
        }
        let is_folded = best.may_have_folded_scales()? && best.is_undone(task, progress)?;
        let is_calibrated = has_moved_codes.unwrap_or_else(|| best.beats_rounding_to_nearest());
        if best.failures().next().is_none() || !(is_folded || is_calibrated) {
            return Ok(best);
        }
        // Neither a folded scale nor a trade of errors changes what a whole layer should give.
        let Self { replayer, .. } = &best;
        let stages = replayer.about.stages.iter().zip(replayer.stages());
        let outermost =
            stages.filter(|(about, _)| about.is_outermost).map(|(_, stage)| &stage.name[..]);
        let numerics = (*replayer.numerics).clone();
        let layers =
            Self::of(replayer.again(numerics.clone(), Some(outermost.collect()))?, task, progress)?;
        let squares: Vec<_> = layers.quantized_shares().map(|share| share * share).collect();
        if squares.is_empty() || layers.failures().next().is_some() {
            return Ok(best);
        }
        if is_folded {
            return Ok(Self { has_folded_scales: true, ..layers });
        }
        match (squares.iter().sum::<f64>() / squares.len() as f64).sqrt() <= MAX_TUNED_EFFECT {
            true => Self::of(
                replayer.again(Numerics { is_calibrated, ..numerics }, None)?,
                task,
                progress,
            ),
            false => Ok(best),
        }
    }

    /// The error of each stage with quantization noise, as a share of its noise floor.
    fn quantized_shares(&self) -> impl Iterator<Item = f64> {
        let judged = self.outcomes.iter().filter_map(Outcome::judgement);
        judged.filter(|j| j.quantized).map(|j| j.measure.error / j.measure.noise_floor)
    }

    fn beats_rounding_to_nearest(&self) -> bool {
        let better = self.quantized_shares().filter(|&share| share < CALIBRATED_SHARE).count();
        let is_many =
            better >= MIN_CALIBRATED_STAGES && 4 * better >= self.quantized_shares().count();
        is_many && self.replayer.trace_is_reference
    }

    fn of(replayer: TorchReplayer<'a>, task: &str, progress: &dyn Progress) -> Result<Self> {
        let mut verdicts = Verdicts::new(replayer.stages(), ());
        replayer.replay(&mut verdicts, task, progress)?;
        Ok(Self { outcomes: verdicts.finish().0, replayer, has_folded_scales: false })
    }

    pub fn failures(&self) -> impl Iterator<Item = StageId> {
        (0..self.outcomes.len()).filter(|&id| self.outcomes[id].divergence().is_some())
    }

    /// An engine may quantize the activations that the checkpoint asks for, or leave them in floats.
    fn stated_activations(&self) -> Option<Arithmetic> {
        let mut entries =
            self.replayer.binding.model.stored.iter().flat_map(|model| model.entries());
        let is_stated = entries.any(|entry| entry.activations.input.is_some());
        let applies =
            is_stated && !self.replayer.trace_is_reference && self.failures().next().is_some();
        applies.then(|| Arithmetic { activations: Some(Inputs::Stated), ..Arithmetic::default() })
    }

    /// An f32 engine on tensor cores rounds the operands of every product, so nearly all are a little off.
    fn narrow_operands(&self) -> Option<Arithmetic> {
        let stages = self.replayer.stages();
        let judged = self.outcomes.iter().filter_map(Outcome::judgement);
        let products: Vec<_> = judged
            .filter(|j| j.span.iter().any(|&id| stages[id].category == Category::Projection))
            .collect();
        let errors: Vec<_> =
            products.iter().filter(|j| !j.measure.test.passes()).map(|j| j.measure.error).collect();
        let typical = columns::median(errors.iter().copied())?;
        let is_widespread =
            errors.len() > 1 && errors.len() as f64 >= MIN_SIZE_SUPPORT * products.len() as f64;
        let narrow = if typical <= 2.0 * f64::from(Narrow::Tf32.unit_roundoff()) {
            Narrow::Tf32
        } else {
            Narrow::Bf16
        };
        let is_narrower = narrow.unit_roundoff() > self.replayer.binding.precision.unit_roundoff();
        (is_widespread && is_narrower && typical <= MAX_STRAY_ERROR)
            .then(|| Arithmetic { operands: Some(narrow), ..Arithmetic::default() })
    }

    /// Whether the stages that read the first failure err less without it. They do if its scales are
    /// folded into their weights, and do not if it is a fault, such as a wrong epsilon.
    fn is_undone(&self, task: &str, progress: &dyn Progress) -> Result<bool> {
        let (stages, first) = (self.replayer.stages(), self.failures().next());
        let readers =
            stages.iter().filter(|stage| first.is_some_and(|id| stage.inputs.contains(&id)));
        let readers: Vec<_> = readers.map(|stage| &stage.name).collect();
        let others = stages.iter().filter(|stage| stage.category != Category::Norm);
        let others = Some(others.map(|stage| &stage.name[..]).collect());
        let without = Self::of(
            self.replayer.again((*self.replayer.numerics).clone(), others)?,
            task,
            progress,
        )?;
        let error = |Self { replayer, outcomes, .. }: &Self| -> f64 {
            let reads = |judgement: &&Judgement| {
                judgement.span.iter().any(|&id| readers.contains(&&replayer.stages()[id].name))
            };
            outcomes
                .iter()
                .filter_map(Outcome::judgement)
                .find(reads)
                .map_or(0.0, |first| first.measure.error)
        };
        Ok(error(&without) <= error(self))
    }

    /// Whether the first failure is a norm of a quantized checkpoint with a factor on each column, as
    /// AWQ and SmoothQuant leave it.
    fn may_have_folded_scales(&self) -> Result<bool> {
        let Self { replayer, .. } = self;
        let is_quantized = (0..self.outcomes.len()).any(|id| replayer.is_quantized(id));
        let first =
            self.failures().next().filter(|&id| replayer.stages()[id].category == Category::Norm);
        let Some(id) = first.filter(|_| is_quantized) else { return Ok(false) };
        let (own, recorded) = (replayer.own(id)?, replayer.recorded(id)?);
        let sums = |x: &Matrix| columns::weighted_sums(&recorded, &x.zip(&own, |x, own| x * own));
        let factors: Vec<_> = sums(&recorded)
            .iter()
            .zip(sums(&own))
            .map(|(a, b)| (a / b.max(f64::MIN_POSITIVE)) as f32)
            .collect();
        let error = |x: &Matrix| measure::distance(&recorded, x).0;
        Ok(error(&columns::scale(&own, &factors)) < FAILING_BASIS_RATIO * error(&own))
    }
}
