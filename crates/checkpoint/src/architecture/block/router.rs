//! The router, which chooses each token's experts and their weights.

use std::fmt;

use crate::architecture::builder::Builder;
use crate::{StageId, StageKind};

/// Each token takes the `top_k` experts with the highest logits, the first among equals, weighted
/// by the softmax of the logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub experts: usize,
    pub top_k: usize,
    /// Whether the softmax is over the chosen experts alone, so that their weights sum to 1.
    pub normalize: bool,
}

impl Router {
    /// Adds the stage of the logits. The choice itself is no tensor that engines agree on, so it is
    /// made within the experts' stage.
    pub(super) fn build(self, b: &mut Builder, x: StageId) -> StageId {
        let logits = b.linear(StageKind::Router, x, self.experts, false);
        b.name_parent_input(logits);
        logits
    }
}

impl fmt::Display for Router {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { experts, top_k, normalize } = self;
        let not = if *normalize { "" } else { "not " };
        write!(f, "the top {top_k} of {experts}, {not}renormalised")
    }
}
