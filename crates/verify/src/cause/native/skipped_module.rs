//! A part that Llama lacks is left out: a shared expert, a gate, or a layer's own input.

use std::rc::Rc;

use bloomery_checkpoint::internal::{Op, StageKind};

use super::{Case, Edit, Hypothesis, Kind};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "skipped-module",
    fix: "run that part too, and load its weights",
    propose,
    search: None,
};

/// The stage that joins a part to the rest, and the input that it would hand on without that part.
const JOINS: [(StageKind, usize, &str); 10] = [
    (StageKind::Ffn, 0, "the shared expert"),
    (StageKind::SharedWeighted, 1, "the shared expert's gate"),
    (StageKind::GatedAttention, 1, "the gate on attention's output"),
    (StageKind::DeltaGatedNorm, 1, "the gate on the delta rule's output"),
    (StageKind::Convolution, 0, "the short convolution"),
    (StageKind::InputResidual, 0, "the layer's own input"),
    (StageKind::InputsSum, 0, "the embedding of the layers' own inputs"),
    (StageKind::InputsSum, 1, "the projection in the layers' own inputs"),
    (StageKind::FfnSum, 0, "the experts beside the MLP"),
    (StageKind::FfnSum, 1, "the MLP beside the experts"),
];

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let without = |(kind, kept, name): (StageKind, usize, &str)| {
        let edit: Edit = Rc::new(move |step: &mut Step| {
            // An MLP, or experts with no shared one, have that kind too.
            let is_join =
                step.kind() == kind && (kind != StageKind::Ffn || step.stage.op == Op::Add);
            is_join.then(|| step.after(move |_, inputs| inputs[kept].clone()))
        });
        Hypothesis::new(edit, format!("the {} leaves out {name}", case.recorded_side())).specific()
    };
    JOINS.map(without).into()
}
