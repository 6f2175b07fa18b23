//! The roles that a model's settings call for. They carry Llama's module names in every family.

use crate::Settings;

/// The torch class of a module, as quantization targets see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Embedding,
    Linear,
    Norm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub name: String,
    pub class: Class,
    /// `[out, in]`; a norm is one row.
    pub shape: [usize; 2],
    pub bias: bool,
}

impl Role {
    pub const EMBEDDING: &str = "model.embed_tokens";
    pub const HEAD: &str = "lm_head";

    /// The shape of this role's `weight` tensor when it is dense.
    pub fn stored_shape(&self) -> &[usize] {
        if self.class == Class::Norm { &self.shape[1..] } else { &self.shape }
    }

    /// Every role, in the order of use.
    pub(crate) fn all(s: &Settings) -> Vec<Self> {
        let role = |name: &str, class, shape, bias| Self { name: name.into(), class, shape, bias };
        let norm = |name: &str| role(name, Class::Norm, [1, s.hidden_size], false);
        let (hidden, inner) = (s.hidden_size, s.intermediate_size);
        let (q, kv) = (s.heads * s.head_dim, s.kv_heads * s.head_dim);

        let mut roles =
            vec![role(Self::EMBEDDING, Class::Embedding, [s.vocab_size, hidden], false)];
        for layer in 0..s.layers {
            let at = |name| format!("model.layers.{layer}.{name}");
            let linear = |name, shape, bias| role(&at(name), Class::Linear, shape, bias);
            roles.extend([
                norm(&at("input_layernorm")),
                linear("self_attn.q_proj", [q, hidden], s.attention_bias),
                linear("self_attn.k_proj", [kv, hidden], s.attention_bias),
                linear("self_attn.v_proj", [kv, hidden], s.attention_bias),
                linear("self_attn.o_proj", [hidden, q], s.attention_bias),
                norm(&at("post_attention_layernorm")),
                linear("mlp.gate_proj", [inner, hidden], s.mlp_bias),
                linear("mlp.up_proj", [inner, hidden], s.mlp_bias),
                linear("mlp.down_proj", [hidden, inner], s.mlp_bias),
            ]);
        }
        roles.push(norm("model.norm"));
        roles.push(role(Self::HEAD, Class::Linear, [s.vocab_size, hidden], false));
        roles
    }
}
