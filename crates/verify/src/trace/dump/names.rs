//! Stage names, as far as they can be told without a model.

use std::sync::LazyLock;

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::{Role, Vision};
use regex::Regex;

use super::onnx;

static STAGE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)^(
        lm_head | model(\.(embed_tokens | inputs_embeds | norm | layers\.[0-9]+(\.(
            (input|post_attention|pre_feedforward|post_feedforward)_layernorm
            | self_attn(\.([qkvo]_proj | qkv_proj | wqkv | [qk]_(norm|rope) | [kv]_cache))?
            | mlp(\.(gate | (gate|up|gate_up|down)_proj))?
        ))?))?
    )(\.input)?$";
    Regex::new(pattern).expect("valid pattern")
});

/// Whether some model has a stage that goes by `name`.
pub fn is_stage(name: &str) -> bool {
    STAGE.is_match(name) || Vision::owns(name)
}

/// The stage of a tensor that its user or an ONNX graph has named.
pub fn stage_of(name: &str) -> Option<String> {
    match name {
        "logits" => Some(Role::HEAD.into()),
        _ => onnx::stage_of(name).or_else(|| Some(canonical_name(name))),
    }
}

/// The name of `module`'s input. A layer's input is named as the output of the layer before, so
/// that two traces can be compared without a model.
pub fn input_of(module: &str) -> String {
    let layer = module.strip_suffix(".input_layernorm").unwrap_or(module);
    match layer.strip_prefix("model.layers.").and_then(|layer| layer.parse::<usize>().ok()) {
        Some(layer @ 1..) => boundary(layer),
        _ => format!("{module}.input"),
    }
}

/// The residual stream after this many layers.
pub fn boundary(layers: usize) -> String {
    layers.checked_sub(1).map_or(Role::EMBEDDING.into(), |last| format!("model.layers.{last}"))
}

/// A stage of one layer's attention, such as its `k_cache`.
pub fn attention(layer: usize, stage: &str) -> String {
    format!("model.layers.{layer}.self_attn.{stage}")
}
