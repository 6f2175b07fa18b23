//! Rope's base is wrong, most often because it fell back to a default.

use super::rotation::{change, rope_of};
use super::sites::is_rope;
use super::{Case, Hypothesis, Kind, Sites, number};

pub(super) const KIND: Kind = Kind {
    id: "rope-theta",
    fix: "give the engine the reference's `rope_theta`; transformers 5 keeps it inside `rope_parameters`",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |sites: Sites| {
        let own = rope_of(&sites.first).0.theta;
        let edit = |theta: f64| change(&sites, move |rope| rope.theta = theta);
        let theta = case.fit_number(2.0..=1e10, 12, own, edit)?;
        let (engine, reference) = case.sides(number(own), number(theta));
        let detail = format!("the engine uses rope theta {engine}, the reference {reference}");
        Some(Hypothesis::new(edit(theta), detail).fitted(1))
    };
    case.sites("rope", is_rope).into_iter().filter_map(fit).collect()
}
