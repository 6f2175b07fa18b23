//! What two checkpoints do before and after their model: prepare its input, and label its output.

use bloomery_checkpoint::internal::Generic;
use bloomery_checkpoint::internal::json::{self, Object};

use crate::Result;
use crate::schema::{Check, Finding};

const PROCESSOR: &str = "preprocessor_config.json";
const LABELS: &str = "id2label";

/// A finding for each of the two that both checkpoints state, and that differs.
pub fn compare(reference: &Generic, engine: &Generic) -> Result<Vec<Finding>> {
    let processor = |model: &Generic| json::read_if_present(&model.folder.join(PROCESSOR));
    let labels =
        |model: &Generic| model.config.get(LABELS).and_then(|all| all.as_object()).cloned();
    let both = [
        (PROCESSOR, processor(reference)?.zip(processor(engine)?)),
        (LABELS, labels(reference).zip(labels(engine))),
    ];
    let differing = |(name, settings): (&str, Option<(Object, Object)>)| {
        let (ours, theirs) = settings?;
        // A class may be renamed, and a number may be written with a point or without.
        let differs = |(key, own): &(&String, &serde_json::Value)| {
            let is_class = key.ends_with("_type") || key.ends_with("_class");
            let is_same = |other: &serde_json::Value| {
                other == *own || (own.is_number() && other.as_f64() == own.as_f64())
            };
            !is_class && theirs.get(*key).is_some_and(|other| !is_same(other))
        };
        let (key, own) = ours.iter().find(differs)?;
        let evidence =
            format!("`{key}` is {own} in the reference, and {} in the engine", theirs[key]);
        Some(Finding::bare(name, Check::Settings, evidence))
    };
    Ok(both.into_iter().filter_map(differing).collect())
}
