//! Olmo 3: norms after each block and not before it, a norm over all of q and of k, and rope that is
//! scaled only in the layers with no window.

use super::shared_keys::{self, Decoder, Defaults};
use super::{Family, Output, Storage, has_bias, llama, windows};
use crate::config::Config;
use crate::container::Store;
use crate::{Names, QkNorm, Result, Settings, StageKind};

const DEFAULTS: Defaults =
    Defaults { vocab_size: 50_304, rms_norm_eps: 1e-5, rope_theta: 5e5, ..llama::DEFAULTS };

const NAMES: Names = Names {
    own: &[
        (StageKind::MixerPostNorm, "post_attention_layernorm"),
        (StageKind::MixerResidual, "mlp.input"),
        (StageKind::FfnPostNorm, "post_feedforward_layernorm"),
    ],
    ..Names::LLAMA
};

pub static OLMO3: Family = Family {
    model_type: "olmo3",
    architecture: "Olmo3ForCausalLM",
    read,
    names: &NAMES,
    storage: Storage::PLAIN,
    output: Output::Native(shared_keys::keep),
};

fn read(config: &Config, store: &Store) -> Result<Settings> {
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    decoder.attention.set_bias(has_bias(config, "attention_bias", store, "self_attn.q_proj.bias")?);
    decoder.attention.qk_norm = Some(QkNorm::AllHeads(decoder.norm));
    let mut settings = decoder.stack();
    for layer in &mut settings.layers {
        layer.mixer.post_norm = layer.mixer.pre_norm.take();
        layer.ffn.post_norm = layer.ffn.pre_norm.take();
    }
    let slides = |layer| (layer + 1) % 4 != 0;
    let (window, sliding) =
        windows::place(config, settings.layers.len(), Some(4096), true, slides)?;
    let rope = windows::local_rope(config, &settings, DEFAULTS.rope_theta)?;
    if config.positive("rope_theta")?.is_some_and(|theta| theta != rope.theta) {
        let problem = format!(
            "is not the theta of the sliding layers, which is {} here, as in transformers 5. Other engines use it in every layer",
            rope.theta
        );
        config.warn("rope_theta", &problem);
    }
    let window = window.unwrap_or(settings.max_position_embeddings);
    windows::with_rope(&mut settings, &sliding, window, &rope);
    Ok(settings)
}
