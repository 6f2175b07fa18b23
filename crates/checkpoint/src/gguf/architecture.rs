//! llama.cpp's architectures, and the families that each one holds.

use crate::family::Family;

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
    Granite,
    SmolLm3,
    Olmo2,
    Gemma2,
    Gemma4,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    GptOss,
    DeepSeek2,
    Glm4Moe,
}

use Architecture::*;

/// Each architecture, its name, and the families that it holds. It is read as the first of them,
/// and a family is written as the first architecture that holds it.
pub(super) const ARCHITECTURES: [(Architecture, &str, &[&str]); 20] = [
    (Llama, "llama", &["llama", "mistral", "mixtral", "ministral"]),
    (InternLm2, "internlm2", &["llama"]),
    (Qwen2, "qwen2", &["qwen2"]),
    (Qwen3, "qwen3", &["qwen3"]),
    (Qwen3Moe, "qwen3moe", &["qwen3_moe"]),
    (Gemma3, "gemma3", &["gemma3_text"]),
    (Phi3, "phi3", &["phi3"]),
    (Gpt2, "gpt2", &["gpt2"]),
    (Mistral3, "mistral3", &["mistral", "ministral3"]),
    (Granite, "granite", &["granite"]),
    (SmolLm3, "smollm3", &["smollm3"]),
    (Olmo2, "olmo2", &["olmo3"]),
    (Gemma2, "gemma2", &["gemma2"]),
    (Gemma4, "gemma4", &["gemma4_text"]),
    (Qwen3Next, "qwen3next", &["qwen3_next"]),
    (Qwen35, "qwen35", &["qwen3_5_text"]),
    (Qwen35Moe, "qwen35moe", &["qwen3_5_moe_text"]),
    (GptOss, "gpt-oss", &["gpt_oss"]),
    (DeepSeek2, "deepseek2", &["deepseek_v3", "glm4_moe_lite"]),
    (Glm4Moe, "glm4moe", &["glm4_moe"]),
];

impl Architecture {
    pub fn named(name: &str) -> Option<Self> {
        ARCHITECTURES.iter().find(|row| row.1 == name).map(|row| row.0)
    }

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

    /// Whether, in q and k, the two rows that rope pairs lie side by side.
    pub fn pairs_rows(self) -> bool {
        matches!(self, Llama | InternLm2 | Mistral3 | Granite | SmolLm3)
    }

    /// Whether the value heads of a delta net take the key heads in turn.
    pub fn tiles_value_heads(self) -> bool {
        matches!(self, Qwen35 | Qwen35Moe)
    }

    /// Whether llama.cpp fails on a file whose head is the embedding.
    pub fn needs_head(self) -> bool {
        matches!(self, GptOss | Olmo2)
    }
}

/// The architecture that llama.cpp runs a model of `family` as.
pub fn architecture_of(family: &'static Family) -> Option<&'static str> {
    Architecture::for_family(family).map(Architecture::name)
}

/// Whether, in q and k, the two rows that rope pairs lie side by side. `None` for an architecture
/// that bloomery does not read.
pub fn pairs_rows(architecture: &str) -> Option<bool> {
    Architecture::named(architecture).map(Architecture::pairs_rows)
}

/// Whether llama.cpp keeps keys and values of one size for every layer of `architecture`.
pub fn has_plain_cache(architecture: &str) -> bool {
    let is_plain = |own| !matches!(own, Gemma4 | Qwen3Next | Qwen35 | Qwen35Moe | DeepSeek2);
    Architecture::named(architecture).is_some_and(is_plain)
}
