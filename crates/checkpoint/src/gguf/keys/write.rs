//! States a model's settings in GGUF's keys.

use serde_json::json;

use super::*;
use crate::gguf::architecture::Architecture::*;
use crate::json::{self, Object};
use crate::{Mixer, NormKind, Settings};

/// States as much of `s` as llama.cpp heeds. Reading it back shows what that leaves out.
pub fn write(architecture: Architecture, s: &Settings, metadata: &mut Object) {
    let (attention, mut keys) = (s.attention(), Object::new());
    let eps = if s.final_norm.kind == NormKind::Layer { LAYER_NORM_EPS } else { EPS };
    let shared = json!({
        CONTEXT: s.max_position_embeddings,
        HIDDEN: s.hidden_size,
        INNER: s.mlp().intermediate_size,
        BLOCKS: s.layers.len(),
        HEADS: attention.heads,
        VOCABULARY: s.vocab_size,
        KV_HEADS: attention.kv_heads,
        HEAD_DIM[0]: attention.head_dim,
        HEAD_DIM[1]: attention.head_dim,
        eps: number(s.final_norm.eps),
    });
    json::state(&mut keys, shared);
    experts::write(architecture, s, &mut keys);
    match architecture {
        Gemma3 | Olmo2 => windows::write(s, 0, &mut keys),
        Gemma2 | GptOss => windows::write(s, s.max_position_embeddings, &mut keys),
        _ => {}
    }
    if let (Gemma3, Some(local)) = (architecture, s.local_rope().or(s.rope())) {
        keys.insert(windows::LOCAL_THETA.into(), number(local.theta));
    }
    rope::write(architecture, s, &mut keys);
    match (architecture, &s.layers[0].mixer.body) {
        (Granite, _) => granite::write(s, &mut keys),
        (Gemma2, _) => {
            keys.extend(attention.soft_cap.map(|cap| (SCORE_CAP.into(), number(cap))));
            keys.extend(s.logits.soft_cap.map(|cap| (FINAL_CAP.into(), number(cap.into()))));
        }
        (Gemma4, _) => gemma4::write(s, &mut keys),
        (Qwen3Next | Qwen35 | Qwen35Moe, _) => delta_net::write(architecture, s, &mut keys),
        (_, Mixer::Latent(own)) => latent::write(own, &mut keys),
        _ => {}
    }
    let named = |(key, value)| (format!("{}.{key}", architecture.name()), value);
    metadata.extend(keys.into_iter().map(named));
}
