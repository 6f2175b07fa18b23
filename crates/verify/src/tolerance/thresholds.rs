//! Every number that decides whether a stage passes, and which failures are one finding.
//!
//! Each says where it comes from:
//!
//! - **Derived:** it follows from a number format or from statistics.
//! - **Fitted:** it was set from the measurement that is given, usually on one model.
//! - **Chosen:** it is a judgement with no measurement of its own. Its only evidence is the result
//!   of the gauntlet in `docs/accuracy.md`.
//!
//! Errors are relative L2. A stage's noise floor is the error that a correct engine is predicted
//! to have there.

// The noise model

/// The unit roundoff that an f32 engine is held to: 2⁻¹⁷, or 64 units in the last place.
///
/// Chosen. f32 engines differ by their order of summation and their `exp`, not by one rounding.
/// Over the widest real layers that comes to some tens of units in the last place.
pub const F32_ROUNDOFF: f32 = 1.0 / 131_072.0;

/// The distinct values that a tensor needs before its low bits are taken to show its type.
///
/// Chosen. Zeros, ones and other constants fit every type, and so say nothing.
pub const MIN_DISTINCT_VALUES: usize = 12;

/// How often one operation may round a value.
///
/// Derived: a norm rounds before and after its gain, and eager attention before and after it
/// scales the scores.
pub const ROUNDINGS_PER_OP: f32 = 2.0;

/// The perturbed replays that a simulated noise floor is averaged over.
///
/// Chosen for speed. Few are needed, as every limit also averages over a row or a whole stage.
pub const PERTURBED_REPLAYS: usize = 4;

/// The standard deviation that MXFP4 adds to an output, as a share of that output.
///
/// Derived. Its power-of-two scale cannot follow its group, so weights of one size all round the
/// same way, and their errors add up to a gain. Its levels are a third of their size apart, and a
/// uniform error over that step has a deviation of (1/3) / √12.
pub const MXFP4_GAIN_DEVIATION: f32 = 0.096;

/// The share that MXFP4 may clip off a group's largest weight.
///
/// Derived: a power-of-two scale can leave it just under 8, and the top code is 6.
pub const MXFP4_CLIPPING: f64 = 0.25;

/// Predicted noise grows with the engine's output only until that is this many times the reference's.
///
/// Chosen. Noise is predicted from the engine's scales, so scales that are too large would
/// otherwise raise their own limit.
pub const MAX_OUTPUT_RATIO: f64 = 2.0;

// The limits of one stage

/// The limit of a whole stage of many tokens, in noise floors. It rises to [`PART_MARGIN`] for one.
///
/// Chosen. Over a whole stage, a correct engine's error comes close to its predicted RMS.
pub const STAGE_MARGIN: f64 = 2.0;

/// The limit of one token or one head, in noise floors.
///
/// Chosen. Its error may come from one large element, and the worst case of two roundings is
/// already √6 ≈ 2.4 times their RMS.
pub const PART_MARGIN: f64 = 4.0;

/// The gain error, in noise floors, that quantization itself may cause.
///
/// Chosen. Rounding small weights to zero shrinks an output by a share of the noise.
pub const GAIN_BIAS: f64 = 0.3;

/// The standard deviations by which noise may move a fitted gain, if all tokens err together.
///
/// Chosen. A normal variable lies this far out once in 16,000.
pub const GAIN_DEVIATIONS: f64 = 4.0;

/// The standard deviations beyond which one element of a quantized product is an outlier.
///
/// Chosen. A normal variable lies this far out once in 500 million, and rounding errors are
/// bounded, so their sums do so less often still.
pub const OUTLIER_DEVIATIONS: f64 = 6.0;

/// Outliers fail a stage only if this share of the quantized projections has one.
///
/// Fitted: correct GPTQ has an outlier in one projection of fourteen, and clamped zero points put
/// one in most.
pub const MIN_OUTLIER_SHARE: f64 = 0.5;

/// The most error that quantization noise from earlier stages may account for.
///
/// Derived: an output of all zeros has an error of 1, so a larger one keeps nothing of the signal.
pub const MAX_INHERITED_ERROR: f64 = 1.0;

/// A passing stage whose error is within this share of its noise floor is not examined further.
///
/// Chosen. The floor allows for more roundings than most engines make, so most stages lie below it.
pub const CLEARLY_NOISE: f64 = 0.9;

/// An edit that leaves less than this share of a passing stage's error has removed a fault.
///
/// Chosen. An edit with a few parameters cannot remove so much of noise.
pub const MIN_NOISE_LEFT: f64 = 0.45;

/// The error, in unit roundoffs, that rounding one constant may cause, such as the embedding's scale.
///
/// One unit roundoff is derived. The other 5% is chosen, as a fit of the constant is a little off.
pub const ROUNDED_CONSTANT: f64 = 1.05;

/// A trace was made from the model's own codes if its error is under this share of the noise floor.
///
/// Chosen. No quantizer gets an error this far below what its step sizes predict.
pub const SAME_CODES_ERROR: f64 = 0.1;

// Routers

