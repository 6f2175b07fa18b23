//! The keys of Gemma 4, whose sizes differ by layer.

use serde_json::{Value, json};

use super::windows::{self, LOCAL_THETA, PATTERN, WINDOW};
use super::{FINAL_CAP, INNER, KV_HEADS, Shared, each_layer, experts, number, rope, soft_cap};
use crate::config::Config;
use crate::json::{self, Object};
use crate::{KeyValues, Layer, Result, Rope, RopeScaling, Settings};

const LOCAL_HEAD_DIM: [&str; 3] =
    ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"];
const SHARED_LAYERS: &str = "attention.shared_kv_layers";
const INPUT_WIDTH: &str = "embedding_length_per_layer_input";
/// ggml turns every pair, so one that must stay still has its frequency divided by this.
const STILL: f32 = 1e30;

pub(super) fn read(keys: &Config, shared: &Shared, config: &mut Object) -> Result<()> {
    let sliding: Vec<bool> = keys.required(PATTERN)?;
    if sliding.len() != shared.layers || sliding.last() == Some(&true) {
        return Err(
            keys.unsupported(PATTERN, "it must list each layer, and the last has no window")
        );
    }
    let head_dim = keys.required_size(LOCAL_HEAD_DIM[0])?;
    for (key, default) in [(LOCAL_HEAD_DIM[1], head_dim), (LOCAL_HEAD_DIM[2], shared.head_dim)] {
        if keys.size(key)?.unwrap_or(default) != head_dim {
            return Err(keys.unsupported(key, format!("it must be {head_dim}, as for the keys")));
        }
    }
    let shared_layers: usize = keys.get(SHARED_LAYERS)?.unwrap_or(0);
    let widths = keys.require(INNER, each_layer(keys, INNER, shared.layers)?)?;
    let first_of = |slides| sliding.iter().position(|&own| own == slides).unwrap_or(0);
    let kv_heads = each_layer(keys, KV_HEADS, shared.layers)?;
    let [local, global] = [true, false]
        .map(|slides| kv_heads.as_ref().map_or(shared.heads, |all| all[first_of(slides)]));
    let has = |layer, name| shared.evidence.names.has(layer, name);
    let one_projection =
        !has(first_of(false), "attn_v.weight") && !has(first_of(false), "attn_qkv.weight");
    let own = json!({
        "head_dim": head_dim,
        "num_key_value_heads": local,
        "attention_k_eq_v": one_projection,
        "sliding_window": keys.required_size(WINDOW)?,
        "layer_types": windows::layer_types(&sliding),
        "num_kv_shared_layers": shared_layers,
        "use_double_wide_mlp": widths.last() != widths.first(),
        "hidden_size_per_layer_input": keys.required::<usize>(INPUT_WIDTH)?,
        "vocab_size_per_layer_input": shared.evidence.vocab_size,
        "final_logit_softcapping": soft_cap(keys, FINAL_CAP, 30.0)?,
        "rope_parameters": ropes(keys, shared)?,
    });
    config.retain(|key, _| !key.starts_with("rope_"));
    json::state(config, own);
    // The published keys give the full layers their own KV heads only with one projection.
    let sizes = if one_projection || local == global {
        let heads = one_projection.then_some(global);
        json!({"global_head_dim": shared.head_dim, "num_global_key_value_heads": heads})
    } else {
        let sizes = json!({"head_dim": shared.head_dim, "num_key_value_heads": global});
        let full = (0..shared.layers).filter(|&layer| !sliding[layer]);
        json!({"per_layer_config": full.map(|layer| (layer.to_string(), sizes.clone())).collect::<Object>()})
    };
    json::state(config, sizes);

    keys.pass_over(&[experts::COUNT, experts::TOP_K, experts::WIDTH]);
    if has(0, "ffn_gate_inp.weight") {
        let [count, top_k, width] = experts::sizes(keys)?;
        let own = json!({"enable_moe_block": true, "num_experts": count, "top_k_experts": top_k, "moe_intermediate_size": width});
        json::state(config, own);
    }
    Ok(())
}

