//! A fused qkv is cut as [Q; K; V] though it is stored by KV head, or the reverse.

use std::rc::Rc;

use bloomery_checkpoint::internal::{Op, StageKind, Weight};

use super::{Case, Edit, Hypothesis, Kind};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "qkv-split",
    fix: "split the fused qkv in the order that it is stored in: InternLM2's wqkv holds each KV head's queries, then its key, then its value",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let catalog = case.catalog;
    let split = |by_head: bool| -> Edit<'a> {
        Rc::new(move |step: &mut Step| {
            let d = step.stage.head_dim.filter(|_| step.is_linear())?;
            let parts: Vec<_> = StageKind::QKV
                .iter()
                .map(|&kind| catalog.sibling(step, kind))
                .collect::<Option<_>>()?;
            // A q_proj that holds gates too is never fused by KV head.
            (parts[0].stage.head_dim == parts[1].stage.head_dim).then_some(())?;
            let [heads, kv_heads] = [0, 1].map(|part| parts[part].stage.width / d);
            // A stage that computes all three holds every row itself.
            let (part, parts) = match step.kind() {
                StageKind::Qkv => (0, vec![catalog.at(step.stage.place)?]),
                kind => (StageKind::QKV.iter().position(|&own| own == kind)?, parts),
            };
            let group = heads / kv_heads;
            let of_kv_head = |kv: usize| {
                (kv * group..(kv + 1) * group).chain([heads + kv, heads + kv_heads + kv])
            };
            let order: Vec<_> = (0..kv_heads).flat_map(of_kv_head).collect();
            let order = if by_head { order } else { columns::inverse(&order) };
            let first = [0, heads, heads + kv_heads][part];
            let rows = columns::by_runs(&order[first..][..step.stage.width / d], d);

            let (shape, weights) =
                (step.weight().shape(), parts.iter().map(|part| part.weight().to_f32()));
            let (weights, biases) = (
                weights.collect::<Vec<_>>().concat(),
                parts.iter().map(|part| &part.operands.bias[..]),
            );
            let biases = biases.collect::<Vec<_>>().concat();
            let values: Vec<_> = rows
                .iter()
                .flat_map(|&row| &weights[row * shape[1]..][..shape[1]])
                .copied()
                .collect();
            let operands = step.operands_mut();
            operands.weights[0] = Weight::from_f32(shape, &values);
            operands.bias = rows.iter().filter_map(|&row| biases.get(row).copied()).collect();
            Some(())
        })
    };
    let (made, undone) = case.sides(false, true);
    vec![
        Hypothesis::new(split(made), "a qkv that is stored by KV head is cut as [Q; K; V]"),
        Hypothesis::new(split(undone), "a qkv that is stored as [Q; K; V] is cut by KV head"),
        Hypothesis::new(
            Rc::new(gates_last) as Edit,
            "q_proj is cut as [Q; gate], though each head has its query and then its gate",
        )
        .specific(),
    ]
}

/// Takes the queries from the first half of `q_proj`, and the gates from the second.
fn gates_last(step: &mut Step) -> Option<()> {
    let start = match step.kind() {
        StageKind::QueryHalf => 0,
        StageKind::GateHalf => step.stage.width,
        _ => return None,
    };
    step.stage.op = Op::Slice { start };
    Some(())
}
