//! What can go wrong with a checkpoint, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use crate::Imbalance;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error("{} {problem}\n\nhint: {hint}", path.display())]
    File { path: PathBuf, problem: String, hint: String },

    #[error("`{key}` in {file} {problem}")]
    Setting { file: String, key: String, problem: String },

    #[error("{what} is not supported\n\nhint: {hint}")]
    Unsupported { what: String, hint: String },

    #[error("`{name}` in {file} is {found}, expected {expected}\n\nhint: {hint}")]
    Shape { name: String, file: String, found: String, expected: String, hint: &'static str },

    #[error("`{name}` {problem}")]
    Tensor { name: String, problem: String },

    /// Symmetric zero points that contradict the stated version of their format.
    #[error("`{name}` {problem}\n\nhint: {hint}")]
    ZeroPoints { name: String, problem: String, hint: String },

    #[error(transparent)]
    Ledger(Box<Imbalance>),

    /// An error that does not itself say which file it is about.
    #[error("{}: {cause}", path.display())]
    Within { path: PathBuf, cause: Box<Self> },

    #[error("{problem}\n\nhint: {hint}")]
    Memory { problem: String, hint: String },

    #[error("cannot get `{id}`: {problem}\n\nhint: {hint}")]
    Hub { id: String, problem: String, hint: String },
}

/// The constructors of [`Error`] that are not public API.
pub trait ErrorExt: Sized {
    /// For `map_err`: says which action on which path failed.
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self;
    fn file(path: &Path, problem: impl Into<String>, hint: impl Into<String>) -> Self;
    /// Names `path`, if this error names no file.
    fn within(self, path: &Path) -> Self;
}

impl ErrorExt for Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    fn file(path: &Path, problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into(), hint: hint.into() }
    }

    fn within(self, path: &Path) -> Self {
        match self {
            Self::Tensor { .. } | Self::Unsupported { .. } => {
                Self::Within { path: path.to_owned(), cause: Box::new(self) }
            }
            named => named,
        }
    }
}

impl Error {
    pub(crate) fn unsupported(what: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into(), hint: hint.into() }
    }

    pub(crate) fn tensor(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.into(), problem: problem.into() }
    }
}

/// Joins the first few of `names` for a message, and counts the rest.
pub fn some_of<S: AsRef<str>>(names: &[S], shown: usize) -> String {
    let first: Vec<_> = names.iter().take(shown).map(S::as_ref).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
