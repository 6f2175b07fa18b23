//! Qwen3: Qwen2 with a norm on each head of q and k, and biases only on request.

use super::{Family, Output, has_bias, qwen2};
use crate::Settings;
use crate::architecture::settings::Defaults;

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub static QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    read: |config, store| {
        let bias = has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?;
        Ok(Settings {
            qk_norm: true,
            qkv_bias: bias,
            o_bias: bias,
            ..qwen2::read(config, &DEFAULTS)?
        })
    },
    renames: &[],
    fused: |_, _| None,
    output: Output::Native(|s, config| {
        qwen2::write(s, config);
        config.insert("attention_bias".into(), s.qkv_bias.into());
    }),
};
