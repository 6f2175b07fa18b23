//! Tensors that a checkpoint holds for other programs. They are not run, and a conversion keeps them.

use crate::container::Store;
use crate::{KeyValues, Names, Settings};

pub const TOWER: &str = "only the text decoder is run; a conversion keeps the towers";
pub const DRAFT: &str = "a draft layer serves only speculative decoding; a conversion keeps it";
const SHARED: &str =
    "this layer reads an earlier layer's cache; a conversion keeps its unused weights";

pub const RULES: [&str; 3] = [TOWER, DRAFT, SHARED];

/// The draft layers of the Qwen families, and the tower that some keep beside a decoder on its own.
pub fn mtp(name: &str, _: &Settings, _: &Store) -> Option<&'static str> {
    let tower = name.starts_with("model.visual.").then_some(TOWER);
    name.starts_with("mtp.").then_some(DRAFT).or(tower)
}

/// Draft layers that follow the last layer. Only they have an `enorm`, so a config that states too
/// few layers is still found out.
pub fn after_last_layer(name: &str, settings: &Settings, store: &Store) -> Option<&'static str> {
    let (layer, _) = in_layer(name).filter(|&(layer, _)| layer >= settings.layers.len())?;
    store.spec(&format!("{}.{layer}.enorm.weight", Names::LLAMA.layers)).map(|_| DRAFT)
}

/// What a layer that shares a cache would fill its own with.
pub fn unused_key_values(name: &str, settings: &Settings, _: &Store) -> Option<&'static str> {
    let (layer, rest) = in_layer(name)?;
    let is_shared =
        matches!(settings.layers.get(layer)?.attention()?.key_values, KeyValues::OfLayer(_));
    let modules = ["self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm."];
    (is_shared && modules.iter().any(|module| rest.starts_with(module))).then_some(SHARED)
}

fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) =
        name.strip_prefix(Names::LLAMA.layers)?.strip_prefix('.')?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}
