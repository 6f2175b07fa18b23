//! Mixtral: Mistral with experts, whose chosen weights always sum to 1.

use serde_json::json;

use super::{Family, Output, mistral, read_experts, windows};
use crate::architecture::settings::Defaults;
use crate::{Moe, Settings, json};

const DEFAULTS: Defaults = Defaults { rms_norm_eps: 1e-5, rope_theta: 1e6, ..mistral::DEFAULTS };

pub static MIXTRAL: Family = Family {
    model_type: "mixtral",
    architecture: "MixtralForCausalLM",
    read: |config, _| {
        let settings = Settings::read(config, &DEFAULTS)?;
        let (experts, top_k) = read_experts(config, settings.layers, (8, 2))?;
        let intermediate_size = settings.intermediate_size;
        let moe = Some(Moe {
            experts,
            top_k,
            intermediate_size,
            normalize: true,
            dense_layers: Vec::new(),
        });
        Ok(Settings {
            moe,
            windows: windows::read(config, settings.layers, None, true, |_| true)?,
            ..settings
        })
    },
    renames: &[
        ("mlp", "block_sparse_moe"),
        ("gate_proj", "w1"),
        ("up_proj", "w3"),
        ("down_proj", "w2"),
    ],
    fused: |_, _| None,
    output: Output::Native(|s, config| {
        windows::write(s, config);
        let Some(moe) = &s.moe else { return };
        json::state(
            config,
            json!({"num_local_experts": moe.experts, "num_experts_per_tok": moe.top_k}),
        );
    }),
};
