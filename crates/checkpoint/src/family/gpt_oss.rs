//! gpt-oss: attention with sinks and a window in every other layer, and biased experts with a
//! clamped SwiGLU.

use super::shared_keys::{self, Decoder, Defaults};
use super::{ExpertStorage, Family, Output, Storage, experts, llama, windows};
use crate::config::{Config, rope_keys};
use crate::container::Store;
use crate::{
    Activation, ClampedSwiglu, Ffn, Moe, Names, Result, RopeScaling, Router, Settings, StageKind,
};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 201_088,
    hidden_size: 2880,
    intermediate_size: 2880,
    layers: 36,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(64),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    rope_theta: 150_000.0,
    ..llama::DEFAULTS
};

pub static GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    architecture: "GptOssForCausalLM",
    read,
    names: &Names { own: &[(StageKind::Router, "mlp.router")], ..Names::LLAMA },
    storage: Storage { experts: ExpertStorage::Interleaved, ..Storage::PLAIN },
    output: Output::Native(shared_keys::keep),
};

fn read(config: &Config, _: &Store) -> Result<Settings> {
    // The published configs repeat two settings under the names of OpenAI's own code.
    config.pass_over(&["experts_per_token", "initial_context_length"]);
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    decoder.attention.set_bias(config.get("attention_bias")?.unwrap_or(true));
    decoder.attention.sinks = true;
    if let (None, Some(rope)) = (rope_keys::block(config)?, &mut decoder.attention.rope) {
        let factor = 32.0;
        rope.scaling = RopeScaling::Yarn {
            factor,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: false,
            trained: 4096,
        };
        rope.amplitude = rope_keys::yarn_amplitude(factor, 1.0);
    }
    let router = experts::router(config, decoder.layers, Router::softmax(128, 4, true))?;
    let clamped = ClampedSwiglu {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    };
    let moe = Moe::new(router, decoder.mlp.intermediate_size, Activation::Silu);
    let moe = Moe { clamped: Some(clamped), bias: true, ..moe };
    let mut settings = decoder.stack();
    settings.vary(|_| true, |layer| layer.ffn.body = Ffn::Experts(moe));
    windows::read(config, &mut settings, Some(128), true, |layer| layer % 2 == 0)?;
    Ok(settings)
}
