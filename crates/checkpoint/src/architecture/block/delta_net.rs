//! The gated delta net: a short convolution, and then a recurrence in place of attention.

use super::Activation;
use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, DeltaRule, Op, Role, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The tokens that the convolution spans.
    pub kernel: usize,
    /// After the convolution.
    pub activation: Activation,
    /// Of the norm on each head's output, whose gain is `w` even where other norms have `1 + w`.
    pub eps: f64,
}

impl DeltaNet {
    /// The width of q, k and v together.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    pub(super) fn build(self, b: &mut Builder, x: StageId) -> StageId {
        let Self { key_heads, value_heads, key_dim, value_dim, kernel: size, activation, eps } =
            self;
        let (channels, inner) = (self.channels(), value_heads * value_dim);
        let qkv = b.linear(StageKind::DeltaQkv, x, channels, false);
        b.name_parent_input(qkv);
        let gate = b.linear(StageKind::DeltaGate, x, inner, false);
        let beta = b.linear(StageKind::DeltaBeta, x, value_heads, false);
        let decay = b.linear(StageKind::DeltaDecay, x, value_heads, false);

        let kernel = b.new_role(b.place(StageKind::Convolution), Class::Conv, [channels, size]);
        let module = b.add_role(Role { stored_shape: vec![channels, 1, size], ..kernel });
        let qkv = b.follow(StageKind::Convolution, Op::Convolve { module, channels, size }, &[qkv]);
        let qkv = b.follow(StageKind::ConvolutionActivation, Op::Activate(activation), &[qkv]);

        let [a_log, dt_bias] =
            [StageKind::DecayRate, StageKind::DecayBias].map(|kind| b.parameter(kind, value_heads));
        let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim, a_log, dt_bias };
        let heads = b.push(StageKind::DeltaRule, Op::DeltaRule(rule), &[qkv, beta, decay], inner);

        let gain = b.new_role(b.place(StageKind::DeltaGatedNorm), Class::Norm, [1, value_dim]);
        let norm = Op::RmsNorm { module: b.add_role(gain), eps: eps as f32, plus_one: false };
        let normed = b.follow(StageKind::DeltaNorm, norm, &[heads]);
        let gated =
            b.follow(StageKind::DeltaGatedNorm, Op::Gated(Activation::Silu), &[gate, normed]);
        for id in [gate, heads, normed, gated] {
            b.with_heads(id, value_dim);
        }

        let width = b.stage(x).width;
        let output = b.linear(StageKind::DeltaOutput, gated, width, false);
        b.name_parent_output(output);
        output
    }

    pub(super) fn list(self, listing: &mut Listing) {
        let Self { key_heads, value_heads, key_dim, value_dim, kernel, activation, eps } = self;
        listing.put("linear_num_key_heads", key_heads);
        listing.put("linear_num_value_heads", value_heads);
        listing.put("linear_key_head_dim", key_dim);
        listing.put("linear_value_head_dim", value_dim);
        listing.put("linear_conv_kernel_dim", kernel);
        listing.put("hidden_act", activation.name());
        listing.put("rms_norm_eps", format_args!("{:e}", eps as f32));
    }
}
