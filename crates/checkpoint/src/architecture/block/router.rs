//! The router, which chooses each token's experts and their weights.

use std::fmt;

/// Each token takes the `top_k` experts with the highest scores, the first among equals. Their
/// scores, times `scale`, are their weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub experts: usize,
    pub top_k: usize,
    /// Whether the chosen experts' scores are first made to sum to 1.
    pub normalize: bool,
    pub scoring: Scoring,
    /// The experts lie in this many groups. A token chooses among the `top_groups` whose two best
    /// experts score highest.
    pub groups: usize,
    pub top_groups: usize,
    pub scale: f32,
}

/// What turns a token's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

impl Scoring {
    pub fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::Sigmoid => "sigmoid",
        }
    }
}

impl Router {
    pub const fn softmax(experts: usize, top_k: usize, normalize: bool) -> Self {
        let scoring = Scoring::Softmax;
        Self { experts, top_k, normalize, scoring, groups: 1, top_groups: 1, scale: 1.0 }
    }
}

impl fmt::Display for Router {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { experts, top_k, normalize, scoring, groups, top_groups, scale } = *self;
        let not = if normalize { "" } else { "not " };
        write!(f, "the top {top_k} of {experts}, {not}renormalised")?;
        if scoring != Scoring::Softmax {
            write!(f, ", by {}", scoring.name())?;
        }
        if top_groups < groups {
            write!(f, ", from {top_groups} of {groups} groups")?;
        }
        if scale != 1.0 {
            write!(f, ", times {scale}")?;
        }
        Ok(())
    }
}
