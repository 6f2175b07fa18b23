//! The type that llama-quantize gives each tensor when it has no importance matrix.

use bloomery_checkpoint::internal::gguf::Type;
use bloomery_checkpoint::internal::{Role, Settings, StageKind};

/// Mixtral has this many experts. Its attention is so small a share that it gets more bits.
const MIXTRAL_EXPERTS: usize = 8;
/// Llama's and Qwen2's 70B models have this many layers, and share each V among eight heads.
const LAYERS_OF_70B: usize = 80;

/// The type of the tensor that holds `roles`, in the mix whose usual type is `usual`. Its rows must
/// be whole blocks of 32.
pub fn kind(usual: Type, roles: &[&Role], s: &Settings) -> Type {
    use StageKind::{AttentionOutput, Down, Head, Key, Qkv, Value};
    // llama.cpp counts a tensor of q, k and v as v.
    let counts_as = |role: &Role| if role.kind() == Qkv { Value } else { role.kind() };
    let holds = |kind| roles.iter().any(|role| counts_as(role) == kind);
    let favoured = matches!(usual, Type::Q4_K | Type::Q5_K)
        && roles[0].place.layer.is_some_and(|layer| is_favoured(layer, s.layers.len()));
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
        _ if roles[0].shape[1].is_multiple_of(wanted.block_len()) => wanted,
        Type::Q4_K => Type::Q5_0,
        Type::Q5_K => Type::Q5_1,
        _ => Type::Q8_0,
    }
}

/// The first and the last eighth of the layers, and every third between.
fn is_favoured(layer: usize, layers: usize) -> bool {
    layer.checked_sub(layers / 8).is_none_or(|past| past % 3 == 2) || layer >= 7 * layers / 8
}
