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
    /// The embedding times a constant that its module leaves out.
    ScaledEmbedding,

    /// The stages that give every layer an input of its own, side by side.
    InputsEmbedding,
    InputsProjection,
    InputsScale,
    InputsNorm,
    InputsSum,
    Inputs,

    MixerNorm,
    /// q, k and v from one module, where a family's stages are its own modules.
    Qkv,
    Query,
    Key,
    Value,
    /// The queries, and the gates, of a `q_proj` that gives both.
    QueryHalf,
    GateHalf,
    QueryNorm,
    KeyNorm,
    ValueNorm,
    QueryRope,
    KeyRope,
    KeyCache,
    ValueCache,
    /// A weight with no stage of its own.
    Sinks,
    /// The heads' outputs, before any gate and `o_proj`.
    Attention,
    GatedAttention,
    AttentionOutput,

    /// Latent attention: q by way of a narrow latent.
    QueryDown,
    QueryLatentNorm,
    QueryUp,
    /// The latent of k and v, beside the part of k that all heads share.
    KvDown,
    KvLatent,
    KvLatentNorm,
    KvUp,
    /// The parts of q and k that rope turns.
    QueryRotary,
    KeyRotary,
    /// What engines cache in place of k and v.
    LatentCache,
    RotaryCache,
    /// Whole heads, put together from those parts.
    Queries,
    Keys,
    Values,

    /// A delta net's projections: q, k and v, the output's gate, the step's size and the decay.
    DeltaQkv,
    DeltaGate,
    DeltaBeta,
    DeltaDecay,
    Convolution,
    ConvolutionActivation,
    /// These two are weights with no stage of their own.
    DecayRate,
    DecayBias,
    DeltaRule,
    /// The norm of each head's output, before and after its gate. The weight has the second's place.
    DeltaNorm,
    DeltaGatedNorm,
    DeltaOutput,

    MixerPostNorm,
    MixerScale,
    /// The residual stream between a layer's two blocks.
    MixerResidual,

    FfnNorm,
    /// The stages before a router that reads the residual stream.
    RouterNorm,
    RouterScale,
    RouterInput,
    Router,
    /// These two are weights with no stage of their own.
    ChoiceBias,
    ExpertScales,
    Gate,
    Up,
    /// The input of `down_proj`.
    Activation,
    Down,
    /// The sum of the routed experts, where something is added to it.
    RoutedExperts,
    SharedGate,
    SharedUp,
    SharedActivation,
    SharedDown,
    /// The logit of the shared expert's weight, and its output times that weight.
    SharedLogit,
    SharedWeighted,
    /// The output of the whole MLP, or of the mixture of experts.
    Ffn,
    /// The norms around an MLP and experts that run side by side, and the sum of the two.
    MlpPostNorm,
    ExpertsNorm,
    ExpertsPostNorm,
    FfnSum,
    FfnPostNorm,
    FfnScale,
    /// The residual stream after the second block, where the layer goes on.
    FfnResidual,

    /// The stages that add a layer's own input to the residual stream.
    InputGate,
    Input,
    InputGated,
    InputProjection,
    InputPostNorm,
    InputResidual,
    /// A weight that multiplies the layer's output.
    LayerScalar,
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
    pub const SHARED_GATE_UP: [Self; 2] = [Self::SharedGate, Self::SharedUp];

    /// The projections that engines run as one product with this one, itself included. Empty if
    /// it always runs alone.
    pub fn fused_group(self) -> &'static [Self] {
        let groups: [&[Self]; 3] = [&Self::QKV, &Self::GATE_UP, &Self::SHARED_GATE_UP];
        groups.into_iter().find(|group| group.contains(&self)).unwrap_or_default()
    }

    /// Whether it is the projection that ends a block. Tensor parallelism splits these by input,
    /// and the others by output.
    pub fn ends_block(self) -> bool {
        matches!(self, Self::AttentionOutput | Self::DeltaOutput | Self::Down | Self::SharedDown)
    }

    /// Whether it is a norm in a layer, or the one after the last.
    pub fn is_norm(self) -> bool {
        use StageKind::*;
        matches!(
            self,
            MixerNorm
                | QueryNorm
                | KeyNorm
                | MixerPostNorm
                | FfnNorm
                | FfnPostNorm
                | FinalNorm
                | ValueNorm
                | QueryLatentNorm
                | KvLatentNorm
                | DeltaNorm
                | RouterNorm
                | MlpPostNorm
                | ExpertsNorm
                | ExpertsPostNorm
                | InputsNorm
                | InputPostNorm
        )
    }

    /// Whether its values are copied from a weight or from the image, and not computed.
    pub fn is_lookup(self) -> bool {
        matches!(
            self,
            Self::Embedding | Self::PositionEmbedding | Self::InputsEmbedding | Self::Patches
        )
    }

    /// Whether it is a projection to a few logits that choose or gate, which stays in floats.
    pub fn is_gate(self) -> bool {
        matches!(self, Self::Router | Self::SharedLogit | Self::DeltaBeta | Self::DeltaDecay)
    }

    /// Whether it is the residual stream after a block.
    pub fn is_residual_sum(self) -> bool {
        matches!(self, Self::MixerResidual | Self::FfnResidual | Self::InputResidual | Self::Layer)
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
