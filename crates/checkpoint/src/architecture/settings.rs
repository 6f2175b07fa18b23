//! The settings that decide a model's numbers, whatever family spelled them.

use serde_json::json;

use crate::config::Config;
use crate::config::rope_keys;
use crate::json::Object;
use crate::{Result, Rope, Vision};

/// Eight times the deepest real model, and small enough to list every role at once.
pub(crate) const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

impl Activation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_pytorch_tanh",
        }
    }

    pub(crate) fn read(config: &Config, key: &str, default: Self) -> Result<Self> {
        match config.get::<String>(key)?.as_deref() {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Self::Silu),
            Some("gelu") => Ok(Self::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Self::GeluTanh),
            Some(_) => {
                Err(config.unsupported(key, "the activations are silu, gelu and gelu_pytorch_tanh"))
            }
        }
    }
}

/// A mixture of experts in place of the MLP.
#[derive(Clone, Debug, PartialEq)]
pub struct Moe {
    pub experts: usize,
    pub top_k: usize,
    pub intermediate_size: usize,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub normalize: bool,
    /// The layers that keep a plain MLP.
    pub dense_layers: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub activation: Activation,
    pub rms_norm_eps: f64,
    pub rope: Rope,
    /// The rope of the layers with a window, where they have their own.
    pub local_rope: Option<Rope>,
    pub max_position_embeddings: usize,
    /// By layer. A window `w` admits keys at distance `0..w`.
    pub windows: Vec<Option<usize>>,
    /// Scores are divided by its square root.
    pub query_pre_attn_scalar: f64,
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head of q and k is normalised before rope.
    pub qk_norm: bool,
    /// Gemma's arithmetic: norms multiply by `1 + w`, each block's output is normalised too, and
    /// the embedding is scaled by √hidden.
    pub gemma: bool,
    pub moe: Option<Moe>,
    pub vision: Option<Vision>,
    /// Whether the head is the embedding.
    pub tied: bool,
}

/// What a family's config class assumes for an absent key.
#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    /// Whether the family heeds `partial_rotary_factor`.
    pub partial_rotary: bool,
    pub tied: bool,
}

