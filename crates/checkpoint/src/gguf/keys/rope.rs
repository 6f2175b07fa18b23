//! Rope in GGUF: a few keys, and perhaps tensors with a factor for each pair.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{gemma4, number};
use crate::config::Config;
use crate::gguf::architecture::Architecture;
use crate::gguf::header::float;
use crate::json::Object;
use crate::{Result, Rope, RopeScaling, Settings};

pub const FREQS: &str = "rope_freqs.weight";
const SHORT: &str = "rope_factors_short.weight";
const LONG: &str = "rope_factors_long.weight";

const THETA: &str = "rope.freq_base";
pub const ROTATED: &str = "rope.dimension_count";
pub const KIND: &str = "rope.scaling.type";
pub const FACTOR: &str = "rope.scaling.factor";
const TRAINED: &str = "rope.scaling.original_context_length";
pub const AMPLITUDE: &str = "rope.scaling.attn_factor";
pub const FINETUNED: &str = "rope.scaling.finetuned";

/// llama.cpp reads these for `mistral3`, and the multiplier for `deepseek2` too.
const BETAS: [&str; 2] = ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"];
pub const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const TEMPERATURE: &str = "attention.temperature_scale";

/// The tensors of factors that a file holds, by name.
pub type Factors = BTreeMap<&'static str, Vec<f32>>;

/// The tensors of factors that llama.cpp looks for.
pub fn tensors(architecture: Architecture) -> &'static [&'static str] {
    match architecture {
        Architecture::Llama | Architecture::Mistral3 | Architecture::Granite => {
            &[FREQS, SHORT, LONG]
        }
        Architecture::Gemma4 => &[FREQS],
        Architecture::Phi3 => &[SHORT, LONG],
        _ => &[],
    }
}

/// What llama.cpp multiplies a YaRN model's `attn_factor` by.
fn yarn_growth(factor: f64) -> f64 {
    0.1 * factor.max(1.0).ln() + 1.0
}

/// The rope that `keys` and `factors` describe.
pub fn read(
    keys: &Config,
    architecture: Architecture,
    factors: &Factors,
    [head_dim, context]: [usize; 2],
) -> Result<Rope> {
    // Gemma 4's factors have a meaning of their own.
    let none = Factors::new();
    let factors = if architecture == Architecture::Gemma4 { &none } else { factors };
    let rotated = keys.size(ROTATED)?.unwrap_or(head_dim);
    let trained = keys.size(TRAINED)?.unwrap_or(context);
    let kind = keys.get::<String>(KIND)?.unwrap_or("linear".into());
    let factor = keys.get::<f64>(FACTOR)?.or(keys.get("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
    let mut rope = Rope::new(keys.positive(THETA)?.unwrap_or(10_000.0), RopeScaling::None);
    rope.amplitude = keys.positive(AMPLITUDE)?.unwrap_or(1.0);
    rope.rotary_share = rotated as f64 / head_dim as f64;
    if rope.rotary_dim(head_dim) != rotated {
        rope.rotary_share = rope.rotary_share.next_up();
    }
    keys.pass_over(&[FINETUNED]);
    let ([mut beta_fast, mut beta_slow], mut mscale_all_dim) = ([32.0, 1.0], 0.0);
    if architecture == Architecture::Mistral3 {
        beta_fast = keys.positive(BETAS[0])?.unwrap_or(beta_fast);
        beta_slow = keys.positive(BETAS[1])?.unwrap_or(beta_slow);
        mscale_all_dim = keys.get(LOG_MULTIPLIER)?.unwrap_or(mscale_all_dim);
    }

    let list = |name| {
        factors
            .get(name)
            .map(|list| list.iter().map(|&x| float(x).as_f64().unwrap_or(0.0)).collect())
    };
    let lists = list(FREQS).zip(list(FREQS)).or(list(SHORT).zip(list(LONG)));
    rope.scaling = match (kind.as_str(), lists) {
        ("none" | "linear" | "longrope", Some((short, long))) if factor == 1.0 => {
            RopeScaling::Factors { short, long, trained }
        }
        (_, Some(_)) => {
            return Err(
                keys.unsupported(KIND, "a file with rope factors can have no other scaling")
            );
        }
        _ if !factors.is_empty() => {
            return Err(keys.error(KIND, format!("needs `{SHORT}` and `{LONG}` together")));
        }
        ("yarn", None) => {
            let growth = yarn_growth(factor);
            rope.amplitude *= growth / (mscale_all_dim * (growth - 1.0) + 1.0);
            RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate: true, trained }
        }
        ("none" | "linear" | "longrope", None) if rope.amplitude != 1.0 => {
            return Err(keys.unsupported(AMPLITUDE, "only YaRN and LongRoPE have one"));
        }
        ("none" | "linear" | "longrope", None) if factor == 1.0 => RopeScaling::None,
        ("none" | "linear" | "longrope", None) => RopeScaling::Linear { factor },
        _ => {
            return Err(keys.unsupported(KIND, "the types are none, linear, yarn and longrope"));
        }
    };
    let llama3 = factors
        .get(FREQS)
        .filter(|list| list.len() == rotated / 2)
        .and_then(|list| as_llama3(&rope, list, head_dim));
    Ok(llama3.unwrap_or(rope))
}

/// Spells the rope in `config` as transformers 5 does, and returns that block.
pub fn as_parameters(config: &mut Object) -> &mut Value {
    let stated = config.shift_remove("rope_scaling").filter(|block| !block.is_null());
    let mut block = stated.unwrap_or(json!({"rope_type": "default"}));
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = config.shift_remove(key) {
            block[key] = value;
        }
    }
    config.entry("rope_parameters").or_insert(block)
}

