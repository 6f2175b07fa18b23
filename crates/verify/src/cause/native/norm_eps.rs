//! A norm's epsilon is hard-coded, read from the wrong key, or added in the wrong place.

use bloomery_checkpoint::internal::Op;

use super::sites::{is_any_norm, is_norm};
use super::{Case, Hypothesis, Kind, Sites, number};
use crate::columns;

pub(super) const KIND: Kind = Kind {
    id: "norm-eps",
    fix: "give the engine the reference's `rms_norm_eps`",
    propose,
    search: None,
};

/// Under this, an epsilon is as good as none.
const NEGLIGIBLE_EPS: f64 = 1e-12;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |sites: Sites| {
        let (Op::RmsNorm { eps: own, .. }
        | Op::LayerNorm { eps: own, .. }
        | Op::UnitNorm { eps: own, .. }) = sites.first.stage.op
        else {
            return None;
        };
        let edit = |value: f64| {
            sites.each(move |step| {
                if let Op::RmsNorm { eps, .. }
                | Op::LayerNorm { eps, .. }
                | Op::UnitNorm { eps, .. } = &mut step.stage.op
                {
                    *eps = value as f32;
                }
            })
        };
        let eps = case.fit_number(NEGLIGIBLE_EPS..=1e3, 7, own.into(), edit)?;
        let negligible = eps < own.into() && case.fits_alike(&edit(eps), &edit(NEGLIGIBLE_EPS));
        let shown = if negligible { "negligible".into() } else { number(eps) };
        let (engine, reference) = case.sides(number(own.into()), shown);
        let detail = format!("the engine's norm epsilon is {engine}, the reference's {reference}");
        Some(Hypothesis::new(edit(eps), detail).fitted(1))
    };
    let outside = case.sites("every norm", is_norm).into_iter().filter(|_| !case.undoing());
    let outside = outside.filter_map(|sites| outside_the_root(case, &sites));
    case.sites("every norm", is_any_norm).into_iter().filter_map(fit).chain(outside).collect()
}

/// `x / (rms + eps)`, where the model has `x / √(rms² + eps)`.
fn outside_the_root<'a>(case: &Case<'a, '_>, sites: &Sites) -> Option<Hypothesis<'a>> {
    let edit = |value: f64| {
        sites.each(move |step| {
            let Op::RmsNorm { eps: own, .. } = step.stage.op else { return };
            let width = step.weight().shape().iter().product();
            step.after(move |mut y, inputs| {
                for (y, x) in y.values_mut().chunks_mut(width).zip(inputs[0].values().chunks(width))
                {
                    let square = columns::dot(x, x) / width as f64;
                    let factor = (square + f64::from(own)).sqrt() / (square.sqrt() + value);
                    y.iter_mut().for_each(|y| *y *= factor as f32);
                }
                y
            });
        })
    };
    let Op::RmsNorm { eps: own, .. } = sites.first.stage.op else { return None };
    let eps = case.fit_number(NEGLIGIBLE_EPS..=1.0, 5, own.into(), edit)?;
    // A negligible epsilon is the same on either side of the root.
    let detail =
        format!("the engine adds an epsilon of {} to the norm's root, not under it", number(eps));
    (!case.fits_alike(&edit(eps), &edit(NEGLIGIBLE_EPS)))
        .then(|| Hypothesis::new(edit(eps), detail).fitted(2))
}
