//! The MLP, gated or plain.

use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::config::Config;
use crate::{Op, Result, StageId, StageKind};

/// `down(activation(gate(x)) · up(x))` if it is gated, and else `down(activation(up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    pub intermediate_size: usize,
    pub activation: Activation,
    pub gated: bool,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    /// Only gates have this one.
    Sigmoid,
}

impl Activation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_pytorch_tanh",
            Self::Sigmoid => "sigmoid",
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

impl Mlp {
    pub(super) fn build(self, b: &mut Builder, x: StageId) -> StageId {
        let Self { intermediate_size: inner, activation, gated, bias } = self;
        let first = b.linear(if gated { StageKind::Gate } else { StageKind::Up }, x, inner, bias);
        // In a tower, the whole MLP is no stage and has no name.
        let is_named = !b.in_tower;
        if is_named {
            b.name_parent_input(first);
        }
        let hidden = if gated {
            let up = b.linear(StageKind::Up, x, inner, bias);
            b.follow(StageKind::Activation, Op::Gated(activation), &[first, up])
        } else {
            b.follow(StageKind::Activation, Op::Activate(activation), &[first])
        };
        let width = b.stage(x).width;
        let down = b.linear(StageKind::Down, hidden, width, bias);
        if is_named { b.follow(StageKind::Ffn, Op::Copy, &[down]) } else { down }
    }

    pub(super) fn list(self, listing: &mut Listing) {
        let Self { intermediate_size, activation, gated, bias } = self;
        listing.put("intermediate_size", intermediate_size);
        listing.put("hidden_act", activation.name());
        listing.put("gated MLP", gated);
        listing.put("mlp_bias", bias);
        listing.put_option("experts", None::<usize>);
    }
}
