//! The settings and roles of InternVL's vision tower and projector.

use crate::{Activation, Class, Role};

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
    pub const EMBEDDINGS: &str = "vision_model.embeddings";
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

    pub(crate) fn roles(&self, text_width: usize) -> Vec<Role> {
        let (width, inner, patch) = (self.hidden_size, self.intermediate_size, self.patch_size);
        let positions = 1 + (self.image_size / patch).pow(2);
        let part = |name: &str, class, shape, stored: &[usize]| Role {
            stored_shape: stored.to_vec(),
            ..Role::new(format!("{}.{name}", Self::EMBEDDINGS), class, shape, class == Class::Conv)
        };
        let mut roles = vec![
            part(
                "patch_embedding",
                Class::Conv,
                [width, 3 * patch * patch],
                &[width, 3, patch, patch],
            ),
            part("class_embedding", Class::Parameter, [1, width], &[1, 1, width]),
            part(
                "position_embedding",
                Class::Parameter,
                [positions, width],
                &[1, positions, width],
            ),
        ];
        for layer in 0..self.layers {
            let at = |name| format!("vision_model.encoder.layers.{layer}.{name}");
            let linear = |name, shape, bias| Role::new(at(name), Class::Linear, shape, bias);
            let norm = |name, bias| Role::new(at(name), Class::Norm, [1, width], bias);
            let scale = |name| Role::new(at(name), Class::Parameter, [1, width], false);
            roles.push(norm("norm1", !self.rms_norm));
            roles.extend(
                ["attn.q_proj", "attn.k_proj", "attn.v_proj"]
                    .map(|name| linear(name, [width, width], self.qkv_bias)),
            );
            if self.qk_norm_eps.is_some() {
                roles.extend([norm("attn.q_norm", false), norm("attn.k_norm", false)]);
            }
            roles.extend([
                linear("attn.proj", [width, width], true),
                scale("ls1"),
                norm("norm2", !self.rms_norm),
                linear("mlp.fc1", [inner, width], true),
                linear("mlp.fc2", [width, inner], true),
                scale("ls2"),
            ]);
        }
        if self.final_norm {
            roles.push(Role::new("vision_model.layernorm".into(), Class::Norm, [1, width], true));
        }
        let merged = width * self.merge * self.merge;
        roles.extend([
            Role::new("mlp1.0".into(), Class::Norm, [1, merged], true),
            Role::new("mlp1.1".into(), Class::Linear, [text_width, merged], true),
            Role::new("mlp1.3".into(), Class::Linear, [text_width, text_width], true),
        ]);
        roles
    }
}
