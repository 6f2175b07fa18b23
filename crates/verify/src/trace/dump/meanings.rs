//! Corrects the names that mean another tensor in some models than they do in Llama.

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Logits, Mixer, Names, Place, StageKind};

use super::onnx;
use crate::Result;
use crate::trace::Trace;

pub fn bind(trace: &mut Trace, model: &Model) -> Result<()> {
    onnx::bind(trace, model)?;
    let (settings, mut renames) = (&model.settings, Vec::new());
    for (index, layer) in settings.layers.iter().enumerate() {
        let stored = |kind| trace.names.get(&Names::LLAMA.of(Place::in_layer(index, kind)));
        let mut rename = |stored: &String, kind| {
            renames.push((stored.clone(), settings.name_of(Place::in_layer(index, kind))));
        };
        match &layer.mixer.body {
            // SGLang's kernel comes before the gate.
            Mixer::Attention(attention) if attention.output_gate => {
                let kernel = stored(StageKind::Attention).filter(|name| name.ends_with(".attn"));
                kernel.into_iter().for_each(|name| rename(name, StageKind::Attention));
            }
            // Some engines cache whole heads in place of the latent.
            Mixer::Latent(latent) => {
                let heads = latent.attention.heads;
                let has_heads = |name: &str, size: usize| -> Result<bool> {
                    Ok(trace
                        .stored_tensor(name)?
                        .shape
                        .last()
                        .is_some_and(|last| [size, heads * size].contains(last)))
                };
                let head_dim = latent.qk_nope_head_dim + latent.attention.head_dim;
                if let Some((k, v)) = stored(StageKind::KeyCache).zip(stored(StageKind::ValueCache))
                    && trace.stored_tensor(k)?.shape.last() != Some(&latent.kv_lora_rank)
                    && has_heads(k, head_dim)?
                    && has_heads(v, latent.v_head_dim)?
                {
                    rename(k, StageKind::KeyCache);
                    rename(v, StageKind::ValueCache);
                }
            }
            Mixer::Attention(_) | Mixer::DeltaNet(_) => {}
        }
        // ONNX's second sum is the layer's output only if the layer ends there.
        let sum =
            stored(StageKind::Layer).filter(|name| layer.scalar && onnx::stage_of(name).is_some());
        sum.into_iter().for_each(|name| rename(name, StageKind::FfnResidual));
    }
    if !renames.is_empty() {
        trace.rename(renames)?;
    }
    if settings.logits != Logits::UNCHANGED || model.naming.family.falls_back_to_torch() {
        trace.check_final_logits(Some(settings.logits))?;
    }
    Ok(())
}
