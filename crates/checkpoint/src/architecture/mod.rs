//! What a model computes, whatever family and format stored it.
//!
//! [`Settings`] lists each layer's blocks. A block adds its stages and the roles of their weights
//! to a `Builder`, so a model's [`Graph`], its [`Role`]s and their names all come from that list.

mod block;
mod builder;
mod comparison;
mod graph;
mod names;
mod op;
mod place;
mod properties;
mod role;
mod rope;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
mod vision;

pub use block::{
    Activation, Block, ClampedSwiglu, DeltaNet, Embedding, Ffn, KeyValues, Latent, Layer,
    LayerInputs, Logits, Mixer, Mlp, Moe, Norm, NormKind, Parallel, QkNorm, Router, Scoring,
    SelfAttention, SharedExpert, Temperature,
};
pub use graph::{Graph, Stage, StageId};
pub use names::Names;
pub use op::{Attention, DeltaRule, Epilogue, Experts, Op, Run};
pub use place::{Place, StageKind};
pub use properties::{Category, Dependence, Effect, Lookup, Setting, State};
pub use role::{Class, Role};
pub use rope::{Rope, RopeScaling};
pub use settings::Settings;
pub use vision::{Tiling, Vision};
