//! Rope settings in config.json, in the spellings of transformers 4 and 5.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::config::Config;
use crate::json::Object;
use crate::{Error, Result, Rope, RopeScaling};

const TRAINED: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// What rope settings fall back on.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub theta: f64,
    pub share: f64,
    pub head_dim: usize,
    pub max_positions: usize,
    /// Keys of the block that the family reads itself, or that a text alone does not depend on.
    pub own_keys: &'static [&'static str],
}

/// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`. Where that has a block for each
/// type of layer, this is the one for full attention.
pub(crate) fn read(config: &Config, context: Context) -> Result<Rope> {
    if config.get("rope_interleaved")? == Some(true) {
        return Err(config.unsupported("rope_interleaved", "only half-split pairs are"));
    }
    let (mut theta, mut share) = (config.positive("rope_theta")?, config.positive(SHARE)?);
    let mut scaling = None;
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(block) = config.section(key)? else { continue };
        let block = block.section("full_attention")?.unwrap_or(block);
        block.pass_over(context.own_keys);
        theta = agree(config, key, "rope_theta", block.positive("rope_theta")?, theta)?;
        share = agree(config, key, SHARE, block.positive(SHARE)?, share)?;
        let found = read_scaling(&block, config.size(TRAINED)?, context.max_positions)?;
        scaling = agree(config, key, "rope_scaling", Some(found), scaling)?;
    }
    let (scaling, amplitude) = scaling.unwrap_or((RopeScaling::None, 1.0));
    let is_proportional = matches!(scaling, RopeScaling::Proportional { .. });
    let rope = Rope {
        theta: theta.unwrap_or(context.theta),
        scaling,
        rotary_share: if is_proportional { 1.0 } else { share.unwrap_or(context.share) },
        amplitude,
    };

    let rotated = rope.rotary_dim(context.head_dim);
    if rotated == 0 || rotated > context.head_dim || !rotated.is_multiple_of(2) {
        return Err(config.error(
            SHARE,
            format!("rotates {rotated} of a head's {} dimensions", context.head_dim),
        ));
    }
    if let RopeScaling::Factors { short, long, .. } = &rope.scaling
        && [short, long]
            .iter()
            .any(|list| list.len() != rotated / 2 || list.iter().any(|&x| x <= 0.0))
    {
        return Err(config.error(
            "rope_scaling",
            format!("needs {} positive short and long factors", rotated / 2),
        ));
    }
    if !(rope.amplitude as f32).is_finite() {
        return Err(config.error("rope_scaling", "gives an attention factor that is not finite"));
    }
    Ok(rope)
}

/// The block that has the rope's settings, under either name.
pub(crate) fn block<'a>(config: &Config<'a>) -> Result<Option<Config<'a>>> {
    Ok(config.section("rope_scaling")?.or(config.section("rope_parameters")?))
}

/// The rope of sliding layers, where a family gives them one of their own.
pub(crate) fn read_local(config: &Config, context: Context) -> Result<Rope> {
    let mut theta = config.positive("rope_local_base_freq")?;
    let block = config
        .section("rope_parameters")?
        .map(|all| all.section("sliding_attention"))
        .transpose()?;
    if let Some(block) = block.flatten() {
        theta = agree(
            config,
            "rope_parameters",
            "rope_local_base_freq",
            block.positive("rope_theta")?,
            theta,
        )?;
        if read_scaling(&block, None, context.max_positions)?.0 != RopeScaling::None {
            return Err(
                block.unsupported("rope_type", "only the full-attention layers may be scaled")
            );
        }
    }
    Ok(Rope::new(theta.unwrap_or(context.theta), RopeScaling::None))
}

