//! A model as a list of stages. A stage has one name in code, traces and reports.

mod decoder;
mod tower;

use bloomery_checkpoint::internal::{Activation, Rope, Settings};

use crate::Matrix;

/// A stage's place in [`Graph::stages`].
pub type StageId = usize;

/// Stages in the order that they run. The last gives the logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub stages: Vec<Stage>,
}

/// One operation, whose output is `[tokens, width]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// `None` for a value that only a rewrite creates. Such a stage is never recorded.
    pub name: Option<String>,
    pub op: Op,
    pub inputs: Vec<StageId>,
    pub width: usize,
    /// Set where the output is a row of heads.
    pub head_dim: Option<usize>,
    /// Set in the vision tower, whose stages have this many rows for each tile of the image, and
    /// run only in the first pass.
    pub per_tile: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Looks up each token's row and multiplies it by `scale`. It has no inputs.
    Embed {
        module: String,
        scale: f32,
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

/// Each token takes the `top_k` experts with the highest logits, the first among equals, weighted
/// by the softmax of the logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    /// The gate, up and down projections of each expert in turn.
    pub modules: Vec<String>,
    pub top_k: usize,
    /// Whether the softmax is over the chosen experts alone.
    pub normalize: bool,
    pub activation: Activation,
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

impl Op {
    /// The modules whose weights the operation reads.
    pub fn modules(&self) -> &[String] {
        match self {
            Self::Embed { module, .. }
            | Self::RmsNorm { module, .. }
            | Self::LayerNorm { module, .. }
            | Self::Scale { module } => std::slice::from_ref(module),
            Self::Linear { modules, .. } | Self::Experts(Experts { modules, .. }) => modules,
            Self::Positions { modules, .. } => modules,
            _ => &[],
        }
    }

    /// The modules whose biases the operation reads.
    pub fn biased_modules(&self) -> &[String] {
        match self {
            Self::Linear { modules, epilogues } if epilogues.contains(&Epilogue::Bias) => modules,
            Self::Bias { modules } => modules,
            Self::LayerNorm { module, .. } => std::slice::from_ref(module),
            _ => &[],
        }
    }
}

impl Stage {
    /// The name, or "" for a stage without one.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

impl Graph {
    /// The plain graph, in which every stage is named and each Linear is one module with its bias.
    /// With `image`, and a model that takes one, the vision tower comes first.
    pub fn new(s: &Settings, image: bool) -> Self {
        let mut graph = Self { stages: Vec::new() };
        let vision = s.vision.as_ref().filter(|_| image);
        let features = vision.and_then(|vision| {
            vision.image_token.map(|token| (graph.tower(vision, s.hidden_size), token))
        });
        graph.decoder(s, features);
        graph
    }

    fn linear(&mut self, name: String, x: StageId, width: usize, bias: bool) -> StageId {
        let epilogues = if bias { vec![Epilogue::Bias] } else { Vec::new() };
        self.push(name.clone(), Op::Linear { modules: vec![name], epilogues }, &[x], width)
    }

    /// Adds a stage with the shape of its first input.
    fn follow(&mut self, name: String, op: Op, inputs: &[StageId]) -> StageId {
        self.push(name, op, inputs, self.stages[inputs[0]].width)
    }

    /// Adds a stage with the rows of its first input.
    fn push(&mut self, name: String, op: Op, inputs: &[StageId], width: usize) -> StageId {
        let per_tile = inputs.first().and_then(|&input| self.stages[input].per_tile);
        self.add(Stage {
            name: Some(name),
            op,
            inputs: inputs.to_vec(),
            width,
            head_dim: None,
            per_tile,
        })
    }

    pub(crate) fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        self.stages.len() - 1
    }

    /// The place after the embedding, and after each layer. Only the residual stream crosses them.
    pub fn layer_ends(&self) -> Vec<StageId> {
        let is_end = |stage: &Stage| {
            let layer = stage.label().strip_prefix("model.layers.");
            matches!(stage.op, Op::Embed { .. }) || layer.is_some_and(|layer| !layer.contains('.'))
        };
        (1..).zip(&self.stages).filter(|(_, stage)| is_end(stage)).map(|(end, _)| end).collect()
    }

    /// For each stage, its output for no tokens.
    pub(crate) fn empty_outputs(&self) -> Vec<Matrix> {
        self.stages.iter().map(|stage| Matrix::zeros(0, stage.width)).collect()
    }

    /// For each stage, the last stage that reads it, or itself if none does.
    pub fn last_uses(&self) -> Vec<StageId> {
        let mut last: Vec<_> = (0..self.stages.len()).collect();
        for (id, stage) in self.stages.iter().enumerate() {
            stage.inputs.iter().for_each(|&input| last[input] = id);
        }
        last
    }
}
