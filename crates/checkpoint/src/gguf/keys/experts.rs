//! The keys of mixtures of experts.

use serde_json::{Value, json};

use super::{Shared, factor, number, uniform};
use crate::config::Config;
use crate::gguf::architecture::Architecture::{self, *};
use crate::json::{self, Object};
use crate::{Result, Settings};

pub const COUNT: &str = "expert_count";
pub const TOP_K: &str = "expert_used_count";
pub const WIDTH: &str = "expert_feed_forward_length";
pub const SHARED_WIDTH: &str = "expert_shared_feed_forward_length";
const SHARED_COUNT: &str = "expert_shared_count";
const GROUPS: &str = "expert_group_count";
const TOP_GROUPS: &str = "expert_group_used_count";
const SCALE: &str = "expert_weights_scale";
const NORMALIZE: &str = "expert_weights_norm";
const SCORING: &str = "expert_gating_func";
const SIGMOID: usize = 2;
const DENSE_LAYERS: &str = "leading_dense_block_count";

/// The number of experts, how many a token takes, and their width.
pub fn sizes(keys: &Config) -> Result<[usize; 3]> {
    let size = |key| keys.require(key, uniform(keys, key)?);
    Ok([size(COUNT)?, size(TOP_K)?, size(WIDTH)?])
}

/// The experts of Qwen3-MoE and its successors.
pub fn read_qwen(keys: &Config, shared: &Shared) -> Result<Value> {
    let top_k = keys.required_size(TOP_K)?;
    let width = uniform(keys, WIDTH)?.or(shared.inner.map(|inner| inner / top_k));
    Ok(json!({
        "num_experts": keys.get::<usize>(COUNT)?.unwrap_or(0),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.require(WIDTH, width)?,
        "norm_topk_prob": true,
    }))
}

/// The experts of DeepSeek-V3 and GLM-4.5.
pub fn read_grouped(keys: &Config, shared: &Shared) -> Result<Value> {
    // The first files of GLM-4.7-Flash do not state it, and llama.cpp knows them by their sizes.
    let is_flash = matches!((shared.layers, shared.evidence.vocab_size), (47 | 48, 154_880));
    let assumed = (shared.architecture == Glm4Moe || is_flash).then_some(SIGMOID);
    if keys.get(SCORING)?.filter(|&scoring| scoring != 0).or(assumed) != Some(SIGMOID) {
        let hint = "only sigmoid scores are implemented, and DeepSeek-V2's softmax is not";
        return Err(keys.unsupported(SCORING, hint));
    }
    let [experts, top_k, width] = sizes(keys)?;
    let groups = keys.get::<usize>(GROUPS)?.unwrap_or(1).max(1);
    let top_groups = keys.get::<usize>(TOP_GROUPS)?.filter(|_| groups > 1).unwrap_or(1);
    Ok(json!({
        "n_routed_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "n_shared_experts": keys.required_size(SHARED_COUNT)?,
        "n_group": groups,
        "topk_group": top_groups,
        "routed_scaling_factor": factor(keys, SCALE)?.unwrap_or(1.0),
        "norm_topk_prob": keys.get(NORMALIZE)?.unwrap_or(false),
        "first_k_dense_replace": keys.get::<usize>(DENSE_LAYERS)?.unwrap_or(0),
        // Engines other than transformers need these two.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }))
}

pub fn write(architecture: Architecture, s: &Settings, keys: &mut Object) {
    let Some(moe) = s.moe() else { return };
    let (router, width) = (moe.router, moe.intermediate_size);
    json::state(keys, json!({COUNT: router.experts, TOP_K: router.top_k}));
    if architecture != Llama {
        keys.insert(WIDTH.into(), json!(width));
    }
    let Some(shared) = moe.shared else { return };
    if !matches!(architecture, DeepSeek2 | Glm4Moe) {
        return json::state(keys, json!({SHARED_WIDTH: shared.intermediate_size}));
    }
    let own = json!({
        SHARED_COUNT: shared.intermediate_size / width,
        SCORING: SIGMOID,
        SCALE: number(router.scale.into()),
        NORMALIZE: router.normalize,
        DENSE_LAYERS: s.layers.iter().take_while(|layer| layer.moe().is_none()).count(),
    });
    json::state(keys, own);
    // llama.cpp aborts on groups that are all taken.
    if router.top_groups < router.groups {
        json::state(keys, json!({GROUPS: router.groups, TOP_GROUPS: router.top_groups}));
    }
}
