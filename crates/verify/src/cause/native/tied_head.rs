//! A stored head was replaced by the embedding.

use bloomery_checkpoint::internal::{Place, StageKind, Weight};

use super::{Case, Edit, Hypothesis, Kind, at};
use crate::cause::thresholds::OTHER_HEAD_ERROR;

pub(super) const KIND: Kind = Kind {
    id: "tied-head",
    fix: "load lm_head.weight, and set `tie_word_embeddings` to false",
    propose,
    search: None,
};

const DETAIL: &str =
    "the engine uses the embedding as its head, and the reference has a head of its own";

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let unrelated = case.judged.measure.error > OTHER_HEAD_ERROR;
    match (tie(case), case.undoing()) {
        (Some((edit, false)), false) => vec![Hypothesis::new(edit, DETAIL)],
        (Some((_, true)), true) if unrelated => vec![Hypothesis::suspicion(DETAIL)],
        _ => Vec::new(),
    }
}

/// The edit that makes the embedding the head, and whether it is that already.
pub(super) fn tie<'a>(case: &Case<'a, '_>) -> Option<(Edit<'a>, bool)> {
    let head = Some(case.span.last()).filter(|step| step.kind() == StageKind::Head)?;
    let embedding = case.catalog.at(Place::outer(StageKind::Embedding))?;
    let first_row = |weight: &Weight| {
        let mut row = vec![0.0; weight.shape()[1]];
        weight.decode_row(0, &mut row);
        row
    };
    let tied = first_row(head.weight()) == first_row(embedding.weight());
    let same_shape = head.weight().shape() == embedding.weight().shape();
    let edit = at(head, move |step| _ = step.take_weights(&embedding));
    same_shape.then_some((edit, tied))
}
