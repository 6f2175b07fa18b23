//! Rotary positions: the frequencies that each kind of scaling gives.

use std::f64::consts::TAU;
use std::fmt;
use std::sync::Arc;

/// Frequencies that were stored as f32 factors are this close to those they were made from.
const SAME_FREQUENCY: f32 = 1e-6;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
    /// The share of each head, from its start, that is rotated.
    pub rotary_share: f64,
    /// Multiplies the rotated dimensions.
    pub amplitude: f64,
}

/// `trained` is the context length that the model had before it was scaled.
#[derive(Clone, Debug, PartialEq)]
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
    Yarn {
        factor: f64,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
        trained: usize,
    },
    /// Only this `share` of the pairs turns: the fastest, each slowed by `factor`.
    Proportional {
        share: f64,
        factor: f64,
    },
    /// Divides each pair's frequency by its own factor: `long` once the context is longer than
    /// `trained`, and `short` until then. This is LongRoPE, and how GGUF stores llama3 scaling.
    Factors {
        short: Arc<[f64]>,
        long: Arc<[f64]>,
        trained: usize,
    },
}

impl Rope {
    /// Rope over whole heads, with no change of amplitude.
    pub fn new(theta: f64, scaling: RopeScaling) -> Self {
        Self { theta, scaling, rotary_share: 1.0, amplitude: 1.0 }
    }

    /// The dimensions of a head that are rotated. Dimension `j` pairs with `j` plus half of them.
    pub fn rotary_dim(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.rotary_share) as usize
    }

    /// The context length past which the frequencies change, if there is one.
    fn onset(&self) -> Option<usize> {
        match &self.scaling {
            RopeScaling::Dynamic { trained, .. } => Some(*trained),
            RopeScaling::Factors { short, long, trained } if short != long => Some(*trained),
            _ => None,
        }
    }

    /// Whether a pass that ends at `context` tokens rotates differently from shorter ones.
    pub fn is_stretched(&self, context: usize) -> bool {
        self.onset().is_some_and(|onset| context > onset)
    }

    /// Whether `other` rotates alike in every context of up to `longest` tokens, however each is
    /// spelled.
    pub fn same_as(&self, other: &Self, head_dim: usize, longest: usize) -> bool {
        let close = |a: f32, b: f32| (a - b).abs() <= SAME_FREQUENCY * a.abs();
        let onsets = [self.onset(), other.onset()].into_iter().flatten();
        let mut contexts = onsets.flat_map(|onset| [onset + 1, 2 * onset + 1]).chain([1]);
        close(self.amplitude as f32, other.amplitude as f32)
            && contexts.all(|context| {
                let [a, b] =
                    [self, other].map(|rope| rope.frequencies(head_dim, context.min(longest)));
                a.len() == b.len() && a.into_iter().zip(b).all(|(a, b)| close(a, b))
            })
    }

    /// Radians per position for each rotated pair, in a pass that ends at `context` tokens.
    pub fn frequencies(&self, head_dim: usize, context: usize) -> Vec<f32> {
        let d = self.rotary_dim(head_dim) as f64;
        let theta = match self.scaling {
            RopeScaling::Dynamic { factor, trained } if context > trained => {
                let stretch = factor * context as f64 / trained as f64 - (factor - 1.0);
                self.theta * stretch.powf(d / (d - 2.0))
            }
            _ => self.theta,
        };
        let blend = |kept: f64, factor: f64| {
            let kept = kept.clamp(0.0, 1.0);
            kept + (1.0 - kept) / factor
        };
        let scaled = |pair: usize| {
            let frequency = theta.powf(-2.0 * pair as f64 / d);
            let multiplier = match self.scaling {
                RopeScaling::None | RopeScaling::Dynamic { .. } => 1.0,
                RopeScaling::Linear { factor } => 1.0 / factor,
                RopeScaling::Proportional { share, factor } => {
                    f64::from(pair < (share * d / 2.0) as usize) / factor
                }
                RopeScaling::Llama3 {
                    factor,
                    low_freq_factor: low,
                    high_freq_factor: high,
                    trained,
                } => blend((trained as f64 * frequency / TAU - low) / (high - low), factor),
                RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate, trained } => {
                    // The pair that makes this many turns over the trained length.
                    let pair_with =
                        |turns: f64| d * (trained as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
                    let (low, high) = (pair_with(beta_fast), pair_with(beta_slow));
                    let (low, high) =
                        if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                    let (low, high) = (low.max(0.0), high.min(d - 1.0));
                    blend(
                        1.0 - (pair as f64 - low) / if low == high { 0.001 } else { high - low },
                        factor,
                    )
                }
                RopeScaling::Factors { ref short, ref long, trained } => {
                    1.0 / if context > trained { long[pair] } else { short[pair] }
                }
            };
            (frequency * multiplier) as f32
        };
        (0..self.rotary_dim(head_dim) / 2).map(scaled).collect()
    }
}

impl fmt::Display for Rope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "theta {}", self.theta)?;
        match &self.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => write!(f, ", linear x{factor}")?,
            RopeScaling::Proportional { share, factor } => {
                write!(f, ", on the fastest {share} of the pairs, linear x{factor}")?
            }
            RopeScaling::Dynamic { factor, trained } => {
                write!(f, ", dynamic x{factor} past {trained}")?
            }
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                trained,
            } => {
                write!(f, ", llama3 x{factor} (bands {low} to {high}, length {trained})")?;
            }
            RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate, trained } => {
                let ends = if *truncate { "" } else { ", not truncated" };
                write!(
                    f,
                    ", yarn x{factor} (betas {beta_slow} to {beta_fast}, length {trained}{ends})"
                )?;
            }
            RopeScaling::Factors { short, long, trained } => {
                let [short, long] =
                    [short, long].map(|factors| factors.iter().sum::<f64>() / factors.len() as f64);
                write!(
                    f,
                    ", a factor for each pair (mean {short:.6}, and {long:.6} past {trained})"
                )?;
            }
        }
        if self.rotary_share != 1.0 {
            write!(f, ", on {} of each head", self.rotary_share)?;
        }
        if self.amplitude != 1.0 {
            write!(f, ", amplitude {}", self.amplitude as f32)?;
        }
        Ok(())
    }
}
