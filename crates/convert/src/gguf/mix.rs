//! The type that llama-quantize gives each tensor when it has no importance matrix.

use bloomery_checkpoint::internal::gguf::Type;
use bloomery_checkpoint::internal::{KeyValues, Layer, Role, Settings, StageKind};

/// Mixtral has this many experts. Its attention is so small a share that it gets more bits.
const MIXTRAL_EXPERTS: usize = 8;
/// Llama's and Qwen2's 70B models have this many layers, and share each V among eight heads.
const LAYERS_OF_70B: usize = 80;

/// The type of the tensor that holds `roles`, in the mix whose usual type is `usual`. A block must
/// divide `inputs`, which is a multiple of 32.
pub fn kind(usual: Type, roles: &[&Role], inputs: usize, s: &Settings) -> Type {
    use StageKind::{
        AttentionOutput, DeltaQkv, Down, Head, InputsEmbedding, Key, Qkv, SharedDown, Value,
    };
    // llama.cpp goes by parts of a tensor's name.
    let counts_as = |role: &Role| match role.kind() {
        Qkv | DeltaQkv => Value,
        SharedDown => Down,
        InputsEmbedding if s.tied => Head,
        kind => kind,
    };
    let holds = |kind| roles.iter().any(|role| counts_as(role) == kind);
    // It counts the tensors for v, which some of Gemma 4's layers lack.
    let is_value = holds(Value);
    let counts = |layer: &&Layer| {
        !is_value || layer.attention().is_none_or(|own| own.key_values == KeyValues::Own)
    };
    let before = |layer: usize| s.layers[..layer].iter().filter(counts).count();
    let favoured = matches!(usual, Type::Q4_K | Type::Q5_K)
        && roles[0]
            .place
            .layer
            .is_some_and(|layer| is_favoured(before(layer), before(s.layers.len())));
    let mixtral = s.moe().is_some_and(|moe| moe.router.experts == MIXTRAL_EXPERTS);
    let is_70b = s.layers.len() == LAYERS_OF_70B && s.attention().kv_heads < s.attention().heads;
    let wanted = match usual {
        _ if holds(Head) && usual != Type::Q8_0 => Type::Q6_K,
        _ if mixtral && (holds(Key) || holds(Value)) => Type::Q8_0,
        _ if favoured && (holds(Value) || holds(Down)) => Type::Q6_K,
        Type::Q4_K if (is_70b && holds(Value)) || (mixtral && holds(AttentionOutput)) => Type::Q5_K,
        _ => usual,
    };
    match wanted {
        _ if inputs.is_multiple_of(wanted.block_len()) => wanted,
        Type::Q4_K => Type::Q5_0,
        Type::Q5_K => Type::Q5_1,
        _ => Type::Q8_0,
    }
}

/// The first and the last eighth of the layers, and every third between.
fn is_favoured(layer: usize, layers: usize) -> bool {
    layer.checked_sub(layers / 8).is_none_or(|past| past % 3 == 2) || layer >= 7 * layers / 8
}
