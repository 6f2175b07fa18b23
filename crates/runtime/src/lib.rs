//! Runs a checkpoint. [`Options`] say where and how.
//!
//! A model is a graph of stages. Backends execute it, fusions rewrite it, and the verifier replays
//! any part of it on the reference backend.
//!
//! What is hidden from these pages serves bloomery's other crates, and may change in any release.

mod backend;
mod cpu;
mod cuda;
mod error;
mod fusion;
mod graph;
mod host;
mod image;
mod matrix;
mod operands;
mod options;
mod quantizer;
#[doc(hidden)]
pub mod reference;
mod session;
mod tiling;

#[doc(hidden)]
pub use cpu::{Kernel, cross, instruction_set, product};
#[doc(hidden)]
pub use cuda::gpu;
pub use error::{Error, Result};
#[doc(hidden)]
pub use graph::{Attention, Epilogue, Experts, Graph, Op, Stage, StageId};
#[doc(hidden)]
pub use image::Image;
#[doc(hidden)]
pub use matrix::Matrix;
#[doc(hidden)]
pub use operands::{Loader, Operands, Pass};
#[doc(hidden)]
pub use options::{Activations, Decisions};
pub use options::{Device, Options};
#[doc(hidden)]
pub use quantizer::{Quantizer, Scale};
#[doc(hidden)]
pub use session::{Recording, Session, Stream, check_ids};
