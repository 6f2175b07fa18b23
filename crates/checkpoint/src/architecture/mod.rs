//! What a model computes, whatever family and format stored it.

mod role;
mod rope;
pub(crate) mod settings;
mod vision;

pub use role::{Class, Role};
pub use rope::{Rope, RopeScaling};
pub use settings::{Activation, Moe, Settings};
pub use vision::{Tiling, Vision};
