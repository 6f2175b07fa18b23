//! The chosen experts' weights are renormalised against the config, or too many or few are chosen.

use bloomery_checkpoint::internal::{Experts, Op};

use super::sites::is_experts;
use super::{Case, Hypothesis, Kind};

pub(super) const KIND: Kind = Kind {
    id: "expert-routing",
    fix: "follow `norm_topk_prob` and `num_experts_per_tok` in the reference's config",
    propose,
    search: None,
};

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
