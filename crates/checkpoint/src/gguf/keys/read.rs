//! Turns a file's keys into the config.json of the model that llama.cpp runs.

use serde_json::{Value, json};

use super::windows::{LOCAL_THETA, WINDOW};
use super::*;
use crate::architecture::settings::MAX_LAYERS;
use crate::config::rope_keys;
use crate::container::Store;
use crate::family::Family;
use crate::gguf::architecture::Architecture::*;
use crate::gguf::layout::HEAD;
use crate::json::{self, Object};
use crate::{Error, Ledger, Settings};

const DRAFT_LAYERS: &str = "nextn_predict_layers";
const ROPE_PATTERN: &str = "attention.rope_pattern";
/// Keys that converters write, and that llama.cpp reads for only some architectures, or for none.
const UNHEEDED: [&str; 7] = [
    WINDOW,
    ROPE_PATTERN,
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_truncate",
];
/// Switches whose usual value is true.
const ALWAYS_ON: [&str; 2] = ["attention.causal", "rope.scaling.yarn_truncate"];
/// An unknown key that holds one of these may change the numbers.
const NUMERIC: [&str; 5] = ["rope.", "attention.", "expert", "scale", "softcapping"];
/// llama.cpp knows the Gemmas of 27B, whose scores have another scale, by their number of layers.
const GEMMA2_27B_LAYERS: usize = 46;
const GEMMA3_27B_LAYERS: usize = 62;

pub struct Read {
    pub family: &'static Family,
    pub settings: Settings,
    /// The config.json that states the settings, as far as one can.
    pub config: Object,
    /// The draft layers that follow the model's own.
    pub drafts: usize,
}

pub fn read(
    metadata: &Object,
    architecture: Architecture,
    evidence: &Evidence,
    file: &str,
    ledger: &mut Ledger,
) -> Result<Read> {
    let prefix = format!("{}.", architecture.name());
    let own = metadata.iter().filter_map(|(key, value)| {
        key.strip_prefix(&prefix).map(|name| (name.to_owned(), value.clone()))
    });
    let own: Object = own.collect();
    let keys = Config::new(&own, file).under(architecture.name());
    keys.pass_over(&[VOCABULARY]);
    let drafts = match architecture {
        Qwen3Next | Qwen35 | Qwen35Moe | DeepSeek2 | Glm4Moe => {
            keys.get(DRAFT_LAYERS)?.unwrap_or(0)
        }
        _ => 0,
    };
    let config = match architecture {
        Gpt2 => gpt2_config(&keys, evidence)?,
        _ => {
            let (shared, mut config) = shared(&keys, architecture, evidence, drafts)?;
            add_own_keys(&keys, &shared, &mut config)?;
            config
        }
    };
    judge_unread(&keys, &prefix, ledger)?;
    ledger.warnings.extend(keys.warnings());

    let as_config = Config::new(&config, file);
    let family = Family::of(&as_config)?;
    let mut settings = family.settings(&as_config, &Store::default())?;
    latent::share_epsilon(&mut settings);
    ledger.warnings.extend(warning(&settings));
    if let Some(obstacle) = (architecture == Gemma4).then(|| gemma4::obstacle(&settings)).flatten()
    {
        let hint = "llama.cpp does not run it as transformers would; convert it again";
        return Err(Error::unsupported(format!("a gemma4 file with {obstacle}"), hint));
    }
    Ok(Read { family, settings, config, drafts })
}

fn gpt2_config(keys: &Config, evidence: &Evidence) -> Result<Object> {
    let [context, hidden, inner, layers, heads] =
        [CONTEXT, HIDDEN, INNER, BLOCKS, HEADS].map(|key| keys.required_size(key));
    let (hidden, heads) = (hidden?, heads?);
    for (key, only) in
        [(KV_HEADS, heads), (HEAD_DIM[0], hidden / heads), (HEAD_DIM[1], hidden / heads)]
    {
        if keys.size(key)?.is_some_and(|size| size != only) {
            return Err(keys.unsupported(key, format!("in this GPT-2 it must be {only}")));
        }
    }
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
            "layer_norm_epsilon": keys.require(LAYER_NORM_EPS, keys.positive(LAYER_NORM_EPS)?)?,
            "tie_word_embeddings": !evidence.names.0.contains(HEAD),
        }),
    );
    Ok(config)
}

fn shared<'a>(
    keys: &Config,
    architecture: Architecture,
    evidence: &'a Evidence,
    drafts: usize,
) -> Result<(Shared<'a>, Object)> {
    let (context, hidden) = (keys.required_size(CONTEXT)?, keys.required_size(HIDDEN)?);
    let first = |key| match architecture {
        Gemma4 => each_layer(keys, key, 1).map(|all| all.map(|all| all[0])),
        _ => uniform(keys, key),
    };
    let inner = first(INNER)?;
    if architecture != Qwen35Moe {
        keys.require(INNER, inner)?;
    }
    let layers = keys.at_most(BLOCKS, keys.required_size(BLOCKS)?, MAX_LAYERS)?;
    let layers = layers.checked_sub(drafts).filter(|&layers| layers > 0);
    let layers = layers.ok_or_else(|| keys.error(DRAFT_LAYERS, "leaves no other layer"))?;
    let heads = keys.require(HEADS, uniform(keys, HEADS)?)?;
    let [head_dim, value_dim] = match architecture {
        DeepSeek2 => [rope::ROTATED; 2].map(|key| keys.required_size(key)),
        _ => HEAD_DIM.map(|key| keys.size(key).map(|size| size.unwrap_or(hidden / heads))),
    };
    let head_dim = head_dim?.max(1);
    if value_dim? != head_dim {
        return Err(keys.unsupported(HEAD_DIM[1], "keys and values must have one length"));
    }
    let mut config = Object::new();
    json::state(
        &mut config,
        json!({
            "max_position_embeddings": context,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "model_type": architecture.model_type(),
            "vocab_size": evidence.vocab_size,
            "num_key_value_heads": first(KV_HEADS)?.unwrap_or(heads),
            "head_dim": head_dim,
            "rms_norm_eps": keys.require(EPS, keys.positive(EPS)?)?,
            "tie_word_embeddings": !evidence.names.0.contains(HEAD),
        }),
    );
    config.retain(|_, value| !value.is_null());
    let rope = rope::read(keys, architecture, &evidence.rope, [head_dim, context])?;
    rope_keys::write(&rope, context, &mut config);
    let shared =
        Shared { architecture, evidence, context, hidden, inner, layers, heads, head_dim, rope };
    Ok((shared, config))
}

