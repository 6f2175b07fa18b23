//! Compares two models' settings, and says in words how they differ.
//!
//! Each block lists its settings after taking itself apart with no `..`, so a new setting does not
//! compile until it is compared.

use std::fmt::Display;

use super::{Layer, Rope, Settings};

pub(super) const SLIDING_ROPE: &str = "rope of sliding layers";
const NONE: &str = "none";

/// The settings that config files have come first in a report, in this order.
const ORDER: [&str; 18] = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "rope",
    SLIDING_ROPE,
    "max_position_embeddings",
    "sliding_window",
    "query_pre_attn_scalar",
    "q, k and v biases",
    "o_proj bias",
    "mlp_bias",
    "q and k norms",
];

/// Settings by name, each with its value in every layer that states it.
#[derive(Default)]
pub(crate) struct Listing {
    settings: Vec<(&'static str, Vec<Stated>)>,
    /// The layer that is being listed.
    layer: Option<usize>,
}

type Stated = (Option<usize>, String);

impl Listing {
    pub fn put(&mut self, name: &'static str, value: impl Display) {
        let stated = (self.layer, value.to_string());
        match self.settings.iter_mut().find(|known| known.0 == name) {
            Some((_, values)) => values.push(stated),
            None => self.settings.push((name, vec![stated])),
        }
    }

    pub fn put_option(&mut self, name: &'static str, value: Option<impl Display>) {
        self.put(name, value.map_or(NONE.into(), |value| value.to_string()));
    }

    fn of(settings: &Settings) -> Self {
        let Settings {
            vocab_size,
            hidden_size,
            max_position_embeddings,
            embedding,
            layer_inputs,
            layers,
            final_norm,
            logits,
            tied,
            vision,
            names: _,
            unused_layers,
        } = settings;
        let mut listing = Self::default();
        listing.put("vocab_size", vocab_size);
        listing.put("hidden_size", hidden_size);
        listing.put("num_hidden_layers", layers.len());
        listing.put("max_position_embeddings", max_position_embeddings);
        embedding.list(&mut listing);
        listing.put_option("hidden_size_per_layer_input", layer_inputs.map(|inputs| inputs.width));
        final_norm.list(&mut listing);
        logits.list(&mut listing);
        listing.add(layers);

        let mut unused = Self::default();
        unused.add(unused_layers);
        unused.settings.retain(|(name, _)| listing.values(name).is_none());
        listing.settings.extend(unused.settings);
        listing.put_option("vision", vision.as_ref().map(|vision| format!("{vision:?}")));
        listing.put("tie_word_embeddings", tied);
        listing
    }

    fn add(&mut self, layers: &[Layer]) {
        for (index, layer) in layers.iter().enumerate() {
            self.layer = Some(index);
            layer.list(self);
        }
        self.layer = None;
    }

    fn values(&self, name: &str) -> Option<&[Stated]> {
        self.settings.iter().find(|known| known.0 == name).map(|known| &known.1[..])
    }

    /// The layers that state that they have no `name`.
    fn layers_without(&self, name: &str) -> Vec<Option<usize>> {
        let stated = self.values(name).unwrap_or_default().iter();
        stated.filter(|own| own.1 == NONE).map(|own| own.0).collect()
    }

    /// The one value of `name`, or each with the layers that have it.
    fn text(&self, name: &str) -> String {
        let mut groups: Vec<(&str, Vec<usize>)> = Vec::new();
        for (layer, value) in self.values(name).unwrap_or_default() {
            match groups.iter_mut().find(|group| group.0 == value) {
                Some((_, layers)) => layers.extend(layer.filter(|own| layers.last() != Some(own))),
                None => groups.push((value, Vec::from_iter(*layer))),
            }
        }
        match &groups[..] {
            [] => NONE.into(),
            [(value, _)] => value.to_string(),
            _ => {
                let stated = groups.iter().filter(|group| group.0 != NONE);
                let each = stated.map(|(value, layers)| format!("{value} in layers {layers:?}"));
                each.collect::<Vec<_>>().join(", ")
            }
        }
    }
}

impl Settings {
    /// Each setting that differs, as its name, this value and the other.
    pub fn differences(&self, other: &Self) -> Vec<(&'static str, String, String)> {
        let [ours, theirs] = [self, other].map(Listing::of);
        let mut names = Vec::new();
        for &(name, _) in ours.settings.iter().chain(&theirs.settings) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        names
            .sort_by_key(|name| ORDER.iter().position(|known| known == name).unwrap_or(usize::MAX));

        // One rope can be spelled in several ways.
        let head_dim = self.attention().head_dim.min(other.attention().head_dim);
        let same_rope = |a: &Rope, b: &Rope| a.same_as(b, head_dim, usize::MAX);
        let differs = |(name, a, b): &(&str, String, String)| match *name {
            "rope" | SLIDING_ROPE if ours.layers_without(name) != theirs.layers_without(name) => {
                a != b
            }
            "rope" => self.rope().zip(other.rope()).map_or(a != b, |(a, b)| !same_rope(a, b)),
            SLIDING_ROPE => a != b && self.local_rope().or(other.local_rope()).is_some(),
            _ => a != b,
        };
        let texts = names.into_iter().map(|name| (name, ours.text(name), theirs.text(name)));
        texts.filter(differs).collect()
    }
}
