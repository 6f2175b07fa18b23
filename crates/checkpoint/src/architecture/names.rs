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
    /// If such a stage has no usual name, and these names do not give it one.
    pub fn of(&self, place: Place) -> String {
        let own = self.own.iter().find(|own| own.0 == place.kind).map(|own| own.1);
        let name = own.or(in_llama(place.kind)).or(in_later_blocks(place.kind));
        let name = name.expect("a family names the stages that have no usual name");
        match place.expert.zip(name.rsplit_once('.')) {
            Some((expert, (_, last))) => {
                format!("{}.{expert}.{last}", self.experts(place))
            }
            None => self.path(place, name),
        }
    }

    /// The module that lists the experts of the layer at `place`.
    fn experts(&self, place: Place) -> String {
        self.of(Place { expert: None, ..place.sibling(StageKind::RoutedExperts) })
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

/// The names of the stages that Llama lacks, from the families that brought them.
fn in_later_blocks(kind: StageKind) -> Option<&'static str> {
    use StageKind::*;
    Some(match kind {
        ScaledEmbedding => "model.inputs_embeds",
        MixerScale => "self_attn.scaled",
        FfnScale => "mlp.scaled",

        QueryHalf => "self_attn.q_norm.input",
        GateHalf => "self_attn.gate",
        GatedAttention => "self_attn.o_proj.input",
        ValueNorm => "self_attn.v_norm",
        Sinks => "self_attn.sinks",

        QueryDown => "self_attn.q_a_proj",
        QueryLatentNorm => "self_attn.q_a_layernorm",
        QueryUp => "self_attn.q_b_proj",
        KvDown => "self_attn.kv_a_proj_with_mqa",
        KvLatent => "self_attn.kv_a_layernorm.input",
        KvLatentNorm => "self_attn.kv_a_layernorm",
        KvUp => "self_attn.kv_b_proj",
        QueryRotary => "self_attn.q_pe",
        KeyRotary => "self_attn.k_pe",
        // transformers keeps these where other models have their keys and values.
        LatentCache => "self_attn.k_cache",
        RotaryCache => "self_attn.v_cache",
        Queries => "self_attn.query_states",
        Keys => "self_attn.key_states",
        Values => "self_attn.value_states",

        DeltaQkv => "linear_attn.in_proj_qkv",
        DeltaGate => "linear_attn.in_proj_z",
        DeltaBeta => "linear_attn.in_proj_b",
        DeltaDecay => "linear_attn.in_proj_a",
        Convolution => "linear_attn.conv1d",
        ConvolutionActivation => "linear_attn.mixed_qkv",
        DecayRate => "linear_attn.A_log",
        DecayBias => "linear_attn.dt_bias",
        DeltaRule => "linear_attn.norm.input",
        DeltaNorm => "linear_attn.normed",
        DeltaGatedNorm => "linear_attn.norm",
        DeltaOutput => "linear_attn.out_proj",

        ChoiceBias => "mlp.gate.e_score_correction_bias",
        RoutedExperts => "mlp.experts",
        SharedGate => "mlp.shared_experts.gate_proj",
        SharedUp => "mlp.shared_experts.up_proj",
        SharedActivation => "mlp.shared_experts.down_proj.input",
        SharedDown => "mlp.shared_experts.down_proj",
        _ => return None,
    })
}
