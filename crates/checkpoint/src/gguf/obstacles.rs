//! The models that llama.cpp could not load, or would run as another model altogether.

use super::architecture::Architecture::{self, *};
use super::keys::{SMOLLM3_INTERVAL, gemma4};
use crate::{Mixer, RopeScaling, Settings};

/// What a model has that `architecture` cannot.
pub fn find(architecture: Architecture, s: &Settings) -> Option<&'static str> {
    let attention = s.attention();
    let square = attention.heads * attention.head_dim == s.hidden_size;
    let sparse = s.layers.iter().map(|layer| layer.moe().is_some());
    let mixers = || s.layers.iter().map(|layer| &layer.mixer.body);
    match architecture {
        Llama | Gpt2 | Granite => None,
        GptOss => (!attention.o_bias).then_some("no bias on `o_proj`"),
        _ if attention.o_bias => Some("a bias on `o_proj`"),
        _ if s.mlp().bias => Some("biases in its MLP"),
        Gemma2 if !s.tied => Some("a head that is not its embedding"),
        Gemma4 => gemma4::obstacle(s),
        Qwen2 | Phi3 | Olmo2 if !square => Some("heads that do not add up to `hidden_size`"),
        SmolLm3 => {
            let ropes = s.layers.iter().map(|layer| layer.attention().map(|own| &own.rope));
            let usual = (1..=s.layers.len()).map(|count| count % SMOLLM3_INTERVAL != 0);
            let is_usual = ropes.map(|rope| matches!(rope, Some(Some(_)))).eq(usual);
            (!is_usual).then_some("no rope in other layers than every fourth")
        }
        DeepSeek2 | Glm4Moe if !sparse.clone().is_sorted() => {
            Some("a dense layer after a sparse one")
        }
        DeepSeek2 | Glm4Moe => mixers().find_map(|mixer| latent(mixer, s)),
        _ if s.moe().is_some() && sparse.clone().any(|sparse| !sparse) => {
            Some("dense layers among the sparse")
        }
        Qwen3Next | Qwen35 | Qwen35Moe => mixers().find_map(|mixer| match mixer {
            Mixer::DeltaNet(net) if net.key_dim != net.value_dim => {
                Some("keys and values of two lengths in its delta nets")
            }
            _ => None,
        }),
        _ => None,
    }
}

fn latent(mixer: &Mixer, s: &Settings) -> Option<&'static str> {
    let Mixer::Latent(latent) = mixer else { return None };
    // llama.cpp knows the models with no `q_lora_rank` by their sizes.
    let is_lite = matches!((s.layers.len(), s.vocab_size), (26 | 27, _) | (48, 128_256));
    match latent.attention.rope.as_ref().map(|rope| &rope.scaling) {
        _ if !latent.interleaved => Some("`rope_interleave: false`"),
        _ if is_lite && latent.q_lora_rank.is_some() => {
            Some("a `q_lora_rank` and the depth of a lite model")
        }
        Some(RopeScaling::None | RopeScaling::Yarn { .. }) => None,
        _ => Some("a rope that is scaled, and not by YaRN"),
    }
}
