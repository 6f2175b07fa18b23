//! InternVL's vision tower and projector.

use super::builder::Builder;
use super::{
    Activation, Class, Ffn, Layer, Mixer, Mlp, Names, Norm, NormKind, Op, QkNorm, Role,
    SelfAttention, StageId, StageKind,
};

/// torch's default, which the projector keeps.
const PROJECTOR_EPS: f64 = 1e-5;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Vision {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    /// The features are the output of this many layers.
    pub used_layers: usize,
    pub heads: usize,
    pub patch_size: usize,
    /// The side of the images that the position table was made for, in pixels.
    pub image_size: usize,
    pub rms_norm: bool,
    pub eps: f64,
    pub qkv_bias: bool,
    /// The epsilon of the norms over the whole of q and of k, if there are any.
    pub qk_norm_eps: Option<f64>,
    /// Whether a LayerNorm follows the last layer.
    pub final_norm: bool,
    pub activation: Activation,
    pub projector_activation: Activation,
    /// A token is made of this many patches each way.
    pub merge: usize,
    /// Whether tokens run down the columns of a tile, not along its rows.
    pub column_major: bool,
    /// The id whose embeddings the features replace. `None` where no file says.
    pub image_token: Option<u32>,
    pub tiling: Tiling,
}

/// How an image becomes tiles.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tiling {
    /// A tile's side, in pixels.
    pub size: usize,
    pub min_tiles: usize,
    pub max_tiles: usize,
    /// Whether the whole image follows as one more tile, where there are several.
    pub thumbnail: bool,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Vision {
    /// The names in its authors' code.
    pub const NAMES: Names = Names {
        layers: "vision_model.encoder.layers",
        own: &[
            (StageKind::Patches, "vision_model.patches"),
            (StageKind::PatchEmbedding, "vision_model.embeddings.patch_embedding"),
            (StageKind::TowerEmbedding, "vision_model.embeddings"),
            (StageKind::MixerNorm, "norm1"),
            (StageKind::Query, "attn.q_proj"),
            (StageKind::Key, "attn.k_proj"),
            (StageKind::Value, "attn.v_proj"),
            (StageKind::QueryNorm, "attn.q_norm"),
            (StageKind::KeyNorm, "attn.k_norm"),
            (StageKind::Attention, "attn.proj.input"),
            (StageKind::AttentionOutput, "attn.proj"),
            (StageKind::MixerScale, "ls1"),
            (StageKind::MixerResidual, "norm2.input"),
            (StageKind::FfnNorm, "norm2"),
            (StageKind::Up, "mlp.fc1"),
            (StageKind::Activation, "mlp.fc2.input"),
            (StageKind::Down, "mlp.fc2"),
            (StageKind::FfnScale, "ls2"),
            (StageKind::FinalNorm, "vision_model.layernorm"),
            (StageKind::TowerOutput, "vision_model"),
            (StageKind::PixelShuffle, "mlp1.input"),
            (StageKind::ProjectorNorm, "mlp1.0"),
            (StageKind::ProjectorUp, "mlp1.1"),
            (StageKind::ProjectorActivation, "mlp1.2"),
            (StageKind::ProjectorDown, "mlp1.3"),
            (StageKind::Projector, "mlp1"),
        ],
        repeats: &[],
    };
    /// The tokens around an image in a prompt, and the one that stands for each of its features.
    pub const START: &str = "<img>";
    pub const END: &str = "</img>";
    pub const CONTEXT: &str = "<IMG_CONTEXT>";

    /// `prompt` with an image of `tiles` tiles where it says `<image>`, or else before it.
    pub fn prompt(&self, prompt: &str, tiles: usize) -> String {
        let image = [Self::START, &Self::CONTEXT.repeat(tiles * self.tokens_per_tile()), Self::END]
            .concat();
        if prompt.contains("<image>") {
            prompt.replacen("<image>", &image, 1)
        } else {
            format!("{image}\n{prompt}")
        }
    }

    /// The patches along a tile's side.
    pub fn grid(&self) -> usize {
        self.tiling.size / self.patch_size
    }

    pub fn tokens_per_tile(&self) -> usize {
        (self.grid() / self.merge).pow(2)
    }

    /// Whether `name` is a role or a stage of the tower or the projector.
    pub fn owns(name: &str) -> bool {
        matches!(name.split('.').next(), Some("vision_model" | "mlp1"))
    }

    /// Each of the tower's layers.
    pub fn layer(&self) -> Layer {
        let kind = if self.rms_norm { NormKind::Rms } else { NormKind::Layer };
        let attention = SelfAttention {
            causal: false,
            qk_norm: self
                .qk_norm_eps
                .map(|eps| QkNorm::AllHeads(Norm { kind: NormKind::Rms, eps })),
            qkv_bias: self.qkv_bias,
            o_bias: true,
            ..SelfAttention::new(self.heads, self.heads, self.hidden_size / self.heads)
        };
        let Self { intermediate_size, activation, eps, .. } = *self;
        let mlp = Mlp { intermediate_size, activation, gated: false, bias: true };
        let mut layer =
            Layer::pre_normed(Norm { kind, eps }, Mixer::Attention(attention), Ffn::Mlp(mlp));
        (layer.mixer.layer_scale, layer.ffn.layer_scale) = (true, true);
        layer
    }

    /// Adds the tower and the projector, and returns the stage that has a row for each image token.
    pub(super) fn build(&self, b: &mut Builder, text_width: usize) -> StageId {
        (b.names, b.in_tower) = (&Self::NAMES, true);
        let (mut x, layer) = (self.embed(b), self.layer());
        for index in 0..self.used_layers {
            x = layer.build(b, index, x);
        }
        // The layers after those have weights, but do not run.
        for index in self.used_layers..self.layers {
            let stages = b.graph.stages.len();
            let aliases = b.stage(x).aliases.len();
            layer.build(b, index, x);
            b.graph.stages.truncate(stages);
            b.stage(x).aliases.truncate(aliases);
        }
        let layer_norm = |eps| Norm { kind: NormKind::Layer, eps };
        if self.final_norm {
            x = layer_norm(self.eps).build(b, StageKind::FinalNorm, x);
        }
        x = b.follow(StageKind::TowerOutput, Op::Copy, &[x]);

        let Self { merge, column_major, .. } = *self;
        let shuffle = Op::PixelShuffle { grid: self.grid(), merge, column_major };
        x = b.push(StageKind::PixelShuffle, shuffle, &[x], self.hidden_size * merge.pow(2));
        b.stage(x).per_tile = Some(self.tokens_per_tile());
        x = layer_norm(PROJECTOR_EPS).build(b, StageKind::ProjectorNorm, x);
        x = b.linear(StageKind::ProjectorUp, x, text_width, true);
        x = b.follow(StageKind::ProjectorActivation, Op::Activate(self.projector_activation), &[x]);
        x = b.linear(StageKind::ProjectorDown, x, text_width, true);
        b.follow(StageKind::Projector, Op::Copy, &[x])
    }

    /// Adds the stages from the image to the first layer's input.
    fn embed(&self, b: &mut Builder) -> StageId {
        let (width, size, grid) = (self.hidden_size, self.patch_size, self.grid());
        let patches = b.push(StageKind::Patches, Op::Patches { size }, &[], 3 * size * size);
        b.stage(patches).per_tile = Some(grid * grid);
        let place = b.place(StageKind::PatchEmbedding);
        let conv = b.new_role(place, Class::Conv, [width, 3 * size * size]);
        let x = b.product(
            Role { stored_shape: vec![width, 3, size, size], bias: true, ..conv },
            patches,
        );

        let positions = 1 + (self.image_size / size).pow(2);
        let modules =
            [("class_embedding", 1), ("position_embedding", positions)].map(|(part, rows)| {
                let role =
                    b.new_role(b.place(StageKind::TowerEmbedding), Class::Parameter, [rows, width]);
                let name = format!("{}.{part}", role.name);
                b.add_role(Role { name, stored_shape: vec![1, rows, width], ..role })
            });
        let x = b.follow(StageKind::TowerEmbedding, Op::Positions { modules, grid }, &[x]);
        b.stage(x).per_tile = Some(1 + grid * grid);
        x
    }
}
