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

mod basis;
#[doc(hidden)]
pub mod bisect;
mod cause;
#[doc(hidden)]
pub mod check;
mod columns;
mod compensation;
mod diff;
mod drift;
mod dump;
mod error;
#[doc(hidden)]
pub mod eval;
mod evidence;
mod findings;
mod folds;
mod html;
mod input;
mod inquiry;
#[doc(hidden)]
pub mod inspect;
mod junit;
mod measure;
mod noise;
mod output;
mod precision;
mod probe;
mod reading;
mod replay;
mod report;
mod routing;
mod settings;
mod span;
mod step;
mod stops;
mod subject;
mod taps;
mod text;
mod text_io;
mod trace;
mod weights;
mod windows;

pub use diff::Request;
#[doc(hidden)]
pub use diff::{Side, diff};
pub use error::{Error, Result};
#[doc(hidden)]
pub use output::write_whole;
#[doc(hidden)]
pub use probe::PROBE;
use probe::probe_ids;
#[doc(hidden)]
pub use report::HeatMap;
pub use report::{
    Cause, Check, Finding, Healthy, Logits, Report, SettingChange, StageReport, Status, Verdict,
};
#[doc(hidden)]
pub use subject::Subject;
pub use subject::{Extras, Sides};
#[doc(hidden)]
pub use trace::Trace;
#[doc(hidden)]
pub use windows::Windows;