fn ropes(keys: &Config, shared: &Shared) -> Result<Value> {
    let factor = match shared.rope {
        Rope { scaling: RopeScaling::None, rotary_share: 1.0, .. } => 1.0,
        Rope { scaling: RopeScaling::Linear { factor }, rotary_share: 1.0, .. } => factor,
        _ => return Err(keys.unsupported(rope::KIND, "Gemma 4 has linear rope, on whole heads")),
    };
    let list = shared.evidence.rope.get(rope::FREQS).map_or(&[][..], Vec::as_slice);
    let (turning, pairs) = (list.iter().take_while(|&&x| x == 1.0).count(), shared.head_dim / 2);
    if turning == 0 || list.len() != pairs || list[turning..].iter().any(|&x| x != STILL) {
        let hint = format!("`{}` must hold {pairs} factors: 1, and then {STILL:e}", rope::FREQS);
        return Err(keys.unsupported(rope::ROTATED, hint));
    }
    let mut share = turning as f64 / pairs as f64;
    if (share * pairs as f64) < turning as f64 {
        share = share.next_up();
    }
    let mut full = json!({"rope_type": "proportional", "rope_theta": shared.rope.theta, "partial_rotary_factor": share});
    if factor != 1.0 {
        full["factor"] = json!(factor);
    }
    let local = keys.positive(LOCAL_THETA)?.unwrap_or(10_000.0);
    Ok(
        json!({"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": local}}),
    )
}

/// The tensor that says which pairs turn in the layers with no window.
pub fn factors(rope: &Rope, head_dim: usize) -> Vec<f32> {
    let frequencies = rope.frequencies(head_dim, 1).into_iter();
    frequencies.map(|frequency| if frequency == 0.0 { STILL } else { 1.0 }).collect()
}

fn source_of(layer: &Layer) -> Option<usize> {
    match layer.attention()?.key_values {
        KeyValues::OfLayer(source) => Some(source),
        KeyValues::Own | KeyValues::OneProjection => None,
    }
}

/// llama.cpp takes the shared caches from the last two layers that have their own.
pub fn obstacle(s: &Settings) -> Option<&'static str> {
    let own = s.layers.iter().take_while(|layer| source_of(layer).is_none()).count();
    let mut shared = s.layers.iter().zip(s.windows()).skip(own);
    let fits = |(layer, window): (_, Option<_>)| {
        source_of(layer) == Some(own - 1 - usize::from(window.is_some()))
    };
    match s.rope().map(|rope| &rope.scaling) {
        _ if own < 2 => Some("fewer than two layers that have a cache"),
        _ if !shared.all(fits) => {
            Some("other shared caches than a sliding and then a full layer's")
        }
        Some(RopeScaling::Yarn { .. }) => Some("YaRN"),
        _ => None,
    }
}

pub fn write(s: &Settings, keys: &mut Object) {
    let local = s.sliding_attention().unwrap_or(s.attention());
    let each = |size: fn(&Layer) -> Option<usize>| {
        let all: Vec<_> = s.layers.iter().filter_map(size).collect();
        if all.iter().all(|&own| own == all[0]) { json!(all[0]) } else { json!(all) }
    };
    let own = json!({
        INNER: each(|layer| Some(layer.mlp()?.intermediate_size)),
        KV_HEADS: each(|layer| Some(layer.attention()?.kv_heads)),
        WINDOW: local.window.unwrap_or(s.max_position_embeddings),
        PATTERN: s.windows().iter().map(Option::is_some).collect::<Value>(),
        SHARED_LAYERS: s.layers.iter().filter_map(source_of).count(),
        INPUT_WIDTH: s.layer_inputs.map_or(0, |inputs| inputs.width),
        FINAL_CAP: number(s.logits.soft_cap.unwrap_or(0.0).into()),
    });
    json::state(keys, own);
    keys.extend(LOCAL_HEAD_DIM.map(|key| (key.into(), json!(local.head_dim))));
    keys.extend(local.rope.as_ref().map(|rope| (LOCAL_THETA.into(), number(rope.theta))));
    if let Some(Rope { scaling: RopeScaling::Proportional { factor, .. }, .. }) = s.rope() {
        keys.insert(rope::FACTOR.into(), number(*factor));
    }
}
