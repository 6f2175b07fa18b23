//! Attention's scores or the logits pass through `c · tanh(x / c)` on one side only.

use bloomery_checkpoint::internal::StageKind;

use super::sites::is_attention;
use super::{Case, Edit, Hypothesis, Kind, number};

pub(super) const KIND: Kind = Kind {
    id: "soft-cap",
    fix: "follow `attn_logit_softcapping` and `final_logit_softcapping` in the reference's config",
    propose,
    search: None,
};

fn cap(x: f32, cap: f64) -> f32 {
    (cap * (f64::from(x) / cap).tanh()) as f32
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |what: &str, edit: &dyn Fn(f64) -> Edit<'a>| {
        let at = case.fit_number(0.3..=3000.0, 4, 3000.0, edit)?;
        let detail =
            format!("only the {} soft-caps {what}, at {}", case.recorded_side(), number(at));
        Some(Hypothesis::new(edit(at), detail).fitted(1))
    };
    let mut found = Vec::new();
    for sites in case.sites("attention", is_attention) {
        found.extend(fit("attention's scores", &|at| {
            sites.each(move |step| step.on_score(move |_, score| cap(score, at)))
        }));
    }
    for sites in case.sites("the head", |step| step.kind() == StageKind::Head) {
        found.extend(fit("the logits", &|at| {
            sites.each(move |step| step.after(move |y, _| y.map(|x| cap(x, at))))
        }));
    }
    found
}