/// The two versions of transformers would each follow their own spelling, so they must agree.
fn agree<T: PartialEq>(
    config: &Config,
    block: &str,
    key: &str,
    inner: Option<T>,
    outer: Option<T>,
) -> Result<Option<T>> {
    match (inner, outer) {
        (Some(inner), Some(outer)) if inner != outer => {
            Err(config.error(block, format!("contradicts `{key}`; keep only one")))
        }
        (inner, outer) => Ok(inner.or(outer)),
    }
}

/// The scaling and its amplitude. `outer_trained` is the original length that Phi3 keeps outside
/// the block.
fn read_scaling(
    block: &Config,
    outer_trained: Option<usize>,
    max_positions: usize,
) -> Result<(RopeScaling, f64)> {
    let (new, old) = (block.get::<String>("rope_type")?, block.get::<String>("type")?);
    let key = if new.is_some() { "rope_type" } else { "type" };
    // Early Phi3 configs call LongRoPE "su" or "yarn".
    let per_pair = block.keys().any(|key| key == "long_factor");
    let spell = |kind: String| {
        if per_pair && ["su", "yarn"].contains(&kind.as_str()) { "longrope".into() } else { kind }
    };
    let kind = agree(block, "type", "rope_type", old.map(spell), new.map(spell))?;
    let number = |key| block.require(key, block.positive(key)?);
    let trained =
        || block.size(TRAINED).map(|inner| outer_trained.or(inner).unwrap_or(max_positions));
    let stretch = || {
        Ok::<_, Error>(
            block.positive("factor")?.unwrap_or(max_positions as f64 / trained()? as f64),
        )
    };

    let mut amplitude = 1.0;
    let scaling = match kind.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: number("factor")? },
        Some("proportional") => RopeScaling::Proportional {
            share: block.positive(SHARE)?.unwrap_or(1.0).min(1.0),
            factor: block.positive("factor")?.unwrap_or(1.0),
        },
        Some("dynamic") => {
            if block.size(TRAINED)?.is_some_and(|trained| trained != max_positions) {
                let hint = "dynamic rope starts at `max_position_embeddings`; make the two equal";
                return Err(block.unsupported(TRAINED, hint));
            }
            RopeScaling::Dynamic { factor: number("factor")?, trained: max_positions }
        }
        Some("llama3") => RopeScaling::Llama3 {
            factor: number("factor")?,
            low_freq_factor: number("low_freq_factor")?,
            high_freq_factor: number("high_freq_factor")?,
            trained: trained()?,
        },
        Some("yarn") => {
            let factor = stretch()?;
            let growth = |weight| yarn_amplitude(factor, weight);
            let derived = match (block.get::<f64>("mscale")?, block.get::<f64>("mscale_all_dim")?) {
                (Some(a), Some(b)) if a != 0.0 && b != 0.0 => growth(a) / growth(b),
                _ => growth(1.0),
            };
            amplitude = block.positive("attention_factor")?.unwrap_or(derived);
            warn_of_sglang_keys(block, amplitude, derived)?;
            RopeScaling::Yarn {
                factor,
                beta_fast: block.positive("beta_fast")?.unwrap_or(32.0),
                beta_slow: block.positive("beta_slow")?.unwrap_or(1.0),
                truncate: block.get("truncate")?.unwrap_or(true),
                trained: trained()?,
            }
        }
        Some("longrope") => {
            amplitude = longrope_amplitude(stretch()?, trained()?);
            amplitude = block.positive("attention_factor")?.unwrap_or(amplitude);
            let list = |key| block.required::<Vec<f64>>(key).map(Arc::from);
            RopeScaling::Factors {
                short: list("short_factor")?,
                long: list("long_factor")?,
                trained: trained()?,
            }
        }
        Some(_) => {
            return Err(block.unsupported(
                key,
                "the rope types are default, linear, dynamic, llama3, yarn, longrope and proportional",
            ));
        }
    };
    match block.unread().first() {
        None => Ok((scaling, amplitude)),
        Some(key) => Err(Error::unsupported(
            format!("the rope setting `{key}`"),
            "it may change the numbers; remove it if it does not",
        )),
    }
}

