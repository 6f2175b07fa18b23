//! Why no verdict can be given.

use bloomery_checkpoint::internal::one_line;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] bloomery_checkpoint::Error),

    #[error(transparent)]
    Runtime(#[from] bloomery_runtime::Error),

    #[error("{} {}\n\nhint: {hint}", one_line(trace), one_line(problem))]
    Trace { trace: String, problem: String, hint: &'static str },

    #[error("{}\n\nhint: {hint}", one_line(problem))]
    Incomparable { problem: String, hint: &'static str },

    /// The model needs Python, PyTorch and transformers, and one of them is not there.
    #[error("{}\n\nhint: {}", one_line(problem), one_line(hint))]
    NoPython { problem: String, hint: String },

    /// Python refused the model or its input, failed, or stopped answering.
    #[error("{}\n\nhint: {}", one_line(problem), one_line(hint))]
    Python { problem: String, hint: String },
}
