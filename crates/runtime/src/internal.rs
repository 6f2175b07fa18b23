//! What bloomery's other crates use. It is not public API, and may change in any release.

pub use crate::cpu::{Kernel, cross, instruction_set, product};
pub use crate::cuda::gpu;
pub use crate::image::Image;
pub use crate::matrix::Matrix;
pub use crate::operands::{Loader, Operands, Pass, expert_bias};
pub use crate::options::{Activations, Decisions, OptionsExt};
pub use crate::pieces::logit_pieces;
pub use crate::quantizer::{Quantizer, Scale};
pub use crate::session::{Recording, Session, Stream, check_ids};

pub mod reference {
    pub use crate::reference::*;
}
