//! InternLM2: Llama's arithmetic under other names, with q, k and v interleaved in one tensor.

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Part, Storage, has_bias, llama, windows};
use crate::{Layer, Names, SelfAttention, StageKind};

const DEFAULTS: Defaults = Defaults { vocab_size: 103_168, ..llama::DEFAULTS };

pub static INTERNLM2: Family = Family {
    model_type: "internlm2",
    architecture: "InternLM2ForCausalLM",
    read: |config, store| {
        let bias = has_bias(config, "bias", store, "wqkv.bias")?;
        let mut decoder = Decoder::read(config, &DEFAULTS)?;
        decoder.attention.set_bias(bias);
        let settings = decoder.stack();
        windows::refuse(config, &settings).map(|()| settings)
    },
    names: &Names::LLAMA,
    storage: Storage {
        renames: &[
            ("embed_tokens", "tok_embeddings"),
            ("input_layernorm", "attention_norm"),
            ("self_attn", "attention"),
            ("o_proj", "wo"),
            ("post_attention_layernorm", "ffn_norm"),
            ("mlp", "feed_forward"),
            ("gate_proj", "w1"),
            ("up_proj", "w3"),
            ("down_proj", "w2"),
            ("lm_head", "output"),
        ],
        fused: wqkv,
        ..Storage::PLAIN
    },
    output: Output::As(&llama::LLAMA, &["bias", "attn_implementation"]),
};

/// The rows of `wqkv` are `[kv_heads, r + 2, head_dim]`: each KV head's `r` query heads, then its
/// key, then its value.
fn wqkv(kind: StageKind, layer: &Layer) -> Option<Part> {
    let SelfAttention { heads, kv_heads, head_dim, .. } = *layer.attention()?;
    let r = heads / kv_heads;
    let slots = match kind {
        StageKind::Query => 0..r,
        StageKind::Key => r..r + 1,
        StageKind::Value => r + 1..r + 2,
        _ => return None,
    };
    let row = |kv_head, slot| (kv_head * (r + 2) + slot) * head_dim;
    let ranges = (0..kv_heads).map(|h| row(h, slots.start)..row(h, slots.end)).collect();
    Some(Part { module: "wqkv", width: row(kv_heads, 0), ranges })
}
