//! Two projections of one block are exchanged: gate and up, or k and v.

use std::rc::Rc;

use bloomery_runtime::internal::Op;

use super::sites::{is_causal, is_experts};
use super::{Case, Edit, Hypothesis, Kind};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "swapped-projections",
    fix: "exchange the two where they are loaded, fused or split",
    propose,
    search: None,
};

const PAIRS: [[&str; 2]; 5] = [
    ["gate_proj", "up_proj"],
    ["k_proj", "v_proj"],
    ["q_proj", "k_proj"],
    ["q_proj", "v_proj"],
    ["q_norm", "k_norm"],
];

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    let catalog = case.catalog;
    for [a, b] in PAIRS {
        let edit: Edit = Rc::new(move |step: &mut Step| {
            let other = [(a, b), (b, a)].into_iter().find(|pair| pair.0 == step.name())?.1;
            step.take_weights(&catalog.named(&step.sibling(other))?)
        });
        found.push(Hypothesis::new(edit, format!("{a} and {b} are exchanged")));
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
