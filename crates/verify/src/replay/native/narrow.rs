//! The narrow number types that engines round to for speed, and how they scale values into them.

use std::fmt;

use bloomery_checkpoint::internal::E4M3_MAX;
use bloomery_runtime::internal::Matrix;

const E5M2_MAX: f32 = 57344.0;
const INT8_MAX: f32 = 127.0;
const INT4_MAX: f32 = 7.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Narrow {
    /// Ten bits after the point. Within its range, f16 is the same.
    Tf32,
    /// The same with the other bits cut off, as tensor cores do with f32 that was not converted.
    Tf32Truncated,
    Bf16,
    E4M3,
    E5M2,
    Int8,
    Int4,
}

impl Narrow {
    /// The largest value, if values have to be scaled to fit.
    pub fn top(self) -> Option<f32> {
        match self {
            Self::Tf32 | Self::Tf32Truncated | Self::Bf16 => None,
            Self::E4M3 => Some(E4M3_MAX),
            Self::E5M2 => Some(E5M2_MAX),
            Self::Int8 => Some(INT8_MAX),
            Self::Int4 => Some(INT4_MAX),
        }
    }

    /// The distance between its two values on either side of `x`.
    pub fn step(self, x: f32) -> f32 {
        // The bits after the point, and the exponent below which the step stops shrinking.
        let (bits, least) = match self {
            Self::Tf32 | Self::Tf32Truncated => (10, -116),
            Self::Bf16 => (7, -119),
            Self::E4M3 => (3, -6),
            Self::E5M2 => (2, -14),
            Self::Int8 | Self::Int4 => return 1.0,
        };
        let exponent = ((x.to_bits() >> 23 & 0xff) as i32 - 127).max(least);
        f32::from_bits(((exponent - bits + 127) as u32) << 23)
    }

    /// The largest relative error of rounding to it.
    pub fn unit_roundoff(self) -> f32 {
        self.step(1.0) / if self == Self::Tf32Truncated { 1.0 } else { 2.0 }
    }

    /// It never saturates. An engine that does has a fault.
    pub fn round(self, x: f32) -> f32 {
        let step = self.step(x);
        step * if self == Self::Tf32Truncated {
            (x / step).trunc()
        } else {
            (x / step).round_ties_even()
        }
    }
}

impl fmt::Display for Narrow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Tf32 => "TF32 or f16",
            Self::Tf32Truncated => "TF32 by truncation",
            Self::Bf16 => "bf16",
            Self::E4M3 => "FP8 (E4M3)",
            Self::E5M2 => "FP8 (E5M2)",
            Self::Int8 => "INT8",
            Self::Int4 => "INT4",
        })
    }
}

/// The values that share a scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Group {
    Tensor,
    Token,
    Columns(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// Values are rounded as they are.
    None,
    /// The type's largest value stands for this multiple of the group's largest magnitude.
    Peak(Group, f32),
    /// 256 integers span the group's least to its greatest value.
    Range(Group),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rounder {
    pub to: Narrow,
    pub scaling: Scaling,
}

impl Rounder {
    pub const fn unscaled(to: Narrow) -> Self {
        Self { to, scaling: Scaling::None }
    }

    pub const fn by_peak(to: Narrow, group: Group) -> Self {
        Self { to, scaling: Scaling::Peak(group, 1.0) }
    }

    pub fn round(self, x: &Matrix) -> Matrix {
        self.map(x, |x| self.to.round(x))
    }

    /// The variance of each value's rounding error.
    pub fn variance(self, x: &Matrix) -> Matrix {
        self.map(x, |x| self.to.step(x)).map(|step| step * step / 12.0)
    }

    /// `scale · f(x / scale)` for each value.
    fn map(self, x: &Matrix, f: impl Fn(f32) -> f32) -> Matrix {
        let mut y = x.clone();
        let size = match self.scaling {
            Scaling::None => return x.map(f),
            Scaling::Peak(group, _) | Scaling::Range(group) => match group {
                Group::Tensor => x.values().len().max(1),
                Group::Token => x.width(),
                Group::Columns(columns) => columns,
            },
        };
        let runs = y.values_mut().chunks_mut(size.max(x.width()));
        for group in runs.flat_map(|run| run.chunks_mut(size)) {
            let (low, high) =
                group.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
            let scale = match self.scaling {
                Scaling::Peak(_, headroom) => {
                    headroom * high.max(-low) / self.to.top().unwrap_or(1.0)
                }
                _ => (high - low) / f32::from(u8::MAX),
            };
            group
                .iter_mut()
                .for_each(|x| *x = if scale > 0.0 { scale * f(*x / scale) } else { 0.0 });
        }
        y
    }
}

impl fmt::Display for Rounder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.to)?;
        match self.scaling {
            Scaling::None => Ok(()),
            Scaling::Peak(group, _) | Scaling::Range(group) => match group {
                Group::Tensor => write!(f, " with one scale for each tensor"),
                Group::Token => write!(f, " with a scale for each token"),
                Group::Columns(columns) => write!(f, " with a scale for every {columns} values"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use bloomery_checkpoint::FloatType;
    use bloomery_checkpoint::internal::{FloatTypeExt, e4m3_to_f32};

    use super::*;

    fn seeded(width: usize) -> Matrix {
        let mut rng = fastrand::Rng::with_seed(0);
        Matrix::zeros(100, width).map(|_| (2.0 * rng.f32() - 1.0) * (8.0 * rng.f32()).exp2())
    }

    #[test]
    fn each_type_rounds_as_an_independent_encoder_does() {
        let e4m3: Vec<_> = (0..=u8::MAX).map(e4m3_to_f32).filter(|x| x.is_finite()).collect();
        for &x in seeded(20).values().iter().filter(|x| x.abs() > 1e-3) {
            assert_eq!(Narrow::Bf16.round(x), FloatType::Bf16.round(x));
            assert_eq!(Narrow::Tf32.round(x), FloatType::F16.round(x));
            assert_eq!(Narrow::Tf32Truncated.round(x), f32::from_bits(x.to_bits() & !0x1fff));
            let nearest = e4m3.iter().min_by(|a, b| (*a - x).abs().total_cmp(&(*b - x).abs()));
            assert_eq!(Narrow::E4M3.round(x), *nearest.unwrap());
        }
    }

    #[test]
    fn the_predicted_variance_is_that_of_real_rounding() {
        let x = seeded(256);
        for rounder in [
            Rounder::unscaled(Narrow::E5M2),
            Rounder::by_peak(Narrow::E4M3, Group::Token),
            Rounder::by_peak(Narrow::Int8, Group::Columns(32)),
            Rounder { to: Narrow::Int8, scaling: Scaling::Range(Group::Token) },
        ] {
            let squares = rounder.round(&x).zip(&x, |a, b| (a - b).powi(2));
            let shares = squares.zip(&rounder.variance(&x), |square, variance| square / variance);
            let mean = shares.values().iter().sum::<f32>() / shares.values().len() as f32;
            assert_relative_eq!(mean, 1.0, max_relative = 0.08);
        }
    }
}
