//! What bloomery's other crates need beyond the public API. It may change in any release.

use bloomery_runtime::internal::Image;

pub use crate::diff::probe::{PROBE, ids_for};
pub use crate::diff::{
    Policy, Replay, Side, Subject, diff, fit_and_diff, open_alike, open_reference,
};
pub use crate::eval::Windows;
pub use crate::logprobs::Checker;
pub use crate::output::write_whole;
pub use crate::overwrite::{OutputKind, check_outputs};
pub use crate::replay::native::arithmetic::Arithmetic;
pub use crate::replay::torch::Python;
pub use crate::trace::Trace;
pub use crate::trace::dump::Place;
use crate::{Extras, Report, Request, Sides};

pub mod bisect {
    pub use crate::bisect::*;
}

pub mod capture {
    pub use crate::capture::*;
}

pub mod check {
    pub use crate::check::*;
}

pub mod endpoint {
    pub use crate::endpoint::*;
}

pub mod eval {
    pub use crate::eval::*;
}

pub mod inspect {
    pub use crate::inspect::*;
}

pub mod torch {
    pub use crate::replay::torch::{Module, Outline, Parameter, end_all, outline};
}

/// The reference, the engine, and then the model that the engine loaded.
pub fn sides(sides: &Sides) -> Vec<Side<'_>> {
    sides.all().collect()
}

pub fn name_engine(sides: &mut Sides, name: String) {
    sides.name_engine(name);
}

pub fn set_replay(extras: &mut Extras, replay: Replay) {
    extras.replay = replay;
}

pub fn set_python(request: &mut Request, python: Python) {
    request.python = python;
}

/// Sets the image that goes with the request's ids.
pub fn set_image(request: &mut Request, image: Option<Image>) {
    request.image = image;
}

/// Says whether the engine is known to be the reference quantized again.
pub fn set_requantized(request: &mut Request, requantized: bool) {
    request.requantized = requantized;
}

/// Leaves two models' tokenizers and stop tokens out of the comparison.
pub fn compare_tensors_only(request: &mut Request) {
    request.tensors_only = true;
}

pub fn set_policy(request: &mut Request, policy: Policy) {
    request.policy = policy;
}

/// What an agreement leaves open, if anything.
pub fn reservation(report: &Report) -> Option<String> {
    report.reservation()
}
