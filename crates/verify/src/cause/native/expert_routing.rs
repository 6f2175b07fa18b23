//! The router scores its logits by another function, the chosen experts' weights are renormalised
//! against the config, too many or few are chosen, or its bias or its groups are misused.

use bloomery_checkpoint::internal::{Experts, Op, Router, Scoring};
use bloomery_runtime::internal::{Matrix, reference};

use super::sites::is_experts;
use super::{Case, Edit, Hypothesis, Kind, Sites};
use crate::columns;
use crate::replay::native::Step;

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

/// `shape`, such that a token with one expert gives that expert's output as it is.
pub(super) fn unweighted(shape: &Experts) -> Experts {
    let router = Router { normalize: true, scale: 1.0, ..shape.router };
    Experts { router, weight_scales: None, ..shape.clone() }
}

/// Makes each chosen expert's weight the `scores` of its token's logits.
fn rescore(
    step: &mut Step,
    normalize: Option<bool>,
    scores: impl Fn(&Step, &Experts, &[f32]) -> Vec<f32> + Send + Sync + 'static,
) {
    let Op::Experts(shape) = step.stage.op.clone() else { return };
    let plain = step.clone();
    // Each choice is run alone, as a score may be negative.
    step.after(move |y, inputs| {
        let routes = plain.route(&shape, inputs[1]);
        let alone = Experts { router: Router { normalize: true, ..shape.router }, ..shape.clone() };
        let of_token = |(logits, route): (&[f32], &Vec<usize>)| {
            let scores = scores(&plain, &shape, logits);
            let chosen = || route.iter().map(|&expert| scores[expert]);
            let total =
                if normalize.unwrap_or(shape.router.normalize) { chosen().sum() } else { 1.0 };
            chosen().map(|score| score / total).collect::<Vec<_>>()
        };
        let weights: Vec<_> = inputs[1].rows().zip(&routes).map(of_token).collect();
        (0..shape.router.top_k).fold(y.map(|_| 0.0), |sum, rank| {
            let choice = routes.iter().map(|route| vec![route[rank]]).collect();
            let output = plain.eval_routed(&alone, inputs, &choice);
            columns::edit(sum, |token, column, sum| {
                sum + output.row(token)[column] * weights[token][rank]
            })
        })
    });
}

/// An edit after which each chosen expert's weight is `score` of its logit.
fn scored<'a>(sites: &Sites, score: Score, normalize: bool) -> Edit<'a> {
    sites.each(move |step| {
        rescore(step, Some(normalize), move |_, _, logits| {
            logits.iter().copied().map(score).collect()
        })
    })
}

/// Makes each token take the experts that `choose` gives for its logits, with their usual weights.
fn reroute(step: &mut Step, choose: fn(&Step, &Experts, &[f32]) -> Vec<usize>) {
    let Op::Experts(shape) = step.stage.op.clone() else { return };
    let plain = step.clone();
    step.after(move |_, inputs| {
        let routes = inputs[1].rows().map(|logits| choose(&plain, &shape, logits)).collect();
        plain.eval_routed(&shape, inputs, &routes)
    });
}

fn with_bias_on_logits(step: &Step, shape: &Experts, logits: &[f32]) -> Vec<usize> {
    let biased = logits.iter().zip(&step.operands.parameters[0]).map(|(logit, bias)| logit + bias);
    let unbiased = Experts { choice_bias: None, ..shape.clone() };
    step.route(&unbiased, &Matrix::new(logits.len(), biased.collect())).swap_remove(0)
}

/// As DeepSeek-V2 ranks its groups.
fn with_groups_by_best(step: &Step, shape: &Experts, logits: &[f32]) -> Vec<usize> {
    let Router { experts, top_k, groups, top_groups, .. } = shape.router;
    let ranked = reference::rank(&reference::choice_scores(shape, &step.operands, logits));
    let mut open = Vec::new();
    let is_open = |expert: &usize| {
        let group = expert / (experts / groups);
        open.extend((open.len() < top_groups && !open.contains(&group)).then_some(group));
        open.contains(&group)
    };
    ranked.into_iter().filter(is_open).take(top_k).collect()
}

/// The slips of a router that has a bias, groups or a sigmoid.
fn of_sigmoid_router<'a>(case: &Case<'a, '_>, sites: &Sites) -> Vec<Hypothesis<'a>> {
    let Op::Experts(own) = &sites.first.stage.op else { return Vec::new() };
    let set = |change: fn(&mut Experts)| {
        sites.each(move |step| {
            if let Op::Experts(shape) = &mut step.stage.op {
                change(shape);
            }
        })
    };
    let mut edits = Vec::new();
    if own.choice_bias.is_some() {
        let biased = |step: &Step, shape: &Experts, logits: &[f32]| {
            reference::choice_scores(shape, &step.operands, logits)
        };
        edits.extend([
            (
                set(|shape| shape.choice_bias = None),
                "chooses without its bias, `e_score_correction_bias`",
            ),
            (
                sites.each(move |step| rescore(step, None, biased)),
                "lets its bias into the experts' weights, where it should only enter the choice",
            ),
            (
                sites.each(|step| reroute(step, with_bias_on_logits)),
                "adds its bias to the logits, and not to the scores",
            ),
        ]);
    }
    if own.router.top_groups < own.router.groups {
        edits.extend([
            (
                set(|shape| shape.router.top_groups = shape.router.groups),
                "ignores the groups, and chooses among all experts",
            ),
            (
                sites.each(|step| reroute(step, with_groups_by_best)),
                "ranks each group by its best expert, and not by its best two",
            ),
        ]);
    }
    if own.router.scoring == Scoring::Sigmoid {
        edits.push((
            set(|shape| shape.router.scoring = Scoring::Softmax),
            "scores the experts by a softmax, in place of a sigmoid",
        ));
    }
    let side = case.recorded_side();
    edits
        .into_iter()
        .map(|(edit, what)| Hypothesis::new(edit, format!("the {side}'s router {what}")))
        .collect()
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for (sites, (name, score)) in case
        .sites("the experts", is_experts)
        .iter()
        .flat_map(|sites| SCORES.map(|score| (sites, score)))
    {
        let Op::Experts(own) = &sites.first.stage.op else { continue };
        for (normalize, how) in [(true, "renormalised"), (false, "not renormalised")] {
            let detail = format!(
                "the {}'s router scores the experts by {name}, {how}, in place of a {}",
                case.recorded_side(),
                own.router.scoring.name()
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
        found.extend(of_sigmoid_router(case, &sites));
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

        let most = (own.experts / own.groups * own.top_groups).min(4 * own.top_k + 4) as i64;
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
