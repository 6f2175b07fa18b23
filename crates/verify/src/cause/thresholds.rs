//! Every number that decides whether a cause is confirmed, suspected or not named.
//!
//! Each is marked as derived, fitted or chosen, as in [`crate::tolerance::thresholds`]. The ranges
//! that a cause searches stay in its own file. A "loss" is what
//! [`Case::loss_of`](super::Case::loss_of) gives: a sum over tokens of the logarithm of the squared error.

// Confirming a cause

/// The share of the failing error that an edit may leave, in the token or head where it failed.
///
/// Chosen.
pub const MAX_FAILING_ERROR_LEFT: f64 = 0.5;

/// The share of the whole stage's error that an edit may leave, unless it reaches the noise floor.
///
/// Chosen.
pub const MAX_ERROR_LEFT: f64 = 1.0 / 3.0;

/// The multiple of a rounding noise floor that an edit must get the error down to.
///
/// Chosen. It is under 1, as that floor allows for more roundings than most engines make.
pub const AT_ROUNDING_FLOOR: f64 = 0.8;

/// The multiple of a quantization noise floor that an edit must get the error down to.
///
/// Chosen. It is over 1, as that floor is an estimate with no slack in it.
pub const AT_QUANTIZATION_FLOOR: f64 = 1.3;

/// The share of the error that a fitted edit may leave across several quantized stages, when the
/// reference is only a trace.
///
/// Fitted: a wrong theta that is fitted to a missing rope scaling leaves about a third.
pub const MAX_ERROR_LEFT_IF_AMBIGUOUS: f64 = 0.1;

/// An edit that is not confirmed is suspected if it leaves no more than this share of the error.
///
/// Chosen.
pub const SUSPECTED_ERROR_LEFT: f64 = 0.15;

/// Two edits together may leave this share of what either leaves alone.
///
/// Chosen. It is stricter than for one edit, as a pair has more ways to fit by chance.
pub const PAIR_ERROR_LEFT: f64 = 0.1;

// Choosing between causes

/// Edits whose errors are within this factor fit equally well.
///
/// Chosen.
pub const TIE_FACTOR: f64 = 1.03;

/// A cause that tied is out once it leaves this many times its rival's error at another stage.
///
/// Chosen. Neither is fitted there, so each may be a little off.
pub const RIVAL_ERROR: f64 = 1.5;

/// When edits are ranked, errors under this share of the noise floor count as equal.
///
/// Chosen. So far down, as with f32, they differ only in how well each fit converged.
pub const NEGLIGIBLE_ERROR: f64 = 0.1;

// Edits with many parameters, which can fit noise too

/// The most fitted parameters that a simple edit has. One with more is called flexible.
///
/// Chosen.
pub const MAX_SIMPLE_PARAMS: usize = 4;

/// The recorded values that an edit needs for each fitted parameter.
///
/// Chosen. Least squares then removes at most a third of the variance of pure noise, on average.
pub const VALUES_PER_PARAM: usize = 3;

/// A flexible edit is preferred to a simple one only if it leaves this many times less error.
///
/// Chosen.
pub const FLEXIBLE_PENALTY: f64 = 2.0;

/// A flexible edit may leave this share of what it leaves of a random error of the same size.
///
/// Chosen.
pub const CONTROL_ERROR_LEFT: f64 = 0.6;

// Fitting

/// The least fall in loss that counts as a better fit.
///
/// Chosen. It is one token's squared error falling by a factor of e.
pub const MIN_LOSS_FALL: f64 = 1.0;

/// Losses within this of each other count as equal, and a fit that gains less has converged.
///
/// Chosen.
pub const LOSS_TOLERANCE: f64 = 0.1 * MIN_LOSS_FALL;

/// A fitted number is rounded if that gives back no more than this share of the fall in loss.
///
/// Chosen.
pub const ROUNDING_LOSS: f64 = 0.002;

