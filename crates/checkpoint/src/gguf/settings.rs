//! A model's settings in GGUF's keys, both ways. They are read by way of the config.json that says
//! the same, so that the family's own checks apply.

use serde_json::{Value, json};

use super::header::float;
use super::layout::Architecture::{self, *};
use super::rope::{self, Factors};
use crate::config::Config;
use crate::container::Store;
use crate::family::{Family, windows};
use crate::json::{self, Object};
use crate::{Error, Ledger, NormKind, Result, Settings};

/// The sizes that a file must state, each with its key in config.json.
const SIZES: [(&str, &str); 5] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
];
const KV_HEADS: &str = "attention.head_count_kv";
const HEAD_DIM: [&str; 2] = ["attention.key_length", "attention.value_length"];
const EPS: &str = "attention.layer_norm_rms_epsilon";
const LAYER_NORM_EPS: &str = "attention.layer_norm_epsilon";
const EXPERTS: &str = "expert_count";
const TOP_K: &str = "expert_used_count";
const EXPERT_SIZE: &str = "expert_feed_forward_length";
const WINDOW: &str = "attention.sliding_window";
const PERIOD: &str = "attention.sliding_window_pattern";
const LOCAL_THETA: &str = "rope.freq_base_swa";

/// Keys that converters write, and that llama.cpp reads for only some architectures, or for none.
const UNHEEDED: [&str; 5] = [
    WINDOW,
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
];
/// Switches whose usual value is true.
const ALWAYS_ON: [&str; 2] = ["attention.causal", "rope.scaling.yarn_truncate"];
/// An unknown key that holds one of these may change the numbers.
const NUMERIC: [&str; 5] = ["rope.", "attention.", "expert", "scale", "softcapping"];
/// llama.cpp knows Gemma3 27B, whose scores have another scale, by its number of layers.
const GEMMA3_27B_LAYERS: usize = 62;

/// The settings that a file states through its tensors alone.
pub struct Evidence {
    pub vocab_size: usize,
    pub tied: bool,
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub mlp_bias: bool,
    pub rope: Factors,
}

/// The family, the settings, and the config.json that states them.
pub fn read(
    keys: &Config,
    architecture: Architecture,
    evidence: &Evidence,
    file: &str,
    ledger: &mut Ledger,
) -> Result<(&'static Family, Settings, Object)> {
    let config = match architecture {
        Gpt2 => gpt2_config(keys, evidence)?,
        _ => llama_like_config(keys, architecture, evidence)?,
    };
    judge_unread(keys, architecture, ledger)?;

    let as_config = Config::new(&config, file);
    let family = Family::of(&as_config)?;
    let settings = family.settings(&as_config, &Store::default())?;
    Ok((family, settings, config))
}

fn gpt2_config(keys: &Config, evidence: &Evidence) -> Result<Object> {
    let [context, hidden, inner, layers, heads] =
        SIZES.map(|(name, _)| keys.required_size(&Gpt2.key(name)));
    let (hidden, heads, eps) = (hidden?, heads?, Gpt2.key(LAYER_NORM_EPS));
    for (name, only) in
        [(KV_HEADS, heads), (HEAD_DIM[0], hidden / heads), (HEAD_DIM[1], hidden / heads)]
    {
        if keys.size(&Gpt2.key(name))?.is_some_and(|size| size != only) {
            return Err(
                keys.unsupported(&Gpt2.key(name), format!("in this GPT-2 it must be {only}"))
            );
        }
    }
    keys.pass_over(&[&Gpt2.key("vocab_size")]);
    let mut config = Object::new();
    json::state(
        &mut config,
        json!({
            "model_type": Gpt2.model_type(),
            "vocab_size": evidence.vocab_size,
            "n_positions": context?,
            "n_embd": hidden,
            "n_inner": inner?,
            "n_layer": layers?,
            "n_head": heads,
            "layer_norm_epsilon": keys.require(&eps, keys.positive(&eps)?)?,
            "tie_word_embeddings": evidence.tied,
        }),
    );
    Ok(config)
}

