//! The blocks that models are made of. Each file holds one block's settings, its weights and its
//! stages.

mod attention;
mod embedding;
mod experts;
mod mlp;
mod norm;
mod router;

pub use attention::{QkNorm, SelfAttention};
pub use embedding::Embedding;
pub use experts::Moe;
pub use mlp::{Activation, Mlp};
pub use norm::{Norm, NormKind};
pub use router::Router;

use super::builder::Builder;
use super::comparison::Listing;
use super::{Class, Op, StageId, StageKind};

/// A block that mixes tokens, and then one that works on each token alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub mixer: Block<Mixer>,
    pub ffn: Block<Ffn>,
}

/// `x + layer_scale · post_norm(body(pre_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block<T> {
    pub pre_norm: Option<Norm>,
    pub body: T,
    pub post_norm: Option<Norm>,
    /// Whether a learned vector multiplies the output.
    pub layer_scale: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(SelfAttention),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ffn {
    Mlp(Mlp),
    Experts(Moe),
}

impl Layer {
    /// The usual layer, with `norm` before each block.
    pub fn pre_normed(norm: Norm, mixer: Mixer, ffn: Ffn) -> Self {
        Self { mixer: Block::pre_normed(norm, mixer), ffn: Block::pre_normed(norm, ffn) }
    }

    pub fn attention(&self) -> Option<&SelfAttention> {
        match &self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut SelfAttention> {
        match &mut self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
        }
    }

    pub fn mlp(&self) -> Option<&Mlp> {
        if let Ffn::Mlp(mlp) = &self.ffn.body { Some(mlp) } else { None }
    }

    pub fn moe(&self) -> Option<&Moe> {
        if let Ffn::Experts(moe) = &self.ffn.body { Some(moe) } else { None }
    }

    pub(super) fn build(&self, b: &mut Builder, index: usize, x: StageId) -> StageId {
        use StageKind::*;
        b.layer = Some(index);
        let kinds = [MixerNorm, MixerPostNorm, MixerScale, MixerResidual];
        let x = self.mixer.build(b, kinds, x, |mixer, b, x| match mixer {
            Mixer::Attention(attention) => attention.build(b, x),
        });
        let kinds = [FfnNorm, FfnPostNorm, FfnScale, Layer];
        let x = self.ffn.build(b, kinds, x, |ffn, b, x| match ffn {
            self::Ffn::Mlp(mlp) => mlp.build(b, x),
            self::Ffn::Experts(moe) => moe.build(b, x),
        });
        b.layer = None;
        x
    }

    pub(super) fn list(&self, listing: &mut Listing) {
        let Self { mixer, ffn } = self;
        let names =
            ["norm before attention", "norm after attention", "layer scale after attention"];
        match mixer.list(names, listing) {
            Mixer::Attention(attention) => attention.list(listing),
        }
        let names = ["norm before the MLP", "norm after the MLP", "layer scale after the MLP"];
        match ffn.list(names, listing) {
            Ffn::Mlp(mlp) => mlp.list(listing),
            Ffn::Experts(moe) => moe.list(listing),
        }
    }
}

impl<T> Block<T> {
    fn pre_normed(norm: Norm, body: T) -> Self {
        Self { pre_norm: Some(norm), body, post_norm: None, layer_scale: false }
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
            let shape = [1, b.stage(y).width];
            let module = b.add_role(b.new_role(b.place(scale), Class::Parameter, shape));
            y = b.follow(scale, Op::Scale { module }, &[y]);
        }
        b.follow(sum, Op::Add, &[x, y])
    }

    /// Lists what surrounds the body under these names, and returns the body.
    fn list(&self, [before, after, scale]: [&'static str; 3], listing: &mut Listing) -> &T {
        let Self { pre_norm, body, post_norm, layer_scale } = self;
        pre_norm.iter().chain(post_norm).for_each(|norm| norm.list(listing));
        listing.put(before, pre_norm.is_some());
        listing.put(after, post_norm.is_some());
        listing.put(scale, layer_scale);
        body
    }
}
