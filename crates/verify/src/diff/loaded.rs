//! The checkpoint that a captured engine loaded, which then stands for `--model`.

use std::path::Path;

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::stamp::Stamp;

use super::{Replay, Side, Subject};
use crate::capture::onnx_weights;
use crate::trace::Trace;

/// `None` if that is `reference` itself, or is not at hand. The trace then says what to assume.
pub fn open(
    engine: &mut Trace,
    reference: Side,
    replay: Replay,
    progress: &dyn Progress,
) -> Option<Subject> {
    let loaded = engine.origin.captured()?.checkpoint.clone()?;
    let Some(path) = loaded.unchanged() else {
        engine.origin.notes.push(
            "the checkpoint that the engine loaded has changed or gone, so it is not compared"
                .into(),
        );
        return None;
    };
    let own = reference
        .model()
        .map(|model| &model.folder)
        .or(reference.generic().map(|model| &model.folder));
    let is_own =
        |own: &Path| Stamp::at(own).zip(Stamp::at(path)).is_some_and(|(a, b)| a.is_same_file(b));
    if own.is_some_and(|own| is_own(own)) || (reference.needs_torch() && path.is_file()) {
        return None;
    }
    let opened = match (onnx_weights::is_file(path), reference.model()) {
        (true, model) => onnx_weights::loaded_model(model?, path)
            .transpose()?
            .map(|model| Subject::Model(Box::new(model))),
        (false, _) => Subject::open_model(path, replay, progress),
    };
    let (note, subject) = match opened {
        Ok(subject) if onnx_weights::is_file(path) => {
            ("the graph's quantized weights are compared too".into(), Some(subject))
        }
        Ok(subject) => {
            (format!("the engine loaded {}, which is compared too", path.display()), Some(subject))
        }
        Err(error) => {
            let why = error.to_string();
            (
                format!(
                    "the engine's weights are not compared: {}",
                    why.lines().next().unwrap_or_default()
                ),
                None,
            )
        }
    };
    engine.origin.notes.push(note);
    subject
}
