//! Runs a checkpoint.
//!
//! A model is a [`Graph`] of stages. Backends execute it, fusions rewrite it, and the verifier
//! replays any part of it through [`reference`].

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
pub mod reference;
mod session;
mod tiling;

pub use cpu::{Kernel, cross, instruction_set, product};
pub use cuda::gpu;
pub use error::{Error, Result};
pub use graph::{Attention, Epilogue, Experts, Graph, Op, Stage, StageId};
pub use image::Image;
pub use matrix::Matrix;
pub use operands::{Loader, Operands, Pass};
pub use options::{Activations, Decisions, Device, Options};
pub use quantizer::{Quantizer, Scale};
pub use session::{Recording, Session, Stream, check_ids};
