//! Phi3: Llama with q, k and v in one tensor and gate and up in another, LongRoPE, and rope on part
//! of each head. Llama's loaders know neither of those, so it is written as itself.

use super::{Family, Output, llama, stacked, windows};
use crate::Settings;
use crate::architecture::settings::Defaults;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-5,
    partial_rotary: true,
    ..llama::DEFAULTS
};

pub static PHI3: Family = Family {
    model_type: "phi3",
    architecture: "Phi3ForCausalLM",
    read: |config, _| {
        // Phi3 has no biases, whatever these say; the ledger would find any.
        config.pass_over(&[
            "original_max_position_embeddings",
            "attention_bias",
            "mlp_bias",
            "lm_head_bias",
        ]);
        let settings = Settings::read(config, &DEFAULTS)?;
        Ok(Settings {
            windows: windows::read(config, settings.layers, None, true, |_| true)?,
            ..settings
        })
    },
    renames: &[],
    fused: stacked,
    output: Output::Native(windows::write),
};
