//! The operations that stages compute. What others need to know of them is in `properties.rs`.

use std::ops::Range;

use super::{Activation, ClampedSwiglu, Rope, Router, Temperature};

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
    /// RMSNorm with no gain, over each run of `width` columns.
    UnitNorm {
        eps: f32,
        width: usize,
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
    /// `sigmoid(inputs[0]) · inputs[1]`, where the first has one value for each token.
    GatedRows,
    /// A causal convolution of each column along the tokens, with a kernel `[channels, size]`.
    Convolve {
        module: String,
        channels: usize,
        size: usize,
    },
    /// The inputs are q, k and v side by side, then `b` and `a`.
    DeltaRule(DeltaRule),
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
    /// Multiplies each column by its weight, or all by the only one.
    Scale {
        module: String,
    },
    /// Multiplies by a constant.
    Times(f32),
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
    /// For each of `heads` in turn, these runs of the inputs' columns.
    Gather {
        heads: usize,
        runs: Vec<Run>,
    },
}

/// The columns of one input that each head of an [`Op::Gather`] takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub input: usize,
    pub start: usize,
    pub len: usize,
    /// From one column to the next.
    pub step: usize,
    /// From one head to the next. With 0, all heads share the run.
    pub stride: usize,
}

impl Run {
    /// `columns` of each head of the first input, whose heads are `stride` wide.
    pub fn of_each_head(columns: Range<usize>, stride: usize) -> Self {
        Self { input: 0, start: columns.start, len: columns.len(), step: 1, stride }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// Of the queries and the keys.
    pub head_dim: usize,
    /// Of the values and the output.
    pub value_dim: usize,
    pub scale: f32,
    pub temperature: Option<Temperature>,
    /// Each scaled score `s` becomes `cap · tanh(s / cap)`.
    pub soft_cap: Option<f32>,
    /// The module with one more score for each head, which joins the softmax and has no value.
    pub sinks: Option<String>,
    /// Admits keys at distance `0..window`.
    pub window: Option<usize>,
    /// If set, attention is not causal: each run of this many rows attends to all of itself.
    pub tile: Option<usize>,
}

impl Attention {
    /// Causal attention, with nothing but a scale.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, scale: f32) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            temperature: None,
            soft_cap: None,
            sinks: None,
            window: None,
            tile: None,
        }
    }

    /// What the scores of the query at `position` are multiplied by.
    pub fn scale_at(&self, position: usize) -> f32 {
        self.scale * self.temperature.map_or(1.0, |temperature| temperature.at(position))
    }

    /// A scaled `score`, under any soft cap.
    pub fn capped(&self, score: f32) -> f32 {
        self.soft_cap.map_or(score, |cap| cap * (score / cap).tanh())
    }

    /// The keys that the query at `position` attends to.
    pub fn keys(&self, position: usize) -> Range<usize> {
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
    /// If set, it takes the place of `activation(gate) · up`.
    pub clamped: Option<ClampedSwiglu>,
    /// Whether each projection has a bias.
    pub bias: bool,
    /// The module with a bias for each expert's score. It enters the choice, and not the weights.
    pub choice_bias: Option<String>,
    /// The module with a factor for each expert's weight.
    pub weight_scales: Option<String>,
}

impl Experts {
    /// Gated MLPs, with nothing else.
    pub fn new(router: Router, modules: Vec<String>, activation: Activation) -> Self {
        let (clamped, choice_bias, weight_scales) = Default::default();
        Self { router, modules, activation, clamped, bias: false, choice_bias, weight_scales }
    }

    /// Each expert's gate, up and down projections.
    pub fn projections(&self) -> &[[String; 3]] {
        self.modules.as_chunks().0
    }
}

/// The gated delta rule. Each value head keeps a matrix `S: [key_dim, value_dim]`, and for each token:
///
/// ```text
/// S ← S · exp(−exp(a_log) · softplus(a + dt_bias))
/// S ← S + k ⊗ sigmoid(b) · (v − Sᵀk)
/// y = Sᵀq / √key_dim
/// ```
///
/// q and k have unit length first. Neighbouring value heads share a key head.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// These two modules have a value for each value head.
    pub a_log: String,
    pub dt_bias: String,
}

impl DeltaRule {
    /// Added to the squared length of q and of k. No config states it.
    pub const EPS: f32 = 1e-6;

    /// Where the q, the k and the v of a value head start in the first input.
    pub fn starts(&self, head: usize) -> [usize; 3] {
        let keys = self.key_heads * self.key_dim;
        let own = head / (self.value_heads / self.key_heads) * self.key_dim;
        [own, keys + own, 2 * keys + head * self.value_dim]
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
