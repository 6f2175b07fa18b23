//! Holds each group of tokens to the noise that a correct engine would have.
//!
//! The noise of each precision comes from a perturbed replay of the same sequences. The precisions
//! are tried from the finest, and no further than is needed.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Code, FloatTypeExt};

use super::distribution::{Distribution, Logprobs};
use super::edit::Edit;
use super::thresholds::{
    DEVIATIONS_OF_A_CHOICE, LEAST_NOISE, LEAST_SHARE, LONG_FROM, NOISE_FLOORS, ONE_TOKEN_LIMITS,
    TRIMMED_SHARE, UNEVENNESS, WEIGHT_NOISE_FLOORS,
};
use super::tokens::{Models, Token, norm};
use crate::endpoint::{Evidence, Purpose};
use crate::replay::native::arithmetic::{Arithmetic, Cache, Inputs};
use crate::replay::native::narrow::{self, Narrow, Rounder};
use crate::replay::torch::Numerics;
use crate::{Error, Result};

/// The bits that are allowed for where a server does not say, as fewer are rare.
const LEAST_COMMON_BITS: u8 = 4;
/// llama.cpp's 8-bit caches and activations, and the activations of its k-quants, of up to 6 bits.
pub const Q8_0: Rounder = Rounder::by_peak(Narrow::Int8, narrow::Group::Columns(32));
pub const Q8_K: Rounder = Rounder::by_peak(Narrow::Int8, narrow::Group::Columns(K_BLOCK));
pub const K_BLOCK: usize = 256;

/// Tokens that an engine computes in the same way. A fault in one shows in most of the later ones too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Prefill,
    Decode,
    Rollouts,
    Long,
    Own,
    Chat,
    Cached,
    Concurrent,
}

impl Group {
    pub fn of(token: &Token) -> Self {
        let is_late = token.position() >= LONG_FROM;
        match token.sequence.purpose {
            Purpose::Long | Purpose::Rollout if is_late => Self::Long,
            Purpose::Short | Purpose::Long if token.seen.at <= 0 => Self::Prefill,
            Purpose::Short | Purpose::Long => Self::Decode,
            Purpose::Rollout => Self::Rollouts,
            Purpose::Own => Self::Own,
            Purpose::Chat => Self::Chat,
            Purpose::Cached => Self::Cached,
            Purpose::Concurrent => Self::Concurrent,
        }
    }

    /// Its name among the report's stages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Rollouts => "rollouts",
            Self::Long => "long-context",
            Self::Own => "prompt",
            Self::Chat => "chat",
            Self::Cached => "cached-prefix",
            Self::Concurrent => "concurrent",
        }
    }
}

/// The coarsest precision that the engine's noise calls for.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Precision {
    F16,
    Bf16,
    /// What the user declared, short of weights.
    Assumed,
    /// A cache or activations in 8 bits.
    EightBits,
    Weights,
}

pub struct Judged {
    pub group: Group,
    /// In nats, and so about the relative error of a probability.
    pub error: f64,
    pub limit: f64,
    precision: Precision,
}

impl Judged {
    pub fn passes(&self) -> bool {
        self.error <= self.limit
    }
}

pub struct Assessment {
    pub edits: Vec<Edit>,
    /// These four have an item for each token.
    pub predicted: Vec<Distribution>,
    pub expected: Vec<Logprobs>,
    pub errors: Vec<f64>,
    /// Those of the coarsest precision that was replayed. They say which tokens are sensitive.
    pub floors: Vec<f64>,
    pub groups: Vec<Judged>,
    /// The bits of the weights whose noise has the size of the error.
    pub bits: Option<f64>,
}

/// What an engine may have lost.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub assumed: Arithmetic,
    /// For a server, its cache and its activations in 8 bits.
    eight_bits: Option<Arithmetic>,
    /// The coarsest codes that its weights may have, if they may be quantized beyond the model's.
    pub weights: Option<Code>,
    /// Whether the server or the user says that they are.
    pub is_known_quantized: bool,
}

impl Allowance {
    pub fn new(evidence: &Evidence, assumed: Arithmetic, is_quantized: bool) -> Self {
        let stated = evidence.server.as_ref().map(|server| server.weight_bits);
        let weights = match stated {
            None | Some(Some(16..)) => None,
            _ if is_quantized => None,
            Some(bits) => Some(Code::Int(bits.unwrap_or(LEAST_COMMON_BITS))),
        };
        let eight_bits = stated.map(|bits| {
            // The servers that state their bits are llama.cpp's, which has no FP8.
            let cache = if bits.is_some() { Q8_0 } else { Rounder::unscaled(Narrow::E4M3) };
            let activations = match bits {
                None if is_quantized => Some(Inputs::Stated),
                Some(..=6) => Some(Inputs::Rounded(Q8_K)),
                Some(16..) => None,
                _ => Some(Inputs::Rounded(Q8_0)),
            };
            Arithmetic { cache: Some(Cache::new(cache)), activations, ..Arithmetic::default() }
        });
        let is_stated = stated.flatten().is_some_and(|bits| bits < 16);
        Self {
            assumed: Arithmetic { weights: None, ..assumed },
            eight_bits,
            weights: assumed.weights.or(weights),
            is_known_quantized: is_stated || is_quantized || assumed.weights.is_some(),
        }
    }
}