/// The share of the noise floor under which a token's error stops mattering to a fit.
///
/// Chosen.
pub const FIT_RESOLUTION: f64 = 0.5;

/// The largest noise floor that a fit believes, as a wrong scale can inflate it.
///
/// Chosen to be about INT4's. On SmolLM2 its worst stage has an error of 23%.
pub const MAX_FIT_NOISE_FLOOR: f64 = 0.2;

// The search's budget. These are all chosen for speed.

/// The search ends when the diff has taken this many times as long as its verdict. What is left of
/// the replay, with the known edits, takes at most two more: five healthy diffs in all.
pub const BUDGET_IN_VERDICTS: f64 = 3.0;

/// It never ends before the diff has taken this long: ten seconds, less what is left to do then.
pub const LEAST_BUDGET_SECONDS: f64 = 8.5;

/// Nor before the search itself has had this long. Chosen: a simple cause of the first stage takes less.
pub const LEAST_SEARCH_SECONDS: f64 = 3.0;

/// The share of that time that one cause may take on one span, so that a slow one starves no other.
pub const BUDGET_OF_ONE_CAUSE: f64 = 1.0 / 8.0;

/// The hypotheses, best first, that are judged against a full noise floor.
pub const MAX_FINALISTS: usize = 5;

/// The numbers that are fitted for one cause in a replay by PyTorch, of those that a span has.
/// Chosen for speed.
pub const FITS_PER_KIND: usize = 3;

/// How often all causes are tried in vain on failures that look alike, before those are skipped.
pub const MAX_FAILED_SEARCHES: usize = 3;

/// The most recently confirmed edits that are tried first on each later span.
pub const MAX_CONFIRMED_EDITS: usize = 8;

/// How often each of a pair of edits is fitted again with the other in place.
pub const PAIR_ROUNDS: usize = 3;

/// The further replays that may go to causes that lost a tie.
pub const MAX_TIE_RETRIES: usize = 2;

// Single causes

/// `fp16-overflow`: a value that an engine computed in f16 may be this factor above the replay's.
///
/// Chosen. It is about twenty of f16's unit roundoffs.
pub const F16_OVERFLOW_SLACK: f32 = 1.01;

/// `kv-cache-slot`: rows are suspected to be foreign if losing them leaves at most this share of the error.
///
/// Derived: the foreign rows add as much error as the loss of the right ones, so losing both leaves
/// 1/√2. The rest is room for the rows' differing weights.
pub const FOREIGN_ROWS_ERROR_LEFT: f64 = 0.9;

/// `low-rank-update`: how many times the largest that noise gives a squared singular value must be.
///
/// Chosen. Noise of uneven variance passes the edge for even noise by less.
pub const LOW_RANK_SPIKE: f64 = 1.5;
/// The narrowest weight whose rounding errors' signs are searched for an update. Fitted: the edge of
/// the noise holds for large matrices, and 5 of 80 healthy ones with a side of 32 passed it.
pub const MIN_SIGNS_SIDE: usize = 64;

/// `low-rank-update`: the factor between two squared singular values at which the update ends.
///
/// Chosen. Neighbours among those of noise are within a few percent, and an adapter's own within ten.
pub const LOW_RANK_GAP: f64 = 30.0;

/// `low-rank-update`: the squared error that it may leave in quantized weights, in that of rounding.
///
/// Chosen. Rounding comes within a few percent, and the update's weakest terms stay hidden in it.
pub const LOW_RANK_NOISE_LEFT: f64 = 1.25;

/// `low-rank-update`: the share of rows, and of columns, that an adapter touches.
///
/// Chosen.
pub const MIN_SPREAD: f64 = 0.75;

/// `low-rank-update`: the share of its squared size that may lie in the means of its groups.
///
/// Derived: halfway between an adapter's, which is one part in the group size, and the 1 of wrong zero points.
pub const MAX_GROUP_SHIFT: f64 = 0.5;

