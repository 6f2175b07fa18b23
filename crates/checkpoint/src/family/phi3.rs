//! Phi3: Llama with q, k and v in one tensor and gate and up in another, LongRoPE, and rope on part
//! of each head. Llama's loaders know neither of those, so it is written as itself.

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Part, Storage, llama, windows};
use crate::Names;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-5,
    partial_rotary: Some(1.0),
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
        let mut settings = Decoder::read(config, &DEFAULTS)?.stack();
        windows::read_uniform(config, &mut settings, None, true)?;
        Ok(settings)
    },
    names: &Names::LLAMA,
    storage: Storage {
        fused: |kind, layer| {
            Part::of_qkv("qkv_proj", kind, layer)
                .or_else(|| Part::of_gate_up("gate_up_proj", kind, layer))
        },
        ..Storage::PLAIN
    },
    output: Output::Native(windows::write),
};
