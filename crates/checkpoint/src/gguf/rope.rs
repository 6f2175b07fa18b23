//! Rope in GGUF: a few keys, and perhaps tensors with a factor for each pair.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::header::float;
use super::layout::Architecture;
use crate::config::{Config, rope_keys};
use crate::json::Object;
use crate::{Result, Rope, RopeScaling, Settings};

const FREQS: &str = "rope_freqs.weight";
const SHORT: &str = "rope_factors_short.weight";
const LONG: &str = "rope_factors_long.weight";

const THETA: &str = "rope.freq_base";
const ROTATED: &str = "rope.dimension_count";
const KIND: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
const TRAINED: &str = "rope.scaling.original_context_length";
const AMPLITUDE: &str = "rope.scaling.attn_factor";

/// llama.cpp reads these for `mistral3` alone.
const BETAS: [&str; 2] = ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"];
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const TEMPERATURE: &str = "attention.temperature_scale";

/// The tensors of factors that a file holds, by name.
pub type Factors = BTreeMap<&'static str, Vec<f32>>;

/// The tensors of factors that llama.cpp looks for.
pub fn tensors(architecture: Architecture) -> &'static [&'static str] {
    match architecture {
        Architecture::Llama | Architecture::Mistral3 => &[FREQS, SHORT, LONG],
        Architecture::Phi3 => &[SHORT, LONG],
        _ => &[],
    }
}

/// What llama.cpp multiplies a YaRN model's `attn_factor` by.
fn yarn_growth(factor: f64) -> f64 {
    0.1 * factor.max(1.0).ln() + 1.0
}

/// States in `config` the rope that `keys` and `factors` describe.
pub fn read(
    keys: &Config,
    architecture: Architecture,
    factors: &Factors,
    [head_dim, context]: [usize; 2],
    config: &mut Object,
) -> Result<()> {
    let key = |name| architecture.key(name);
    let rotated = keys.size(&key(ROTATED))?.unwrap_or(head_dim);
    let trained = keys.size(&key(TRAINED))?.unwrap_or(context);
    let kind = keys.get::<String>(&key(KIND))?.unwrap_or("linear".into());
    let factor = keys.get::<f64>(&key(FACTOR))?.or(keys.get(&key("rope.scale_linear"))?);
    let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
    let mut rope = Rope::new(keys.positive(&key(THETA))?.unwrap_or(10_000.0), RopeScaling::None);
    rope.amplitude = keys.positive(&key(AMPLITUDE))?.unwrap_or(1.0);
    rope.rotary_share = rotated as f64 / head_dim as f64;
    if rope.rotary_dim(head_dim) != rotated {
        rope.rotary_share = rope.rotary_share.next_up();
    }
    keys.pass_over(&[&key("rope.scaling.finetuned")]);
    let ([mut beta_fast, mut beta_slow], mut mscale_all_dim) = ([32.0, 1.0], 0.0);
    if architecture == Architecture::Mistral3 {
        beta_fast = keys.positive(&key(BETAS[0]))?.unwrap_or(beta_fast);
        beta_slow = keys.positive(&key(BETAS[1]))?.unwrap_or(beta_slow);
        mscale_all_dim = keys.get(&key(LOG_MULTIPLIER))?.unwrap_or(mscale_all_dim);
        // Queries are multiplied by 1 + scale · ln(1 + ⌊position / trained⌋).
        if keys.get::<f64>(&key(TEMPERATURE))?.is_some_and(|scale| scale != 0.0)
            && trained < context
        {
            let hint = format!(
                "it scales the queries from position {trained} on, which Mistral's blocks do not \
                 do; the file opens if its `{}` is at most {trained}",
                key("context_length")
            );
            return Err(keys.unsupported(&key(TEMPERATURE), hint));
        }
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
                keys.unsupported(&key(KIND), "a file with rope factors can have no other scaling")
            );
        }
        _ if !factors.is_empty() => {
            return Err(keys.error(SHORT, format!("and `{LONG}` come together")));
        }
        ("yarn", None) => {
            let growth = yarn_growth(factor);
            rope.amplitude *= growth / (mscale_all_dim * (growth - 1.0) + 1.0);
            RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate: true, trained }
        }
        ("none" | "linear" | "longrope", None) if rope.amplitude != 1.0 => {
            return Err(keys.unsupported(&key(AMPLITUDE), "only YaRN and LongRoPE have one"));
        }
        ("none" | "linear" | "longrope", None) if factor == 1.0 => RopeScaling::None,
        ("none" | "linear" | "longrope", None) => RopeScaling::Linear { factor },
        _ => {
            return Err(
                keys.unsupported(&key(KIND), "the types are none, linear, yarn and longrope")
            );
        }
    };
    let llama3 = factors
        .get(FREQS)
        .filter(|list| list.len() == rotated / 2)
        .and_then(|list| as_llama3(&rope, list, head_dim));
    rope_keys::write(&llama3.unwrap_or(rope), context, config);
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
pub fn write(architecture: Architecture, s: &Settings, metadata: &mut Object) {
    let Some(rope) = s.rope() else { return };
    let mut put = |name, value: Value| drop(metadata.insert(architecture.key(name), value));
    let number = |x: f64| float(x as f32);
    put(THETA, number(rope.theta));
    put(ROTATED, json!(rope.rotary_dim(s.attention().head_dim)));
    let factors = factors(architecture, s);
    // Under the type `none`, llama.cpp would silently ignore `--rope-freq-scale`.
    put(KIND, json!("linear"));
    match rope.scaling {
        RopeScaling::Linear { factor } => put(FACTOR, number(factor)),
        RopeScaling::Yarn { factor, trained, .. } => {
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
}
