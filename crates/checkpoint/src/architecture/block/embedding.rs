//! What turns token ids into the residual stream.

use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, Op, Settings, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embedding {
    /// Multiplies each token's row.
    pub scale: f32,
}

impl Default for Embedding {
    fn default() -> Self {
        Self { scale: 1.0 }
    }
}

impl Embedding {
    pub(crate) fn build(self, b: &mut Builder, s: &Settings) -> StageId {
        let (kind, width) = (StageKind::Embedding, s.hidden_size);
        let module = b.add_role(b.new_role(b.place(kind), Class::Embedding, [s.vocab_size, width]));
        b.push(kind, Op::Embed { module, scale: self.scale }, &[], width)
    }

    pub(crate) fn list(self, listing: &mut Listing) {
        let Self { scale } = self;
        listing.put("embedding scale", scale);
    }
}
