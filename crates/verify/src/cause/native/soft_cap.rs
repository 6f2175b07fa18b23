//! Attention's scores or the logits pass through `c · tanh(x / c)` on one side only.

use bloomery_checkpoint::internal::{Op, StageKind};

use super::sites::is_attention;
use super::{Case, Edit, Hypothesis, Kind, Sites, number};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "soft-cap",
    fix: "follow `attn_logit_softcapping` and `final_logit_softcapping` in the reference's config",
    propose,
    search: None,
};

const CAPS: std::ops::RangeInclusive<f64> = 0.3..=3000.0;

fn cap(x: f32, cap: f64) -> f32 {
    (cap * (f64::from(x) / cap).tanh()) as f32
}

/// The cap that `step` applies by the model's own settings.
fn own_cap(step: &mut Step) -> &mut Option<f32> {
    match &mut step.stage.op {
        Op::Attention(shape) => &mut shape.soft_cap,
        _ => &mut step.logits.soft_cap,
    }
}

/// The model's own cap is lost, or has another value. Empty if `sites` have none.
fn changed<'a>(case: &Case<'a, '_>, sites: &Sites, what: &str) -> Vec<Hypothesis<'a>> {
    let Some(own) = *own_cap(&mut sites.first.clone()) else { return Vec::new() };
    let with =
        |cap: Option<f64>| sites.each(move |step| *own_cap(step) = cap.map(|cap| cap as f32));
    let (side, _) = case.sides("engine", "reference");
    let lost = Hypothesis::new(with(None), format!("only the {side} soft-caps {what}, at {own}"));
    let other = case.fit_number(CAPS, 4, own.into(), |cap| with(Some(cap))).map(|cap| {
        let (engine, reference) = case.sides(number(own.into()), number(cap));
        Hypothesis::new(
            with(Some(cap)),
            format!("the engine soft-caps {what} at {engine}, the reference at {reference}"),
        )
        .fitted(1)
    });
    [lost].into_iter().chain(other).collect()
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |what: &str, edit: &dyn Fn(f64) -> Edit<'a>| {
        let at = case.fit_number(CAPS, 4, *CAPS.end(), edit)?;
        let detail =
            format!("only the {} soft-caps {what}, at {}", case.recorded_side(), number(at));
        Some(Hypothesis::new(edit(at), detail).fitted(1))
    };
    let mut found = Vec::new();
    for sites in case.sites("attention", is_attention) {
        found.extend(changed(case, &sites, "attention's scores"));
        found.extend(fit("attention's scores", &|at| {
            sites.each(move |step| step.on_score(move |_, score| cap(score, at)))
        }));
    }
    for sites in case.sites("the head", |step| step.kind() == StageKind::Head) {
        found.extend(changed(case, &sites, "the logits"));
        let what = match case.catalog.replayer.bound.left_to_apply().soft_cap {
            Some(_) => "what it records as lm_head (name final logits `logits`)",
            None => "the logits",
        };
        found.extend(fit(what, &|at| {
            sites.each(move |step| step.after(move |y, _| y.map(|x| cap(x, at))))
        }));
    }
    found
}
