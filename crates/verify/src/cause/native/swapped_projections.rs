//! Two projections of one block are exchanged: gate and up, or k and v.

use std::rc::Rc;

use bloomery_checkpoint::internal::StageKind::{
    self, DeltaBeta, DeltaDecay, Gate, Key, KeyNorm, Query, QueryNorm, SharedGate, SharedUp, Up,
    Value,
};
use bloomery_checkpoint::internal::family::ExpertStorage;
use bloomery_checkpoint::internal::{Op, Weight};

use super::sites::{is_causal, is_experts, is_recurrence};
use super::{Case, Edit, Hypothesis, Kind};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "swapped-projections",
    fix: "exchange the two where they are loaded, fused or split",
    propose,
    search: None,
};

const PAIRS: [([StageKind; 2], &str); 7] = [
    ([Gate, Up], "gate_proj and up_proj"),
    ([Key, Value], "k_proj and v_proj"),
    ([Query, Key], "q_proj and k_proj"),
    ([Query, Value], "q_proj and v_proj"),
    ([QueryNorm, KeyNorm], "q_norm and k_norm"),
    ([SharedGate, SharedUp], "the shared expert's gate_proj and up_proj"),
    ([DeltaBeta, DeltaDecay], "in_proj_b and in_proj_a"),
];

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    let (catalog, undoing) = (case.catalog, case.undoing());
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
        found.push(Hypothesis::new(
            sites.each(exchange_in_experts),
            "each expert's gate_proj and up_proj are exchanged",
        ));
        if case.catalog.replayer.model.naming.family.expert_storage() == ExpertStorage::Interleaved
        {
            let detail = "the experts' gate_up_proj is cut in halves, though its gate and up outputs alternate";
            found.push(Hypothesis::new(
                sites.each(move |step| cut_in_halves(step, undoing)),
                detail,
            ));
        }
    }
    for sites in case.sites("the delta rule", is_recurrence) {
        let edit = sites.each(|step| step.before(|inputs| inputs.swap(1, 2)));
        found.push(Hypothesis::new(edit, "in_proj_b and in_proj_a are exchanged"));
    }
    // Where both were recorded right, they can still be exchanged on their way into the next stage.
    for sites in case.sites("the activations", |step| matches!(step.stage.op, Op::Gated(_))) {
        let edit = sites.each(|step| step.before(|inputs| inputs.swap(0, 1)));
        found.push(Hypothesis::new(edit, "gate_proj and up_proj are exchanged"));
    }
    let has_like_heads = |step: &Step| {
        is_causal(step)
            && matches!(&step.stage.op, Op::Attention(shape) if shape.head_dim == shape.value_dim)
    };
    for sites in case.sites("attention", has_like_heads) {
        let edit = sites.each(|step| step.before(|inputs| inputs.swap(1, 2)));
        found.push(Hypothesis::new(
            edit,
            "attention takes the keys for the values, and the values for the keys",
        ));
    }
    found
}

fn exchange_in_experts(step: &mut Step) {
    let [inner, width] = step.weight().shape();
    let operands = step.operands_mut();
    operands.weights.chunks_mut(3).for_each(|expert| expert.swap(0, 1));
    operands
        .bias
        .chunks_mut(2 * inner + width)
        .for_each(|bias| bias[..2 * inner].rotate_left(inner));
}

/// Gives each expert's gate the first half of the alternating rows, and its up projection the rest.
fn cut_in_halves(step: &mut Step, undoing: bool) {
    let shape @ [inner, width] = step.weight().shape();
    let halves = columns::deinterleave(2 * inner, 2 * inner);
    let order = if undoing { halves } else { columns::inverse(&halves) };
    let operands = step.operands_mut();
    for expert in operands.weights.chunks_mut(3) {
        let both = [expert[0].to_f32(), expert[1].to_f32()].concat();
        let moved: Vec<_> =
            columns::by_runs(&order, width).into_iter().map(|from| both[from]).collect();
        expert
            .iter_mut()
            .zip(moved.chunks(inner * width))
            .for_each(|(weight, values)| *weight = Weight::from_f32(shape, values));
    }
    for bias in operands.bias.chunks_mut(2 * inner + width) {
        let moved: Vec<_> = order.iter().map(|&from| bias[from]).collect();
        bias[..2 * inner].copy_from_slice(&moved);
    }
}
