//! What `bisect` and `check` share: the case file, and running its engine and checking the results.
//!
//! A combination is one value for each of the engine's settings. Every run is a process of its own,
//! which has exited before the next starts.

mod case;
mod dump;
mod inputs;
mod latency;
mod outcome;
mod own;
mod process;
mod proof;
mod runner;
mod server;
mod setting;
mod template;
mod tokens;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::ErrorExt;
use bloomery_runtime::Options;

pub use case::{Case, Draft, Prints};
pub(crate) use case::{Minimum, Spec};
pub(crate) use inputs::{Inputs, locate};
pub use latency::Latency;
pub(crate) use latency::{Timed, compare as compare_latency};
pub(crate) use outcome::{Compared, Failure, Outcome};
pub use outcome::{Explanation, Symptom};
pub use proof::{Proof, ProofStatus, Proofs};
pub(crate) use runner::{Build, CaseRunner};
pub(crate) use setting::{Kind, Setting};
pub(crate) use tokens::TokenChecker;

use crate::diff::Replay;
pub(crate) use crate::phrase::counted;
use crate::replay::torch::Python;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Verify(#[from] crate::Error),

    #[error("{problem}\n\nhint: {hint}")]
    Refused { problem: String, hint: String },

    /// A conversion finished, but its output failed verification.
    #[error("conversion {step} fails verification: {report}")]
    Conversion { step: usize, report: String },

    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn refused(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused { problem: problem.into(), hint: hint.into() }
    }
}

impl From<bloomery_checkpoint::Error> for Error {
    fn from(error: bloomery_checkpoint::Error) -> Self {
        Self::Verify(error.into())
    }
}

impl From<bloomery_runtime::Error> for Error {
    fn from(error: bloomery_runtime::Error) -> Self {
        Self::Verify(error.into())
    }
}

/// What running a case needs from its caller.
pub struct Host<'a> {
    program: PathBuf,
    options: Options,
    /// For a model that PyTorch replays.
    pub python: Python,
    pub replay: Replay,
    pub(crate) progress: &'a dyn Progress,
    pub(crate) say: &'a dyn Fn(&str),
    interrupted: &'a AtomicBool,
}

impl<'a> Host<'a> {
    /// `program` is `bloomery` itself, which converts, and runs a case that names no engine. It
    /// does so with `options`, unless the case says otherwise. `say` takes a line of progress.
    /// Setting `interrupted` ends the running engine, and then the search.
    pub fn new(
        program: PathBuf,
        options: Options,
        progress: &'a dyn Progress,
        say: &'a dyn Fn(&str),
        interrupted: &'a AtomicBool,
    ) -> Self {
        let (python, replay) = Default::default();
        Self { program, options, python, replay, progress, say, interrupted }
    }

    /// The `set` and `dtype` keys that make a case run with this host's options.
    pub(crate) fn settings(&self) -> (Vec<String>, Option<String>) {
        (
            crate::phrase::changed_settings(&self.options),
            self.options.dtype.map(|dtype| dtype.to_string()),
        )
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.interrupted.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

/// A folder that is removed when it is dropped.
pub(crate) fn scratch() -> Result<tempfile::TempDir> {
    let parent = std::env::temp_dir();
    let made = std::path::absolute(&parent)
        .and_then(|parent| tempfile::Builder::new().prefix("bloomery-").tempdir_in(parent));
    Ok(made.map_err(bloomery_checkpoint::Error::io("write in", &parent))?)
}