/// The standard deviations of its error by which the gap between two router logits may close.
///
/// Chosen. A normal variable lies this far out, on one side, once in 32,000.
pub const ROUTER_DEVIATIONS: f32 = 4.0;

/// The exchanges of one expert for another that are tried for a token, closest first.
///
/// Chosen for speed, as each costs a replay of the experts.
pub const MAX_EXPERT_SWAPS: usize = 4;

// GPTQ's error compensation beside a token with massive activations

/// A token's input is massive at this many times the norm of the median token's.
///
/// Fitted: SmolLM2's reach 100 and more.
pub const MASSIVE_TOKEN_RATIO: f64 = 30.0;

/// The share of a stage's squared error that must lie in the one column that is let off.
///
/// Fitted: GPTQ on SmolLM2 puts 74% and 83% there, and a fault about one part in the width.
pub const MIN_COLUMN_SHARE: f64 = 0.3;

/// The squared error that the massive token itself may have, as a multiple of its variance.
///
/// Chosen. It equals the square of [`STAGE_MARGIN`].
pub const MASSIVE_TOKEN_MARGIN: f32 = 4.0;

// Changes of basis: folded scales and GGUF's row order

/// A basis in which a stage passes is preferred if its error is under this share of the other's.
///
/// Chosen. Any closer, and a quantizer's slight shrinking could pass for an undone scale.
pub const PASSING_BASIS_RATIO: f64 = 0.97;

/// A basis in which the stage still fails is preferred only under this share of the other's error.
///
/// Chosen.
pub const FAILING_BASIS_RATIO: f64 = 0.5;

/// When two bases are compared, errors under this share of the noise floor count as equal.
///
/// Chosen.
pub const NEGLIGIBLE_BASIS_ERROR: f64 = 0.3;

/// A weight undoes a folded scale if allowing for that leaves less than this share of its squared error.
///
/// Chosen. It is about the square of [`PASSING_BASIS_RATIO`], the same test on activations.
pub const UNDONE_SCALE_RATIO: f64 = 0.94;

// Two checkpoints' weights

/// The unit roundoffs by which a stored weight may differ.
///
/// Derived: it may be rounded twice on its way, or truncated once.
pub const WEIGHT_ROUNDINGS: f32 = 2.0;

/// How many times the error of rounding to nearest a projection's quantized weights may have.
///
/// Fitted. GPTQ moves weights off their nearest code so that the outputs err less, and in
/// SmolLM2's projections that makes their own error about this many times as large.
pub const GPTQ_WEIGHT_ERROR: f32 = 1.6;

// Drift: the distance between two whole runs

/// The factor that widens the limit of the whole model, replayed as one span.
///
/// Chosen. Error that is carried through every layer is chaotic.
pub const END_TO_END_MARGIN: f64 = 3.0;

/// With no model, a correct engine's drift after `n` stages is this times √n unit roundoffs.
///
/// The √n is derived, as roundings add like a random walk. The factor is chosen. It is above the
/// 1/√3 of a single rounding, as attention and the gated product amplify errors.
pub const DRIFT_GROWTH: f32 = 1.0;

/// The depth that is assumed of two traces with no model that record only the last stages.
///
/// Chosen, to be that of a deep model.
pub const ASSUMED_LAYERS: usize = 32;

// Describing a failure. These change no verdict, but they feed the grouping and the causes.

/// A failure is a gain if dividing that out removes this share of the squared error above the floor.
///
/// Chosen.
pub const GAIN_EXPLAINS: f64 = 0.8;

/// A token, head or column is listed as wrong beyond this many of its noise floors.
///
/// Chosen.
pub const WRONG_PART_MARGIN: f64 = 3.0;

/// The mean error is mentioned from this share of the RMS error.
///
/// Chosen.
pub const NOTABLE_OFFSET: f64 = 0.5;

/// Values are only reordered if sorting each row leaves less than this share of the error.
///
/// Chosen. Sorting brings any two rows of similar values nearer, but rarely by so much.
pub const REORDERED_ERROR: f64 = 0.01;

// Grouping failures into findings

/// Two unexplained failures look alike if their cosines are within this of each other.
///
/// Chosen. Groups are transitive, so only a gap this wide with no failure in it splits one.
pub const SIMILAR_COSINE: f64 = 0.35;

/// Two gains look alike if they differ by no more than this share of the larger.
///
/// Chosen.
pub const SIMILAR_GAIN: f64 = 0.2;

/// A fault that shows in this share of one kind of stage is taken to be in all of them, and so
/// also in the longer spans that hold one.
///
/// Chosen.
pub const WIDESPREAD_SHARE: f64 = 1.0 / 3.0;

/// An undeclared quantization is suspected if this share of the projections fails, each with a
/// cosine above [`QUANTIZED_COSINE`].
///
/// Chosen. Quantization shows in nearly every projection.
pub const QUANTIZED_SHARE: f64 = 0.8;

/// The least cosine that quantization leaves a projection with.
///
/// Chosen. Noise of 23%, the most that INT4 gives a stage of SmolLM2, is a cosine of 0.97.
pub const QUANTIZED_COSINE: f64 = 0.8;
