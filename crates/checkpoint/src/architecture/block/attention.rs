//! Multi-head and grouped-query attention.

use std::fmt;

use super::Norm;
use crate::architecture::builder::Builder;
use crate::architecture::comparison::{Listing, SLIDING_ROPE};
use crate::{Attention, Op, Place, Rope, Run, StageId, StageKind};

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
    pub temperature: Option<Temperature>,
    /// Each scaled score `s` becomes `cap · tanh(s / cap)`.
    pub soft_cap: Option<f64>,
    /// Whether each head has a learned score that joins its softmax, and has no value.
    pub sinks: bool,
    /// Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output.
    pub output_gate: bool,
    /// The epsilon of a norm with no gain on each head of v.
    pub v_norm: Option<f64>,
    pub key_values: KeyValues,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyValues {
    Own,
    /// Both from `k_proj`.
    OneProjection,
    /// The caches of this earlier layer.
    OfLayer(usize),
}

/// Sharpens attention past the trained length, by `1 + beta · ln(1 + ⌊position / trained⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Temperature {
    pub beta: f32,
    pub trained: usize,
}

impl Temperature {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.trained) as f32).ln_1p()
    }
}

impl fmt::Display for Temperature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "beta {} past {}", self.beta, self.trained)
    }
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
            temperature: None,
            soft_cap: None,
            sinks: false,
            output_gate: false,
            v_norm: None,
            key_values: KeyValues::Own,
        }
    }

    /// Gives all four projections a bias, or none.
    pub fn set_bias(&mut self, bias: bool) {
        (self.qkv_bias, self.o_bias) = (bias, bias);
    }

    /// The outputs of q, k and v.
    pub fn widths(&self) -> [usize; 3] {
        let queries = self.heads * if self.output_gate { 2 } else { 1 };
        [queries, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    pub(super) fn build(&self, b: &mut Builder, x: StageId) -> StageId {
        use StageKind::*;
        let (first, head_dim) = (b.graph.stages.len(), self.head_dim);
        let (mut q, mut own) = self.project(b, x);
        b.name_parent_input(first);
        let mut gate = None;
        if self.output_gate {
            let half = |start| [Run::of_each_head(start..start + head_dim, 2 * head_dim)];
            gate = Some(b.gather(GateHalf, &[q], self.heads, &half(head_dim)));
            q = b.gather(QueryHalf, &[q], self.heads, &half(0));
        }
        if let Some(norm) = self.qk_norm {
            let mut normalise = |kind, x| match norm {
                QkNorm::EachHead(norm) => norm.build_over(b, kind, x, head_dim),
                QkNorm::AllHeads(norm) => norm.build(b, kind, x),
            };
            q = normalise(QueryNorm, q);
            own = own.map(|[k, v]| [normalise(KeyNorm, k), v]);
        }
        if let (Some(eps), Some([_, v])) = (self.v_norm, &mut own) {
            *v = b.follow(ValueNorm, Op::UnitNorm { eps: eps as f32, width: head_dim }, &[*v]);
        }
        if let Some(rope) = &self.rope {
            let op = Op::Rope { rope: rope.clone(), head_dim };
            q = b.follow(QueryRope, op.clone(), &[q]);
            own = own.map(|[k, v]| [b.follow(KeyRope, op, &[k]), v]);
        }
        let [k, v] = match (own, self.key_values) {
            (Some([k, v]), _) if self.causal => {
                [b.follow(KeyCache, Op::Cache, &[k]), b.follow(ValueCache, Op::Cache, &[v])]
            }
            (_, KeyValues::OfLayer(layer)) => {
                [KeyCache, ValueCache].map(|kind| b.earlier(Place::in_layer(layer, kind)))
            }
            (own, _) => own.expect("the layer has its own"),
        };
        let shape = self.shape(b, x);
        let mut attended = b.follow(Attention, Op::Attention(shape), &[q, k, v]);
        // A tower's q, k and v are judged as whole rows, since its norms span all heads.
        let by_head = if self.causal { first } else { attended };
        if let Some(gate) = gate {
            attended =
                b.follow(GatedAttention, Op::Gated(super::Activation::Sigmoid), &[gate, attended]);
        }
        b.graph.stages[by_head..].iter_mut().for_each(|stage| stage.head_dim = Some(head_dim));
        if self.output_gate {
            b.with_heads(first, 2 * head_dim);
        }

        let width = b.stage(x).width;
        let output = b.linear(AttentionOutput, attended, width, self.o_bias);
        b.name_parent_output(output);
        output
    }

    /// The operation for the input `x`. It adds the role of any sinks.
    pub(super) fn shape(&self, b: &mut Builder, x: StageId) -> Attention {
        let (scale, tile) = match self.causal {
            true => (self.query_pre_attn_scalar.sqrt().recip() as f32, None),
            false => ((self.query_pre_attn_scalar as f32).sqrt().recip(), b.stage(x).per_tile),
        };
        Attention {
            temperature: self.temperature,
            soft_cap: self.soft_cap.map(|cap| cap as f32),
            sinks: self.sinks.then(|| b.parameter(StageKind::Sinks, self.heads)),
            window: self.window,
            tile,
            ..Attention::new(self.heads, self.kv_heads, self.head_dim, scale)
        }
    }

    /// Adds q, and then k and v unless they are another layer's.
    fn project(&self, b: &mut Builder, x: StageId) -> (StageId, Option<[StageId; 2]>) {
        let widths = self.widths();
        let fused =
            self.fused_qkv.then(|| b.linear(StageKind::Qkv, x, widths.iter().sum(), self.qkv_bias));
        let mut add = |part: usize| {
            let (kind, start) = (StageKind::QKV[part], widths[..part].iter().sum());
            match fused {
                Some(fused) => b.push(kind, Op::Slice { start }, &[fused], widths[part]),
                None => b.linear(kind, x, widths[part], self.qkv_bias),
            }
        };
        let q = add(0);
        match self.key_values {
            KeyValues::Own => (q, Some([add(1), add(2)])),
            KeyValues::OneProjection => (q, Some([add(1); 2])),
            KeyValues::OfLayer(_) => (q, None),
        }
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
            temperature,
            soft_cap,
            sinks,
            output_gate,
            v_norm,
            key_values,
        } = self;
        listing.put("num_attention_heads", heads);
        listing.put("num_key_value_heads", kv_heads);
        listing.put("head_dim", head_dim);
        listing.put("query_pre_attn_scalar", *query_pre_attn_scalar as f32);
        listing.put("causal attention", causal);
        listing.put_option("sliding_window", *window);
        listing.put_option(if window.is_some() { SLIDING_ROPE } else { "rope" }, rope.as_ref());
        listing.put("q, k and v from one projection", fused_qkv);
        listing.put("q, k and v biases", qkv_bias);
        listing.put("o_proj bias", o_bias);
        listing.put_option("attention temperature", *temperature);
        listing.put_option("attn_logit_softcapping", *soft_cap);
        listing.put("attention sinks", sinks);
        listing.put("attn_output_gate", output_gate);
        listing.put_option("epsilon of the norm on v", v_norm.map(|eps| eps as f32));
        listing.put(
            "keys and values",
            match key_values {
                KeyValues::Own => "the layer's own".into(),
                KeyValues::OneProjection => "both from k_proj".into(),
                KeyValues::OfLayer(layer) => format!("those of layer {layer}"),
            },
        );
        listing.put("q and k norms", qk_norm.is_some());
        listing.put("q and k norms over all heads", matches!(qk_norm, Some(QkNorm::AllHeads(_))));
        if let Some(QkNorm::EachHead(norm) | QkNorm::AllHeads(norm)) = qk_norm {
            norm.list(listing);
        }
    }
}
