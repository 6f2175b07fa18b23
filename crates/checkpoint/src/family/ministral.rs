//! Ministral: Mistral with a window in some layers. Ministral 3 sharpens its attention past the
//! trained length instead.

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, mistral, windows};
use crate::config::{Config, rope_keys};
use crate::container::Store;
use crate::{Names, Result, Rope, RopeScaling, Settings, Temperature};

pub static MINISTRAL: Family = Family {
    model_type: "ministral",
    architecture: "MinistralForCausalLM",
    read: mistral::MISTRAL.read,
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(shared_keys::keep),
};

pub static MINISTRAL3: Family = Family {
    model_type: "ministral3",
    architecture: "Ministral3ForCausalLM",
    read,
    names: &Names::LLAMA,
    storage: Storage { carries_towers: true, ..Storage::PLAIN },
    output: Output::Native(shared_keys::keep),
};

const BETA: &str = "llama_4_scaling_beta";

const DEFAULTS: Defaults = Defaults {
    vocab_size: 131_072,
    layers: 34,
    head_dim: Some(128),
    max_position_embeddings: 262_144,
    rms_norm_eps: 1e-5,
    rope_keys: &[BETA, "max_position_embeddings", "original_max_position_embeddings"],
    ..mistral::DEFAULTS
};

fn read(config: &Config, _: &Store) -> Result<Settings> {
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    let temperature = match rope_keys::block(config)? {
        Some(block) => Temperature {
            beta: block.required(BETA)?,
            trained: block.required_size("original_max_position_embeddings")?,
        },
        None => {
            let trained = 16_384;
            let yarn = RopeScaling::Yarn {
                factor: 16.0,
                beta_fast: 32.0,
                beta_slow: 1.0,
                truncate: true,
                trained,
            };
            decoder.attention.rope = Some(Rope::new(1e6, yarn));
            Temperature { beta: 0.1, trained }
        }
    };
    decoder.attention.temperature = Some(temperature).filter(|own| own.beta != 0.0);
    let mut settings = decoder.stack();
    windows::read_uniform(config, &mut settings, None, true)?;
    Ok(settings)
}
