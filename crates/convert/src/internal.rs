//! What bloomery's other crates use. It is not public API, and may change in any release.

use std::path::Path;

use bloomery_checkpoint::Model;

pub use crate::engine::modelfile::path as modelfile_path;
pub use crate::gguf::is_exact as is_exact_as_gguf;
pub use crate::plan::{Plan, Step};
use crate::{Engine, Options, Result, gguf};

/// What [`convert`](crate::convert) would do.
pub fn plan(source: &Model, out: &Path, options: &Options) -> Result<Plan> {
    if options.engine == Some(Engine::Ollama) {
        crate::engine::modelfile::check_place(out)?;
    }
    Plan::new(source, &gguf::settle(source, out, options)?)
}