/// SGLang heeds two keys of YaRN's first implementation, which transformers ignores. `derived` is
/// the amplitude that follows from the factor, which SGLang multiplies by `attn_factor`.
fn warn_of_sglang_keys(block: &Config, amplitude: f64, derived: f64) -> Result<()> {
    /// Several steps of the f32 in which engines hold the amplitude.
    const SAME: f64 = 1e-6;
    const IGNORED: &str = "is ignored here, as in transformers, and a conversion does not keep it";
    // This one only tells how the model was trained.
    block.pass_over(&["finetuned"]);
    if let Some(theirs) = block.positive("attn_factor")?.map(|factor| factor * derived)
        && (theirs / amplitude - 1.0).abs() > SAME
    {
        let problem = format!(
            "{IGNORED}. SGLang heeds it, and scales q and k by {theirs:.4}, not {amplitude:.4}; \
             for that result, set `attention_factor` to {theirs}"
        );
        block.warn("attn_factor", &problem);
    }
    if block.get::<f64>("extrapolation_factor")?.is_some_and(|factor| factor != 1.0) {
        block.warn("extrapolation_factor", &format!("{IGNORED}. SGLang heeds it"));
    }
    Ok(())
}

/// What YaRN multiplies q and k by, with `mscale` as its `weight`.
pub(crate) fn yarn_amplitude(factor: f64, weight: f64) -> f64 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

pub fn longrope_amplitude(stretch: f64, trained: usize) -> f64 {
    (1.0 + stretch.max(1.0).ln() / (trained as f64).ln()).sqrt()
}

/// Writes the transformers 4 spelling, which both versions read.
pub(crate) fn write(rope: &Rope, max_positions: usize, config: &mut Object) {
    let scaling = match &rope.scaling {
        RopeScaling::None => Value::Null,
        RopeScaling::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
        RopeScaling::Proportional { share, factor } => {
            json!({"rope_type": "proportional", SHARE: share, "factor": factor})
        }
        RopeScaling::Dynamic { factor, .. } => json!({"rope_type": "dynamic", "factor": factor}),
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, trained } => json!({
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low_freq_factor,
            "high_freq_factor": high_freq_factor,
            TRAINED: trained,
        }),
        RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate, trained } => with_attn_factor(
            rope.amplitude,
            *factor,
            json!({
                "rope_type": "yarn",
                "factor": factor,
                "beta_fast": beta_fast,
                "beta_slow": beta_slow,
                "truncate": truncate,
                "attention_factor": rope.amplitude,
                TRAINED: trained,
            }),
        ),
        RopeScaling::Factors { short, long, trained } => {
            config.insert(TRAINED.into(), json!(trained));
            // transformers 4 refuses a Phi3 block with any key beyond these three.
            let mut block =
                json!({"type": "longrope", "short_factor": short[..], "long_factor": long[..]});
            if rope.amplitude
                != longrope_amplitude(max_positions as f64 / *trained as f64, *trained)
            {
                block["attention_factor"] = rope.amplitude.into();
            }
            block
        }
    };
    config.shift_remove("rope_parameters");
    config.insert("rope_theta".into(), rope.theta.into());
    config.insert("rope_scaling".into(), scaling);
    if rope.rotary_share != 1.0 {
        config.insert(SHARE.into(), rope.rotary_share.into());
    }
}

/// SGLang ignores `attention_factor`, and multiplies the amplitude that follows from `factor` by
/// `attn_factor`. transformers warns of that key, so it is written only where it matters.
fn with_attn_factor(amplitude: f64, factor: f64, mut block: Value) -> Value {
    let ratio = amplitude / yarn_amplitude(factor, 1.0);
    // An amplitude that comes from GGUF was rounded to f32.
    if (ratio - 1.0).abs() > f32::EPSILON.into() {
        block["attn_factor"] = ratio.into();
    }
    block
}
