//! What the runtime, the quantizers and the verifier need to know of an operation.
//!
//! No match here has a `_` arm, so a new operation does not compile until it has stated each
//! property. Code elsewhere asks these methods, and then serves that operation unchanged.

#![deny(clippy::wildcard_enum_match_arm)]

use std::slice;

use super::{
    Activation, Attention, ClampedSwiglu, DeltaRule, Epilogue, Experts, Op, Rope, Router, Scoring,
    Temperature,
};

/// The sort of work that a stage does. Failures in one category are candidates for one finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Category {
    Embedding,
    Norm,
    Projection,
    Rope,
    Attention,
    Convolution,
    Recurrence,
    Experts,
    PixelShuffle,
    Activation,
    Residual,
    Cache,
    Copy,
}

/// What a token's output depends on, besides that token's own inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependence {
    None,
    Position,
    /// The inputs of other tokens: the operation mixes tokens.
    OtherTokens,
}

/// What an operation keeps from one pass of a sequence to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    None,
    /// A row for every token so far, as in a KV cache. Later stages read all of them, and so does
    /// a trace.
    Growing,
    /// A matrix of this shape, zero at first, that only the operation reads and updates. A
    /// recurrent layer's state is one, and so are a short convolution's last inputs.
    Fixed([usize; 2]),
}

/// How an operation picks rows of its one weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lookup {
    /// Whether the row is the token's position, and not its id.
    pub by_position: bool,
    pub scale: f32,
}

/// What becomes of a change to the columns of one input, if the weights are changed to match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The output has the same change.
    Carries,
    /// The output is as it would have been.
    Undoes,
    Breaks,
}

/// A setting that two checkpoints of one model must share, though a short text may not show that
/// they differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting<'a> {
    EmbeddingScale(f32),
    /// Whether a norm's gain is `1 + w`.
    GainPlusOne(bool),
    NormEps(f32),
    Rope {
        rope: &'a Rope,
        head_dim: usize,
    },
    Heads {
        heads: usize,
        kv_heads: usize,
    },
    ScoreScale(f32),
    Window(Option<usize>),
    TopK {
        top_k: usize,
        experts: usize,
    },
    Renormalize(bool),
    Activation(Activation),
    Multiplier(f32),
    Temperature(Option<Temperature>),
    SoftCap(Option<f32>),
    Scoring(Scoring),
    /// The groups of experts, and how many of them a token may choose from.
    Groups([usize; 2]),
    RoutedScale(f32),
    Clamp(Option<ClampedSwiglu>),
}

impl Op {
    pub fn category(&self) -> Category {
        use Op::*;
        match self {
            Embed { .. } | EmbedPositions { .. } | Positions { .. } => Category::Embedding,
            RmsNorm { .. } | UnitNorm { .. } | LayerNorm { .. } | Scale { .. } | Times(_) => {
                Category::Norm
            }
            Convolve { .. } => Category::Convolution,
            DeltaRule(_) => Category::Recurrence,
            Linear { .. } | Bias { .. } => Category::Projection,
            Rope { .. } => Category::Rope,
            Attention(_) => Category::Attention,
            Experts(_) => Category::Experts,
            PixelShuffle { .. } => Category::PixelShuffle,
            Gated(_) | GatedRows | Activate(_) => Category::Activation,
            Add => Category::Residual,
            Cache => Category::Cache,
            Copy | Slice { .. } | Gather { .. } | Patches { .. } | Splice { .. } => Category::Copy,
        }
    }

    /// Whether it multiplies its first input by weight matrices.
    pub fn is_product(&self) -> bool {
        matches!(self.category(), Category::Projection | Category::Experts)
            && !self.modules().is_empty()
    }

