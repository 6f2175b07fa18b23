//! Finds a stage that was not recorded, and that an engine rounds to a coarser type than the rest.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Category, FloatTypeExt};

use super::span::{Edit, NativeSpan};
use crate::replay::{Comparison, Span, StageId};
use crate::tolerance::measure::error_beside;
use crate::tolerance::thresholds::{MAX_STRAY_ERROR, MIN_NOISE_LEFT};

/// `None` if the span's error is not of a size for it. Otherwise the stage whose rounding reproduces
/// that error value by value, if there is one.
pub fn find(
    Comparison { span, recorded, judged }: &Comparison<NativeSpan>,
) -> Option<Option<(StageId, FloatType)>> {
    let types = [FloatType::Bf16, FloatType::F16].into_iter();
    let types = types.filter(|dtype| dtype.unit_roundoff() > span.precision.unit_roundoff());
    // A cache's type is inferred with the engine's arithmetic.
    let inner = span.steps[..span.steps.len() - 1]
        .iter()
        .filter(|step| step.stage.op.category() != Category::Cache);
    let mut candidates =
        types.flat_map(|dtype| inner.clone().map(move |step| (step.id, dtype))).peekable();
    if judged.passes()
        || judged.measure.error.is_nan()
        || judged.measure.error > MAX_STRAY_ERROR
        || candidates.peek().is_none()
    {
        return None;
    }
    let reproduces = |&(id, dtype): &(StageId, FloatType)| {
        let edit: Edit = std::rc::Rc::new(move |step| {
            (step.id == id).then(|| step.after(move |y, _| y.map(|y| dtype.round(y))))
        });
        let rounded = span.output_with(&judged.replayed, &[&edit]);
        rounded.is_some_and(|rounded| {
            error_beside(judged.expected(), recorded, &rounded)
                <= MIN_NOISE_LEFT * judged.measure.error
        })
    };
    Some(candidates.find(reproduces))
}
