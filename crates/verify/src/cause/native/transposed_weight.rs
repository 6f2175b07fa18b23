//! A weight is stored as `[in, out]` and read as `[out, in]`, or the reverse.

use bloomery_checkpoint::internal::StageKind;

use super::codes::{edit_weights, rearranged};
use super::sites::{is_convolution, is_product};
use super::{Case, Hypothesis, Kind};

pub(super) const KIND: Kind = Kind {
    id: "transposed-weight",
    fix: "transpose the weight where it is exported or loaded; a square one passes every shape check",
    propose: |case| hypotheses(case, true),
    search: Some(|case| hypotheses(case, false)),
};

/// For the square weights, or for those that were reshaped to fit.
fn hypotheses<'a>(case: &Case<'a, '_>, square: bool) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    // A head is too large to try, and too far from square to pass unnoticed.
    for sites in case
        .sites("every square projection", |step| is_product(step) && step.kind() != StageKind::Head)
    {
        for inverse in [false, true].into_iter().take(if square { 1 } else { 2 }) {
            let edit = edit_weights(&sites, move |weight| {
                let [rows, columns] = weight.shape();
                let (height, width) = if inverse { (columns, rows) } else { (rows, columns) };
                ((rows == columns) == square)
                    .then(|| rearranged(weight, |at| at % height * width + at / height))
            });
            let how = if square { "transposed" } else { "reshaped where it should be transposed" };
            found.push(Hypothesis::new(edit, format!("the weight of {} is {how}", sites.name)));
        }
    }
    for sites in case.sites("the convolutions", is_convolution).into_iter().filter(|_| square) {
        let edit = sites.each(|step| {
            let channels = step.stage.width;
            let kernel = &mut step.operands_mut().parameters[0];
            let size = kernel.len() / channels;
            kernel.chunks_mut(size).for_each(<[f32]>::reverse);
        });
        found.push(Hypothesis::new(edit, "the taps of the convolution are in reverse order"));
    }
    found
}
