//! A norm's epsilon is hard-coded, or read from the wrong key.

use bloomery_checkpoint::internal::Op;

use super::sites::is_norm;
use super::{Case, Hypothesis, Kind, Sites, number};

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
        let (Op::RmsNorm { eps: own, .. } | Op::LayerNorm { eps: own, .. }) = sites.first.stage.op
        else {
            return None;
        };
        let edit = |value: f64| {
            sites.each(move |step| {
                if let Op::RmsNorm { eps, .. } | Op::LayerNorm { eps, .. } = &mut step.stage.op {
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
    case.sites("every norm", is_norm).into_iter().filter_map(fit).collect()
}
