//! GPT-2: LayerNorm, learned positions, a plain MLP and no rope. Its projections are `Conv1D`
//! modules, and q, k and v come from one of them.

use serde_json::json;

use super::shared_keys::Decoder;
use super::{Family, Output, Storage, windows};
use crate::architecture::settings::{MAX_HEADS, MAX_LAYERS};
use crate::config::Config;
use crate::json::{self, Object};
use crate::{
    Activation, Layer, Mlp, Names, Norm, NormKind, Result, SelfAttention, Settings, StageKind,
};

/// Its own config keys, each with the usual one that transformers takes in its place.
const SIZES: [(&str, &str); 4] = [
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_positions", "max_position_embeddings"),
];

/// Keys for other heads, for other tasks, or for where f16 training rounds.
const INERT: [&str; 11] = [
    "n_ctx",
    "n_special",
    "predict_special_tokens",
    "gradient_checkpointing",
    "reorder_and_upcast_attn",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "task_specific_params",
];

const NAMES: Names = Names {
    layers: "transformer.h",
    own: &[
        (StageKind::Embedding, "transformer.wte"),
        (StageKind::PositionEmbedding, "transformer.wpe"),
        (StageKind::EmbeddingSum, "transformer.drop"),
        (StageKind::MixerNorm, "ln_1"),
        (StageKind::Qkv, "attn.c_attn"),
        (StageKind::Query, "attn.q"),
        (StageKind::Key, "attn.k"),
        (StageKind::Value, "attn.v"),
        (StageKind::KeyCache, "attn.k_cache"),
        (StageKind::ValueCache, "attn.v_cache"),
        (StageKind::Attention, "attn.c_proj.input"),
        (StageKind::AttentionOutput, "attn.c_proj"),
        (StageKind::MixerResidual, "ln_2.input"),
        (StageKind::FfnNorm, "ln_2"),
        (StageKind::Up, "mlp.c_fc"),
        (StageKind::Activation, "mlp.act"),
        (StageKind::Down, "mlp.c_proj"),
        (StageKind::FinalNorm, "transformer.ln_f"),
    ],
    repeats: &[
        (StageKind::AttentionOutput, "attn.resid_dropout"),
        (StageKind::Down, "mlp.dropout"),
    ],
};

pub static GPT2: Family = Family {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    read: |config, _| read(config),
    names: &NAMES,
    storage: Storage {
        transposed: true,
        bare: &["wte", "wpe", "h", "ln_f"],
        buffers: &[(".attn.bias", MASK), (".attn.masked_bias", MASK)],
        ..Storage::PLAIN
    },
    output: Output::Native(write),
};

const MASK: &str = "the causal mask follows from the positions";

fn read(config: &Config) -> Result<Settings> {
    config.pass_over(&INERT);
    if config.get("add_cross_attention")? == Some(true) {
        return Err(config.unsupported("add_cross_attention", "only a decoder on its own is"));
    }
    let [hidden_key, layers_key, heads_key, positions_key] = SIZES.map(|(own, usual)| {
        config.pass_over(&[own]);
        if config.raw(usual).is_some() { usual } else { own }
    });
    let hidden_size = config.size(hidden_key)?.unwrap_or(768);
    let heads = config.at_most(heads_key, 12, MAX_HEADS)?;
    if !hidden_size.is_multiple_of(heads) {
        let problem = format!("is {heads}, which does not divide the width of {hidden_size}");
        return Err(config.error(heads_key, problem));
    }
    let mut attention = SelfAttention::new(heads, heads, hidden_size / heads);
    attention.fused_qkv = true;
    attention.set_bias(true);
    if config.get("scale_attn_weights")? == Some(false) {
        attention.query_pre_attn_scalar = 1.0;
    }
    let decoder = Decoder {
        vocab_size: config.size("vocab_size")?.unwrap_or(50_257),
        hidden_size,
        max_position_embeddings: config.size(positions_key)?.unwrap_or(1024),
        tied: config.get("tie_word_embeddings")?.unwrap_or(true),
        layers: config.at_most(layers_key, 12, MAX_LAYERS)?,
        norm: Norm {
            kind: NormKind::Layer,
            eps: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
        },
        attention,
        mlp: Mlp {
            intermediate_size: config.size("n_inner")?.unwrap_or(4 * hidden_size),
            activation: Activation::read(config, "activation_function", Activation::GeluTanh)?,
            gated: false,
            bias: true,
        },
    };
    let mut settings = decoder.stack();
    windows::refuse(config, &settings)?;
    settings.embedding.learned_positions = true;
    if config.get("scale_attn_by_inverse_layer_idx")? == Some(true) {
        for (count, attention) in
            (1..).zip(settings.layers.iter_mut().filter_map(Layer::attention_mut))
        {
            attention.query_pre_attn_scalar *= f64::from(count).powi(2);
        }
    }
    Ok(settings)
}

fn write(s: &Settings, config: &mut Object) {
    let (first, mlp) = (s.attention(), s.mlp());
    let sizes = [s.hidden_size, s.layers.len(), first.heads, s.max_position_embeddings];
    for ((own, usual), size) in SIZES.into_iter().zip(sizes) {
        config.shift_remove(usual);
        config.insert(own.into(), size.into());
    }
    json::state(
        config,
        json!({
            "vocab_size": s.vocab_size,
            // llama.cpp's converter reads this, and not `n_positions`.
            "n_ctx": s.max_position_embeddings,
            "n_inner": mlp.intermediate_size,
            "activation_function": match mlp.activation {
                Activation::GeluTanh => "gelu_new",
                other => other.name(),
            },
            "layer_norm_epsilon": s.final_norm.eps,
            "scale_attn_weights": first.query_pre_attn_scalar == first.head_dim as f64,
            "scale_attn_by_inverse_layer_idx": s.layers.iter().any(|layer| layer.attention() != Some(first)),
            "tie_word_embeddings": s.tied,
        }),
    );
}
