//! Why a conversion is refused.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] bloomery_checkpoint::Error),

    #[error(transparent)]
    Runtime(#[from] bloomery_runtime::Error),

    #[error(transparent)]
    Verify(#[from] bloomery_verify::Error),

    #[error("{problem}\n\nhint: {hint}")]
    Refused { problem: String, hint: String },
}

impl Error {
    pub(crate) fn refused(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused { problem: problem.into(), hint: hint.into() }
    }
}
