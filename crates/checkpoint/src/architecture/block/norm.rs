//! RMSNorm and LayerNorm.

use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, Op, Role, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    pub eps: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// RMSNorm whose gain is `1 + w`, as in Gemma.
    RmsPlusOne,
    /// Subtracts the mean first, and has a bias.
    Layer,
}

impl Norm {
    /// Adds a norm over each whole row of `x`.
    pub(crate) fn build(self, b: &mut Builder, kind: StageKind, x: StageId) -> StageId {
        let width = b.stage(x).width;
        self.build_over(b, kind, x, width)
    }

    /// Adds a norm over each run of `width` columns of `x`.
    pub(super) fn build_over(
        self,
        b: &mut Builder,
        kind: StageKind,
        x: StageId,
        width: usize,
    ) -> StageId {
        let (bias, plus_one) = (self.kind == NormKind::Layer, self.kind == NormKind::RmsPlusOne);
        let role = Role { bias, plus_one, ..b.new_role(b.place(kind), Class::Norm, [1, width]) };
        let (module, eps) = (b.add_role(role), self.eps as f32);
        let op = match self.kind {
            NormKind::Rms | NormKind::RmsPlusOne => Op::RmsNorm { module, eps, plus_one },
            NormKind::Layer => Op::LayerNorm { module, eps },
        };
        let id = b.follow(kind, op, &[x]);
        b.name_input(id);
        id
    }

    pub(crate) fn list(self, listing: &mut Listing) {
        let Self { kind, eps } = self;
        let (name, key) = match kind {
            NormKind::Rms => ("RMSNorm", "rms_norm_eps"),
            NormKind::RmsPlusOne => ("RMSNorm with a gain of 1 + w", "rms_norm_eps"),
            NormKind::Layer => ("LayerNorm", "layer_norm_epsilon"),
        };
        listing.put("norm", name);
        listing.put(key, format_args!("{:e}", eps as f32));
    }
}
