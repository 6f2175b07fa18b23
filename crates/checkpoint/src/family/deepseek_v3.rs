//! DeepSeek-V3: latent attention, and after a few dense layers, experts that are chosen in groups.

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, carried, experts, llama, windows};
use crate::config::{Config, rope_keys};
use crate::container::Store;
use crate::{Latent, Mixer, Names, Norm, NormKind, Result, Settings, StageKind};

/// transformers gives the latents' norms this epsilon, whatever `rms_norm_eps` is.
const LATENT_EPS: f64 = 1e-6;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 129_280,
    hidden_size: 7168,
    intermediate_size: 18_432,
    layers: 61,
    heads: 128,
    max_position_embeddings: 4096,
    ..llama::DEFAULTS
};

/// `k_cache` and `v_cache` hold the latent and the key's rotated part, as in transformers.
pub const NAMES: Names = Names {
    own: &[
        (StageKind::KeyCache, "self_attn.key_states.cache"),
        (StageKind::ValueCache, "self_attn.value_states.cache"),
    ],
    ..Names::LLAMA
};

pub const STORAGE: Storage = Storage { carried: carried::after_last_layer, ..Storage::PLAIN };

pub static DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    architecture: "DeepseekV3ForCausalLM",
    read,
    names: &NAMES,
    storage: STORAGE,
    output: Output::Native(shared_keys::keep),
};

/// The same model under another `model_type`, which transformers knows only by its remote code.
pub static KIMI_K2: Family = Family {
    model_type: "kimi_k2",
    architecture: DEEPSEEK_V3.architecture,
    read,
    names: &NAMES,
    storage: STORAGE,
    output: Output::As(&DEEPSEEK_V3, &[]),
};

fn read(config: &Config, _: &Store) -> Result<Settings> {
    let mut settings = latent(config, &DEFAULTS, [1536, 128, 128])?;
    let dense: usize = config.get("first_k_dense_replace")?.unwrap_or(3);
    let router = experts::sigmoid(256, 8, [8, 4], 2.5);
    experts::grouped(config, &mut settings, router, 2048, |layer| layer >= dense)?;
    Ok(settings)
}

/// Layers of latent attention, each with an MLP. The last argument has the family's `q_lora_rank`,
/// `qk_nope_head_dim` and `v_head_dim`.
pub fn latent(
    config: &Config,
    defaults: &Defaults,
    [q_rank, still, value_dim]: [usize; 3],
) -> Result<Settings> {
    config.pass_over(&["qk_head_dim"]);
    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let turned = size("qk_rope_head_dim", 64)?;
    let decoder = Decoder::read(config, &Defaults { head_dim: Some(turned), ..*defaults })?;
    let mut attention = decoder.attention.clone();
    if attention.head_dim != turned {
        return Err(
            config.error("head_dim", format!("is not `qk_rope_head_dim`, which is {turned}"))
        );
    }
    if attention.kv_heads != attention.heads {
        return Err(config
            .error("num_key_value_heads", "must be `num_attention_heads` in latent attention"));
    }
    attention.set_bias(config.get("attention_bias")?.unwrap_or(false));
    let qk_nope_head_dim = size("qk_nope_head_dim", still)?;
    attention.query_pre_attn_scalar = (qk_nope_head_dim + turned) as f64 / mscale(config)?.powi(4);
    let latent = Latent {
        attention,
        q_lora_rank: Some(size("q_lora_rank", q_rank)?).filter(|_| !config.is_null("q_lora_rank")),
        kv_lora_rank: size("kv_lora_rank", 512)?,
        qk_nope_head_dim,
        v_head_dim: size("v_head_dim", value_dim)?,
        interleaved: config.get("rope_interleave")?.unwrap_or(!config.is_null("rope_interleave")),
        norm: Norm { kind: NormKind::Rms, eps: LATENT_EPS },
    };
    let mut settings = decoder.stack();
    settings.layers.iter_mut().for_each(|layer| layer.mixer.body = Mixer::Latent(latent.clone()));
    windows::refuse(config, &settings).map(|()| settings)
}

/// With `mscale_all_dim`, YaRN multiplies the whole of q and of k by this.
fn mscale(config: &Config) -> Result<f64> {
    let Some(block) = rope_keys::block(config)? else { return Ok(1.0) };
    let Some(weight) = block.get::<f64>("mscale_all_dim")?.filter(|&weight| weight != 0.0) else {
        return Ok(1.0);
    };
    block.positive("mscale_all_dim")?;
    Ok(rope_keys::yarn_amplitude(block.require("factor", block.positive("factor")?)?, weight))
}
