//! llama.cpp's architectures, and where each role's rows lie in their tensors.

use std::ops::Range;

use crate::family::{Family, Part};
use crate::{Place, Role, Settings, StageKind, Weight};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Architecture {
    Llama,
    InternLm2,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma3,
    Phi3,
    Gpt2,
    Mistral3,
}

use Architecture::*;

/// Each architecture, its name, and the families that it holds. It is read as the first of them,
/// and a family is written as the first architecture that holds it.
pub(super) const ARCHITECTURES: [(Architecture, &str, &[&str]); 9] = [
    (Llama, "llama", &["llama", "mistral", "mixtral"]),
    (InternLm2, "internlm2", &["llama"]),
    (Qwen2, "qwen2", &["qwen2"]),
    (Qwen3, "qwen3", &["qwen3"]),
    (Qwen3Moe, "qwen3moe", &["qwen3_moe"]),
    (Gemma3, "gemma3", &["gemma3_text"]),
    (Phi3, "phi3", &["phi3"]),
    (Gpt2, "gpt2", &["gpt2"]),
    (Mistral3, "mistral3", &["mistral"]),
];

pub(super) const EMBEDDING: &str = "token_embd";
pub(super) const HEAD: &str = "output";

impl Architecture {
    /// InternLM2 is written as Llama, since llama.cpp's own `internlm2` takes no bias on `wo`.
    pub fn for_family(family: &'static Family) -> Option<Self> {
        let model_type = family.written_as().model_type;
        ARCHITECTURES.iter().find(|row| row.2.contains(&model_type)).map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        ARCHITECTURES[self as usize].1
    }

    pub fn model_type(self) -> &'static str {
        ARCHITECTURES[self as usize].2[0]
    }

    fn pairs_rows(self) -> bool {
        matches!(self, Llama | InternLm2 | Mistral3)
    }

    /// The full name of one of its metadata keys.
    pub fn key(self, name: &str) -> String {
        format!("{}.{name}", self.name())
    }
}

/// The architecture that llama.cpp runs a model of `family` as.
pub fn architecture_of(family: &'static Family) -> Option<&'static str> {
    Architecture::for_family(family).map(Architecture::name)
}

/// Whether, in q and k, the two rows that rope pairs lie side by side. `None` for an architecture
/// that bloomery does not read.
pub fn pairs_rows(architecture: &str) -> Option<bool> {
    ARCHITECTURES.iter().find(|row| row.1 == architecture).map(|row| row.0.pairs_rows())
}

/// How one model's roles map to tensors.
#[derive(Clone)]
pub struct Layout {
    pub(super) architecture: Architecture,
    pub(super) settings: Settings,
    /// Whether q, k and v share a tensor.
    pub(super) fused_qkv: bool,
}

/// One role's place.
pub(super) struct Slot {
    /// The tensor's name, less `.weight` or `.bias`.
    pub stem: String,
    /// The whole tensor's shape.
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
    /// The head size, if the two rows that rope pairs lie side by side and not half a head apart.
    paired: Option<usize>,
    /// Whether a norm is stored as its gain, `1 + w`.
    as_gain: bool,
}

impl Layout {
    /// The name of the tensor that holds `role`'s weight. Roles that share one share its type.
    pub fn tensor(&self, role: &Role) -> String {
        self.slot(role).stem + ".weight"
    }

    pub(super) fn slot(&self, role: &Role) -> Slot {
        let (s, [outputs, inputs]) = (&self.settings, role.shape);
        let Place { layer, expert, kind, .. } = role.place;
        let mut name =
            if kind == StageKind::Head && s.tied { EMBEDDING } else { tensor_name(kind) };
        let mut slot = Slot {
            stem: name.into(),
            shape: role.stored_shape.clone(),
            rows: 0..outputs,
            paired: None,
            as_gain: role.plus_one,
        };
        let Some((index, layer)) = layer.zip(s.layer_at(role.place)) else { return slot };
        if self.architecture.pairs_rows() && matches!(kind, StageKind::Query | StageKind::Key) {
            slot.paired = layer.attention().map(|attention| attention.head_dim);
        }
        if let Some((expert, moe)) = expert.zip(layer.moe()) {
            let start = expert * outputs;
            (slot.shape, slot.rows) =
                (vec![moe.router.experts, outputs, inputs], start..start + outputs);
            return Slot { stem: format!("blk.{index}.{name}_exps"), ..slot };
        }
        let qkv = Part::of_qkv("attn_qkv", kind, &layer).filter(|_| self.fused_qkv);
        let gate_up =
            Part::of_gate_up("ffn_up", kind, &layer).filter(|_| self.architecture == Phi3);
        if let Some(part) = qkv.or(gate_up) {
            (name, slot.shape, slot.rows) =
                (part.module, vec![part.width, inputs], part.ranges[0].clone());
        }
        Slot { stem: format!("blk.{index}.{name}"), ..slot }
    }
}

/// llama.cpp's name for the weight of a stage, less `blk.N.` and `.weight`.
fn tensor_name(kind: StageKind) -> &'static str {
    use StageKind::*;
    match kind {
        Embedding => EMBEDDING,
        PositionEmbedding => "position_embd",
        MixerNorm => "attn_norm",
        Qkv => "attn_qkv",
        Query => "attn_q",
        Key => "attn_k",
        Value => "attn_v",
        QueryNorm => "attn_q_norm",
        KeyNorm => "attn_k_norm",
        AttentionOutput => "attn_output",
        MixerPostNorm => "post_attention_norm",
        FfnNorm => "ffn_norm",
        FfnPostNorm => "post_ffw_norm",
        Router => "ffn_gate_inp",
        Gate => "ffn_gate",
        Up => "ffn_up",
        Down => "ffn_down",
        FinalNorm => "output_norm",
        Head => HEAD,
        _ => unreachable!("no architecture of GGUF has a weight for {kind:?}"),
    }
}

impl Slot {
    /// The role's part of the tensor of biases. A norm is one row, with a bias for each column.
    pub fn biases(&self) -> Range<usize> {
        if let [width] = self.shape[..] { 0..width } else { self.rows.clone() }
    }

    /// The role's weight, or its bias as a column, as GGUF holds it.
    pub fn stored(&self, weight: &Weight) -> Weight {
        self.translate(weight, |row, half| row / 2 + row % 2 * half, 1.0)
    }

    /// The reverse of [`Self::stored`].
    pub fn restored(&self, weight: &Weight) -> Weight {
        self.translate(weight, |row, half| row % half * 2 + row / half, -1.0)
    }

    /// `source(row, half a head)` says which row of the same head each row comes from.
    fn translate(&self, weight: &Weight, source: fn(usize, usize) -> usize, shift: f32) -> Weight {
        match self.paired {
            Some(head) => {
                let rows = (0..weight.shape()[0])
                    .map(|row| row - row % head + source(row % head, head / 2));
                weight.select_rows(&rows.map(|row| row..row + 1).collect::<Vec<_>>())
            }
            None if self.as_gain => weight.shifted(shift),
            None => weight.clone(),
        }
    }
}
