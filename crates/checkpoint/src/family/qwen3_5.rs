//! Qwen3.5: Qwen3-Next's layers, with a module for each projection of the delta net. On text alone,
//! its multimodal rope is the usual one.

use super::shared_keys::{self, Defaults};
use super::{Family, Output, Storage, carried, qwen3_next};
use crate::config::Config;
use crate::container::Store;
use crate::{Ffn, Result, Router, Settings};

const DENSE: Defaults = Defaults {
    vocab_size: 248_320,
    hidden_size: 4096,
    intermediate_size: 12_288,
    layers: 32,
    kv_heads: Some(4),
    rope_keys: &["mrope_section", "mrope_interleaved"],
    ..qwen3_next::DEFAULTS
};

const SPARSE: Defaults = Defaults { hidden_size: 2048, layers: 40, kv_heads: Some(2), ..DENSE };

const STORAGE: Storage = Storage { carried: carried::mtp, carries_towers: true, ..Storage::PLAIN };

pub static QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    architecture: "Qwen3_5ForCausalLM",
    read: |config, store| hybrid(config, store, &DENSE),
    names: &qwen3_next::NAMES,
    storage: STORAGE,
    output: Output::Native(shared_keys::keep),
};

pub static QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    architecture: "Qwen3_5MoeForCausalLM",
    read: |config, store| {
        let mut settings = hybrid(config, store, &SPARSE)?;
        let moe = qwen3_next::moe(config, &settings, Router::softmax(256, 8, true))?;
        settings.vary(|_| true, |layer| layer.ffn.body = Ffn::Experts(moe));
        Ok(settings)
    },
    names: &qwen3_next::NAMES,
    storage: STORAGE,
    output: Output::Native(shared_keys::keep),
};

fn hybrid(config: &Config, store: &Store, defaults: &Defaults) -> Result<Settings> {
    // The published configs have an empty list.
    if config.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|dense| !dense.is_empty()) {
        return Err(
            config.unsupported("mlp_only_layers", "all layers of this family have the same MLP")
        );
    }
    qwen3_next::hybrid(config, store, defaults)
}
