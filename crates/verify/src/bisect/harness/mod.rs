//! What `bisect` and `check` share: the case file, and running and judging its engine.
//!
//! An arm is the engine with one value of each decision. Every run of an arm is a process of its
//! own, which is gone before the next starts.

mod case;
mod decision;
mod dump;
mod given;
mod latency;
mod outcome;
mod own;
mod process;
mod proof;
mod rig;
mod template;
mod tokens;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::ErrorExt;
use bloomery_runtime::Options;
use bloomery_runtime::internal::OptionsExt;

pub use case::{Case, Draft, Prints};
pub(crate) use case::{Extent, Spec};
pub(crate) use decision::{Decision, Kind};
pub(crate) use given::{Given, locate};
pub use latency::Latency;
pub(crate) use latency::{Timed, compare as compare_latency};
pub use outcome::{Explanation, Symptom};
pub(crate) use outcome::{Outcome, Trouble, View};
pub(crate) use proof::counted;
pub use proof::{Proof, Proofs, Standing};
pub(crate) use rig::{Build, Rig};
pub(crate) use tokens::Oracle;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Verify(#[from] crate::Error),

    #[error("{problem}\n\nhint: {hint}")]
    Refused { problem: String, hint: String },

    /// A conversion ran to its end, and its own proof failed.
    #[error("conversion {step} fails its proof: {report}")]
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
    pub(crate) progress: &'a dyn Progress,
    pub(crate) say: &'a dyn Fn(&str),
    interrupted: &'a AtomicBool,
}

impl<'a> Host<'a> {
    /// `program` is `bloomery` itself, which converts, and runs a case that names no engine. It
    /// does so with `options`, unless the case says otherwise. `say` takes a line of progress.
    /// Setting `interrupted` ends the running arm, and then the work.
    pub fn new(
        program: PathBuf,
        options: Options,
        progress: &'a dyn Progress,
        say: &'a dyn Fn(&str),
        interrupted: &'a AtomicBool,
    ) -> Self {
        Self { program, options, progress, say, interrupted }
    }

    /// The `set` and `dtype` with which a case runs as this host does.
    pub(crate) fn settings(&self) -> (Vec<String>, Option<String>) {
        let [chosen, usual] =
            [self.options, Options::new(self.options.device)].map(|o| o.decisions().to_string());
        let changed =
            chosen.split(' ').filter(|setting| usual.split(' ').all(|other| other != *setting));
        (changed.map(String::from).collect(), self.options.dtype.map(|dtype| dtype.to_string()))
    }

    pub(crate) fn go_on(&self) -> Result<()> {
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