fn llama_like_config(
    keys: &Config,
    architecture: Architecture,
    evidence: &Evidence,
) -> Result<Object> {
    let key = |name| architecture.key(name);
    let mut config = Object::new();
    let mut sizes = [0; SIZES.len()];
    for ((own, theirs), size) in SIZES.into_iter().zip(&mut sizes) {
        *size = keys.required_size(&key(own))?;
        config.insert(theirs.into(), json!(size));
    }
    let [context, hidden, inner, layers, heads] = sizes;
    let [head_dim, value_dim] =
        HEAD_DIM.map(|name| keys.size(&key(name)).map(|size| size.unwrap_or(hidden / heads)));
    let head_dim = head_dim?.max(1);
    if value_dim? != head_dim {
        return Err(keys.unsupported(&key(HEAD_DIM[1]), "keys and values must have one length"));
    }
    keys.pass_over(&[&key("vocab_size")]);
    json::state(
        &mut config,
        json!({
            "model_type": architecture.model_type(),
            "vocab_size": evidence.vocab_size,
            "num_key_value_heads": keys.size(&key(KV_HEADS))?.unwrap_or(heads),
            "head_dim": head_dim,
            "rms_norm_eps": keys.require(&key(EPS), keys.positive(&key(EPS))?)?,
            "tie_word_embeddings": evidence.tied,
        }),
    );
    rope::read(keys, architecture, &evidence.rope, [head_dim, context], &mut config)?;

    let experts = keys.get::<usize>(&key(EXPERTS))?.unwrap_or(0);
    let top_k = || keys.required_size(&key(TOP_K));
    let own = match architecture {
        Llama | Mistral3 if experts > 0 => {
            json!({"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": top_k()?})
        }
        _ if experts > 0 && architecture != Qwen3Moe => {
            return Err(keys.unsupported(
                &key(EXPERTS),
                "only llama, mistral3 and qwen3moe files have experts",
            ));
        }
        // Only Qwen2 has biases on q, k and v alone.
        Llama | InternLm2 if evidence.qkv_bias && !evidence.o_bias => {
            json!({"model_type": "qwen2"})
        }
        Llama | InternLm2 => {
            json!({"attention_bias": evidence.qkv_bias, "mlp_bias": evidence.mlp_bias})
        }
        // llama.cpp has no window here, and Mistral's default is to have one.
        Mistral3 => json!({"sliding_window": null}),
        Qwen3Moe => json!({
            "num_experts": experts,
            "num_experts_per_tok": top_k()?,
            "moe_intermediate_size": keys.size(&key(EXPERT_SIZE))?.unwrap_or(inner / top_k()?),
            "norm_topk_prob": true,
        }),
        Gemma3 => {
            let mut own = gemma_windows(keys)?;
            own["rope_local_base_freq"] =
                json!(keys.positive(&key(LOCAL_THETA))?.unwrap_or(10_000.0));
            own["query_pre_attn_scalar"] =
                json!(if layers == GEMMA3_27B_LAYERS { hidden / heads } else { head_dim });
            own
        }
        Qwen2 | Qwen3 | Phi3 | Gpt2 => json!({}),
    };
    json::state(&mut config, own);
    Ok(config)
}

fn gemma_windows(keys: &Config) -> Result<Value> {
    let Some(window) = keys.get::<usize>(&Gemma3.key(WINDOW))?.filter(|&window| window > 0) else {
        keys.pass_over(&[&Gemma3.key(PERIOD)]);
        return Ok(json!({"sliding_window_pattern": 1}));
    };
    let key = Gemma3.key(PERIOD);
    Ok(if keys.raw(&key).is_some_and(Value::is_array) {
        let kind = |slides| if slides { "sliding_attention" } else { "full_attention" };
        let types: Vec<_> = keys.required::<Vec<bool>>(&key)?.into_iter().map(kind).collect();
        json!({"sliding_window": window, "layer_types": types})
    } else {
        json!({"sliding_window": window, "sliding_window_pattern": keys.size(&key)?.unwrap_or(6)})
    })
}

fn judge_unread(keys: &Config, architecture: Architecture, ledger: &mut Ledger) -> Result<()> {
    let prefix = architecture.key("");
    for key in keys.unread() {
        let (Some(name), Some(value)) = (key.strip_prefix(&prefix), keys.raw(&key)) else {
            continue;
        };
        // Zero is how GGUF switches a feature off.
        if value.as_f64() == Some(0.0) || (ALWAYS_ON.contains(&name) && value == true) {
            continue;
        }
        if UNHEEDED.contains(&name) {
            ledger
                .warnings
                .push(format!("llama.cpp ignores `{key}`: {value}, and so does bloomery"));
        } else if NUMERIC.iter().any(|word| name.contains(word)) {
            let hint = "it may change the numbers, and bloomery does not implement it";
            return Err(Error::unsupported(format!("the GGUF setting `{key}`: {value}"), hint));
        } else {
            ledger.unknown_keys.push(key);
        }
    }
    Ok(())
}

/// States as much of `s` as llama.cpp heeds. Reading it back shows what that leaves out.
pub fn write(architecture: Architecture, s: &Settings, metadata: &mut Object) {
    let mut put = |name, value: Value| drop(metadata.insert(architecture.key(name), value));
    let (attention, inner) = (s.attention(), s.mlp().intermediate_size);
    let sizes = [s.max_position_embeddings, s.hidden_size, inner, s.layers.len(), attention.heads];
    SIZES.iter().zip(sizes).for_each(|((name, _), size)| put(name, json!(size)));
    put("vocab_size", json!(s.vocab_size));
    put(KV_HEADS, json!(attention.kv_heads));
    HEAD_DIM.iter().for_each(|name| put(name, json!(attention.head_dim)));
    put(
        if s.final_norm.kind == NormKind::Layer { LAYER_NORM_EPS } else { EPS },
        float(s.final_norm.eps as f32),
    );
    if let Some(moe) = s.moe() {
        put(EXPERTS, json!(moe.router.experts));
        put(TOP_K, json!(moe.router.top_k));
        if architecture == Qwen3Moe {
            put(EXPERT_SIZE, json!(moe.intermediate_size));
        }
    }
    if let (Gemma3, Some(local)) = (architecture, s.local_rope().or(s.rope())) {
        put(WINDOW, json!(s.sliding_window().unwrap_or(0)));
        put(PERIOD, json!(windows::period(s)));
        put(LOCAL_THETA, float(local.theta as f32));
    }
    rope::write(architecture, s, metadata);
}
