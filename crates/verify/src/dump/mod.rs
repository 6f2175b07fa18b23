//! What other engines can dump, read as traces.

use bloomery_checkpoint::{Model, Progress};

use crate::report::Healthy;
use crate::{Result, Trace};

/// The checkpoint that made `trace`, where that can be shown to be a quantization of `reference`.
pub fn loaded_model(
    _reference: &Model,
    _trace: &Trace,
    _progress: &dyn Progress,
) -> Result<Option<(Model, Healthy)>> {
    Ok(None)
}
