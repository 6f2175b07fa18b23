//! The experts are in another order than the router's logits, as when they are sorted as text.

use bloomery_checkpoint::internal::Op;
use bloomery_runtime::internal::{Matrix, reference};

use super::expert_routing::unweighted;
use super::sites::is_experts;
use super::{Case, Edit, Hypothesis, Kind, Sites};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "expert-order",
    fix: "sort the experts by number; sorted as text they run 0, 1, 10, 11, 2",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let as_text = |sites: Sites| {
        let mut order: Vec<_> = (0..sites.first.operands.weights.len() / 3).collect();
        order.sort_by_key(usize::to_string);
        let order = if case.undoing() { columns::inverse(&order) } else { order };
        Hypothesis::new(
            reorder(&sites, order),
            "the engine's experts are sorted as text: 0, 1, 10, 11, 2",
        )
    };
    case.sites("the experts", is_experts).into_iter().map(as_text).collect()
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    case.targets(is_experts)
        .into_iter()
        .filter_map(|(step, target)| any_order(case, step, &target))
        .collect()
}

/// Each of the router's logits in turn is matched with the expert that leaves the least error.
fn any_order<'a>(case: &Case<'a, '_>, step: &Step, target: &Matrix) -> Option<Hypothesis<'a>> {
    let Op::Experts(shape) = &step.stage.op else { return None };
    let (x, logits, count) = (case.input(step, 0), case.input(step, 1), shape.router.experts);
    let alone = unweighted(shape);
    let outputs: Vec<_> = (0..count)
        .map(|e| step.eval_routed(&alone, &[x, logits], &vec![vec![e]; x.tokens()]))
        .collect();
    let mut shares = vec![Vec::new(); count];
    let routes = step.route(shape, logits);
    let weights = reference::weigh(shape, &step.operands, logits, &routes);
    for (token, route) in routes.iter().enumerate() {
        route.iter().for_each(|&e| shares[e].push((token, weights.row(token)[e])));
    }
    let (mut order, weights): (Vec<_>, _) = ((0..count).collect(), columns::token_weights(target));
    let mut left = target.zip(case.output(step), |a, b| a - b);
    for place in (0..4).flat_map(|_| 0..count) {
        let after = |left: &Matrix, expert: usize, &(token, share): &(usize, f32)| -> Vec<f32> {
            let (old, new) = (outputs[order[place]].row(token), outputs[expert].row(token));
            left.row(token)
                .iter()
                .zip(old)
                .zip(new)
                .map(|((left, old), new)| left + share * (old - new))
                .collect()
        };
        let error = |expert: usize| {
            let rows =
                shares[place].iter().map(|share| (weights[share.0], after(&left, expert, share)));
            rows.map(|(weight, row)| weight * columns::dot(&row, &row)).sum::<f64>()
        };
        let ranked = (0..count).map(|expert| (error(expert), expert != order[place], expert));
        let best = ranked.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?.2;
        for share in &shares[place] {
            let row = after(&left, best, share);
            left.values_mut()[share.0 * row.len()..][..row.len()].copy_from_slice(&row);
        }
        order[place] = best;
    }
    let first = order.iter().enumerate().position(|(place, &expert)| place != expert)?;
    let (engine, reference) = case.sides(order[first], first);
    let detail = format!(
        "the experts are in another order: the engine's expert {engine} is the reference's {reference}"
    );
    Some(Hypothesis::new(reorder(&Sites::only(step), order), detail).fitted(2))
}

fn reorder<'a>(sites: &Sites, order: Vec<usize>) -> Edit<'a> {
    sites.each(move |step| {
        let operands = step.operands_mut();
        let weights =
            columns::by_runs(&order, 3).into_iter().map(|from| operands.weights[from].clone());
        let biases = columns::by_runs(&order, operands.bias.len() / order.len()).into_iter();
        (operands.weights, operands.bias) =
            (weights.collect(), biases.map(|from| operands.bias[from]).collect());
    })
}
