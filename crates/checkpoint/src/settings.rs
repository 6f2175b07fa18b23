//! The settings that decide a model's numbers, whatever family spelled them.

use serde_json::json;

use crate::config::Config;
use crate::json::Object;
use crate::{Result, Rope};

/// Eight times the deepest real model, and small enough to list every role at once.
const MAX_LAYERS: usize = 1024;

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
    pub max_position_embeddings: usize,
    /// Attention admits keys at distance `0..window`.
    pub sliding_window: Option<usize>,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    /// Whether the head is the embedding.
    pub tied: bool,
}

/// What a family's config class assumes for an absent key.
pub(crate) struct Defaults {
    pub vocab_size: usize,
    pub intermediate_size: usize,
    pub kv_heads: Option<usize>,
    pub max_position_embeddings: usize,
}

impl Settings {
    /// Reads the keys that every Llama-like decoder shares.
    pub(crate) fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
        let hidden_size = size("hidden_size", 4096)?;
        let layers = size("num_hidden_layers", 32)?;
        if layers > MAX_LAYERS {
            let problem = format!("is {layers}, expected at most {MAX_LAYERS}");
            return Err(config.error("num_hidden_layers", problem));
        }
        let heads = size("num_attention_heads", 32)?;
        let kv_default = defaults.kv_heads.filter(|_| !config.is_null("num_key_value_heads"));
        let kv_heads = size("num_key_value_heads", kv_default.unwrap_or(heads))?;
        if heads % kv_heads != 0 {
            let problem = format!("is {kv_heads}, which does not divide the {heads} heads");
            return Err(config.error("num_key_value_heads", problem));
        }
        let head_dim = size("head_dim", hidden_size / heads)?;
        if head_dim == 0 || head_dim % 2 != 0 {
            return Err(
                config.error("head_dim", format!("comes to {head_dim}, but rope needs pairs"))
            );
        }
        let activation = match config.get::<String>("hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu") => Activation::Gelu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
            Some(_) => {
                let hint = "the activations are silu, gelu and gelu_pytorch_tanh";
                return Err(config.unsupported("hidden_act", hint));
            }
        };
        let max_position_embeddings =
            size("max_position_embeddings", defaults.max_position_embeddings)?;
        Ok(Self {
            vocab_size: size("vocab_size", defaults.vocab_size)?,
            hidden_size,
            intermediate_size: size("intermediate_size", defaults.intermediate_size)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            activation,
            rms_norm_eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::read(config, max_position_embeddings)?,
            max_position_embeddings,
            sliding_window: None,
            attention_bias: false,
            mlp_bias: false,
            tied: config.get("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    /// States every shared setting, so that no consumer's default matters.
    pub(crate) fn write(&self, config: &mut Object) {
        let stated = [
            ("vocab_size", json!(self.vocab_size)),
            ("hidden_size", json!(self.hidden_size)),
            ("intermediate_size", json!(self.intermediate_size)),
            ("num_hidden_layers", json!(self.layers)),
            ("num_attention_heads", json!(self.heads)),
            ("num_key_value_heads", json!(self.kv_heads)),
            ("head_dim", json!(self.head_dim)),
            ("hidden_act", json!(self.activation.name())),
            ("rms_norm_eps", json!(self.rms_norm_eps)),
            ("max_position_embeddings", json!(self.max_position_embeddings)),
            ("tie_word_embeddings", json!(self.tied)),
        ];
        config.extend(stated.map(|(key, value)| (key.to_owned(), value)));
        self.rope.write(config);
    }

    /// Each setting that differs, as its name, this value and the other.
    pub fn differences(&self, other: &Self) -> Vec<(&'static str, String, String)> {
        let pairs = self.listed().into_iter().zip(other.listed());
        pairs.filter(|(a, b)| a != b).map(|((name, a), (_, b))| (name, a, b)).collect()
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
            max_position_embeddings,
            sliding_window,
            attention_bias,
            mlp_bias,
            tied,
        } = self;
        vec![
            ("vocab_size", vocab_size.to_string()),
            ("hidden_size", hidden_size.to_string()),
            ("intermediate_size", intermediate_size.to_string()),
            ("num_hidden_layers", layers.to_string()),
            ("num_attention_heads", heads.to_string()),
            ("num_key_value_heads", kv_heads.to_string()),
            ("head_dim", head_dim.to_string()),
            ("hidden_act", activation.name().into()),
            ("rms_norm_eps", format!("{rms_norm_eps:e}")),
            ("rope", rope.to_string()),
            ("max_position_embeddings", max_position_embeddings.to_string()),
            ("sliding_window", sliding_window.map_or("none".into(), |w| w.to_string())),
            ("attention_bias", attention_bias.to_string()),
            ("mlp_bias", mlp_bias.to_string()),
            ("tie_word_embeddings", tied.to_string()),
        ]
    }
}
