//! Rotary position settings, in both config spellings, and the frequencies that they give.

use std::f64::consts::TAU;
use std::fmt;

use serde_json::{Value, json};

use crate::config::Config;
use crate::json::Object;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// Raises theta once the context is longer than `trained`.
    Dynamic {
        factor: f64,
        trained: usize,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        trained: usize,
    },
}

impl Rope {
    /// Reads `rope_theta` with `rope_scaling` (transformers 4), or `rope_parameters` (5).
    pub(crate) fn read(config: &Config, max_positions: usize) -> Result<Self> {
        if config.get("rope_interleaved")? == Some(true) {
            return Err(config.unsupported("rope_interleaved", "only half-split pairs are"));
        }
        refuse_partial_rotary(config)?;
        let mut theta = config.positive("rope_theta")?;
        let mut scaling = None;
        for key in ["rope_scaling", "rope_parameters"] {
            let Some(block) = config.section(key)? else { continue };
            // The two versions of transformers would each follow their own spelling.
            let conflict = |what| config.error(key, format!("contradicts {what}; keep only one"));
            let inner = block.positive("rope_theta")?;
            if let (Some(inner), Some(outer)) = (inner, theta)
                && inner != outer
            {
                return Err(conflict(format!("`rope_theta` ({inner} against {outer})")));
            }
            theta = inner.or(theta);
            let found = read_scaling(&block, max_positions)?;
            if scaling.replace(found).is_some_and(|earlier| earlier != found) {
                return Err(conflict("`rope_scaling`".into()));
            }
        }
        Ok(Self { theta: theta.unwrap_or(10_000.0), scaling: scaling.unwrap_or(RopeScaling::None) })
    }

    /// Writes the transformers 4 spelling, which both versions read.
    pub(crate) fn write(&self, config: &mut Object) {
        let scaling = match self.scaling {
            RopeScaling::None => Value::Null,
            RopeScaling::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
            RopeScaling::Dynamic { factor, .. } => {
                json!({"rope_type": "dynamic", "factor": factor})
            }
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, trained } => json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low_freq_factor,
                "high_freq_factor": high_freq_factor,
                "original_max_position_embeddings": trained,
            }),
        };
        config.shift_remove("rope_parameters");
        config.insert("rope_theta".into(), self.theta.into());
        config.insert("rope_scaling".into(), scaling);
    }

    /// Whether a pass that ends at `context` tokens rotates differently from shorter ones.
    pub fn is_stretched(&self, context: usize) -> bool {
        matches!(self.scaling, RopeScaling::Dynamic { trained, .. } if context > trained)
    }

    /// Radians per position for each of the `head_dim / 2` pairs, in a pass that ends at
    /// `context` tokens.
    pub fn frequencies(&self, head_dim: usize, context: usize) -> Vec<f32> {
        let d = head_dim as f64;
        let theta = match self.scaling {
            RopeScaling::Dynamic { factor, trained } if self.is_stretched(context) => {
                let stretch = factor * context as f64 / trained as f64 - (factor - 1.0);
                self.theta * stretch.powf(d / (d - 2.0))
            }
            _ => self.theta,
        };
        let scaled = |frequency: f64| match self.scaling {
            RopeScaling::None | RopeScaling::Dynamic { .. } => frequency,
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                trained,
            } => {
                let turns = trained as f64 * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        };
        (0..head_dim / 2).map(|pair| scaled(theta.powf(-2.0 * pair as f64 / d)) as f32).collect()
    }
}

fn refuse_partial_rotary(config: &Config) -> Result<()> {
    match config.get::<f64>("partial_rotary_factor")? {
        Some(share) if share != 1.0 => {
            Err(config.unsupported("partial_rotary_factor", "rope must cover the whole head"))
        }
        _ => Ok(()),
    }
}

fn read_scaling(block: &Config, max_positions: usize) -> Result<RopeScaling> {
    const TRAINED: &str = "original_max_position_embeddings";
    refuse_partial_rotary(block)?;
    let (new, old) = (block.get::<String>("rope_type")?, block.get::<String>("type")?);
    if new.is_some() && old.is_some() && new != old {
        return Err(block.error("type", "contradicts `rope_type`; keep only one"));
    }
    let key = if new.is_some() { "rope_type" } else { "type" };
    let number = |key| block.require(key, block.positive(key)?);
    let scaling = match new.or(old).as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: number("factor")? },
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
            trained: block.size(TRAINED)?.unwrap_or(max_positions),
        },
        Some(_) => {
            let hint = "the rope types are default, linear, dynamic and llama3";
            return Err(block.unsupported(key, hint));
        }
    };
    match block.unread().first() {
        None => Ok(scaling),
        Some(key) => Err(Error::unsupported(
            format!("the rope setting `{key}`"),
            "it may change the numbers; remove it if it does not",
        )),
    }
}

impl fmt::Display for Rope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "theta {}", self.theta)?;
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::Linear { factor } => write!(f, ", linear x{factor}"),
            RopeScaling::Dynamic { factor, trained } => {
                write!(f, ", dynamic x{factor} past {trained}")
            }
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, trained } => write!(
                f,
                ", llama3 x{factor} (bands {low_freq_factor} to {high_freq_factor}, length {trained})"
            ),
        }
    }
}
