//! Attention's sinks are left out of the softmax, or enter it wrongly.

use bloomery_checkpoint::internal::Op;

use super::{Case, Hypothesis, Kind};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "attention-sink",
    fix: "give the kernel each head's sink: one more score in the softmax, which is not scaled and has no value",
    propose,
    search: None,
};

fn has_sinks(step: &Step) -> bool {
    matches!(&step.stage.op, Op::Attention(shape) if shape.sinks.is_some())
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    /// A sink from its own value and the scale of the scores.
    type Change = fn(f32, f32) -> f32;
    let changes: [(Change, &str); 3] = [
        (|_, _| f32::NEG_INFINITY, "leaves the sinks out of attention's softmax"),
        (|_, _| 0.0, "has sinks of 0, as if they were never loaded"),
        (|sink, scale| sink * scale, "scales the sinks as it does the scores"),
    ];
    let mut found = Vec::new();
    for sites in case.sites("attention", has_sinks) {
        found.extend(changes.map(|(change, what)| {
            let edit = sites.each(move |step| {
                let Op::Attention(shape) = &step.stage.op else { return };
                let scale = shape.scale;
                step.operands_mut().parameters[0]
                    .iter_mut()
                    .for_each(|sink| *sink = change(*sink, scale));
            });
            Hypothesis::new(edit, format!("the {} {what}", case.recorded_side()))
        }));
    }
    found
}
