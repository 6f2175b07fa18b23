//! Granite: Llama with multipliers on the embedding, the scores, each block's output and the logits.

use super::{Family, Output, Storage, llama, shared_keys};
use crate::Names;

pub static GRANITE: Family = Family {
    model_type: "granite",
    architecture: "GraniteForCausalLM",
    read: |config, store| {
        let factor = |key| config.positive(key).map(|factor| factor.unwrap_or(1.0));
        let (scores, residual) = (factor("attention_multiplier")?, factor("residual_multiplier")?);
        let mut settings = (llama::LLAMA.read)(config, store)?;
        settings.embedding.multiplier = factor("embedding_multiplier")? as f32;
        settings.logits.divisor = factor("logits_scaling")? as f32;
        for layer in &mut settings.layers {
            (layer.mixer.multiplier, layer.ffn.multiplier) = (residual as f32, residual as f32);
            if let Some(attention) = layer.attention_mut() {
                attention.query_pre_attn_scalar = scores.powi(-2);
            }
        }
        Ok(settings)
    },
    names: &Names::LLAMA,
    storage: Storage::PLAIN,
    output: Output::Native(shared_keys::keep),
};
