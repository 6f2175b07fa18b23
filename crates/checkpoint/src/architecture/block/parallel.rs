//! An MLP and a mixture of experts side by side, each with its own norms, as in Gemma 4.

use super::{Mlp, Moe, Norm};
use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Op, StageId, StageKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parallel {
    pub mlp: Mlp,
    pub moe: Moe,
    pub norm: Norm,
}

impl Parallel {
    /// The MLP reads `normed`. The router and the experts each normalise `residual` themselves.
    pub(super) fn build(self, b: &mut Builder, residual: StageId, normed: StageId) -> StageId {
        use StageKind::*;
        let Self { mlp, moe, norm } = self;
        let dense = mlp.build(b, normed);
        let dense = norm.build(b, MlpPostNorm, dense);

        let width = b.stage(residual).width;
        let x = b.follow(RouterNorm, Op::UnitNorm { eps: norm.eps as f32, width }, &[residual]);
        let module = b.parameter(RouterScale, width);
        let x = b.follow(RouterScale, Op::Scale { module }, &[x]);
        let x = b.follow(RouterInput, Op::Times((width as f32).sqrt().recip()), &[x]);
        let logits = b.linear(Router, x, moe.router.experts, false);

        let x = norm.build(b, ExpertsNorm, residual);
        let routed = moe.mix(b, RoutedExperts, x, logits);
        let routed = norm.build(b, ExpertsPostNorm, routed);
        b.follow(FfnSum, Op::Add, &[dense, routed])
    }

    pub(super) fn list(self, listing: &mut Listing) {
        let Self { mlp, moe, norm } = self;
        listing.put("MLP beside the experts", format_args!("{mlp:?}"));
        moe.list(listing);
        norm.list(listing);
    }
}