/// Makes `config` Ministral 3's, if the queries of a text that fits in the `context` are scaled.
pub fn read_temperature(keys: &Config, context: usize, config: &mut Object) -> Result<()> {
    let trained = keys.size(TRAINED)?.unwrap_or(context);
    let beta = keys.get::<f64>(TEMPERATURE)?.filter(|&beta| beta != 0.0 && trained < context);
    if let Some(beta) = beta {
        config.insert("model_type".into(), json!("ministral3"));
        let block = as_parameters(config);
        block["llama_4_scaling_beta"] = json!(beta);
        block["original_max_position_embeddings"] = json!(trained);
    }
    Ok(())
}

/// The llama3 scaling that these factors were made from, if it has the usual bands. Every Hugging
/// Face loader knows that spelling.
fn as_llama3(rope: &Rope, factors: &[f32], head_dim: usize) -> Option<Rope> {
    let factor = float(factors.last()?).as_f64().filter(|_| rope.amplitude == 1.0)?;
    let scaling = |power: u32| RopeScaling::Llama3 {
        factor,
        low_freq_factor: 1.0,
        high_freq_factor: 4.0,
        trained: 1 << power,
    };
    let mut candidates = (2..24).map(|power| Rope { scaling: scaling(power), ..rope.clone() });
    candidates.find(|candidate| candidate.same_as(rope, head_dim, usize::MAX))
}

/// The tensors of factors that the rope of `s` needs, as far as the architecture has them.
pub fn factors(architecture: Architecture, s: &Settings) -> Factors {
    let (Some(rope), head_dim) = (s.rope(), s.attention().head_dim) else { return Factors::new() };
    if architecture == Architecture::Gemma4 {
        return [(FREQS, gemma4::factors(rope, head_dim))].into();
    }
    let narrow = |list: &[f64]| list.iter().map(|&x| x as f32).collect::<Vec<_>>();
    let (short, long) = match &rope.scaling {
        RopeScaling::Factors { short, long, .. } => (narrow(short), narrow(long)),
        RopeScaling::Llama3 { factor, .. } => {
            let plain = Rope { scaling: RopeScaling::None, ..rope.clone() };
            let pairs =
                plain.frequencies(head_dim, 1).into_iter().zip(rope.frequencies(head_dim, 1));
            // The lowest band is divided by `factor` itself, which a quotient may just miss.
            let snap = |x: f32| {
                if (x / *factor as f32 - 1.0).abs() < 2.0 * f32::EPSILON {
                    *factor as f32
                } else {
                    x
                }
            };
            let list: Vec<_> = pairs.map(|(plain, scaled)| snap(plain / scaled)).collect();
            (list.clone(), list)
        }
        _ => return Factors::new(),
    };
    match tensors(architecture) {
        [] => Factors::new(),
        [FREQS, ..] if short == long => [(FREQS, short)].into(),
        _ => [(SHORT, short), (LONG, long)].into(),
    }
}

/// States as much of the rope of `s` as llama.cpp heeds.
pub fn write(architecture: Architecture, s: &Settings, keys: &mut Object) {
    let Some(rope) = s.rope() else { return };
    let mut put = |key: &str, value: Value| drop(keys.insert(key.into(), value));
    put(THETA, number(rope.theta));
    put(ROTATED, json!(rope.rotary_dim(s.attention().head_dim)));
    let factors = factors(architecture, s);
    // Under the type `none`, llama.cpp would silently ignore `--rope-freq-scale`.
    put(KIND, json!("linear"));
    match rope.scaling {
        RopeScaling::Linear { factor } => put(FACTOR, number(factor)),
        RopeScaling::Yarn { factor, trained, beta_fast, beta_slow, .. } => {
            if architecture == Architecture::Mistral3 {
                put(BETAS[0], number(beta_fast));
                put(BETAS[1], number(beta_slow));
            }
            put(KIND, json!("yarn"));
            put(FACTOR, number(factor));
            put(TRAINED, json!(trained));
            put(AMPLITUDE, number(rope.amplitude / yarn_growth(factor)));
        }
        RopeScaling::Factors { trained, .. } if !factors.is_empty() => {
            if factors.contains_key(LONG) {
                put(KIND, json!("longrope"));
            }
            put(TRAINED, json!(trained));
            put(AMPLITUDE, number(rope.amplitude));
        }
        _ => put(FACTOR, number(1.0)),
    }
    if let Some(temperature) = s.attention().temperature {
        put(TEMPERATURE, number(temperature.beta.into()));
        put(TRAINED, json!(temperature.trained));
    }
}
