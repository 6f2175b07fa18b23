//! The router scores its logits by another function, the chosen experts' weights are renormalised
//! against the config, or too many or few are chosen.

use bloomery_checkpoint::internal::{Experts, Op, Router};

use super::sites::is_experts;
use super::{Case, Edit, Hypothesis, Kind, Sites};
use crate::columns;

pub(super) const KIND: Kind = Kind {
    id: "expert-routing",
    fix: "follow the reference's scoring function, and `norm_topk_prob` and `num_experts_per_tok` in its config",
    propose,
    search: Some(search),
};

type Score = fn(f32) -> f32;

/// Each rises with the logit, so the same experts are chosen.
const SCORES: [(&str, Score); 4] = [
    ("a sigmoid", |logit| 1.0 / (1.0 + (-logit).exp())),
    ("the root of a softplus", |logit| logit.exp().ln_1p().sqrt()),
    ("the logits as they are", |logit| logit),
    ("equal weights", |_| 1.0),
];

/// An edit after which each chosen expert's weight is `score` of its logit.
fn scored<'a>(sites: &Sites, score: Score, normalize: bool) -> Edit<'a> {
    sites.each(move |step| {
        let Op::Experts(shape) = step.stage.op.clone() else { return };
        let plain = step.clone();
        // Each choice is run alone, as a score may be negative.
        step.after(move |y, inputs| {
            let routes = plain.route(&shape, inputs[1]);
            let alone =
                Experts { router: Router { normalize: true, ..shape.router }, ..shape.clone() };
            let weight =
                |token: usize, rank: usize| score(inputs[1].row(token)[routes[token][rank]]);
            let total = |token| {
                if normalize {
                    (0..shape.router.top_k).map(|rank| weight(token, rank)).sum()
                } else {
                    1.0
                }
            };
            let totals: Vec<f32> = (0..routes.len()).map(total).collect();
            (0..shape.router.top_k).fold(y.map(|_| 0.0), |sum, rank| {
                let choice = routes.iter().map(|route| vec![route[rank]]).collect();
                let output = plain.eval_routed(&alone, inputs, &choice);
                columns::edit(sum, |token, column, sum| {
                    sum + output.row(token)[column] * weight(token, rank) / totals[token]
                })
            })
        });
    })
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for (sites, (name, score)) in case
        .sites("the experts", is_experts)
        .iter()
        .flat_map(|sites| SCORES.map(|score| (sites, score)))
    {
        for (normalize, how) in [(true, "renormalised"), (false, "not renormalised")] {
            let detail = format!(
                "the {}'s router scores the experts by {name}, {how}, in place of a softmax",
                case.recorded_side()
            );
            found.push(Hypothesis::new(scored(sites, score, normalize), detail));
        }
    }
    found
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("the experts", is_experts) {
        let Op::Experts(Experts { router: own, .. }) = sites.first.stage.op else { continue };
        let route = |top_k: usize, normalize: bool| {
            sites.each(move |step| {
                if let Op::Experts(Experts { router, .. }) = &mut step.stage.op {
                    (router.top_k, router.normalize) = (top_k, normalize);
                }
            })
        };
        let does = |normalize| if normalize { "renormalises" } else { "does not renormalise" };
        let (engine, reference) = case.sides(own.normalize, !own.normalize);
        let detail = format!(
            "the engine {} the chosen experts' weights, and the reference {}",
            does(engine),
            if reference { "does" } else { "does not" }
        );
        found.push(Hypothesis::new(route(own.top_k, !own.normalize), detail));

        let most = own.experts.min(4 * own.top_k + 4) as i64;
        if let Some(top_k) = case.fit_whole(1..=most, |top_k| route(top_k as usize, own.normalize))
        {
            let (engine, reference) = case.sides(own.top_k, top_k as usize);
            let detail = format!(
                "the engine takes the top {engine} experts, the reference the top {reference}"
            );
            found.push(Hypothesis::new(route(top_k as usize, own.normalize), detail).fitted(1));
        }
    }
    found
}
