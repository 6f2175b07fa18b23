//! Finds the token ids, or the embedding that they can be recovered from, under an unknown name.

use bloomery_checkpoint::internal::Role;
use bloomery_checkpoint::{Model, Progress};
use bloomery_runtime::internal::Matrix;

use super::Binding;
use crate::Result;
use crate::trace::dump::{self, is_stage};
use crate::trace::layout::{Layout, rows_along, usual_axis};
use crate::trace::{IDS, Trace};

/// Gives a trace with no ids what it needs to have them, and returns what was bound for that.
pub fn find_inputs(
    trace: &mut Trace,
    model: Option<&Model>,
    progress: &dyn Progress,
) -> Result<Option<Binding>> {
    if !trace.ids.is_empty() || !trace.inputs.is_empty() {
        return Ok(None);
    }
    let (mut sequences, mut states) = (Vec::new(), Vec::new());
    for (_, name) in trace.stored_names().into_iter().filter(|(stage, _)| !is_stage(stage)) {
        let tensor = trace.stored_tensor(&name)?;
        // Neither a mask nor positions.
        let is_varied = |ids: &Vec<u32>| {
            ids.iter().any(|&id| id > 1) && ids.windows(2).any(|two| two[0] + 1 != two[1])
        };
        sequences.extend(dump::token_ids(&tensor).filter(is_varied).map(|ids| (name.clone(), ids)));
        let first = usual_axis(&tensor.shape, 0).and_then(|axis| rows_along(&tensor, axis, 0..1));
        states.extend(
            first
                .filter(|row| model.is_some_and(|model| row.width() == model.settings.hidden_size))
                .map(|row| (name, row)),
        );
    }
    let binding = |stage: &str, source: &String| Binding {
        stage: stage.into(),
        source: source.clone(),
        layout: Layout::default(),
    };
    let mut shapes = Vec::new();
    for stage in trace.stages() {
        shapes.extend(
            trace.tensor(stage).ok().filter(|own| own.to_i64().is_none()).map(|own| own.shape),
        );
    }
    // Most tensors have a row for each id, and few for each entry of some shape.
    sequences.retain(|(_, ids)| {
        2 * shapes.iter().filter(|shape| shape.contains(&ids.len())).count() > shapes.len()
    });
    let found = match (&sequences[..], model) {
        ([(name, ids), others @ ..], _) if others.iter().all(|(_, other)| other == ids) => {
            Some(binding(IDS, name))
        }
        (_, Some(model))
            if trace.origin.is_dump() && !states.is_empty() && !trace.stages().any(is_stage) =>
        {
            let rows = Matrix::new(
                model.settings.hidden_size,
                states.iter().flat_map(|(_, row)| row.values()).copied().collect(),
            );
            dump::embedded_row(model, &rows, progress)?
                .map(|row| binding(Role::EMBEDDING, &states[row].0))
        }
        _ => None,
    };
    trace.rename(found.iter().map(|own| (own.source.clone(), own.stage.clone())).collect())?;
    Ok(found)
}
