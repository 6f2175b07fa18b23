//! The operations that stages compute. What others need to know of them is in `properties.rs`.

use super::{Activation, Rope, Router};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Looks up each token's row and multiplies it by `scale`. It has no inputs.
    Embed {
        module: String,
        scale: f32,
    },
    /// Looks up the row of each token's position. It has no inputs.
    EmbedPositions {
        module: String,
    },
    /// Normalises each run of columns as wide as its gain: the whole row, or each head.
    RmsNorm {
        module: String,
        eps: f32,
        plus_one: bool,
    },
    /// `inputs[0] · Wᵀ`, with the modules' weights stacked along the output, then each epilogue.
    Linear {
        modules: Vec<String>,
        epilogues: Vec<Epilogue>,
    },
    /// Adds the modules' stacked biases.
    Bias {
        modules: Vec<String>,
    },
    /// Rotates the pairs of each head, as [`Rope::rotary_dim`] pairs them.
    Rope {
        rope: Rope,
        head_dim: usize,
    },
    /// Appends its input to a cache. Its output is the whole cache.
    Cache,
    /// The inputs are q, the keys and the values. In the decoder the last two are caches.
    Attention(Attention),
    /// `activation(inputs[0]) · inputs[1]`.
    Gated(Activation),
    /// The inputs are the tokens and their router logits.
    Experts(Experts),
    Add,
    /// The image's patches, `size` pixels each way, a row for each. It has no inputs.
    Patches {
        size: usize,
    },
    /// Puts a zero row before each tile's `grid²` patches, and adds the table of positions.
    Positions {
        modules: [String; 2],
        grid: usize,
    },
    LayerNorm {
        module: String,
        eps: f32,
    },
    /// Multiplies each column by its weight.
    Scale {
        module: String,
    },
    Activate(Activation),
    /// Drops each tile's class token and joins each square of `merge²` patches into one row.
    PixelShuffle {
        grid: usize,
        merge: usize,
        column_major: bool,
    },
    /// `inputs[0]`, with the rows of `inputs[1]` in turn where the first pass has the id `token`.
    Splice {
        token: u32,
    },
    /// Its input under another name.
    Copy,
    /// The columns of its input from `start` on.
    Slice {
        start: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// Admits keys at distance `0..window`.
    pub window: Option<usize>,
    /// If set, attention is not causal: each run of this many rows attends to all of itself.
    pub tile: Option<usize>,
}

impl Attention {
    /// The keys that the query at `position` attends to.
    pub fn keys(&self, position: usize) -> std::ops::Range<usize> {
        match self.tile {
            Some(rows) => position / rows * rows..(position / rows + 1) * rows,
            None => (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1,
        }
    }
}

/// The sum of the outputs of the experts that the router chose, each times its weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub router: Router,
    /// The gate, up and down projections of each expert in turn.
    pub modules: Vec<String>,
    pub activation: Activation,
}

impl Experts {
    /// Each expert's gate, up and down projections.
    pub fn projections(&self) -> &[[String; 3]] {
        self.modules.as_chunks().0
    }
}

/// Work on a product before it is stored. A bias comes first, and at most one other follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    Bias,
    /// `activation(first half) · second half`.
    GatedHalves(Activation),
    /// `activation(inputs[1]) · product`.
    GatedBy(Activation),
    /// `inputs[1] + product`.
    Residual,
}
