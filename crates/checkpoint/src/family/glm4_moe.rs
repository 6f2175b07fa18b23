//! GLM-4.5 and later: DeepSeek-V3's experts, after attention with rope on half of each head. The
//! lite models have its latent attention too.

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, deepseek_v3, experts, has_bias, llama, windows};
use crate::{Names, QkNorm};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_552,
    intermediate_size: 10_944,
    layers: 46,
    heads: 96,
    kv_heads: Some(8),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    partial_rotary: Some(0.5),
    ..llama::DEFAULTS
};

const LITE: Defaults = Defaults {
    vocab_size: 154_880,
    hidden_size: 2048,
    intermediate_size: 10_240,
    layers: 47,
    heads: 20,
    max_position_embeddings: 202_752,
    rms_norm_eps: 1e-5,
    ..llama::DEFAULTS
};

pub static GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    architecture: "Glm4MoeForCausalLM",
    read: |config, store| {
        // The class's own sizes give heads of 42, which half a rope cannot pair.
        let head_dim = config.raw("hidden_size").is_none().then_some(128);
        let mut decoder = Decoder::read(config, &Defaults { head_dim, ..DEFAULTS })?;
        decoder.attention.qkv_bias =
            has_bias(config, "attention_bias", store, "self_attn.q_proj.bias")?;
        let has_norm = config.get("use_qk_norm")?.unwrap_or(false);
        decoder.attention.qk_norm = has_norm.then_some(QkNorm::EachHead(decoder.norm));
        let mut settings = decoder.stack();
        let dense: usize = config.get("first_k_dense_replace")?.unwrap_or(1);
        let router = experts::sigmoid(128, 8, [1, 1], 1.0);
        experts::grouped(config, &mut settings, router, 1408, |layer| layer >= dense)?;
        windows::refuse(config, &settings).map(|()| settings)
    },
    names: &Names::LLAMA,
    storage: deepseek_v3::STORAGE,
    output: Output::Native(shared_keys::keep),
};

pub static GLM4_MOE_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    architecture: "Glm4MoeLiteForCausalLM",
    read: |config, _| {
        let mut settings = deepseek_v3::latent(config, &LITE, [768, 192, 256])?;
        let layers = settings.layers.len();
        let stated =
            shared_keys::layer_types(config, "mlp_layer_types", layers, ["sparse", "dense"])?;
        let sparse = stated.unwrap_or_else(|| (0..layers).map(|layer| layer > 0).collect());
        // The published config has this key, which other engines read and transformers does not.
        if let Some(dense) = config.get::<usize>("first_k_dense_replace")?
            && (0..layers).any(|layer| sparse[layer] != (layer >= dense))
        {
            let hint =
                "transformers takes the dense layers from `mlp_layer_types`; make the two agree";
            return Err(config.unsupported("first_k_dense_replace", hint));
        }
        let router = experts::sigmoid(64, 4, [1, 1], 1.8);
        experts::grouped(config, &mut settings, router, 1536, |layer| sparse[layer])?;
        Ok(settings)
    },
    names: &deepseek_v3::NAMES,
    storage: deepseek_v3::STORAGE,
    output: Output::Native(shared_keys::keep),
};
