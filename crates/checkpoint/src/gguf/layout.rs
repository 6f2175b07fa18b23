//! llama.cpp's architectures, and where each role's rows lie in their tensors.

use std::ops::Range;

use crate::family::{Family, fused_parts};
use crate::{Class, Role, Settings, Weight};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Architecture {
    Llama,
    InternLm2,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma3,
    Phi3,
}

use Architecture::*;

/// Each architecture, its name, and the families that are written as it. It is read as the first.
pub(super) const ARCHITECTURES: [(Architecture, &str, &[&str]); 7] = [
    (Llama, "llama", &["llama", "mistral", "mixtral"]),
    (InternLm2, "internlm2", &["llama"]),
    (Qwen2, "qwen2", &["qwen2"]),
    (Qwen3, "qwen3", &["qwen3"]),
    (Qwen3Moe, "qwen3moe", &["qwen3_moe"]),
    (Gemma3, "gemma3", &["gemma3_text"]),
    (Phi3, "phi3", &["phi3"]),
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
        matches!(self, Llama | InternLm2)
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
        let path: Vec<_> = role.name.split('.').collect();
        let module = path[path.len() - 1];
        let mut slot = Slot {
            stem: String::new(),
            shape: role.stored_shape.clone(),
            rows: 0..outputs,
            paired: None,
            as_gain: s.gemma && role.class == Class::Norm,
        };
        let ["model", "layers", layer, inner @ ..] = &path[..] else {
            let stem = match role.name.as_str() {
                Role::EMBEDDING => EMBEDDING,
                Role::HEAD if s.tied => EMBEDDING,
                Role::HEAD => HEAD,
                _ => "output_norm",
            };
            return Slot { stem: stem.into(), ..slot };
        };
        let mut name = match module {
            "input_layernorm" => "attn_norm",
            "q_proj" => "attn_q",
            "k_proj" => "attn_k",
            "v_proj" => "attn_v",
            "q_norm" => "attn_q_norm",
            "k_norm" => "attn_k_norm",
            "o_proj" => "attn_output",
            "post_attention_layernorm" if s.gemma => "post_attention_norm",
            "post_attention_layernorm" | "pre_feedforward_layernorm" => "ffn_norm",
            "post_feedforward_layernorm" => "post_ffw_norm",
            "gate" => "ffn_gate_inp",
            "gate_proj" => "ffn_gate",
            "up_proj" => "ffn_up",
            "down_proj" => "ffn_down",
            // The ledger then reports it as missing.
            other => other,
        };
        if self.architecture.pairs_rows() && matches!(module, "q_proj" | "k_proj") {
            slot.paired = Some(s.head_dim);
        }
        if let (["mlp", "experts", expert, _], Some(moe)) = (inner, &s.moe) {
            let start = expert.parse::<usize>().expect("roles number their experts") * outputs;
            (slot.shape, slot.rows) = (vec![moe.experts, outputs, inputs], start..start + outputs);
            return Slot { stem: format!("blk.{layer}.{name}_exps"), ..slot };
        }
        for part in fused_parts(&role.name, s) {
            name = match part.module {
                "qkv_proj" if self.fused_qkv => "attn_qkv",
                "gate_up_proj" if self.architecture == Phi3 => "ffn_up",
                _ => continue,
            };
            (slot.shape, slot.rows) = (vec![part.width, inputs], part.ranges[0].clone());
        }
        Slot { stem: format!("blk.{layer}.{name}"), ..slot }
    }
}

impl Slot {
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
