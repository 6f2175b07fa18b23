//! The roles that a model's settings call for. They carry Llama's module names in every family.

use crate::{Settings, Vision};

/// The torch class of a module, as quantization targets see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Embedding,
    Linear,
    Norm,
    Conv,
    /// A bare tensor, stored with no `.weight` after its name.
    Parameter,
}

impl Class {
    pub fn is_quantizable(self) -> bool {
        matches!(self, Self::Embedding | Self::Linear)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub name: String,
    pub class: Class,
    /// `[out, in]`; a norm is one row.
    pub shape: [usize; 2],
    /// The shape of its tensor when it is dense.
    pub stored_shape: Vec<usize>,
    pub bias: bool,
}

impl Role {
    pub const EMBEDDING: &str = "model.embed_tokens";
    pub const HEAD: &str = "lm_head";

    pub(crate) fn new(name: String, class: Class, shape: [usize; 2], bias: bool) -> Self {
        let vector = matches!(class, Class::Norm | Class::Parameter);
        Self { name, class, shape, stored_shape: shape[usize::from(vector)..].to_vec(), bias }
    }

    /// The name of its tensor when it is dense.
    pub fn weight_key(&self) -> String {
        if self.class == Class::Parameter {
            self.name.clone()
        } else {
            format!("{}.weight", self.name)
        }
    }

    /// The length of its bias.
    pub fn outputs(&self) -> usize {
        self.shape[usize::from(self.class == Class::Norm)]
    }

    /// Whether it is one of the decoder's projections, which quantizers take by default. The head,
    /// routers and the vision tower are not.
    pub fn is_projection(&self) -> bool {
        self.class == Class::Linear && self.name.ends_with("_proj") && !Vision::owns(&self.name)
    }

    /// Every role, in the order of use.
    pub(crate) fn all(s: &Settings) -> Vec<Self> {
        let hidden = s.hidden_size;
        let (q, kv) = (s.heads * s.head_dim, s.kv_heads * s.head_dim);
        let mut roles = s.vision.as_ref().map(|vision| vision.roles(hidden)).unwrap_or_default();
        roles.push(Self::new(
            Self::EMBEDDING.into(),
            Class::Embedding,
            [s.vocab_size, hidden],
            false,
        ));
        for layer in 0..s.layers {
            let at = |name: &str| format!("model.layers.{layer}.{name}");
            let linear = |name: &str, shape, bias| Self::new(at(name), Class::Linear, shape, bias);
            let norm = |name, width| Self::new(at(name), Class::Norm, [1, width], false);
            let mlp = |block: &str, inner| {
                let shapes = [
                    ("gate_proj", [inner, hidden]),
                    ("up_proj", [inner, hidden]),
                    ("down_proj", [hidden, inner]),
                ];
                shapes.map(|(name, shape)| linear(&format!("{block}.{name}"), shape, s.mlp_bias))
            };
            roles.extend([
                norm("input_layernorm", hidden),
                linear("self_attn.q_proj", [q, hidden], s.qkv_bias),
                linear("self_attn.k_proj", [kv, hidden], s.qkv_bias),
                linear("self_attn.v_proj", [kv, hidden], s.qkv_bias),
            ]);
            if s.qk_norm {
                roles.extend([
                    norm("self_attn.q_norm", s.head_dim),
                    norm("self_attn.k_norm", s.head_dim),
                ]);
            }
            roles.extend([
                linear("self_attn.o_proj", [hidden, q], s.o_bias),
                norm("post_attention_layernorm", hidden),
            ]);
            roles.extend(s.gemma.then(|| norm("pre_feedforward_layernorm", hidden)));
            match s.moe_of(layer) {
                None => roles.extend(mlp("mlp", s.intermediate_size)),
                Some(moe) => {
                    roles.push(linear("mlp.gate", [moe.experts, hidden], false));
                    roles.extend(
                        (0..moe.experts)
                            .flat_map(|e| mlp(&format!("mlp.experts.{e}"), moe.intermediate_size)),
                    );
                }
            }
            roles.extend(s.gemma.then(|| norm("post_feedforward_layernorm", hidden)));
        }
        roles.push(Self::new("model.norm".into(), Class::Norm, [1, hidden], false));
        roles.push(Self::new(Self::HEAD.into(), Class::Linear, [s.vocab_size, hidden], false));
        roles
    }
}