/// The tokens of some evidence, and what they are held to.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub models: Models<'a>,
    pub tokens: &'a [Token<'a>],
    pub allowance: Allowance,
}

/// A mean of few tokens is less sure.
fn slack(tokens: usize) -> f64 {
    1.0 + (tokens as f64).sqrt().recip()
}

impl Judge<'_> {
    pub fn assess(self, edits: &[Edit]) -> Result<Assessment> {
        let predicted = self.models.predict(self.tokens, edits, None)?;
        let expected = self.logprobs(&predicted, edits);
        if edits.is_empty() && expected.iter().any(|own| own.0[0].1.is_nan()) {
            let problem = "the model's own logits are not numbers".into();
            return Err(Error::Incomparable {
                problem,
                hint: "`bloomery inspect` checks its weights",
            });
        }
        let errors = self.tokens.iter().map(|token| norm(&token.residual(&expected[token.index])));
        let mut found = Assessment {
            edits: edits.into(),
            errors: errors.collect(),
            predicted,
            expected,
            floors: Vec::new(),
            groups: Vec::new(),
            bits: None,
        };
        let Allowance { assumed, eight_bits, weights, .. } = self.allowance;
        let rounding = self.floors(&found, Arithmetic::default())?;
        let finer = f64::from(FloatType::F16.unit_roundoff() / FloatType::Bf16.unit_roundoff());
        let scaled = rounding.iter().map(|floor| (floor * finer).max(LEAST_NOISE));
        self.hold_to(&mut found, Precision::F16, scaled.collect(), NOISE_FLOORS);
        self.hold_to(&mut found, Precision::Bf16, rounding, NOISE_FLOORS);
        let declared = Some(assumed).filter(|own| *own != Arithmetic::default());
        let coarser = [(Precision::Assumed, declared), (Precision::EightBits, eight_bits)];
        for (precision, arithmetic) in coarser {
            if let Some(arithmetic) = arithmetic.filter(|_| !found.passes()) {
                let floors = self.floors(&found, assumed.or(arithmetic))?;
                // A prefill may read its keys before they are rounded.
                let even = self.even_limit(&found.errors, &floors, |token| token.seen.at > 0);
                self.hold_to(&mut found, precision, floors, NOISE_FLOORS.min(even));
            }
        }
        let is_settled =
            found.passes() && (weights.is_none() || found.precision() <= Precision::Assumed);
        if !is_settled {
            self.allow_for_weights(&mut found)?;
        }
        Ok(found)
    }

    /// Measures the noise in bits, and allows for it if the weights may be quantized.
    fn allow_for_weights(self, found: &mut Assessment) -> Result<()> {
        let code = self.allowance.weights.unwrap_or(Code::Int(LEAST_COMMON_BITS));
        // Engines that multiply codes round their activations too.
        let activations = self.allowance.eight_bits.and_then(|own| own.activations);
        let quantized = Arithmetic { weights: Some(code), activations, ..Arithmetic::default() };
        let floors = self.floors(found, self.allowance.assumed.or(quantized))?;
        let all: Vec<_> = self.tokens.iter().collect();
        found.bits =
            Some(f64::from(code.bits()) - self.ratio(&all, &found.errors, &floors, false).log2());
        if self.allowance.weights.is_none() {
            return Ok(());
        }
        let even = self.even_limit(&found.errors, &floors, |_| true);
        self.hold_to(found, Precision::Weights, floors, WEIGHT_NOISE_FLOORS.min(even));
        Ok(())
    }

    /// The noise floors that a group may have, given the quietest. A loss of precision makes all the
    /// tokens that it `reaches` noisy, but greedy choices may hide that by chance.
    fn even_limit(self, errors: &[f64], floors: &[f64], reaches: impl Fn(&Token) -> bool) -> f64 {
        let at_most = |(_, mut own): (Group, Vec<&Token>)| {
            own.retain(|token| reaches(token) && !token.is_choice());
            (!own.is_empty()).then(|| self.ratio(&own, errors, floors, false) * slack(own.len()))
        };
        UNEVENNESS * self.groups().into_iter().filter_map(at_most).fold(f64::INFINITY, f64::min)
    }

    pub fn logprobs(self, predicted: &[Distribution], edits: &[Edit]) -> Vec<Logprobs> {
        self.tokens.iter().map(|token| token.logprobs(&predicted[token.index], edits)).collect()
    }

    fn floors(self, found: &Assessment, arithmetic: Arithmetic) -> Result<Vec<f64>> {
        let noise = Numerics::new(FloatType::Bf16, arithmetic);
        let perturbed = self.models.predict(self.tokens, &found.edits, Some(&noise))?;
        let pairs = found.expected.iter().zip(self.logprobs(&perturbed, &found.edits));
        let floor = |(token, (exact, perturbed)): (&Token, _)| token.noise_floor(exact, &perturbed);
        Ok(self.tokens.iter().zip(pairs).map(floor).collect())
    }

    pub fn groups(&self) -> Vec<(Group, Vec<&Token<'_>>)> {
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        self.tokens
            .iter()
            .for_each(|token| groups.entry(Group::of(token)).or_default().push(token));
        groups.into_iter().collect()
    }

    /// Gives each group that has not passed yet the limit of `precision`, if that is wider.
    fn hold_to(self, found: &mut Assessment, precision: Precision, floors: Vec<f64>, allowed: f64) {
        for (index, (group, tokens)) in self.groups().into_iter().enumerate() {
            let error = tokens.iter().map(|token| found.errors[token.index]).sum::<f64>()
                / tokens.len() as f64;
            let (ratio, allowed) =
                (self.ratio(&tokens, &found.errors, &floors, true), allowed * slack(tokens.len()));
            let mean_floor =
                tokens.iter().map(|token| floors[token.index]).sum::<f64>() / tokens.len() as f64;
            let limit = allowed * if ratio > 0.0 { error / ratio } else { mean_floor };
            let judged = Judged { group, error, limit, precision };
            match found.groups.get_mut(index) {
                Some(earlier) if !earlier.passes() && limit > earlier.limit => *earlier = judged,
                Some(_) => {}
                None => found.groups.push(judged),
            }
        }
        found.floors = floors;
    }

    /// The error of `tokens` in noise floors. With `each`, one token alone may raise it.
    pub fn ratio(self, tokens: &[&Token], errors: &[f64], floors: &[f64], each: bool) -> f64 {
        let each = each && !self.models.reference.settings().has_choices;
        let of_kind = |is_choice: bool| {
            let own = tokens.iter().filter(|token| token.is_choice() == is_choice);
            let mut ratios: Vec<_> =
                own.map(|token| errors[token.index] / floors[token.index]).collect();
            ratios.sort_by(f64::total_cmp);
            let kept = &ratios[..ratios.len() - (TRIMMED_SHARE * ratios.len() as f64) as usize];
            let worst = if each { ratios.last() } else { None };
            match (is_choice, worst) {
                _ if ratios.is_empty() => 0.0,
                // Most choices are right under any noise, so only the worst tell its size.
                (true, _) if self.models.reference.settings().has_choices => {
                    kept[kept.len() - 1] / DEVIATIONS_OF_A_CHOICE
                }
                (true, _) => ratios[ratios.len() - 1] / DEVIATIONS_OF_A_CHOICE,
                (false, _) => {
                    let mean = kept.iter().sum::<f64>() / kept.len() as f64;
                    mean.max(worst.unwrap_or(&0.0) / ONE_TOKEN_LIMITS)
                }
            }
        };
        match tokens.iter().all(|token| errors[token.index].is_finite()) {
            true => of_kind(false).max(of_kind(true)),
            false => f64::NAN,
        }
    }
}

impl Assessment {
    pub fn passes(&self) -> bool {
        self.groups.iter().all(Judged::passes)
    }

    pub fn fails(&self, group: Group) -> bool {
        self.groups.iter().any(|judged| judged.group == group && !judged.passes())
    }

    /// The groups whose error is clearly less than `before`.
    pub fn improved_on(&self, before: &Self) -> Vec<Group> {
        let pairs = self.groups.iter().zip(&before.groups);
        let improved =
            pairs.filter(|(own, other)| own.error < (1.0 - LEAST_SHARE / 2.0) * other.error);
        improved.map(|(own, _)| own.group).collect()
    }

    /// The coarsest that any of `groups` needs, unless one fails.
    pub fn precision_of(&self, groups: impl Fn(Group) -> bool) -> Option<Precision> {
        let mut own = self.groups.iter().filter(|judged| groups(judged.group));
        own.try_fold(Precision::F16, |coarsest, judged| {
            judged.passes().then_some(if judged.precision > coarsest {
                judged.precision
            } else {
                coarsest
            })
        })
    }

    pub fn precision(&self) -> Precision {
        self.precision_of(|_| true).unwrap_or(Precision::Weights)
    }
}
