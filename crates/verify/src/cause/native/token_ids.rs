//! The engine embedded other tokens than those that its trace lists.

use bloomery_checkpoint::internal::Lookup;
use bloomery_runtime::internal::reference;

use super::{Case, Hypothesis, Kind, at};
use crate::columns;
use crate::trace::input;

pub(super) const KIND: Kind = Kind {
    id: "token-ids",
    fix: "tokenize as the reference does, with its special tokens and chat template, and record the ids that really ran",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let step = case.span.last();
    let (Some(Lookup { by_position: false, scale }), false) =
        (step.stage.op.lookup(), case.wrong.is_empty())
    else {
        return Vec::new();
    };
    let table = step.weight();
    let norms = table.map_rows(|_, row| columns::dot(row, row) as f32);
    let wrong = columns::gather_rows(case.recorded, &case.wrong);
    let products = reference::product(&wrong, norms.len(), |row, out| table.decode_row(row, out));
    let mut ids = case.span.pass.ids.to_vec();
    for (&token, products) in case.wrong.iter().zip(products.rows()) {
        let distance = |id: &usize| scale * norms[*id] - 2.0 * products[*id];
        ids[token] =
            (0..norms.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0) as u32;
    }
    let (engine, reference) = case.sides(case.span.pass.ids, &ids);
    let Some(cause) = input::token_ids(reference, engine, None).and_then(|finding| finding.cause)
    else {
        return Vec::new();
    };
    let mut looked_up = case.recorded.clone();
    looked_up.rows_mut().zip(&ids).for_each(|(row, &id)| table.decode_row(id as usize, row));
    let edit = at(step, move |step| {
        let rows = looked_up.map(|x| x * scale);
        step.after(move |_, _| rows.clone());
    });
    vec![
        Hypothesis::new(
            edit,
            format!("the embedded tokens are not those of `input_ids`: {}", cause.detail),
        )
        .fitted(2),
    ]
}
