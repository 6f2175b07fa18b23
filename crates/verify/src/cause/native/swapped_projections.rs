//! Two projections of one block are exchanged: gate and up, or k and v.

use std::rc::Rc;

use bloomery_checkpoint::internal::Op;
use bloomery_checkpoint::internal::StageKind::{
    self, Gate, Key, KeyNorm, Query, QueryNorm, Up, Value,
};

use super::sites::{is_causal, is_experts};
use super::{Case, Edit, Hypothesis, Kind};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "swapped-projections",
    fix: "exchange the two where they are loaded, fused or split",
    propose,
    search: None,
};

const PAIRS: [([StageKind; 2], &str); 5] = [
    ([Gate, Up], "gate_proj and up_proj"),
    ([Key, Value], "k_proj and v_proj"),
    ([Query, Key], "q_proj and k_proj"),
    ([Query, Value], "q_proj and v_proj"),
    ([QueryNorm, KeyNorm], "q_norm and k_norm"),
];

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    let catalog = case.catalog;
    for ([a, b], names) in PAIRS {
        let edit: Edit = Rc::new(move |step: &mut Step| {
            let other = [(a, b), (b, a)].into_iter().find(|pair| pair.0 == step.kind())?.1;
            let other = catalog.sibling(step, other)?;
            match (&mut step.stage.op, &other.stage.op) {
                // They are parts of one module's output.
                (own @ Op::Slice { .. }, theirs) if step.stage.width == other.stage.width => {
                    own.clone_from(theirs);
                    Some(())
                }
                _ => step.take_weights(&other),
            }
        });
        found.push(Hypothesis::new(edit, format!("{names} are exchanged")));
    }
    for sites in case.sites("the experts", is_experts) {
        let edit = sites.each(|step| {
            step.operands_mut().weights.chunks_mut(3).for_each(|expert| expert.swap(0, 1))
        });
        found.push(Hypothesis::new(edit, "each expert's gate_proj and up_proj are exchanged"));
    }
    // Where both were recorded right, they can still be exchanged on their way into the next stage.
    for sites in case.sites("the activations", |step| matches!(step.stage.op, Op::Gated(_))) {
        let edit = sites.each(|step| step.before(|inputs| inputs.swap(0, 1)));
        found.push(Hypothesis::new(edit, "gate_proj and up_proj are exchanged"));
    }
    for sites in case.sites("attention", is_causal) {
        let edit = sites.each(|step| step.before(|inputs| inputs.swap(1, 2)));
        found.push(Hypothesis::new(
            edit,
            "attention takes the keys for the values, and the values for the keys",
        ));
    }
    found
}
