//! The settings that decide a model's numbers, whatever family spelled them.

use super::{
    Embedding, Layer, LayerInputs, Logits, Mixer, Mlp, Moe, Names, Norm, Place, Rope, RopeScaling,
    SelfAttention, Vision,
};

/// Eight times the deepest real model, and small enough to list every role at once.
pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_position_embeddings: usize,
    pub embedding: Embedding,
    pub layer_inputs: Option<LayerInputs>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    /// What the model does to the head's output. That is no stage.
    pub logits: Logits,
    /// Whether the head is the embedding.
    pub tied: bool,
    pub vision: Option<Vision>,
    pub names: &'static Names,
    /// Layers that the config describes and the model has none of, such as one with a dense MLP
    /// where all have experts. Loaders still need their keys, so they are written back.
    pub(crate) unused_layers: Vec<Layer>,
}

impl Settings {
    /// Changes the layers that `chosen` picks by their index.
    pub(crate) fn vary(&mut self, chosen: impl Fn(usize) -> bool, change: impl Fn(&mut Layer)) {
        let (mut spare, count) = (self.layers[0].clone(), self.layers.len());
        let picked: Vec<_> = (0..count).filter(|&index| chosen(index)).collect();
        picked.iter().for_each(|&index| change(&mut self.layers[index]));
        if picked.is_empty() {
            change(&mut spare);
        }
        self.unused_layers.extend([0, count].contains(&picked.len()).then_some(spare));
    }

    fn described_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(&self.unused_layers)
    }

    /// The names of the stack that holds `place`.
    pub fn names_at(&self, place: Place) -> &'static Names {
        if place.in_tower { &Vision::NAMES } else { self.names }
    }

    /// The name of the stage or the role at `place`.
    pub fn name_of(&self, place: Place) -> String {
        self.names_at(place).of(place)
    }

    /// The layer that holds `place`, in the decoder or the tower.
    pub fn layer_at(&self, place: Place) -> Option<Layer> {
        match place.in_tower {
            true => place.layer.and(self.vision.as_ref()).map(Vision::layer),
            false => self.layers.get(place.layer?).cloned(),
        }
    }

    /// Attention as the config's top-level keys describe it, which is with no window. Of latent
    /// attention, it is the heads that the latents expand to.
    pub fn attention(&self) -> &SelfAttention {
        let all = self.described_layers().filter_map(|layer| match &layer.mixer.body {
            Mixer::Latent(latent) => Some(&latent.attention),
            _ => layer.attention(),
        });
        all.min_by_key(|attention| attention.window.is_some()).expect("every family has attention")
    }

    /// The attention of the layers with a window, if the config describes any.
    pub fn sliding_attention(&self) -> Option<&SelfAttention> {
        self.described_layers().filter_map(Layer::attention).find(|own| own.window.is_some())
    }

    /// The MLP of the layers that have no experts.
    pub fn mlp(&self) -> &Mlp {
        self.described_layers().find_map(Layer::mlp).expect("every family describes an MLP")
    }

    pub fn moe(&self) -> Option<&Moe> {
        self.described_layers().find_map(Layer::moe)
    }

    /// The rope of the layers with no window.
    pub fn rope(&self) -> Option<&Rope> {
        let ropes = self.described_layers().filter_map(Layer::attention);
        let mut ropes = ropes.filter(|own| own.window == self.attention().window);
        // Some layers may have none.
        self.attention().rope.as_ref().or_else(|| ropes.find_map(|own| own.rope.as_ref()))
    }

    /// The rope of the layers with a window, where it is another.
    pub fn local_rope(&self) -> Option<&Rope> {
        self.sliding_attention()?.rope.as_ref().filter(|&local| Some(local) != self.rope())
    }

    /// The most tokens that it can run at all. Rope has no such limit, and a learned table has.
    pub fn position_limit(&self) -> Option<usize> {
        self.embedding.learned_positions.then_some(self.max_position_embeddings)
    }

    /// Each layer's window.
    pub fn windows(&self) -> Vec<Option<usize>> {
        self.layers.iter().map(|layer| layer.attention()?.window).collect()
    }

    /// The window of the layers that have one.
    pub fn sliding_window(&self) -> Option<usize> {
        self.windows().into_iter().flatten().next()
    }

    /// These settings without what only a text longer than `max_position_embeddings` would meet,
    /// for a comparison with those that a GGUF file `states`.
    pub fn within_context(mut self, states: &Self) -> Self {
        // A window also chooses a layer's rope, where there are two.
        let is_idle = self.local_rope().is_none()
            && states.sliding_window().is_none()
            && self.sliding_window() >= Some(self.max_position_embeddings);
        let layers = self.layers.iter_mut().chain(&mut self.unused_layers);
        for attention in layers.filter_map(Layer::attention_mut) {
            attention.window.take_if(|_| is_idle);
            if let Some(Rope { scaling: scaling @ RopeScaling::Dynamic { .. }, .. }) =
                &mut attention.rope
            {
                *scaling = RopeScaling::None;
            }
        }
        self
    }
}