    /// The modules whose weights it reads.
    pub fn modules(&self) -> &[String] {
        use Op::*;
        match self {
            Embed { module, .. }
            | EmbedPositions { module }
            | RmsNorm { module, .. }
            | LayerNorm { module, .. }
            | Scale { module } => slice::from_ref(module),
            Linear { modules, .. } | Experts(self::Experts { modules, .. }) => modules,
            Positions { modules, .. } => modules,
            Bias { .. }
            | Rope { .. }
            | Cache
            | Attention(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Copy
            | Slice { .. }
            | Gather { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => &[],
        }
    }

    /// The modules whose biases it reads.
    pub fn biased_modules(&self) -> &[String] {
        use Op::*;
        match self {
            Linear { modules, epilogues } if epilogues.contains(&Epilogue::Bias) => modules,
            Bias { modules } | Experts(self::Experts { modules, bias: true, .. }) => modules,
            LayerNorm { module, .. } => slice::from_ref(module),
            Linear { .. }
            | Embed { .. }
            | EmbedPositions { .. }
            | RmsNorm { .. }
            | Scale { .. }
            | Experts(_)
            | Positions { .. }
            | Rope { .. }
            | Cache
            | Attention(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Copy
            | Slice { .. }
            | Gather { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => &[],
        }
    }

    /// The small modules that it reads whole, and that always stay in floats.
    pub fn parameters(&self) -> Vec<&String> {
        use Op::*;
        match self {
            Attention(shape) => Vec::from_iter(&shape.sinks),
            Experts(shape) => shape.choice_bias.iter().chain(&shape.weight_scales).collect(),
            Convolve { module, .. } => vec![module],
            DeltaRule(shape) => vec![&shape.a_log, &shape.dt_bias],
            Embed { .. }
            | EmbedPositions { .. }
            | RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Rope { .. }
            | Cache
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Copy
            | Slice { .. }
            | Gather { .. }
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => Vec::new(),
        }
    }

    pub fn dependence(&self) -> Dependence {
        use Op::*;
        match self {
            Attention(_) | Convolve { .. } | DeltaRule(_) | PixelShuffle { .. } | Splice { .. } => {
                Dependence::OtherTokens
            }
            EmbedPositions { .. } | Rope { .. } | Positions { .. } | Patches { .. } => {
                Dependence::Position
            }
            Embed { .. }
            | RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Experts(_)
            | Cache
            | Gated(_)
            | Activate(_)
            | Add
            | Copy
            | Slice { .. }
            | Gather { .. }
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => Dependence::None,
        }
    }

    pub fn mixes_tokens(&self) -> bool {
        self.dependence() == Dependence::OtherTokens
    }

    pub fn state(&self) -> State {
        use Op::*;
        match self {
            Cache => State::Growing,
            Convolve { channels, size, .. } => State::Fixed([size - 1, *channels]),
            DeltaRule(shape) => State::Fixed([shape.value_heads, shape.key_dim * shape.value_dim]),
            Embed { .. }
            | EmbedPositions { .. }
            | RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Experts(_)
            | Rope { .. }
            | Attention(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Copy
            | Slice { .. }
            | Gather { .. }
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => State::None,
        }
    }

    /// Whether it only hands on values of its inputs, and so cannot round.
    pub fn only_copies(&self) -> bool {
        use Op::*;
        match self {
            Cache | Copy | Slice { .. } | Gather { .. } => true,
            Embed { .. }
            | EmbedPositions { .. }
            | RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Experts(_)
            | Rope { .. }
            | Attention(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => false,
        }
    }

    pub fn lookup(&self) -> Option<Lookup> {
        use Op::*;
        match *self {
            Embed { scale, .. } => Some(Lookup { by_position: false, scale }),
            EmbedPositions { .. } => Some(Lookup { by_position: true, scale: 1.0 }),
            RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Experts(_)
            | Rope { .. }
            | Cache
            | Attention(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Copy
            | Slice { .. }
            | Gather { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => None,
        }
    }

    /// The effect of a factor on each column of input `slot`, as AWQ and SmoothQuant put there.
    pub fn under_column_scales(&self, slot: usize) -> Effect {
        use Op::*;
        let only = |own, effect| if slot == own { effect } else { Effect::Breaks };
        match self {
            Cache | Copy | Times(_) => Effect::Carries,
            Attention(_) => only(2, Effect::Carries),
            Gated(_) | GatedRows => only(1, Effect::Carries),
            Linear { .. } | Experts(_) => only(0, Effect::Undoes),
            Embed { .. }
            | EmbedPositions { .. }
            | RmsNorm { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Bias { .. }
            | Rope { .. }
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Slice { .. }
            | Gather { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. } => Effect::Breaks,
        }
    }

    /// The effect of interleaving the halves of each head of input `slot`, as GGUF does to q and k.
    pub fn under_interleaving(&self, slot: usize) -> Effect {
        use Op::*;
        match self {
            Cache | Copy | RmsNorm { .. } | Rope { .. } => Effect::Carries,
            Attention(_) if slot < 2 => Effect::Undoes,
            Attention(_)
            | Embed { .. }
            | EmbedPositions { .. }
            | LayerNorm { .. }
            | Scale { .. }
            | Linear { .. }
            | Bias { .. }
            | Experts(_)
            | Gated(_)
            | Activate(_)
            | Add
            | Patches { .. }
            | Positions { .. }
            | PixelShuffle { .. }
            | Splice { .. }
            | Slice { .. }
            | Gather { .. }
            | Convolve { .. }
            | DeltaRule(_)
            | UnitNorm { .. }
            | Times(_)
            | GatedRows => Effect::Breaks,
        }
    }

    pub fn settings(&self) -> Vec<Setting<'_>> {
        match *self {
            Self::Embed { module: _, scale } => vec![Setting::EmbeddingScale(scale)],
            Self::RmsNorm { module: _, eps, plus_one } => {
                vec![Setting::GainPlusOne(plus_one), Setting::NormEps(eps)]
            }
            Self::LayerNorm { module: _, eps } | Self::UnitNorm { eps, width: _ } => {
                vec![Setting::NormEps(eps)]
            }
            Self::Times(factor) => vec![Setting::Multiplier(factor)],
            Self::Rope { ref rope, head_dim } => vec![Setting::Rope { rope, head_dim }],
            // The head size and the tile show in the shapes.
            Self::Attention(Attention {
                heads,
                kv_heads,
                head_dim: _,
                value_dim: _,
                scale,
                temperature,
                soft_cap,
                sinks: _,
                window,
                tile: _,
            }) => {
                vec![
                    Setting::Heads { heads, kv_heads },
                    Setting::ScoreScale(scale),
                    Setting::Window(window),
                    Setting::Temperature(temperature),
                    Setting::SoftCap(soft_cap),
                ]
            }
            Self::Experts(Experts {
                router,
                modules: _,
                activation,
                clamped,
                bias: _,
                choice_bias: _,
                weight_scales: _,
            }) => {
                let Router { experts, top_k, normalize, scoring, groups, top_groups, scale } =
                    router;
                vec![
                    Setting::TopK { top_k, experts },
                    Setting::Renormalize(normalize),
                    Setting::Activation(activation),
                    Setting::Clamp(clamped),
                    Setting::Scoring(scoring),
                    Setting::Groups([groups, top_groups]),
                    Setting::RoutedScale(scale),
                ]
            }
            Self::Gated(activation) | Self::Activate(activation) => {
                vec![Setting::Activation(activation)]
            }
            // These decide which row goes where, which every image shows.
            Self::Patches { size: _ }
            | Self::Positions { modules: _, grid: _ }
            | Self::PixelShuffle { grid: _, merge: _, column_major: _ }
            | Self::Splice { token: _ } => Vec::new(),
            // All of these show in the shapes.
            Self::DeltaRule(DeltaRule {
                key_heads: _,
                value_heads: _,
                key_dim: _,
                value_dim: _,
                a_log: _,
                dt_bias: _,
            })
            | Self::Convolve { module: _, channels: _, size: _ }
            | Self::Gather { heads: _, runs: _ } => Vec::new(),
            Self::Linear { modules: _, epilogues: _ }
            | Self::GatedRows
            | Self::EmbedPositions { module: _ }
            | Self::Bias { modules: _ }
            | Self::Scale { module: _ }
            | Self::Slice { start: _ }
            | Self::Cache
            | Self::Add
            | Self::Copy => Vec::new(),
        }
    }
}
