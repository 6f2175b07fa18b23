//! Gemma 4: wider heads in the layers with no window, late layers that share the caches of earlier
//! ones, an input for each layer, and in some models experts beside each MLP.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::shared_keys::{self, Decoder, Defaults, soft_cap};
use super::{ExpertStorage, Family, Output, Storage, carried, experts, gemma3, has_bias, windows};
use crate::config::{Config, rope_keys};
use crate::container::Store;
use crate::{
    Activation, Ffn, KeyValues, LayerInputs, Mlp, Moe, Names, Parallel, QkNorm, Result,
    RopeScaling, Router, SelfAttention, Settings, StageKind,
};

const DEFAULTS: Defaults = Defaults { vocab_size: 262_144, layers: 30, ..gemma3::DEFAULTS };

const NAMES: Names = Names {
    own: &[
        (StageKind::InputsEmbedding, "model.embed_tokens_per_layer"),
        (StageKind::InputsProjection, "model.per_layer_model_projection"),
        (StageKind::InputsScale, "model.per_layer_projection_norm.input"),
        (StageKind::InputsNorm, "model.per_layer_projection_norm"),
        (StageKind::InputsSum, "model.per_layer_sum"),
        (StageKind::Inputs, "model.per_layer_inputs"),
        (StageKind::MixerPostNorm, "post_attention_layernorm"),
        (StageKind::MixerResidual, "pre_feedforward_layernorm.input"),
        (StageKind::FfnNorm, "pre_feedforward_layernorm"),
        (StageKind::MlpPostNorm, "post_feedforward_layernorm_1"),
        (StageKind::RouterNorm, "router.norm"),
        (StageKind::RouterScale, "router.scale"),
        (StageKind::RouterInput, "router.proj.input"),
        (StageKind::Router, "router.proj"),
        (StageKind::ExpertScales, "router.per_expert_scale"),
        (StageKind::ExpertsNorm, "pre_feedforward_layernorm_2"),
        (StageKind::RoutedExperts, "experts"),
        (StageKind::ExpertsPostNorm, "post_feedforward_layernorm_2"),
        (StageKind::FfnSum, "post_feedforward_layernorm.input"),
        (StageKind::FfnPostNorm, "post_feedforward_layernorm"),
        (StageKind::FfnResidual, "per_layer_input_gate.input"),
        (StageKind::InputGate, "per_layer_input_gate"),
        (StageKind::Input, "per_layer_input"),
        (StageKind::InputGated, "per_layer_projection.input"),
        (StageKind::InputProjection, "per_layer_projection"),
        (StageKind::InputPostNorm, "post_per_layer_input_norm"),
        (StageKind::InputResidual, "layer_scalar.input"),
        (StageKind::LayerScalar, "layer_scalar"),
    ],
    ..Names::LLAMA
};

pub static GEMMA4: Family = Family {
    model_type: "gemma4_text",
    architecture: "Gemma4ForCausalLM",
    read,
    names: &NAMES,
    storage: Storage {
        carried: carried::unused_key_values,
        carries_towers: true,
        experts: ExpertStorage::Stacked,
        ..Storage::PLAIN
    },
    output: Output::Native(shared_keys::keep),
};

/// The sizes that a layer has in place of the config's own.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Sizes {
    head_dim: Option<u16>,
    num_key_value_heads: Option<u16>,
}

fn read(config: &Config, store: &Store) -> Result<Settings> {
    // With "vision", only an image's tokens see each other.
    config.one_of("use_bidirectional_attention", &["vision"])?;
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    let (norm, attention) = (decoder.norm, &mut decoder.attention);
    attention.set_bias(has_bias(config, "attention_bias", store, "self_attn.o_proj.bias")?);
    (attention.qk_norm, attention.v_norm) = (Some(QkNorm::EachHead(norm)), Some(norm.eps));
    attention.query_pre_attn_scalar = 1.0;
    if let (None, Some(rope)) = (rope_keys::block(config)?, &mut attention.rope) {
        rope.scaling = RopeScaling::Proportional { share: 0.25, factor: 1.0 };
    }
    let activation = Activation::read(config, "hidden_activation", Activation::GeluTanh)?;
    decoder.mlp.activation = activation;
    let mlp = decoder.mlp;

    let mut settings = gemma3::stack(decoder);
    let layers = settings.layers.len();
    settings.logits.soft_cap =
        soft_cap(config, "final_logit_softcapping", None)?.map(|cap| cap as f32);
    settings.layer_inputs =
        input_width(config, &settings)?.map(|width| LayerInputs { width, activation, norm });
    let (window, mut sliding) =
        windows::place(config, layers, Some(512), true, |layer| (layer + 1) % 6 != 0)?;
    // transformers does this whatever the config says.
    sliding[layers - 1] = false;
    let rope = windows::local_rope(config, &settings, 10_000.0)?;
    windows::with_rope(&mut settings, &sliding, config.require("sliding_window", window)?, &rope);

    let (sources, moe) = (key_values(config, &sliding)?, moe(config, layers, activation)?);
    let doubles = config.get("use_double_wide_mlp")?.unwrap_or(false);
    for ((layer, sizes), source) in
        settings.layers.iter_mut().zip(sizes(config, &sliding)?).zip(sources)
    {
        let attention = layer.attention_mut().expect("every layer has attention");
        attention.head_dim = sizes.head_dim.map_or(attention.head_dim, usize::from);
        attention.kv_heads = sizes.num_key_value_heads.map_or(attention.kv_heads, usize::from);
        attention.key_values = source;
        let is_wide = doubles && matches!(source, KeyValues::OfLayer(_));
        let mlp = Mlp { intermediate_size: mlp.intermediate_size << usize::from(is_wide), ..mlp };
        layer.ffn.body =
            moe.map_or(Ffn::Mlp(mlp), |moe| Ffn::Parallel(Parallel { mlp, moe, norm }));
        layer.scalar = true;
    }
    check_heads(config, &settings).map(|()| settings)
}

