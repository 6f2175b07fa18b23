//! The numbers that decide a verdict on log-probabilities. Each is derived, fitted to a
//! measurement, or chosen. The measurements are those of docs/accuracy.md.

/// How many times the predicted rounding error a group of tokens may have.
///
/// Chosen, as for a whole stage of a trace.
pub const NOISE_FLOORS: f64 = 2.0;

/// The same for the noise of quantized weights that are not at hand.
///
/// Chosen. Their grid is already the coarsest in common use, so this need only cover the luck of one
/// perturbed replay.
pub const WEIGHT_NOISE_FLOORS: f64 = 1.25;

/// How many times the noise of the quietest group of tokens another may have, each in units of what
/// quantized weights would give it.
///
/// Chosen: real quantizers suit some texts better than others, which the assumed grid does not.
pub const UNEVENNESS: f64 = 2.0;

/// The share of tokens, the worst, that a group's mean leaves out.
///
/// Chosen. A token that took another expert is far off, and one perturbed replay need not show that.
pub const TRIMMED_SHARE: f64 = 0.1;

/// How many times a group's limit one token may reach, in a model that makes no such choices.
///
/// Chosen: one token's noise has a long tail, as its floor comes from a single perturbed replay.
pub const ONE_TOKEN_LIMITS: f64 = 8.0;

/// How many standard deviations of its noise count as one noise floor, for the widest gap that a
/// greedy choice crossed.
///
/// Derived: with [`NOISE_FLOORS`] it allows four, which one token in 30,000 exceeds.
pub const DEVIATIONS_OF_A_CHOICE: f64 = 2.0;

/// The least noise floor of a log-probability.
///
/// Chosen: some servers print four decimals.
pub const LEAST_NOISE: f64 = 1e-4;

/// The likeliest tokens over which a position's noise is measured.
///
/// Chosen: as many as servers give.
pub const NOISE_SAMPLE: usize = 20;

/// The position from which a token belongs to a long prompt.
///
/// Chosen: past every short probe, even inside a chat template.
pub const LONG_FROM: usize = 128;

/// The share of the error that an edit must remove from tokens that it was not fitted to.
///
/// Chosen. Quantization also flattens the logits a little, as a temperature would. On the healthy
/// servers that were measured, no edit reaches it.
pub const LEAST_SHARE: f64 = 0.2;

/// The standard errors by which it must do so.
///
/// Chosen. The tokens of one reply are not independent, which [`LEAST_SHARE`] makes up for.
pub const LEAST_SIGNIFICANCE: f64 = 3.0;

/// The share of the error that confirms a cause if quantization noise is left: where the server is
/// known to be quantized, and where it is not.
///
/// Chosen. Only a known quantization tells what is left from what a similar cause would leave.
pub const CONFIRMING_SHARES: [f64; 2] = [1.0 / 3.0, 2.0 / 3.0];

/// Two causes fit as well as each other if their errors are within this ratio.
///
/// Chosen: about two standard errors of that ratio, on 150 tokens.
pub const RIVAL_RATIO: f64 = 1.05;

/// A rounder number is preferred if it raises the error by at most this ratio.
///
/// Fitted: a parameter gains up to a tenth by chance, as the errors of one reply are alike. If the
/// rounder one is wrong, a later round corrects it.
pub const ROUNDER_RATIO: f64 = 1.12;

/// A group of tokens that passes is still searched if it has this many times the short probes' error.
///
/// Chosen: under [`UNEVENNESS`], so that a fault which only long prompts show is not left to that.
pub const SUSPICIOUS_RATIO: f64 = 1.4;
