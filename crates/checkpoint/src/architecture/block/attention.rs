//! Multi-head and grouped-query attention.

use super::Norm;
use crate::architecture::builder::Builder;
use crate::architecture::comparison::{Listing, SLIDING_ROPE};
use crate::{Attention, Op, Rope, StageId, StageKind};

#[derive(Clone, Debug, PartialEq)]
pub struct SelfAttention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Scores are divided by its square root.
    pub query_pre_attn_scalar: f64,
    /// Whether it is masked, and keeps a KV cache. If not, each tile of an image sees all of itself.
    pub causal: bool,
    /// Admits keys at distance `0..window`.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
    pub qk_norm: Option<QkNorm>,
    /// Whether q, k and v are the columns of one projection, which is then a stage.
    pub fused_qkv: bool,
    pub qkv_bias: bool,
    pub o_bias: bool,
}

/// A norm on q and on k, before rope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QkNorm {
    EachHead(Norm),
    AllHeads(Norm),
}

impl SelfAttention {
    /// Causal attention with the usual score scale, and nothing else.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            query_pre_attn_scalar: head_dim as f64,
            causal: true,
            window: None,
            rope: None,
            qk_norm: None,
            fused_qkv: false,
            qkv_bias: false,
            o_bias: false,
        }
    }

    /// Gives all four projections a bias, or none.
    pub fn set_bias(&mut self, bias: bool) {
        (self.qkv_bias, self.o_bias) = (bias, bias);
    }

    /// The outputs of q, k and v.
    pub fn widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    pub(super) fn build(&self, b: &mut Builder, x: StageId) -> StageId {
        let Self { heads, kv_heads, head_dim, window, .. } = *self;
        let first = b.graph.stages.len();
        let [mut q, mut k, mut v] = self.project(b, x);
        b.name_parent_input(first);
        if let Some(norm) = self.qk_norm {
            let mut normalise = |kind, x| match norm {
                QkNorm::EachHead(norm) => norm.build_over(b, kind, x, head_dim),
                QkNorm::AllHeads(norm) => norm.build(b, kind, x),
            };
            (q, k) = (normalise(StageKind::QueryNorm, q), normalise(StageKind::KeyNorm, k));
        }
        if let Some(rope) = &self.rope {
            let op = Op::Rope { rope: rope.clone(), head_dim };
            q = b.follow(StageKind::QueryRope, op.clone(), &[q]);
            k = b.follow(StageKind::KeyRope, op, &[k]);
        }
        if self.causal {
            k = b.follow(StageKind::KeyCache, Op::Cache, &[k]);
            v = b.follow(StageKind::ValueCache, Op::Cache, &[v]);
        }
        let (scale, tile) = match self.causal {
            true => (self.query_pre_attn_scalar.sqrt().recip() as f32, None),
            false => ((self.query_pre_attn_scalar as f32).sqrt().recip(), b.stage(x).per_tile),
        };
        let op = Op::Attention(Attention { heads, kv_heads, head_dim, scale, window, tile });
        let attended = b.follow(StageKind::Attention, op, &[q, k, v]);
        // A tower's q, k and v are judged as whole rows, since its norms span all heads.
        let by_head = if self.causal { first } else { attended };
        b.graph.stages[by_head..].iter_mut().for_each(|stage| stage.head_dim = Some(head_dim));

        let width = b.stage(x).width;
        let output = b.linear(StageKind::AttentionOutput, attended, width, self.o_bias);
        b.name_parent_output(output);
        output
    }

    /// Adds q, k and v.
    fn project(&self, b: &mut Builder, x: StageId) -> [StageId; 3] {
        let widths = self.widths();
        let fused =
            self.fused_qkv.then(|| b.linear(StageKind::Qkv, x, widths.iter().sum(), self.qkv_bias));
        std::array::from_fn(|part| {
            let (kind, start) = (StageKind::QKV[part], widths[..part].iter().sum());
            match fused {
                Some(fused) => b.push(kind, Op::Slice { start }, &[fused], widths[part]),
                None => b.linear(kind, x, widths[part], self.qkv_bias),
            }
        })
    }

    pub(super) fn list(&self, listing: &mut Listing) {
        let Self {
            heads,
            kv_heads,
            head_dim,
            query_pre_attn_scalar,
            causal,
            window,
            rope,
            qk_norm,
            fused_qkv,
            qkv_bias,
            o_bias,
        } = self;
        listing.put("num_attention_heads", heads);
        listing.put("num_key_value_heads", kv_heads);
        listing.put("head_dim", head_dim);
        listing.put("query_pre_attn_scalar", query_pre_attn_scalar);
        listing.put("causal attention", causal);
        listing.put_option("sliding_window", *window);
        listing.put_option(if window.is_some() { SLIDING_ROPE } else { "rope" }, rope.as_ref());
        listing.put("q, k and v from one projection", fused_qkv);
        listing.put("q, k and v biases", qkv_bias);
        listing.put("o_proj bias", o_bias);
        listing.put("q and k norms", qk_norm.is_some());
        listing.put("q and k norms over all heads", matches!(qk_norm, Some(QkNorm::AllHeads(_))));
        if let Some(QkNorm::EachHead(norm) | QkNorm::AllHeads(norm)) = qk_norm {
            norm.list(listing);
        }
    }
}
