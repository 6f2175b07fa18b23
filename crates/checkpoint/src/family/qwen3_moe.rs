//! Qwen3-MoE: Qwen3 with experts in some or all layers.

use serde_json::json;

use super::{Family, Output, has_bias, qwen2, read_experts, windows};
use crate::architecture::settings::Defaults;
use crate::config::Config;
use crate::container::Store;
use crate::json::{self, Object};
use crate::{Moe, Result, Settings};

const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 6144,
    layers: 24,
    kv_heads: Some(4),
    ..qwen2::DEFAULTS
};

pub static QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architecture: "Qwen3MoeForCausalLM",
    read,
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(write),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    // Unlike in Qwen3, the window is in every layer or in none.
    config.pass_over(&["max_window_layers"]);
    let settings = Settings::read(config, &DEFAULTS)?;
    let (experts, top_k) = read_experts(config, settings.layers, (128, 8))?;
    let listed: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step")?.unwrap_or(1);
    let moe = Moe {
        experts,
        top_k,
        intermediate_size: config.size("moe_intermediate_size")?.unwrap_or(768),
        normalize: config.get("norm_topk_prob")?.unwrap_or(false),
        dense_layers: (0..settings.layers)
            .filter(|layer| listed.contains(layer) || (layer + 1) % step != 0)
            .collect(),
    };
    let bias = has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?;
    let windows = windows::read(config, settings.layers, Some(4096), false, |_| true)?;
    Ok(Settings {
        qk_norm: true,
        qkv_bias: bias,
        o_bias: bias,
        moe: Some(moe),
        windows,
        ..settings
    })
}

fn write(s: &Settings, config: &mut Object) {
    windows::write(s, config);
    let Some(moe) = &s.moe else { return };
    config.shift_remove("num_local_experts");
    json::state(
        config,
        json!({
            "attention_bias": s.qkv_bias,
            "use_sliding_window": s.sliding_window().is_some(),
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": moe.intermediate_size,
            "norm_topk_prob": moe.normalize,
            "decoder_sparse_step": 1,
            "mlp_only_layers": moe.dense_layers,
        }),
    );
}
