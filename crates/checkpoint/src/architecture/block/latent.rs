//! Multi-head latent attention: keys and values come from one narrow latent for each token.
//!
//! The graph expands the latent to whole heads, as transformers does. An engine that folds
//! `kv_b_proj` into the queries and the output computes the same, and has fewer of these stages.

use super::{Norm, SelfAttention};
use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Op, Run, StageId, StageKind};

#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    /// The expanded heads. Its `head_dim` is that of the part which its rope turns.
    pub attention: SelfAttention,
    /// With none, q is one projection.
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    /// The part of each head of q and k that rope leaves alone. It comes first.
    pub qk_nope_head_dim: usize,
    pub v_head_dim: usize,
    /// Whether the projections give rope's pairs side by side.
    pub interleaved: bool,
    /// Of both latents.
    pub norm: Norm,
}

impl Latent {
    pub(super) fn build(&self, b: &mut Builder, x: StageId) -> StageId {
        use StageKind::*;
        let SelfAttention { heads, head_dim: turned, qkv_bias, o_bias, .. } = self.attention;
        let Self { kv_lora_rank: rank, qk_nope_head_dim: still, v_head_dim: value_dim, .. } = *self;
        let (first, head_dim) = (b.graph.stages.len(), still + turned);
        let q = match self.q_lora_rank {
            Some(rank) => {
                let latent = b.linear(QueryDown, x, rank, qkv_bias);
                let latent = self.norm.build(b, QueryLatentNorm, latent);
                b.linear(QueryUp, latent, heads * head_dim, false)
            }
            None => b.linear(Query, x, heads * head_dim, false),
        };
        b.with_heads(q, head_dim);
        b.name_parent_input(first);
        let compressed = b.linear(KvDown, x, rank + turned, qkv_bias);
        let latent = b.push(KvLatent, Op::Slice { start: 0 }, &[compressed], rank);
        let latent = self.norm.build(b, KvLatentNorm, latent);

        let q_pe = b.gather(QueryRotary, &[q], heads, &self.in_halves(still, head_dim));
        let k_pe = b.gather(KeyRotary, &[compressed], 1, &self.in_halves(rank, 0));
        let rope = self.attention.rope.clone().expect("latent attention has a rope");
        let [q_pe, k_pe] = [(QueryRope, q_pe), (KeyRope, k_pe)].map(|(kind, x)| {
            let id = b.follow(kind, Op::Rope { rope: rope.clone(), head_dim: turned }, &[x]);
            b.with_heads(id, turned)
        });
        let latent = b.follow(LatentCache, Op::Copy, &[latent]);
        let k_pe = b.follow(RotaryCache, Op::Copy, &[k_pe]);
        b.with_heads(latent, rank);
        b.with_heads(k_pe, turned);

        let both = still + value_dim;
        let kv = b.linear(KvUp, latent, heads * both, false);
        b.with_heads(kv, both);
        let rotary = |stride| Run { input: 1, ..Run::of_each_head(0..turned, stride) };
        let q = b.gather(
            Queries,
            &[q, q_pe],
            heads,
            &[Run::of_each_head(0..still, head_dim), rotary(turned)],
        );
        let k = b.gather(Keys, &[kv, k_pe], heads, &[Run::of_each_head(0..still, both), rotary(0)]);
        let v = b.gather(Values, &[kv], heads, &[Run::of_each_head(still..both, both)]);
        let [k, v] = [(KeyCache, k, head_dim), (ValueCache, v, value_dim)].map(|(kind, x, dim)| {
            let id = b.follow(kind, Op::Cache, &[x]);
            b.with_heads(id, dim)
        });
        let shape = crate::Attention { head_dim, value_dim, ..self.attention.shape(b, x) };
        let attended = b.push(Attention, Op::Attention(shape), &[q, k, v], heads * value_dim);
        b.with_heads(attended, value_dim);

        let width = b.stage(x).width;
        let output = b.linear(AttentionOutput, attended, width, o_bias);
        b.name_parent_output(output);
        output
    }

    /// The part that rope turns, from `start` in each head, with its pairs half a head apart.
    fn in_halves(&self, start: usize, stride: usize) -> Vec<Run> {
        let len = self.attention.head_dim;
        let half = |start| Run { input: 0, start, len: len / 2, step: 2, stride };
        match self.interleaved {
            true => vec![half(start), half(start + 1)],
            false => vec![Run::of_each_head(start..start + len, stride)],
        }
    }

    pub(super) fn list(&self, listing: &mut Listing) {
        let Self {
            attention,
            q_lora_rank,
            kv_lora_rank,
            qk_nope_head_dim,
            v_head_dim,
            interleaved,
            norm,
        } = self;
        attention.list(listing);
        listing.put_option("q_lora_rank", *q_lora_rank);
        listing.put("kv_lora_rank", kv_lora_rank);
        listing.put("qk_nope_head_dim", qk_nope_head_dim);
        listing.put("v_head_dim", v_head_dim);
        listing.put("rope_interleave", interleaved);
        listing.put("epsilon of the latents' norms", format_args!("{:e}", norm.eps as f32));
    }
}
