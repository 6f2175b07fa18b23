//! Qwen3-MoE: Qwen3 with experts in some or all layers.

use serde_json::json;

use super::shared_keys::Defaults;
use super::{Family, Output, Storage, experts, qwen2, qwen3, windows};
use crate::config::Config;
use crate::container::Store;
use crate::json::{self, Object};
use crate::{Ffn, Moe, Names, Result, Router, Settings};

const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 6144,
    layers: 24,
    kv_heads: Some(4),
    ..qwen2::DEFAULTS
};

const ROUTER: Router = Router::softmax(128, 8, false);

pub static QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architecture: "Qwen3MoeForCausalLM",
    read,
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(write),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    // Unlike in Qwen3, the window is in every layer or in none.
    config.pass_over(&["max_window_layers"]);
    let mut settings = qwen3::decoder(config, store, &DEFAULTS)?.stack();
    let mut router = experts::router(config, settings.layers.len(), ROUTER)?;
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step")?.unwrap_or(1);
    let intermediate_size = config.size("moe_intermediate_size")?.unwrap_or(768);
    router.normalize = config.get("norm_topk_prob")?.unwrap_or(router.normalize);
    let moe = Moe::new(router, intermediate_size, settings.mlp().activation);
    settings.vary(
        |layer| !dense.contains(&layer) && (layer + 1) % step == 0,
        |layer| layer.ffn.body = Ffn::Experts(moe),
    );
    windows::read_uniform(config, &mut settings, Some(4096), false)?;
    Ok(settings)
}

fn write(s: &Settings, config: &mut Object) {
    windows::write(s, config);
    let Some(Moe { router, intermediate_size, .. }) = s.moe() else { return };
    let dense: Vec<_> = (0..s.layers.len()).filter(|&at| s.layers[at].moe().is_none()).collect();
    config.shift_remove("num_local_experts");
    json::state(
        config,
        json!({
            "attention_bias": s.attention().qkv_bias,
            "use_sliding_window": s.sliding_window().is_some(),
            "num_experts": router.experts,
            "num_experts_per_tok": router.top_k,
            "moe_intermediate_size": intermediate_size,
            "norm_topk_prob": router.normalize,
            "decoder_sparse_step": 1,
            "mlp_only_layers": dense,
        }),
    );
}
