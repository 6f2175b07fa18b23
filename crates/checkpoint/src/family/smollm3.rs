//! SmolLM3: Llama with no rope in some layers.

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, has_bias, llama, windows};
use crate::config::Config;
use crate::container::Store;
use crate::{Names, Result, Settings};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 128_256,
    hidden_size: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    max_position_embeddings: 32_768,
    rope_theta: 2e6,
    tied: true,
    ..llama::DEFAULTS
};

pub static SMOLLM3: Family = Family {
    model_type: "smollm3",
    architecture: "SmolLM3ForCausalLM",
    read,
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(shared_keys::keep),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    config.pass_over(&["max_window_layers"]);
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    decoder.attention.set_bias(has_bias(config, "attention_bias", store, "self_attn.q_proj.bias")?);
    decoder.mlp.bias = has_bias(config, "mlp_bias", store, "up_proj.bias")?;
    let (layers, interval) = (decoder.layers, config.size("no_rope_layer_interval")?.unwrap_or(4));
    // Despite its name, this list has a 1 for each layer with rope.
    let by_interval = || (1..=layers).map(|count| count % interval).collect();
    let has_rope: Vec<usize> = config.get("no_rope_layers")?.unwrap_or_else(by_interval);
    if has_rope.len() < layers {
        let problem = format!("lists {} layers, expected {layers}", has_rope.len());
        return Err(config.error("no_rope_layers", problem));
    }
    let mut settings = decoder.stack();
    settings.vary(
        |layer| has_rope[layer] == 0,
        |layer| layer.attention_mut().into_iter().for_each(|own| own.rope = None),
    );
    windows::read(config, &mut settings, None, false, |layer| has_rope[layer] == 0)?;
    Ok(settings)
}
