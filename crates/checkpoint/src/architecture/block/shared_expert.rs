//! An expert that every token takes, beside those that it is routed to.

use std::fmt;

use super::Activation;
use crate::architecture::builder::Builder;
use crate::{Op, StageId, StageKind};

/// A gated MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    pub intermediate_size: usize,
    /// Whether its weight is the sigmoid of a projection of the token, and not 1.
    pub weighted: bool,
}

impl SharedExpert {
    pub(super) fn build(self, b: &mut Builder, x: StageId, activation: Activation) -> StageId {
        let width = b.stage(x).width;
        let [gate, up] =
            StageKind::SHARED_GATE_UP.map(|kind| b.linear(kind, x, self.intermediate_size, false));
        let hidden = b.follow(StageKind::SharedActivation, Op::Gated(activation), &[gate, up]);
        let down = b.linear(StageKind::SharedDown, hidden, width, false);
        b.name_parent_output(down);
        if !self.weighted {
            return down;
        }
        let logit = b.linear(StageKind::SharedLogit, x, 1, false);
        b.push(StageKind::SharedWeighted, Op::GatedRows, &[logit, down], width)
    }
}

impl fmt::Display for SharedExpert {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gate = if self.weighted { ", with a gate" } else { "" };
        write!(f, "{} wide{gate}", self.intermediate_size)
    }
}
