//! What turns token ids into the residual stream.

use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, Op, Settings, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embedding {
    /// Multiplies each token's row.
    pub scale: f32,
    /// Multiplies the output of the embedding's module.
    pub multiplier: f32,
    /// Whether a learned row for each position is added. No text can then be longer than that table.
    pub learned_positions: bool,
}

impl Default for Embedding {
    fn default() -> Self {
        Self { scale: 1.0, multiplier: 1.0, learned_positions: false }
    }
}

impl Embedding {
    pub(crate) fn build(self, b: &mut Builder, s: &Settings) -> StageId {
        let (kind, width) = (StageKind::Embedding, s.hidden_size);
        let module = b.add_role(b.new_role(b.place(kind), Class::Embedding, [s.vocab_size, width]));
        let mut tokens = b.push(kind, Op::Embed { module, scale: self.scale }, &[], width);
        if self.multiplier != 1.0 {
            tokens = b.follow(StageKind::ScaledEmbedding, Op::Times(self.multiplier), &[tokens]);
        }
        if !self.learned_positions {
            return tokens;
        }
        let (kind, shape) = (StageKind::PositionEmbedding, [s.max_position_embeddings, width]);
        let module = b.add_role(b.new_role(b.place(kind), Class::Embedding, shape));
        let positions = b.push(kind, Op::EmbedPositions { module }, &[], width);
        b.follow(StageKind::EmbeddingSum, Op::Add, &[tokens, positions])
    }

    pub(crate) fn list(self, listing: &mut Listing) {
        let Self { scale, multiplier, learned_positions } = self;
        listing.put("embedding_multiplier", multiplier);
        listing.put("embedding scale", scale);
        listing.put("learned positions", learned_positions);
    }
}
