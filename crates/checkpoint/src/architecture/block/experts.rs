//! A mixture of experts in place of the MLP.

use super::{Activation, Router};
use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, Experts, Op, Place, StageId, StageKind};

/// Each expert is a gated MLP with no bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    pub router: Router,
    pub intermediate_size: usize,
    pub activation: Activation,
}

impl Moe {
    pub(super) fn build(self, b: &mut Builder, x: StageId) -> StageId {
        let Self { router, intermediate_size: inner, activation } = self;
        let (logits, width) = (router.build(b, x), b.stage(x).width);
        let projections = [
            (StageKind::Gate, [inner, width]),
            (StageKind::Up, [inner, width]),
            (StageKind::Down, [width, inner]),
        ];
        let mut modules = Vec::new();
        for expert in 0..router.experts {
            for (kind, shape) in projections {
                let place = Place { expert: Some(expert), ..b.place(kind) };
                modules.push(b.add_role(b.new_role(place, Class::Linear, shape)));
            }
        }
        b.follow(StageKind::Ffn, Op::Experts(Experts { router, modules, activation }), &[x, logits])
    }

    pub(super) fn list(self, listing: &mut Listing) {
        let Self { router, intermediate_size, activation } = self;
        listing.put("experts", format_args!("{router}, each {intermediate_size} wide"));
        listing.put("hidden_act", activation.name());
    }
}