/// The width of each layer's own input, if it has one.
fn input_width(config: &Config, settings: &Settings) -> Result<Option<usize>> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    let rows = config.get("vocab_size_per_layer_input")?.unwrap_or(DEFAULTS.vocab_size);
    if config.is_null(WIDTH) || config.get(WIDTH)? == Some(0usize) {
        return Ok(None);
    }
    if rows != settings.vocab_size {
        return Err(
            config.error("vocab_size_per_layer_input", format!("is {rows}, and not `vocab_size`"))
        );
    }
    Ok(Some(config.size(WIDTH)?.unwrap_or(256)))
}

/// Published configs have two keys for the layers with no window. transformers saves a list.
fn sizes(config: &Config, sliding: &[bool]) -> Result<Vec<Sizes>> {
    const LIST: &str = "per_layer_config";
    let has_own_heads = config.get("attention_k_eq_v")?.unwrap_or(false);
    let global = Sizes {
        head_dim: config.get("global_head_dim")?.or(Some(512)),
        num_key_value_heads: config.get("num_global_key_value_heads")?.filter(|_| has_own_heads),
    };
    let mut all = vec![Sizes::default(); sliding.len()];
    let Some(stated) = config.get::<BTreeMap<String, Sizes>>(LIST)? else {
        all.iter_mut()
            .zip(sliding)
            .filter(|(_, slides)| !**slides)
            .for_each(|(own, _)| *own = global);
        return Ok(all);
    };
    for (layer, sizes) in stated {
        let own = layer.parse().ok().and_then(|layer: usize| all.get_mut(layer));
        *own.ok_or_else(|| config.error(LIST, format!("names `{layer}`, which is no layer")))? =
            sizes;
    }
    Ok(all)
}

/// Each of the last `num_kv_shared_layers` reads the last earlier layer of its own type.
fn key_values(config: &Config, sliding: &[bool]) -> Result<Vec<KeyValues>> {
    const SHARED: &str = "num_kv_shared_layers";
    let first = sliding.len().saturating_sub(config.get(SHARED)?.unwrap_or(0));
    let one_projection = config.get("attention_k_eq_v")?.unwrap_or(false);
    let of_layer = |(layer, &slides): (usize, &bool)| match layer < first {
        true if one_projection && !slides => Ok(KeyValues::OneProjection),
        true => Ok(KeyValues::Own),
        false => {
            let source = sliding[..first].iter().rposition(|&other| other == slides);
            let problem = || {
                config.error(SHARED, format!("leaves layer {layer} no cache of its type to share"))
            };
            source.map(KeyValues::OfLayer).ok_or_else(problem)
        }
    };
    sliding.iter().enumerate().map(of_layer).collect()
}

fn moe(config: &Config, layers: usize, activation: Activation) -> Result<Option<Moe>> {
    let keys = ["num_experts", "top_k_experts"];
    config.pass_over(&[keys[0], keys[1], "moe_intermediate_size", "expert_intermediate_size"]);
    if !config.get("enable_moe_block")?.unwrap_or(false) {
        return Ok(None);
    }
    let stated =
        Router::softmax(config.required_size(keys[0])?, config.required_size(keys[1])?, true);
    let router = experts::router_under(config, keys, layers, stated)?;
    let moe = Moe::new(router, config.required_size("moe_intermediate_size")?, activation);
    Ok(Some(Moe { weight_scales: true, ..moe }))
}

/// Layers of one type share a rope and may share a cache, so their heads must be alike.
fn check_heads(config: &Config, settings: &Settings) -> Result<()> {
    let all: Vec<_> = settings.layers.iter().filter_map(|layer| layer.attention()).collect();
    let fits = |own: &&SelfAttention| {
        let first = all.iter().find(|other| other.window == own.window).unwrap_or(own);
        let has_pairs = own.head_dim > 0 && own.head_dim.is_multiple_of(2);
        let is_plain = |scaling: &_| !matches!(scaling, &RopeScaling::Factors { .. });
        (first.head_dim, first.kv_heads) == (own.head_dim, own.kv_heads)
            && has_pairs
            && own.heads.is_multiple_of(own.kv_heads)
            && own.rope.iter().all(|rope| is_plain(&rope.scaling))
    };
    match all.iter().position(|own| !fits(own)) {
        Some(layer) => Err(config.error("global_head_dim", format!("or `per_layer_config` gives layer {layer} heads that do not fit its type, its rope or `num_attention_heads`"))),
        None => Ok(()),
    }
}
