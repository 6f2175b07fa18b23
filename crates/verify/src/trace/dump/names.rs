//! Stage names, as far as they can be told without a model.

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::family::known_names::{self, InLayer};
use bloomery_checkpoint::internal::{Names, Place, Role, StageKind, Vision};

use super::onnx;

/// Whether some model has a stage that goes by `name`.
pub fn is_stage(name: &str) -> bool {
    known_names::order(name).is_some() || Vision::owns(name)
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
    let is_first = known_names::kind(module) == Some(StageKind::MixerNorm);
    match InLayer::of(module).filter(|_| !Vision::owns(module)) {
        Some(InLayer { stack, layer: layer @ 1.., stage }) if is_first || stage.is_empty() => {
            format!("{stack}.{}", layer - 1)
        }
        _ => format!("{module}.input"),
    }
}

/// The residual stream after this many layers.
pub fn boundary(layers: usize) -> String {
    layers.checked_sub(1).map_or(Role::EMBEDDING.into(), |last| in_layer(last, StageKind::Layer))
}

/// A layer's stage under Llama's name, which every family answers to.
pub fn in_layer(layer: usize, kind: StageKind) -> String {
    Names::LLAMA.of(Place::in_layer(layer, kind))
}

/// The same for a stage of the layer's attention, such as its `k_cache`.
pub fn attention(layer: usize, stage: &str) -> String {
    format!("{}.{stage}", Names::LLAMA.attention(layer))
}
