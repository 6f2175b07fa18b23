//! Reads and writes LLM checkpoints.
//!
//! [`Model::open`] accounts for every stored tensor and every role, or fails. Weights are then
//! decoded on demand into one weight type, whatever family and format spelled them.
//!
//! What is hidden from these pages serves bloomery's other crates, and may change in any release.

mod added_tokens;
mod bits;
mod chat;
mod config;
#[doc(hidden)]
pub mod container;
mod error;
#[doc(hidden)]
pub mod family;
#[doc(hidden)]
pub mod file;
#[doc(hidden)]
pub mod format;
#[doc(hidden)]
pub mod gguf;
#[doc(hidden)]
pub mod guard;
#[doc(hidden)]
pub mod hashing;
mod held;
#[doc(hidden)]
pub mod hub;
mod hugging_face;
#[doc(hidden)]
pub mod json;
mod ledger;
mod model;
#[doc(hidden)]
pub mod partial;
mod pattern;
mod progress;
#[doc(hidden)]
pub mod record;
mod restate;
mod role;
#[doc(hidden)]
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
pub use format::Format;
#[doc(hidden)]
pub use held::Hold;
#[doc(hidden)]
pub use ledger::{Imbalance, Ledger};
pub use model::Model;
#[doc(hidden)]
pub use model::Module;
pub use progress::{Progress, Silent, Unit};
#[doc(hidden)]
pub use role::{Class, Role};
#[doc(hidden)]
pub use rope::{Rope, RopeScaling};
#[doc(hidden)]
pub use scheme::{Code, E2M1_MAX, E4M3_MAX, Encoding, Granularity, Scaling, Scheme, e4m3_to_f32};
#[doc(hidden)]
pub use settings::{Activation, Moe, Settings};
#[doc(hidden)]
pub use targets::Targets;
pub use tensor::FloatType;
#[doc(hidden)]
pub use tensor::{Dtype, Tensor, range};
#[doc(hidden)]
pub use tokenizer::Tokenizer;
#[doc(hidden)]
pub use vision::{Tiling, Vision};
#[doc(hidden)]
pub use weight::{Dense, Quantized, Weight};

/// Joins the first few of `names` for a message, and counts the rest.
#[doc(hidden)]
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
#[doc(hidden)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    // The bound matters: a closure of another kind would be called through a shim without SIMD.
    pulp::Arch::new().dispatch(work)
}