impl Settings {
    /// Reads the keys that every Llama-like decoder shares.
    pub(crate) fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
        let hidden_size = size("hidden_size", defaults.hidden_size)?;
        let layers = config.at_most("num_hidden_layers", defaults.layers, MAX_LAYERS)?;
        let heads = config.at_most("num_attention_heads", defaults.heads, MAX_HEADS)?;
        let kv_default = defaults.kv_heads.filter(|_| !config.is_null("num_key_value_heads"));
        let kv_heads = size("num_key_value_heads", kv_default.unwrap_or(heads))?;
        if heads % kv_heads != 0 {
            let problem = format!("is {kv_heads}, which does not divide the {heads} heads");
            return Err(config.error("num_key_value_heads", problem));
        }
        let head_dim = size("head_dim", defaults.head_dim.unwrap_or(hidden_size / heads))?;
        if head_dim == 0 || head_dim % 2 != 0 {
            return Err(
                config.error("head_dim", format!("comes to {head_dim}, but rope needs pairs"))
            );
        }
        let max_positions = size("max_position_embeddings", defaults.max_position_embeddings)?;
        let rope = rope_keys::read(
            config,
            rope_keys::Context { theta: defaults.rope_theta, head_dim, max_positions },
        )?;
        if rope.rotary_share != 1.0 && !defaults.partial_rotary {
            return Err(config
                .error("partial_rotary_factor", "is not 1, but this family rotates whole heads"));
        }
        Ok(Self {
            vocab_size: size("vocab_size", defaults.vocab_size)?,
            hidden_size,
            intermediate_size: size("intermediate_size", defaults.intermediate_size)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            activation: Activation::read(config, "hidden_act", Activation::Silu)?,
            rms_norm_eps: config.positive("rms_norm_eps")?.unwrap_or(defaults.rms_norm_eps),
            rope,
            local_rope: None,
            max_position_embeddings: max_positions,
            windows: vec![None; layers],
            query_pre_attn_scalar: head_dim as f64,
            qkv_bias: false,
            o_bias: false,
            mlp_bias: false,
            qk_norm: false,
            gemma: false,
            moe: None,
            vision: None,
            tied: config.get("tie_word_embeddings")?.unwrap_or(defaults.tied),
        })
    }

    /// States every shared setting, so that no consumer's default matters.
    pub(crate) fn write(&self, config: &mut Object) {
        crate::json::state(
            config,
            json!({
                "vocab_size": self.vocab_size,
                "hidden_size": self.hidden_size,
                "intermediate_size": self.intermediate_size,
                "num_hidden_layers": self.layers,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": self.head_dim,
                "hidden_act": self.activation.name(),
                "rms_norm_eps": self.rms_norm_eps,
                "max_position_embeddings": self.max_position_embeddings,
                "tie_word_embeddings": self.tied,
            }),
        );
        rope_keys::write(&self.rope, self.max_position_embeddings, config);
    }

    pub fn rope_of(&self, layer: usize) -> &Rope {
        self.local_rope.as_ref().filter(|_| self.windows[layer].is_some()).unwrap_or(&self.rope)
    }

    /// The experts of `layer`, unless it has a plain MLP.
    pub fn moe_of(&self, layer: usize) -> Option<&Moe> {
        self.moe.as_ref().filter(|moe| !moe.dense_layers.contains(&layer))
    }

    /// The window of the layers that have one.
    pub fn sliding_window(&self) -> Option<usize> {
        self.windows.iter().find_map(|window| *window)
    }

    /// These settings without what only a text longer than `max_position_embeddings` would meet.
    pub fn within_context(mut self) -> Self {
        if matches!(self.rope.scaling, crate::RopeScaling::Dynamic { .. }) {
            self.rope.scaling = crate::RopeScaling::None;
        }
        // A window also chooses a layer's rope, where there are two.
        if self.local_rope.is_none() && self.sliding_window() >= Some(self.max_position_embeddings)
        {
            self.windows.fill(None);
        }
        self
    }

    /// Each setting that differs, as its name, this value and the other.
    pub fn differences(&self, other: &Self) -> Vec<(&'static str, String, String)> {
        let same_rope =
            self.rope.same_as(&other.rope, self.head_dim.min(other.head_dim), usize::MAX);
        let pairs = self.listed().into_iter().zip(other.listed());
        let differing = pairs.filter(|(a, b)| if a.0 == "rope" { !same_rope } else { a != b });
        differing.map(|((name, a), (_, b))| (name, a, b)).collect()
    }

    fn listed(&self) -> Vec<(&'static str, String)> {
        // No `..`: a new setting must not be able to escape comparison.
        let Self {
            vocab_size,
            hidden_size,
            intermediate_size,
            layers,
            heads,
            kv_heads,
            head_dim,
            activation,
            rms_norm_eps,
            rope,
            local_rope,
            max_position_embeddings,
            windows,
            query_pre_attn_scalar,
            qkv_bias,
            o_bias,
            mlp_bias,
            qk_norm,
            gemma,
            moe,
            vision,
            tied,
        } = self;
        let or_none = |text: Option<String>| text.unwrap_or("none".into());
        let sliding: Vec<_> = (0..*layers).filter(|&layer| windows[layer].is_some()).collect();
        let window = |size| {
            if sliding.len() == *layers {
                format!("{size}")
            } else {
                format!("{size} in layers {sliding:?}")
            }
        };
        vec![
            ("vocab_size", vocab_size.to_string()),
            ("hidden_size", hidden_size.to_string()),
            ("intermediate_size", intermediate_size.to_string()),
            ("num_hidden_layers", layers.to_string()),
            ("num_attention_heads", heads.to_string()),
            ("num_key_value_heads", kv_heads.to_string()),
            ("head_dim", head_dim.to_string()),
            ("hidden_act", activation.name().into()),
            ("rms_norm_eps", format!("{:e}", *rms_norm_eps as f32)),
            ("rope", rope.to_string()),
            ("rope of sliding layers", or_none(local_rope.as_ref().map(Rope::to_string))),
            ("max_position_embeddings", max_position_embeddings.to_string()),
            ("sliding_window", or_none(self.sliding_window().map(window))),
            ("query_pre_attn_scalar", query_pre_attn_scalar.to_string()),
            ("q, k and v biases", qkv_bias.to_string()),
            ("o_proj bias", o_bias.to_string()),
            ("mlp_bias", mlp_bias.to_string()),
            ("q and k norms", qk_norm.to_string()),
            ("Gemma's norms and embedding scale", gemma.to_string()),
            ("experts", or_none(moe.as_ref().map(|moe| format!("{moe:?}")))),
            ("vision", or_none(vision.as_ref().map(|vision| format!("{vision:?}")))),
            ("tie_word_embeddings", tied.to_string()),
        ]
    }
}
