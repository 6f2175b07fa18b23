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
mod cause;
mod check;
mod columns;
mod compare;
mod diff;
mod error;
mod eval;
mod inspect;
#[doc(hidden)]
pub mod internal;
#[cfg(test)]
mod layering;
mod linalg;
mod output;
mod overwrite;
mod phrase;
mod replay;
mod report;
mod schema;
mod tolerance;
mod trace;

pub use diff::{Extras, Request, Sides};
pub use error::{Error, Result};
pub use schema::{
    Cause, Check, Finding, Healthy, Logits, Report, SettingChange, StageReport, Status, Untested,
    Verdict,
};
