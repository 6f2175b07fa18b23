//! Where a stage or a weight lies in a model, and what it is there for. Code that must work for
//! every family asks this, and never reads a name.

/// What a stage computes. A weight has the kind of the stage that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StageKind {
    Embedding,
    /// The learned embedding of each token's position.
    PositionEmbedding,
    /// The embedding of the token plus that of its position.
    EmbeddingSum,
    /// The embedding, with an image's features in place of its image tokens.
    ImageSplice,

    MixerNorm,
    /// q, k and v from one module, where a family's stages are its own modules.
    Qkv,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    QueryRope,
    KeyRope,
    KeyCache,
    ValueCache,
    /// The heads' outputs, before `o_proj`.
    Attention,
    AttentionOutput,
    MixerPostNorm,
    MixerScale,
    /// The residual stream between a layer's two blocks.
    MixerResidual,

    FfnNorm,
    Router,
    Gate,
    Up,
    /// The input of `down_proj`.
    Activation,
    Down,
    /// The output of the whole MLP, or of the mixture of experts.
    Ffn,
    FfnPostNorm,
    FfnScale,
    /// The residual stream after a layer.
    Layer,

    FinalNorm,
    Head,

    Patches,
    PatchEmbedding,
    /// The patches and the class token, with their positions added.
    TowerEmbedding,
    TowerOutput,
    PixelShuffle,
    ProjectorNorm,
    ProjectorUp,
    ProjectorActivation,
    ProjectorDown,
    Projector,
}

impl StageKind {
    pub const QKV: [Self; 3] = [Self::Query, Self::Key, Self::Value];
    pub const GATE_UP: [Self; 2] = [Self::Gate, Self::Up];

    /// The projections that engines run as one product with this one, itself included. Empty if
    /// it always runs alone.
    pub fn fused_group(self) -> &'static [Self] {
        let groups: [&[Self]; 2] = [&Self::QKV, &Self::GATE_UP];
        groups.into_iter().find(|group| group.contains(&self)).unwrap_or_default()
    }

    /// Whether it is the projection that ends a block. Tensor parallelism splits these by input,
    /// and the others by output.
    pub fn ends_block(self) -> bool {
        matches!(self, Self::AttentionOutput | Self::Down)
    }

    /// Whether it is a norm in a layer, or the one after the last.
    pub fn is_norm(self) -> bool {
        use StageKind::*;
        matches!(
            self,
            MixerNorm | QueryNorm | KeyNorm | MixerPostNorm | FfnNorm | FfnPostNorm | FinalNorm
        )
    }

    /// Whether its values are copied from a weight or from the image, and not computed.
    pub fn is_lookup(self) -> bool {
        matches!(self, Self::Embedding | Self::PositionEmbedding | Self::Patches)
    }

    /// Whether it adds a block's output to the residual stream.
    pub fn is_residual_sum(self) -> bool {
        matches!(self, Self::MixerResidual | Self::Layer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// Whether it is in the vision tower or its projector, and not in the decoder.
    pub in_tower: bool,
    pub layer: Option<usize>,
    pub expert: Option<usize>,
    pub kind: StageKind,
}

impl Place {
    /// A place in the decoder, outside its layers.
    pub fn outer(kind: StageKind) -> Self {
        Self { in_tower: false, layer: None, expert: None, kind }
    }

    /// A place in one of the decoder's layers.
    pub fn in_layer(layer: usize, kind: StageKind) -> Self {
        Self { layer: Some(layer), ..Self::outer(kind) }
    }

    /// The place of `kind` in the same layer and expert.
    pub fn sibling(self, kind: StageKind) -> Self {
        Self { kind, ..self }
    }
}
