//! What a replayer gives for one recorded stage.

use std::borrow::Cow;

use bloomery_checkpoint::FloatType;
use bloomery_runtime::internal::Matrix;

use super::StageId;
use crate::tolerance::measure::{self, Measure, Test};
use crate::tolerance::thresholds::{MAX_FINE_NOISE, NOTABLE_IN_DOUBT};
use crate::tolerance::{self, Assessment, NoiseFloor, Pair};

/// The stages that lead from known values to one recorded stage, ready to be replayed.
pub trait Span: Sized {
    /// A change to how some stages are computed. One that was made for a span of one layer should
    /// apply to the same stages of another.
    type Edit: Clone;
    /// The expected value, `[tokens, width]`, with whatever else the replayer keeps of a replay.
    type Replayed: AsRef<Matrix>;

    /// In order. The last is the recorded one.
    fn stages(&self) -> Vec<StageId>;

    fn info(&self) -> SpanInfo;

    /// Computes the expected value. `recorded` may serve only to settle a choice that a correct
    /// engine is free to make, such as a near tie between experts.
    fn replay(&self, recorded: &Matrix) -> Self::Replayed;

    fn noise_floor(&self, replayed: &Self::Replayed) -> NoiseFloor;

    /// Outputs with each rounding on the way simulated, as many as are asked for. They are the
    /// same on every call.
    fn perturbed(&self, replayed: &Self::Replayed) -> impl Iterator<Item = Matrix>;

    /// This span with `edits` applied.
    fn edited(&self, edits: &[&Self::Edit]) -> Self;

    /// The expected value under `edits`, or `None` if they apply to no stage here. Fits call this
    /// many times, so it should reuse what `replayed` holds.
    fn output_with(&self, replayed: &Self::Replayed, edits: &[&Self::Edit]) -> Option<Matrix>;

    /// Slight edits, one for each simple fault that may be too small for the limits: a gain, an
    /// epsilon. Only their direction matters.
    fn nudges(&self) -> Vec<Self::Edit> {
        Vec::new()
    }

    /// Whether `recorded` showed that some token took another expert at a near tie.
    fn is_rerouted(&self, _replayed: &Self::Replayed) -> bool {
        false
    }

    /// Whether later spans read this one's unrecorded values as a confirmed cause has corrected them.
    fn passes_corrections_on(&self) -> bool {
        true
    }

    /// Replays the span, and holds `recorded` to the result.
    fn judge(&self, recorded: &Matrix) -> Judged<Self> {
        let replayed = self.replay(recorded);
        let (info, expected) = (self.info(), replayed.as_ref());
        let assessment = tolerance::judge(
            info.pair(&info.levelled(Cow::Borrowed(recorded), expected), expected),
            self.noise_floor(&replayed),
            self.perturbed(&replayed).map(|x| info.levelled(Cow::Owned(x), expected).into_owned()),
        );
        Judged { replayed, assessment }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SpanInfo {
    /// Whether the trace is the reference and the span the engine's, or the other way round.
    pub trace_is_reference: bool,
    /// The coarsest type that the trace's activations passed through.
    pub precision: FloatType,
    /// The largest relative error of one rounding in the span, of an activation or a weight.
    pub roundoff: f32,
    /// Set where each row of the output is a row of heads.
    pub head_dim: Option<usize>,
    /// The tokens that ran before decoding began. `None` if the rows are not the input's tokens.
    pub prefill: Option<usize>,
    /// Whether later spans read stages of this one that were not recorded.
    pub feeds_later_spans: bool,
    /// Whether the noise floor allows for a rounding that the trace may well not have.
    pub floor_is_in_doubt: bool,
    /// Whether the output is the logits of a few tokens, after unrecorded layers.
    pub has_lone_logits: bool,
}

impl SpanInfo {
    /// Lone logits with each token's mean moved to that of `expected`, and any other `x` as it is.
    /// That mean changes no probability, yet holds most of their noise. It is one number a token, so
    /// only many tokens let the perturbed replays estimate its spread.
    pub fn levelled<'a>(self, mut x: Cow<'a, Matrix>, expected: &Matrix) -> Cow<'a, Matrix> {
        if self.has_lone_logits && x.width() == expected.width() && x.is_finite() {
            for (row, expected) in x.to_mut().rows_mut().zip(expected.rows()) {
                let sum: f64 = row.iter().zip(expected).map(|(x, e)| f64::from(x - e)).sum();
                let offset = (sum / row.len() as f64) as f32;
                row.iter_mut().for_each(|x| *x -= offset);
            }
        }
        x
    }

    /// Whether a stage that passes with this `measure` is worth testing for a small fault.
    pub fn may_hide_small_fault(self, measure: &Measure, quantized: bool) -> bool {
        let worth_testing = match self.floor_is_in_doubt {
            true => measure.error > NOTABLE_IN_DOUBT * measure.noise_floor,
            false => !measure.is_clearly_noise(),
        };
        // Noise that is simulated closely leaves no slack for a fault, and may have a gain of its own.
        let has_coarse_noise =
            quantized && !(self.floor_is_in_doubt && measure.noise_floor <= MAX_FINE_NOISE);
        worth_testing && !has_coarse_noise
    }

    pub fn pair<'a>(self, recorded: &'a Matrix, expected: &'a Matrix) -> Pair<'a> {
        let Self { trace_is_reference, head_dim, .. } = self;
        Pair { recorded, expected, trace_is_reference, head_dim }
    }
}

/// A span's replay, and its [`Assessment`], whose fields it shares.
pub struct Judged<S: Span> {
    pub replayed: S::Replayed,
    assessment: Assessment,
}

impl<S: Span> Judged<S> {
    pub fn expected(&self) -> &Matrix {
        self.replayed.as_ref()
    }
}

impl<S: Span> std::ops::Deref for Judged<S> {
    type Target = Assessment;

    fn deref(&self) -> &Assessment {
        &self.assessment
    }
}

/// A span, its recorded output, and how the two compare.
pub struct Comparison<S: Span> {
    pub span: S,
    pub recorded: Matrix,
    pub judged: Judged<S>,
}

impl<S: Span> Comparison<S> {
    pub fn new(span: S, recorded: Matrix) -> Self {
        Self { judged: span.judge(&recorded), span, recorded }
    }

    /// A failing test for a stage within its limit, if a multiple of one of the span's
    /// [nudges](Span::nudges) removes more of its error than rounding can cause.
    pub fn small_fault(&self) -> Option<Test> {
        let Self { span, recorded, judged } = self;
        let (info, measure, expected) = (span.info(), &judged.measure, judged.expected());
        if !judged.passes() || !info.may_hide_small_fault(measure, judged.quantized) {
            return None;
        }
        let outputs = span
            .nudges()
            .into_iter()
            .filter_map(|edit| span.output_with(&judged.replayed, &[&edit]));
        let least = outputs
            .map(|nudged| measure::error_beside(expected, recorded, &nudged))
            .fold(f64::INFINITY, f64::min);
        measure.fault_within_limit(least, info.roundoff)
    }
}
