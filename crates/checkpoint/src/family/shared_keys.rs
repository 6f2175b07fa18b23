//! The config keys that every Llama-like family shares, read into blocks and written from them.

use serde_json::json;

use crate::architecture::settings::{MAX_HEADS, MAX_LAYERS};
use crate::config::{Config, rope_keys};
use crate::json::{self, Object};
use crate::{
    Activation, Embedding, Ffn, Layer, Logits, Mixer, Mlp, Names, Norm, NormKind, Result,
    SelfAttention, Settings,
};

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
    /// The default of `partial_rotary_factor`, if the family heeds it.
    pub partial_rotary: Option<f64>,
    /// Keys of the rope's block that are no part of the rope.
    pub rope_keys: &'static [&'static str],
    pub tied: bool,
}

/// A decoder whose layers are all alike. A family changes the blocks, and then stacks them.
pub(crate) struct Decoder {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_position_embeddings: usize,
    pub tied: bool,
    pub layers: usize,
    pub norm: Norm,
    pub attention: SelfAttention,
    pub mlp: Mlp,
}

impl Decoder {
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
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
            rope_keys::Context {
                theta: defaults.rope_theta,
                share: defaults.partial_rotary.unwrap_or(1.0),
                head_dim,
                max_positions,
                own_keys: defaults.rope_keys,
            },
        )?;
        if rope.rotary_share != 1.0 && defaults.partial_rotary.is_none() {
            return Err(config
                .error("partial_rotary_factor", "is not 1, but this family rotates whole heads"));
        }
        Ok(Self {
            vocab_size: size("vocab_size", defaults.vocab_size)?,
            hidden_size,
            max_position_embeddings: max_positions,
            layers,
            attention: SelfAttention {
                rope: Some(rope),
                ..SelfAttention::new(heads, kv_heads, head_dim)
            },
            mlp: Mlp {
                intermediate_size: size("intermediate_size", defaults.intermediate_size)?,
                activation: Activation::read(config, "hidden_act", Activation::Silu)?,
                gated: true,
                bias: false,
            },
            norm: Norm {
                kind: NormKind::Rms,
                eps: config.positive("rms_norm_eps")?.unwrap_or(defaults.rms_norm_eps),
            },
            tied: config.get("tie_word_embeddings")?.unwrap_or(defaults.tied),
        })
    }

    pub fn stack(self) -> Settings {
        let layer =
            Layer::pre_normed(self.norm, Mixer::Attention(self.attention), Ffn::Mlp(self.mlp));
        Settings {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            max_position_embeddings: self.max_position_embeddings,
            embedding: Embedding::default(),
            layer_inputs: None,
            layers: vec![layer; self.layers],
            final_norm: self.norm,
            logits: Logits::UNCHANGED,
            tied: self.tied,
            vision: None,
            names: &Names::LLAMA,
            unused_layers: Vec::new(),
        }
    }
}

/// States every shared setting, so that no consumer's default matters.
pub fn write(s: &Settings, config: &mut Object) {
    let (attention, mlp) = (s.attention(), s.mlp());
    json::state(
        config,
        json!({
            "vocab_size": s.vocab_size,
            "hidden_size": s.hidden_size,
            "intermediate_size": mlp.intermediate_size,
            "num_hidden_layers": s.layers.len(),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "hidden_act": mlp.activation.name(),
            "rms_norm_eps": s.final_norm.eps,
            "max_position_embeddings": s.max_position_embeddings,
            "tie_word_embeddings": s.tied,
        }),
    );
    if let Some(rope) = s.rope() {
        rope_keys::write(rope, s.max_position_embeddings, config);
    }
}

/// For a family whose config is kept as it was stated. A conversion changes no other setting.
pub fn keep(s: &Settings, config: &mut Object) {
    config.insert("tie_word_embeddings".into(), s.tied.into());
}

/// A soft cap. Null switches it off, and an absent key leaves it at `default`.
pub fn soft_cap(config: &Config, key: &str, default: Option<f64>) -> Result<Option<f64>> {
    Ok(config.positive(key)?.or(default.filter(|_| !config.is_null(key))))
}

/// For each layer, whether the list `key` gives it the type `chosen` and not `other`.
pub fn layer_types(
    config: &Config,
    key: &str,
    layers: usize,
    [chosen, other]: [&str; 2],
) -> Result<Option<Vec<bool>>> {
    let Some(types) = config.get::<Vec<String>>(key)? else { return Ok(None) };
    if types.len() != layers {
        return Err(config.error(key, format!("lists {} layers, expected {layers}", types.len())));
    }
    if types.iter().any(|kind| kind != chosen && kind != other) {
        return Err(config.unsupported(key, format!("the types are {chosen} and {other}")));
    }
    Ok(Some(types.iter().map(|kind| kind == chosen).collect()))
}