/// `misread-type`: the share of the finite values that must match, and within how many of bf16's unit roundoffs.
///
/// Chosen. Two roundings of the written value move the misread one by two steps, and unrelated values
/// come this near about once in a hundred.
pub const MIN_MISREAD_SHARE: f64 = 0.5;
pub const MISREAD_ULPS: f32 = 8.0;

/// `missing-bias`: the share of a typical token's remaining squared error that may lie along the bias.
///
/// Chosen. A model's noise is larger in some channels, so this is far above one part in the width.
pub const STEADY_BIAS: f64 = 0.05;

/// `partial-write`: a value is unwritten if it is within this share of its error of the stale one.
///
/// Chosen.
pub const STALE_VALUE_DISTANCE: f32 = 0.1;

/// `scale-factor`: a fitted gain is taken to be a stored scale that lies within this share of it.
///
/// Chosen.
pub const STORED_SCALE_MATCH: f64 = 0.02;

/// `tied-head`: above this error, the engine's head is taken to be another matrix altogether.
///
/// Chosen.
pub const OTHER_HEAD_ERROR: f64 = 0.5;

/// `unloaded-weight`: with a cosine or a fitted gain under this, two weights have nothing in common.
///
/// Chosen.
pub const UNRELATED_COSINE: f64 = 0.25;

/// `unloaded-weight`: how much a random matrix's gain may vary between tokens, as a share of its mean.
///
/// Chosen. An initialiser treats all rows and columns alike, so it amplifies every token alike.
pub const RANDOM_GAIN_SPREAD: f64 = 0.25;

// Damage that a weight shows by itself

/// The standard deviations by which a statistic must differ from chance.
///
/// Chosen. A model has thousands of modules, and a normal variable passes this once in three million.
pub const SIGNIFICANT_DEVIATIONS: f64 = 5.0;

/// Clamped zero points: the least odds ratio of code 0 in lopsided groups against balanced ones.
///
/// Fitted. Pooled over SmolLM2's projections, it is about 1 or less for correct quantizers, whether
/// or not they clip, and 2 to 3 after the clamp.
pub const MIN_CLAMP_ODDS_RATIO: f64 = 1.5;

/// Clamped zero points: the least number of surplus weights at code 0.
///
/// Chosen. Smaller counts are far from normally distributed.
pub const MIN_CLAMP_EXCESS: f64 = 10.0;

/// Clamped zero points: the least share of groups that use code 0 or code 15.
///
/// Chosen. The clamp leaves every group at one end or the other, unless GPTQ moved its extreme weight.
pub const MIN_SHARE_AT_AN_END: f64 = 0.95;

/// Shifted zero points: how near to one step the weights' mean must be. It is also the most that a
/// correct mean strays from 0.
///
/// Chosen. It is under one half, so that no mean is both.
pub const STEP_TOLERANCE: f64 = 0.4;

/// Shifted zero points: the χ² beyond which their histogram is not symmetric about the middle code.
///
/// Derived: 16 bins make 8 pairs, and a χ² of 8 degrees of freedom passes this less than once in a billion.
pub const ASYMMETRY_CHI_SQUARED: f64 = 60.0;

/// Shifted zero points: how many times better symmetry about the shifted centre must fit.
///
/// Chosen. Borrows between packed fields keep that symmetry from being exact.
pub const SHIFTED_FIT_FACTOR: f64 = 3.0;

/// Initialised weights: the fewest weights, and rows, that a matrix needs to be called random.
///
/// Chosen. With fewer, a trained matrix could pass every test by chance.
pub const MIN_RANDOM_WEIGHTS: usize = 2048;
pub const MIN_RANDOM_ROWS: usize = 4;

/// Initialised weights: what quantizing a random matrix to 4 bits can add to each statistic.
///
/// Chosen.
pub const QUANTIZATION_SLACK: f64 = 0.1;
