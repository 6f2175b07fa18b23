//! Why no verdict can be given.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] bloomery_checkpoint::Error),

    #[error(transparent)]
    Runtime(#[from] bloomery_runtime::Error),

    #[error("{trace} {problem}\n\nhint: {hint}")]
    Trace { trace: String, problem: String, hint: &'static str },

    #[error("{problem}\n\nhint: {hint}")]
    Incomparable { problem: String, hint: &'static str },
}
