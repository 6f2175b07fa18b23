//! Qwen3: Qwen2 with a norm on each head of q and k, and biases only on request.

use super::shared_keys::{Decoder, Defaults};
use super::{Family, Output, Storage, has_bias, qwen2};
use crate::config::Config;
use crate::container::Store;
use crate::{Names, QkNorm, Result};

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub static QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    read: |config, store| qwen2::with_windows(config, decoder(config, store, &DEFAULTS)?),
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(|s, config| {
        qwen2::write(s, config);
        config.insert("attention_bias".into(), s.attention().qkv_bias.into());
    }),
};

pub fn decoder(config: &Config, store: &Store, defaults: &Defaults) -> Result<Decoder> {
    let bias = has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?;
    let mut decoder = Decoder::read(config, defaults)?;
    decoder.attention.set_bias(bias);
    decoder.attention.qk_norm = Some(QkNorm::EachHead(decoder.norm));
    Ok(decoder)
}
