//! Runs a checkpoint. [`Options`] say where and how.
//!
//! A model is a graph of stages. Backends execute it, fusions rewrite it, and the verifier replays
//! any part of it on the reference backend.

mod backend;
mod cpu;
mod cuda;
mod error;
mod fusion;
mod host;
mod image;
#[doc(hidden)]
pub mod internal;
mod matrix;
mod operands;
mod options;
mod pieces;
mod quantizer;
mod reference;
mod session;
mod state;
mod tiling;

use bloomery_checkpoint::internal::{
    Attention, DeltaRule, Epilogue, Experts, Graph, Op, Stage, StageId,
};
pub use error::{Error, Result};
use internal::*;
pub use options::{Device, Options};
