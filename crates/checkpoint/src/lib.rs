//! Reads and writes LLM checkpoints.
//!
//! [`Model::open`] accounts for every stored tensor and every role, or fails. Weights are then
//! decoded on demand into one [`Weight`] type, whatever family and format spelled them.

mod added_tokens;
mod bits;
mod chat;
mod config;
pub mod container;
mod error;
pub mod family;
pub mod file;
pub mod format;
pub mod gguf;
pub mod guard;
pub mod hashing;
mod held;
pub mod hub;
mod hugging_face;
pub mod json;
mod ledger;
mod model;
pub mod partial;
mod progress;
pub mod record;
mod restate;
mod role;
pub mod room;
mod rope;
mod rope_config;
mod scheme;
mod settings;
mod targets;
mod tensor;
mod tokenizer;
mod vision;
mod weight;

pub use error::{Error, Result};
pub use held::Hold;
pub use ledger::{Imbalance, Ledger};
pub use model::{Model, Module};
pub use progress::{Progress, Silent, Unit};
pub use role::{Class, Role};
pub use rope::{Rope, RopeScaling};
pub use scheme::{Code, Encoding, Granularity, Scaling, Scheme, e4m3_to_f32};
pub use settings::{Activation, Moe, Settings};
pub use targets::Targets;
pub use tensor::{Dtype, FloatType, Tensor};
pub use tokenizer::Tokenizer;
pub use vision::{Tiling, Vision};
pub use weight::{Dense, Quantized, Weight};

/// Joins the first few of `names` for a message, and counts the rest.
pub fn some_of<S: AsRef<str>>(names: &[S], shown: usize) -> String {
    let first: Vec<_> = names.iter().take(shown).map(S::as_ref).collect();
    match names.len().saturating_sub(shown) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Runs `work` with the widest SIMD that the CPU has. Only code that is inlined into it gains, so
/// pass an `#[inline(always)]` closure.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    // The bound matters: a closure of another kind would be called through a shim without SIMD.
    pulp::Arch::new().dispatch(work)
}
