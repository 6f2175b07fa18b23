//! A model as a list of stages. A stage has one name in code, traces and reports.

use bloomery_checkpoint::{Activation, Role, Rope, Settings};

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
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Looks up each token's row. It has no inputs.
    Embed {
        module: String,
    },
    RmsNorm {
        module: String,
        eps: f32,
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
    /// Rotates dimension `j` of each head with dimension `j + head_dim / 2`.
    Rope {
        rope: Rope,
        head_dim: usize,
    },
    /// Appends its input to a cache. Its output is the whole cache.
    Cache,
    /// Causal attention. The inputs are q, the key cache and the value cache.
    Attention(Attention),
    /// `activation(inputs[0]) · inputs[1]`.
    Gated(Activation),
    Add,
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
            Self::Embed { module } | Self::RmsNorm { module, .. } => std::slice::from_ref(module),
            Self::Linear { modules, .. } => modules,
            _ => &[],
        }
    }

    /// The modules whose biases the operation reads.
    pub fn biased_modules(&self) -> &[String] {
        match self {
            Self::Linear { modules, epilogues } if epilogues.contains(&Epilogue::Bias) => modules,
            Self::Bias { modules } => modules,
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
    pub fn new(s: &Settings) -> Self {
        let mut graph = Self { stages: Vec::new() };
        let embed = Op::Embed { module: Role::EMBEDDING.into() };
        let mut x = graph.push(Role::EMBEDDING.into(), embed, &[], s.hidden_size);
        for layer in 0..s.layers {
            let layer = format!("model.layers.{layer}");
            let normed = graph.norm(format!("{layer}.input_layernorm"), x, s);
            let attended = graph.attention(&format!("{layer}.self_attn"), normed, s);
            let norm = format!("{layer}.post_attention_layernorm");
            x = graph.push(format!("{norm}.input"), Op::Add, &[x, attended], s.hidden_size);
            let normed = graph.norm(norm, x, s);
            let mixed = graph.mlp(format!("{layer}.mlp"), normed, s);
            x = graph.push(layer, Op::Add, &[x, mixed], s.hidden_size);
        }
        let normed = graph.norm("model.norm".into(), x, s);
        graph.linear(Role::HEAD.into(), normed, s.vocab_size, false);
        graph
    }

    fn attention(&mut self, block: &str, x: StageId, s: &Settings) -> StageId {
        let (q_width, kv_width) = (s.heads * s.head_dim, s.kv_heads * s.head_dim);
        let name = |stage| format!("{block}.{stage}");
        let q = self.linear(name("q_proj"), x, q_width, s.attention_bias);
        let k = self.linear(name("k_proj"), x, kv_width, s.attention_bias);
        let v = self.linear(name("v_proj"), x, kv_width, s.attention_bias);
        let rope = Op::Rope { rope: s.rope, head_dim: s.head_dim };
        let q_rope = self.push(name("q_rope"), rope.clone(), &[q], q_width);
        let k_rope = self.push(name("k_rope"), rope, &[k], kv_width);
        let k_cache = self.push(name("k_cache"), Op::Cache, &[k_rope], kv_width);
        let v_cache = self.push(name("v_cache"), Op::Cache, &[v], kv_width);
        let attention = Op::Attention(Attention {
            heads: s.heads,
            kv_heads: s.kv_heads,
            head_dim: s.head_dim,
            scale: (s.head_dim as f32).sqrt().recip(),
            window: s.sliding_window,
        });
        let attended =
            self.push(name("o_proj.input"), attention, &[q_rope, k_cache, v_cache], q_width);
        self.stages[q..].iter_mut().for_each(|stage| stage.head_dim = Some(s.head_dim));
        self.linear(name("o_proj"), attended, s.hidden_size, s.attention_bias)
    }

    fn mlp(&mut self, block: String, x: StageId, s: &Settings) -> StageId {
        let name = |stage| format!("{block}.{stage}");
        let gate = self.linear(name("gate_proj"), x, s.intermediate_size, s.mlp_bias);
        let up = self.linear(name("up_proj"), x, s.intermediate_size, s.mlp_bias);
        let gated = self.push(
            name("down_proj.input"),
            Op::Gated(s.activation),
            &[gate, up],
            s.intermediate_size,
        );
        let down = self.linear(name("down_proj"), gated, s.hidden_size, s.mlp_bias);
        self.push(block, Op::Copy, &[down], s.hidden_size)
    }

    fn norm(&mut self, name: String, x: StageId, s: &Settings) -> StageId {
        let op = Op::RmsNorm { module: name.clone(), eps: s.rms_norm_eps as f32 };
        self.push(name, op, &[x], s.hidden_size)
    }

    fn linear(&mut self, name: String, x: StageId, width: usize, bias: bool) -> StageId {
        let epilogues = if bias { vec![Epilogue::Bias] } else { Vec::new() };
        self.push(name.clone(), Op::Linear { modules: vec![name], epilogues }, &[x], width)
    }

    fn push(&mut self, name: String, op: Op, inputs: &[StageId], width: usize) -> StageId {
        self.add(Stage { name: Some(name), op, inputs: inputs.to_vec(), width, head_dim: None })
    }

    pub(crate) fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        self.stages.len() - 1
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
