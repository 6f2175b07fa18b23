//! A norm, most often that of each q and k head, is left out.

use bloomery_checkpoint::internal::StageKind;

use super::sites::{is_any_norm, is_rope};
use super::{Case, Hypothesis, Kind, at};
use crate::tolerance::measure;

pub(super) const KIND: Kind = Kind {
    id: "missing-norm",
    fix: "apply the norm; q_norm and k_norm go on each head, before rope",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    if !case.undoing() {
        for sites in case.sites("the norms", is_any_norm) {
            let edit = sites.each(|step| step.after(|_, inputs| inputs[0].clone()));
            found.push(Hypothesis::new(edit, format!("the engine leaves out {}", sites.name)));
        }
        return found;
    }
    // The engine's graph has no such stage, so the reference's tensor for it went unused.
    let trace = case.catalog.replayer.bound.trace;
    for step in case.span.steps.iter().filter(|step| is_rope(step)) {
        let kind = if step.kind() == StageKind::QueryRope {
            StageKind::QueryNorm
        } else {
            StageKind::KeyNorm
        };
        let label = case.catalog.replayer.model.settings.name_of(step.stage.place.sibling(kind));
        let input = case.input(step, 0);
        let unused = case.catalog.sibling(step, kind).is_none() && trace.has(&label);
        let Some(Ok(readings)) = unused.then(|| trace.readings(&label)) else { continue };
        let normed = measure::nearest(readings, Some(input));
        if normed.width() == input.width() {
            let edit = at(step, move |step| {
                let normed = normed.clone();
                step.before(move |inputs| inputs[0] = normed.clone());
            });
            found.push(Hypothesis::new(edit, "the reference normalises q and k before rope, and the engine's config has no such norms"));
        }
    }
    found
}
