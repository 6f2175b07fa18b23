//! What can go wrong with a checkpoint, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Imbalance, one_line};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Its fields may hold a file's own text, so messages spell out their control characters.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}: {}", one_line(path.display()), one_line(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error("{} {}\n\nhint: {}", one_line(path.display()), one_line(problem), one_line(hint))]
    File { path: PathBuf, problem: String, hint: String },

    #[error("`{}` in {} {}", one_line(key), one_line(file), one_line(problem))]
    Setting { file: String, key: String, problem: String },

    #[error("{} is not supported\n\nhint: {}", one_line(what), one_line(hint))]
    Unsupported { what: String, hint: String },

    #[error(
        "`{}` in {} is {found}, expected {expected}\n\nhint: {hint}",
        one_line(name),
        one_line(file)
    )]
    Shape { name: String, file: String, found: String, expected: String, hint: &'static str },

    #[error("`{}` {}", one_line(name), one_line(problem))]
    Tensor { name: String, problem: String },

    /// Symmetric zero points that contradict the stated version of their format.
    #[error("`{}` {problem}\n\nhint: {hint}", one_line(name))]
    ZeroPoints { name: String, problem: String, hint: String },

    #[error(transparent)]
    Ledger(Box<Imbalance>),

    /// An error that does not itself say which file it is about.
    #[error("{}: {cause}", one_line(path.display()))]
    Within { path: PathBuf, cause: Box<Self> },

    #[error("{problem}\n\nhint: {hint}")]
    Memory { problem: String, hint: String },

    #[error("cannot get `{id}`: {}\n\nhint: {hint}", one_line(problem))]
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
    let first: Vec<_> = names.iter().take(shown).map(|name| one_line(name.as_ref())).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
