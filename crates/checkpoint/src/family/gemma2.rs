//! Gemma2: Gemma3's norms and scales, with one rope, and soft caps in place of norms on q and k.

use super::shared_keys::{self, Defaults, soft_cap};
use super::{Family, Output, Storage, gemma3, windows};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 256_000,
    max_position_embeddings: 8192,
    rope_theta: 10_000.0,
    ..gemma3::DEFAULTS
};

pub static GEMMA2: Family = Family {
    model_type: "gemma2",
    architecture: "Gemma2ForCausalLM",
    read: |config, store| {
        // The first configs repeat `sliding_window` under this name.
        config.pass_over(&["sliding_window_size"]);
        let mut decoder = gemma3::decoder(config, store, &DEFAULTS)?;
        decoder.attention.soft_cap = soft_cap(config, "attn_logit_softcapping", Some(50.0))?;
        let mut settings = gemma3::stack(decoder);
        let cap = soft_cap(config, "final_logit_softcapping", Some(30.0))?;
        settings.logits.soft_cap = cap.map(|cap| cap as f32);
        windows::read(config, &mut settings, Some(4096), true, |layer| layer % 2 == 0)?;
        Ok(settings)
    },
    names: &gemma3::NAMES,
    storage: Storage::PLAIN,
    output: Output::Native(shared_keys::keep),
};
