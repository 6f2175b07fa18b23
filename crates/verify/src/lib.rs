//! Finds the first wrong tensor.
//!
//! [`diff`] feeds each stage its recorded inputs, recomputes it on the reference backend, and
//! judges the local error against what the number formats allow.

mod basis;
pub mod bisect;
mod cause;
pub mod check;
mod columns;
mod compensation;
mod diff;
mod drift;
mod dump;
mod error;
pub mod eval;
mod evidence;
mod findings;
mod folds;
mod html;
mod input;
mod inquiry;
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
mod subject;
mod taps;
mod text;
mod text_io;
mod trace;
mod weights;
mod windows;

pub use diff::{Request, Side, diff};
pub use error::{Error, Result};
pub use output::write_whole;
pub use probe::{PROBE, probe_ids};
pub use report::{
    Cause, Check, Finding, Healthy, HeatMap, Logits, Report, SettingChange, StageReport, Status,
    Verdict,
};
pub use subject::*;
pub use trace::Trace;
pub use windows::Windows;
