//! Per-layer inputs: each layer adds a narrow embedding of the token, of its own, to the residual
//! stream.

use super::{Activation, Norm};
use crate::architecture::builder::Builder;
use crate::{Class, Op, Place, Settings, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputs {
    /// Of each layer's input.
    pub width: usize,
    pub activation: Activation,
    pub norm: Norm,
}

impl LayerInputs {
    /// Adds the inputs of all layers, which mix a table's row with a projection of `embedding`.
    pub(crate) fn build(self, b: &mut Builder, s: &Settings, embedding: StageId) {
        use StageKind::*;
        let all = s.layers.len() * self.width;
        let table = b.new_role(b.place(InputsEmbedding), Class::Embedding, [s.vocab_size, all]);
        let lookup = Op::Embed { module: b.add_role(table), scale: (self.width as f32).sqrt() };
        let rows = b.push(InputsEmbedding, lookup, &[], all);

        let x = b.linear(InputsProjection, embedding, all, false);
        let x = b.follow(InputsScale, Op::Times((s.hidden_size as f32).sqrt().recip()), &[x]);
        let x = self.norm.build_over(b, InputsNorm, x, self.width);
        let x = b.follow(InputsSum, Op::Add, &[x, rows]);
        let last = b.follow(Inputs, Op::Times(std::f32::consts::FRAC_1_SQRT_2), &[x]);
        b.graph.stages[rows..=last].iter_mut().for_each(|stage| stage.head_dim = Some(self.width));
    }

    /// Adds the input of layer `index` to the residual stream `x`.
    pub(super) fn add(self, b: &mut Builder, index: usize, x: StageId) -> StageId {
        use StageKind::*;
        let (all, width) = (b.earlier(Place::outer(Inputs)), b.stage(x).width);
        let gate = b.linear(InputGate, x, self.width, false);
        let own = b.push(Input, Op::Slice { start: index * self.width }, &[all], self.width);
        let y = b.follow(InputGated, Op::Gated(self.activation), &[gate, own]);
        let y = b.linear(InputProjection, y, width, false);
        let y = self.norm.build(b, InputPostNorm, y);
        b.follow(InputResidual, Op::Add, &[x, y])
    }
}
