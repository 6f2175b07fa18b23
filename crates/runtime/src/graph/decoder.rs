//! Builds the stages of a decoder from its settings.

use bloomery_checkpoint::internal::{Role, Settings};

use super::{Attention, Experts, Graph, Op, StageId};

impl Graph {
    /// Adds the decoder. `features` is the stage that stands in for image tokens, with their id.
    pub(super) fn decoder(&mut self, s: &Settings, features: Option<(StageId, u32)>) {
        let scale = if s.gemma { (s.hidden_size as f32).sqrt() } else { 1.0 };
        let embed = Op::Embed { module: Role::EMBEDDING.into(), scale };
        let mut x = self.push(Role::EMBEDDING.into(), embed, &[], s.hidden_size);
        if let Some((features, token)) = features {
            x = self.follow("model.inputs_embeds".into(), Op::Splice { token }, &[x, features]);
        }
        for layer in 0..s.layers {
            x = self.layer(layer, x, s);
        }
        let normed = self.norm("model.norm".into(), x, s);
        self.linear(Role::HEAD.into(), normed, s.vocab_size, false);
    }

    fn layer(&mut self, layer: usize, x: StageId, s: &Settings) -> StageId {
        let path = format!("model.layers.{layer}");
        let name = |stage: &str| format!("{path}.{stage}");
        let normed = self.norm(name("input_layernorm"), x, s);
        let mut attended = self.attention(&name("self_attn"), layer, normed, s);
        // Gemma's `post_attention_layernorm` takes the attention's output, not the residual stream.
        let mut mlp_norm = name("post_attention_layernorm");
        if s.gemma {
            attended = self.norm(mlp_norm, attended, s);
            mlp_norm = name("pre_feedforward_layernorm");
        }
        let x = self.follow(format!("{mlp_norm}.input"), Op::Add, &[x, attended]);
        let normed = self.norm(mlp_norm, x, s);
        let mut mixed = self.mlp(name("mlp"), layer, normed, s);
        if s.gemma {
            mixed = self.norm(name("post_feedforward_layernorm"), mixed, s);
        }
        self.follow(path, Op::Add, &[x, mixed])
    }

    fn attention(&mut self, block: &str, layer: usize, x: StageId, s: &Settings) -> StageId {
        let name = |stage| format!("{block}.{stage}");
        let first = self.stages.len();
        let mut q = self.linear(name("q_proj"), x, s.heads * s.head_dim, s.qkv_bias);
        let mut k = self.linear(name("k_proj"), x, s.kv_heads * s.head_dim, s.qkv_bias);
        let v = self.linear(name("v_proj"), x, s.kv_heads * s.head_dim, s.qkv_bias);
        if s.qk_norm {
            q = self.norm(name("q_norm"), q, s);
            k = self.norm(name("k_norm"), k, s);
        }
        let rope = Op::Rope { rope: s.rope_of(layer).clone(), head_dim: s.head_dim };
        let q = self.follow(name("q_rope"), rope.clone(), &[q]);
        let k = self.follow(name("k_rope"), rope, &[k]);
        let k = self.follow(name("k_cache"), Op::Cache, &[k]);
        let v = self.follow(name("v_cache"), Op::Cache, &[v]);
        let attention = Op::Attention(Attention {
            heads: s.heads,
            kv_heads: s.kv_heads,
            head_dim: s.head_dim,
            scale: s.query_pre_attn_scalar.sqrt().recip() as f32,
            window: s.windows[layer],
            tile: None,
        });
        let attended = self.follow(name("o_proj.input"), attention, &[q, k, v]);
        self.stages[first..].iter_mut().for_each(|stage| stage.head_dim = Some(s.head_dim));
        self.linear(name("o_proj"), attended, s.hidden_size, s.o_bias)
    }

    fn mlp(&mut self, block: String, layer: usize, x: StageId, s: &Settings) -> StageId {
        let name = |stage| format!("{block}.{stage}");
        if let Some(moe) = s.moe_of(layer) {
            let logits = self.linear(name("gate"), x, moe.experts, false);
            let expert = |e| {
                ["gate_proj", "up_proj", "down_proj"]
                    .map(|part| format!("{block}.experts.{e}.{part}"))
            };
            let modules = (0..moe.experts).flat_map(expert).collect();
            let experts = Experts {
                modules,
                top_k: moe.top_k,
                normalize: moe.normalize,
                activation: s.activation,
            };
            return self.follow(block, Op::Experts(experts), &[x, logits]);
        }
        let gate = self.linear(name("gate_proj"), x, s.intermediate_size, s.mlp_bias);
        let up = self.linear(name("up_proj"), x, s.intermediate_size, s.mlp_bias);
        let gated = self.follow(name("down_proj.input"), Op::Gated(s.activation), &[gate, up]);
        let down = self.linear(name("down_proj"), gated, s.hidden_size, s.mlp_bias);
        self.follow(block, Op::Copy, &[down])
    }

    fn norm(&mut self, name: String, x: StageId, s: &Settings) -> StageId {
        let op =
            Op::RmsNorm { module: name.clone(), eps: s.rms_norm_eps as f32, plus_one: s.gemma };
        self.follow(name, op, &[x])
    }
}
