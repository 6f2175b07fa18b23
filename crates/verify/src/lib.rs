//! Finds the first wrong tensor.
//!
//! [`Sides::diff`] feeds each stage its recorded inputs, recomputes it on the reference backend, and
//! judges the local error against what the number formats allow.
//!
//! ```no_run
#![doc = include_str!("../examples/diff.rs")]
//! ```
//!
//! What is hidden from these pages serves bloomery's other crates, and may change in any release.

mod bisect;
mod capture;
mod cause;
mod check;
mod columns;
mod compare;
mod diff;
mod endpoint;
mod error;
mod eval;
mod inspect;
#[doc(hidden)]
pub mod internal;
#[cfg(test)]
mod layering;
mod linalg;
mod logprobs;
mod output;
mod overwrite;
mod phrase;
mod process;
mod replay;
mod report;
mod schema;
mod tolerance;
mod trace;

/// The name and the code of each Python file in the folder `python` beside the caller. That is a
/// link, so that `cargo package` takes the files along.
macro_rules! python_sources {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("python/", $name, ".py")))),*]
    };
}
use python_sources;

pub use diff::{Extras, Request, Sides};
pub use error::{Error, Result};
pub use schema::{
    Cause, Check, Finding, Healthy, Logits, Report, SettingChange, StageReport, Status, Untested,
    Verdict,
};
