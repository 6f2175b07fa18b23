//! Asks PyTorch which module each stored tensor belongs to.

use std::collections::HashMap;

use bloomery_checkpoint::internal::Generic;
use bloomery_checkpoint::internal::generic::{Classes, Kind, Matrices, Owner};
use bloomery_checkpoint::{Format, Progress, Unit};
use bloomery_verify::internal::torch::{Outline, outline};

use crate::{Options, Result};

/// The classes, if the conversion depends on them. The inner error says why PyTorch gives none.
pub fn classes(
    source: &Generic,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Result<Option<Classes>, String>> {
    let to_floats =
        options.to.unwrap_or(source.format) == Format::Dense && options.quantize.is_none();
    let by_names = Matrices::new(source, None, &[]);
    let mut quantized = by_names.modules().iter().filter(|m| m.encoding.scheme().is_some());
    if to_floats && quantized.all(|module| by_names.kind(module) != Kind::Doubtful) {
        return Ok(Ok(None));
    }
    progress.start("building the model in PyTorch", 0, Unit::Steps);
    match outline(source, &options.python) {
        Ok(outline) => Ok(Ok(Some(read(source, &outline)))),
        Err(error) => why_not(error).map(Err),
    }
}

/// The reason, if `error` says only that PyTorch cannot build or run a model.
pub fn why_not(error: bloomery_verify::Error) -> Result<String> {
    use bloomery_verify::Error::{Incomparable, NoPython, Python};
    match error {
        NoPython { problem, .. } | Python { problem, .. } | Incomparable { problem, .. } => {
            Ok(problem.trim_start_matches("this model is replayed by PyTorch, and ").into())
        }
        other => Err(other.into()),
    }
}

fn read(source: &Generic, outline: &Outline) -> Classes {
    let modules: HashMap<_, _> = outline.modules.iter().map(|own| (&own.path, own)).collect();
    let mut classes = Classes::default();
    for module in outline.modules.iter().filter(|module| module.is_linear) {
        classes.linears.insert(module.path.clone(), Vec::new());
    }
    for parameter in &outline.parameters {
        let Some(module) = modules.get(&parameter.module) else { continue };
        if let Some(stored) = classes.linears.get_mut(&module.path) {
            stored.extend(parameter.stored.iter().cloned());
        }
        for name in &parameter.stored {
            // Scales follow their rows when a loader cuts a fused module into its parts.
            let is_part = source.entry(name).is_some_and(|entry| {
                matches!((&entry.shape[..], &parameter.shape[..]), ([a, b], [c, d]) if c < a && b == d)
            });
            let is_whole = parameter.is_as_stored && !classes.owners.contains_key(name);
            let owner = Owner {
                path: module.path.clone(),
                class: module.class.clone(),
                is_linear: module.is_linear,
                is_embedding: module.is_embedding,
                is_alone: is_whole || is_part,
            };
            // Of a tied pair, the embedding stands for both.
            match classes.owners.get_mut(name).filter(|known| known.is_embedding) {
                Some(known) => known.is_alone = false,
                None => drop(classes.owners.insert(name.clone(), owner)),
            }
        }
    }
    classes
}
