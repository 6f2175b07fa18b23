//! Mixtral: Mistral with experts, whose chosen weights always sum to 1.

use serde_json::json;

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Storage, experts, mistral, windows};
use crate::{Ffn, Mlp, Moe, Names, Router, json};

const DEFAULTS: Defaults = Defaults { rms_norm_eps: 1e-5, rope_theta: 1e6, ..mistral::DEFAULTS };

const ROUTER: Router = Router::softmax(8, 2, true);

pub static MIXTRAL: Family = Family {
    model_type: "mixtral",
    architecture: "MixtralForCausalLM",
    read: |config, _| {
        let mut settings = Decoder::read(config, &DEFAULTS)?.stack();
        let router = experts::router(config, settings.layers.len(), ROUTER)?;
        let Mlp { intermediate_size, activation, .. } = *settings.mlp();
        let moe = Moe::new(router, intermediate_size, activation);
        settings.vary(|_| true, |layer| layer.ffn.body = Ffn::Experts(moe));
        windows::read_uniform(config, &mut settings, None, true)?;
        Ok(settings)
    },
    names: &Names::LLAMA,
    storage: Storage {
        renames: &[
            ("mlp", "block_sparse_moe"),
            ("gate_proj", "w1"),
            ("up_proj", "w3"),
            ("down_proj", "w2"),
        ],
        ..Storage::PLAIN
    },
    output: Output::Native(|s, config| {
        windows::write(s, config);
        let Some(Moe { router, .. }) = s.moe() else { return };
        json::state(
            config,
            json!({"num_local_experts": router.experts, "num_experts_per_tok": router.top_k}),
        );
    }),
};
