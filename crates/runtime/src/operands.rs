//! What a stage needs besides its inputs: its weights, and the tokens' places.

use bloomery_checkpoint::{Model, Weight};

use crate::{Op, Result};

/// One stage's weights, in their stored type.
#[derive(Clone, Debug, Default)]
pub struct Operands {
    /// One for each of [`Op::modules`].
    pub weights: Vec<Weight>,
    /// The stacked biases of [`Op::biased_modules`].
    pub bias: Vec<f32>,
}

impl Operands {
    pub fn load(model: &Model, op: &Op) -> Result<Self> {
        let weights =
            op.modules().iter().map(|module| model.weight(module)).collect::<Result<_, _>>()?;
        let mut bias = Vec::new();
        for module in op.biased_modules() {
            bias.extend(model.bias(module)?.iter().flat_map(Weight::to_f32));
        }
        Ok(Self { weights, bias })
    }
}

/// Consecutive tokens of a sequence.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    pub ids: &'a [u32],
    /// The position of the first.
    pub start: usize,
    /// The tokens before this position ran together, and those from it on ran one at a time.
    pub prefill: usize,
}

impl<'a> Pass<'a> {
    /// Tokens that run together, after `start` others.
    pub fn together(ids: &'a [u32], start: usize) -> Self {
        Self { ids, start, prefill: start + ids.len() }
    }

    /// How long the sequence was when the token at `position` ran. Dynamic rope depends on it.
    pub fn context(&self, position: usize) -> usize {
        self.prefill.max(position + 1)
    }
}