fn add_own_keys(keys: &Config, shared: &Shared, config: &mut Object) -> Result<()> {
    let Shared { architecture, evidence, hidden, layers, heads, head_dim, .. } = *shared;
    let (qkv_bias, has) = (evidence.qkv_bias(), |name| evidence.names.has(0, name));
    let gemma_scalar = |large| if layers == large { hidden / heads } else { head_dim };
    let is_sparse = keys.get::<usize>(experts::COUNT)?.is_some_and(|count| count > 0);
    let own: Value = match architecture {
        Llama | Mistral3 if is_sparse => json!({
            "model_type": "mixtral",
            "num_local_experts": keys.required_size(experts::COUNT)?,
            "num_experts_per_tok": keys.required_size(experts::TOP_K)?,
        }),
        InternLm2 | Qwen2 | Qwen3 | Phi3 | Granite | SmolLm3 | Olmo2 | Gemma2 | Gemma3 | Qwen35
            if is_sparse =>
        {
            return Err(
                keys.unsupported(experts::COUNT, "this architecture is read with no experts")
            );
        }
        // Only Qwen2 has biases on q, k and v alone.
        Llama | InternLm2 if qkv_bias && !has("attn_output.bias") => json!({"model_type": "qwen2"}),
        Llama | InternLm2 => json!({"attention_bias": qkv_bias, "mlp_bias": has("ffn_up.bias")}),
        Mistral3 => {
            rope::read_temperature(keys, shared.context, config)?;
            // llama.cpp has no window here, and Mistral's default is to have one.
            json!({"sliding_window": null})
        }
        Granite => granite::read(keys, shared)?,
        SmolLm3 => {
            let has_rope = (1..=layers).map(|count| count % SMOLLM3_INTERVAL != 0);
            if keys.keys().any(|key| key == ROPE_PATTERN)
                && keys.required::<Vec<bool>>(ROPE_PATTERN)?.into_iter().ne(has_rope.clone())
            {
                keys.warn(ROPE_PATTERN, "is ignored, as llama.cpp ignores it");
            }
            json!({"no_rope_layers": has_rope.map(u8::from).collect::<Value>()})
        }
        Olmo2 => {
            let theta = shared.rope.theta;
            if keys.positive(LOCAL_THETA)?.is_some_and(|local| local != theta) {
                keys.warn(LOCAL_THETA, "is ignored, as llama.cpp ignores it");
            }
            let block = rope::as_parameters(config);
            let local = json!({"rope_type": "default", "rope_theta": theta});
            *block = json!({"full_attention": block, "sliding_attention": local});
            windows::read(keys, shared, 4, None)?
        }
        Gemma2 => {
            let mut own = windows::read(keys, shared, 2, Some(4096))?;
            own["query_pre_attn_scalar"] = json!(gemma_scalar(GEMMA2_27B_LAYERS));
            own[SCORE_CAP] = json!(keys.positive(SCORE_CAP)?.unwrap_or(50.0));
            own[FINAL_CAP] = json!(keys.positive(FINAL_CAP)?.unwrap_or(30.0));
            own
        }
        Gemma3 => {
            let mut own = windows::read_gemma3(keys)?;
            own["rope_local_base_freq"] = json!(keys.positive(LOCAL_THETA)?.unwrap_or(10_000.0));
            own["query_pre_attn_scalar"] = json!(gemma_scalar(GEMMA3_27B_LAYERS));
            own
        }
        Gemma4 => return gemma4::read(keys, shared, config),
        Qwen3Moe => experts::read_qwen(keys, shared)?,
        Qwen3Next | Qwen35 | Qwen35Moe => return delta_net::read(keys, shared, config),
        GptOss => {
            // With no block, this family's rope is YaRN.
            if config["rope_scaling"].is_null() {
                rope::as_parameters(config);
            }
            let [count, top_k, width] = experts::sizes(keys)?;
            json::state(config, windows::read(keys, shared, 2, None)?);
            json!({"num_local_experts": count, "num_experts_per_tok": top_k, "intermediate_size": width})
        }
        DeepSeek2 => {
            latent::read(keys, shared, config)?;
            experts::read_grouped(keys, shared)?
        }
        Glm4Moe => {
            json::state(config, experts::read_grouped(keys, shared)?);
            json!({
                "attention_bias": qkv_bias,
                "use_qk_norm": has("attn_q_norm.weight"),
                "partial_rotary_factor": shared.rope.rotary_share,
            })
        }
        Qwen2 | Qwen3 | Phi3 | Gpt2 => json!({}),
    };
    json::state(config, own);
    Ok(())
}

fn judge_unread(keys: &Config, prefix: &str, ledger: &mut Ledger) -> Result<()> {
    for key in keys.unread() {
        let name = &key[prefix.len()..];
        let Some(value) = keys.raw(name) else { continue };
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
