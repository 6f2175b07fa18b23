//! Builds the stages of InternVL's vision tower and projector.

use bloomery_checkpoint::internal::Vision;

use super::{Attention, Graph, Op, StageId};

/// torch's default, which the projector keeps.
const PROJECTOR_EPS: f32 = 1e-5;

impl Graph {
    /// Adds the tower and the projector, and returns the stage that has a row for each image token.
    pub(super) fn tower(&mut self, v: &Vision, text_width: usize) -> StageId {
        let (grid, embeddings) = (v.grid(), Vision::EMBEDDINGS);
        let patch = Op::Patches { size: v.patch_size };
        let mut x = self.push("vision_model.patches".into(), patch, &[], 3 * v.patch_size.pow(2));
        self.stages[x].per_tile = Some(grid * grid);
        x = self.linear(format!("{embeddings}.patch_embedding"), x, v.hidden_size, true);
        let modules =
            ["class_embedding", "position_embedding"].map(|part| format!("{embeddings}.{part}"));
        x = self.follow(embeddings.into(), Op::Positions { modules, grid }, &[x]);
        self.stages[x].per_tile = Some(1 + grid * grid);

        for layer in 0..v.used_layers {
            x = self.tower_layer(format!("vision_model.encoder.layers.{layer}"), x, v);
        }
        if v.final_norm {
            x = self.layer_norm("vision_model.layernorm".into(), x, v.eps as f32);
        }
        x = self.follow("vision_model".into(), Op::Copy, &[x]);

        let shuffle = Op::PixelShuffle { grid, merge: v.merge, column_major: v.column_major };
        x = self.push("mlp1.input".into(), shuffle, &[x], v.hidden_size * v.merge.pow(2));
        self.stages[x].per_tile = Some(v.tokens_per_tile());
        x = self.layer_norm("mlp1.0".into(), x, PROJECTOR_EPS);
        x = self.linear("mlp1.1".into(), x, text_width, true);
        x = self.follow("mlp1.2".into(), Op::Activate(v.projector_activation), &[x]);
        x = self.linear("mlp1.3".into(), x, text_width, true);
        self.follow("mlp1".into(), Op::Copy, &[x])
    }

    fn tower_layer(&mut self, path: String, x: StageId, v: &Vision) -> StageId {
        let name = |stage: &str| format!("{path}.{stage}");
        let norm = |graph: &mut Self, stage, x, rms: bool, eps: f64| match rms {
            true => graph.follow(
                name(stage),
                Op::RmsNorm { module: name(stage), eps: eps as f32, plus_one: false },
                &[x],
            ),
            false => graph.layer_norm(name(stage), x, eps as f32),
        };
        let scale = |graph: &mut Self, stage, x| {
            graph.follow(name(stage), Op::Scale { module: name(stage) }, &[x])
        };
        let (width, head_dim) = (v.hidden_size, v.hidden_size / v.heads);

        let normed = norm(self, "norm1", x, v.rms_norm, v.eps);
        let projections = ["attn.q_proj", "attn.k_proj", "attn.v_proj"];
        let [mut q, mut k, value] =
            projections.map(|stage| self.linear(name(stage), normed, width, v.qkv_bias));
        if let Some(eps) = v.qk_norm_eps {
            q = norm(self, "attn.q_norm", q, true, eps);
            k = norm(self, "attn.k_norm", k, true, eps);
        }
        let attention = Op::Attention(Attention {
            heads: v.heads,
            kv_heads: v.heads,
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            window: None,
            tile: self.stages[x].per_tile,
        });
        let mut y = self.follow(name("attn.proj.input"), attention, &[q, k, value]);
        self.stages[y].head_dim = Some(head_dim);
        y = self.linear(name("attn.proj"), y, width, true);
        y = scale(self, "ls1", y);
        let x = self.follow(name("norm2.input"), Op::Add, &[x, y]);

        y = norm(self, "norm2", x, v.rms_norm, v.eps);
        y = self.linear(name("mlp.fc1"), y, v.intermediate_size, true);
        y = self.follow(name("mlp.fc2.input"), Op::Activate(v.activation), &[y]);
        y = self.linear(name("mlp.fc2"), y, width, true);
        y = scale(self, "ls2", y);
        self.follow(path, Op::Add, &[x, y])
    }

    fn layer_norm(&mut self, name: String, x: StageId, eps: f32) -> StageId {
        self.follow(name.clone(), Op::LayerNorm { module: name, eps }, &[x])
    }
}
