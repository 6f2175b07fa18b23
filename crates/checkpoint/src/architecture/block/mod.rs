//! The blocks that models are made of. Each file holds one block's settings, its weights and its
//! stages.

mod attention;
mod delta_net;
mod embedding;
mod experts;
mod latent;
mod layer_inputs;
mod logits;
mod mlp;
mod norm;
mod parallel;
mod router;
mod shared_expert;

pub use attention::{KeyValues, QkNorm, SelfAttention, Temperature};
pub use delta_net::DeltaNet;
pub use embedding::Embedding;
pub use experts::{ClampedSwiglu, Moe};
pub use latent::Latent;
pub use layer_inputs::LayerInputs;
pub use logits::Logits;
pub use mlp::{Activation, Mlp};
pub use norm::{Norm, NormKind};
pub use parallel::Parallel;
pub use router::{Router, Scoring};
pub use shared_expert::SharedExpert;

use super::builder::Builder;
use super::comparison::Listing;
use super::{Op, StageId, StageKind};

/// A block that mixes tokens, and then one that works on each token alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub mixer: Block<Mixer>,
    pub ffn: Block<Ffn>,
    /// Whether one learned value multiplies the layer's output. Any per-layer input comes before it.
    pub scalar: bool,
}

/// `x + layer_scale · post_norm(body(pre_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block<T> {
    pub pre_norm: Option<Norm>,
    pub body: T,
    pub post_norm: Option<Norm>,
    /// Whether a learned vector multiplies the output.
    pub layer_scale: bool,
    /// A constant that multiplies it instead.
    pub multiplier: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(SelfAttention),
    Latent(Latent),
    DeltaNet(DeltaNet),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ffn {
    Mlp(Mlp),
    Experts(Moe),
    Parallel(Parallel),
}

impl Layer {
    /// The usual layer, with `norm` before each block.
    pub fn pre_normed(norm: Norm, mixer: Mixer, ffn: Ffn) -> Self {
        Self {
            mixer: Block::pre_normed(norm, mixer),
            ffn: Block::pre_normed(norm, ffn),
            scalar: false,
        }
    }

    pub fn attention(&self) -> Option<&SelfAttention> {
        match &self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Latent(_) | Mixer::DeltaNet(_) => None,
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut SelfAttention> {
        match &mut self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Latent(_) | Mixer::DeltaNet(_) => None,
        }
    }

    pub fn mlp(&self) -> Option<&Mlp> {
        match &self.ffn.body {
            Ffn::Mlp(mlp) | Ffn::Parallel(Parallel { mlp, .. }) => Some(mlp),
            Ffn::Experts(_) => None,
        }
    }

    pub fn moe(&self) -> Option<&Moe> {
        match &self.ffn.body {
            Ffn::Experts(moe) | Ffn::Parallel(Parallel { moe, .. }) => Some(moe),
            Ffn::Mlp(_) => None,
        }
    }

    pub(super) fn build(&self, b: &mut Builder, index: usize, x: StageId) -> StageId {
        use StageKind::*;
        b.layer = Some(index);
        let kinds = [MixerNorm, MixerPostNorm, MixerScale, MixerResidual];
        let residual = self.mixer.build(b, kinds, x, |mixer, b, x| match mixer {
            Mixer::Attention(attention) => attention.build(b, x),
            Mixer::Latent(latent) => latent.build(b, x),
            Mixer::DeltaNet(net) => net.build(b, x),
        });
        let kinds = [FfnNorm, FfnPostNorm, FfnScale, if self.scalar { FfnResidual } else { Layer }];
        let mut x = self.ffn.build(b, kinds, residual, |ffn, b, x| match ffn {
            self::Ffn::Mlp(mlp) => mlp.build(b, x),
            self::Ffn::Experts(moe) => moe.build(b, x),
            self::Ffn::Parallel(both) => both.build(b, residual, x),
        });
        if self.scalar {
            if let Some(inputs) = b.layer_inputs {
                x = inputs.add(b, index, x);
            }
            let module = b.parameter(LayerScalar, 1);
            x = b.follow(Layer, Op::Scale { module }, &[x]);
        }
        b.layer = None;
        x
    }

    pub(super) fn list(&self, listing: &mut Listing) {
        let Self { mixer, ffn, scalar } = self;
        let names =
            ["norm before attention", "norm after attention", "layer scale after attention"];
        let body = mixer.list(names, listing);
        listing.put_option("linear attention", matches!(body, Mixer::DeltaNet(_)).then_some(true));
        match body {
            Mixer::Attention(attention) => attention.list(listing),
            Mixer::Latent(latent) => latent.list(listing),
            Mixer::DeltaNet(net) => net.list(listing),
        }
        let names = ["norm before the MLP", "norm after the MLP", "layer scale after the MLP"];
        match ffn.list(names, listing) {
            Ffn::Mlp(mlp) => mlp.list(listing),
            Ffn::Experts(moe) => moe.list(listing),
            Ffn::Parallel(both) => both.list(listing),
        }
        listing.put("layer_scalar", scalar);
    }
}

impl<T> Block<T> {
    fn pre_normed(norm: Norm, body: T) -> Self {
        Self { pre_norm: Some(norm), body, post_norm: None, layer_scale: false, multiplier: 1.0 }
    }

    fn build(
        &self,
        b: &mut Builder,
        [pre_norm, post_norm, scale, sum]: [StageKind; 4],
        x: StageId,
        body: impl FnOnce(&T, &mut Builder, StageId) -> StageId,
    ) -> StageId {
        let mut y = x;
        if let Some(norm) = self.pre_norm {
            y = norm.build(b, pre_norm, y);
            if pre_norm == StageKind::MixerNorm && !b.in_tower {
                b.name_parent_input(y);
            }
        }
        y = body(&self.body, b, y);
        if let Some(norm) = self.post_norm {
            y = norm.build(b, post_norm, y);
        }
        if self.layer_scale {
            let width = b.stage(y).width;
            let module = b.parameter(scale, width);
            y = b.follow(scale, Op::Scale { module }, &[y]);
        } else if self.multiplier != 1.0 {
            y = b.follow(scale, Op::Times(self.multiplier), &[y]);
        }
        b.follow(sum, Op::Add, &[x, y])
    }

    /// Lists what surrounds the body under these names, and returns the body.
    fn list(&self, [before, after, scale]: [&'static str; 3], listing: &mut Listing) -> &T {
        let Self { pre_norm, body, post_norm, layer_scale, multiplier } = self;
        pre_norm.iter().chain(post_norm).for_each(|norm| norm.list(listing));
        listing.put(before, pre_norm.is_some());
        listing.put(after, post_norm.is_some());
        listing.put(scale, layer_scale);
        listing.put("residual_multiplier", multiplier);
        body
    }
}
