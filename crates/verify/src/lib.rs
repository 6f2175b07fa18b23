//! Finds the first wrong tensor.
//!
//! [`diff`] feeds each stage its recorded inputs, recomputes it on the reference backend, and
//! judges the local error against what the number formats allow.

mod diff;
mod drift;
mod error;
mod findings;
mod input;
mod inquiry;
mod measure;
mod noise;
mod precision;
mod probe;
mod replay;
mod report;
mod routing;
mod taps;
mod text;
mod trace;
mod weights;

pub use diff::{Request, Side, Subject, diff};
pub use error::{Error, Result};
pub use probe::{PROBE, probe_ids};
pub use report::{
    Cause, Check, Finding, Logits, Report, SettingChange, StageReport, Status, Verdict,
};
pub use trace::Trace;
