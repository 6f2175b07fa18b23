//! The names of stages and roles. A name is a module's path, and `PATH.input` that module's input.

use super::{Place, Role, StageKind};

/// How one stack of layers, and what surrounds it, is named.
#[derive(Debug, PartialEq)]
pub struct Names {
    /// The module that lists the layers.
    pub layers: &'static str,
    /// Each name that is not Llama's. Within a layer, it is relative to the layer.
    pub own: &'static [(StageKind, &'static str)],
    /// Further modules that only hand on a stage's output, such as dropouts.
    pub repeats: &'static [(StageKind, &'static str)],
}

impl Names {
    /// Llama's names, which the importers of other engines' dumps use for every family.
    pub const LLAMA: Self = Self { layers: "model.layers", own: &[], repeats: &[] };

    /// The name of the stage or the role at `place`.
    ///
    /// # Panics
    /// If Llama has no such stage, and these names do not give it one.
    pub fn of(&self, place: Place) -> String {
        let own = self.own.iter().find(|own| own.0 == place.kind).map(|own| own.1);
        let name =
            own.or(in_llama(place.kind)).expect("a family names the stages that Llama lacks");
        match place.expert.zip(name.rsplit_once('.')) {
            Some((expert, (mlp, last))) => {
                self.path(place, &format!("{mlp}.experts.{expert}.{last}"))
            }
            None => self.path(place, name),
        }
    }

    /// The attention module of one of the decoder's layers.
    pub fn attention(&self, layer: usize) -> String {
        let mut name = self.of(Place::in_layer(layer, StageKind::AttentionOutput));
        name.truncate(name.rfind('.').unwrap_or(0));
        name
    }

    /// The names of the modules that repeat the stage at `place`.
    pub(super) fn repeats_of(&self, place: Place) -> impl Iterator<Item = String> {
        let own = self.repeats.iter().filter(move |repeat| repeat.0 == place.kind);
        own.map(move |repeat| self.path(place, repeat.1))
    }

    /// The module that holds the layers, the embedding and the final norm.
    pub fn root(&self) -> &'static str {
        self.layers.split('.').next().unwrap_or(self.layers)
    }

    fn path(&self, place: Place, name: &str) -> String {
        match (place.layer, name) {
            (None, _) => name.into(),
            (Some(layer), "") => format!("{}.{layer}", self.layers),
            (Some(layer), _) => format!("{}.{layer}.{name}", self.layers),
        }
    }
}

pub(super) fn in_llama(kind: StageKind) -> Option<&'static str> {
    use StageKind::*;
    Some(match kind {
        Embedding => Role::EMBEDDING,
        ImageSplice => "model.inputs_embeds",
        MixerNorm => "input_layernorm",
        Query => "self_attn.q_proj",
        Key => "self_attn.k_proj",
        Value => "self_attn.v_proj",
        QueryNorm => "self_attn.q_norm",
        KeyNorm => "self_attn.k_norm",
        QueryRope => "self_attn.q_rope",
        KeyRope => "self_attn.k_rope",
        KeyCache => "self_attn.k_cache",
        ValueCache => "self_attn.v_cache",
        Attention => "self_attn.o_proj.input",
        AttentionOutput => "self_attn.o_proj",
        MixerResidual => "post_attention_layernorm.input",
        FfnNorm => "post_attention_layernorm",
        Router => "mlp.gate",
        Gate => "mlp.gate_proj",
        Up => "mlp.up_proj",
        Activation => "mlp.down_proj.input",
        Down => "mlp.down_proj",
        Ffn => "mlp",
        Layer => "",
        FinalNorm => "model.norm",
        Head => Role::HEAD,
        _ => return None,
    })
}
