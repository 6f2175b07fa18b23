//! A failing stage as causes see it: a span to edit, and a recorded output to reproduce.

use bloomery_runtime::internal::Matrix;

use super::thresholds::{FIT_RESOLUTION, MAX_FIT_NOISE_FLOOR, MIN_LOSS_FALL};
use super::{Budget, Catalog, Edit};
use crate::columns;
use crate::replay::{Judged, Span};
use crate::tolerance::pattern::wrong_tokens;
use crate::tolerance::precision;

/// The squared error that is given to a token that is not finite.
const NON_FINITE_ERROR: f64 = 1e30;

pub struct Case<'c, C: Catalog> {
    pub catalog: C,
    pub span: &'c C::Span,
    pub recorded: &'c Matrix,
    /// The replay with no edit.
    pub judged: &'c Judged<C::Span>,
    /// The tokens that are clearly wrong, in order.
    pub wrong: Vec<usize>,
    /// By token, the factor that makes a squared error relative.
    pub weights: Vec<f64>,
    /// The loss with no edit.
    pub loss: f64,
    /// The squared error under which a token stops mattering to a fit.
    pub resolution: f64,
    /// Once it is spent, no edit seems to change anything, which ends every fit.
    pub budget: Budget,
}

impl<'c, C: Catalog> Case<'c, C> {
    pub fn new(
        catalog: C,
        span: &'c C::Span,
        recorded: &'c Matrix,
        judged: &'c Judged<C::Span>,
    ) -> Self {
        let replayed = judged.expected();
        let either =
            |(recorded, replayed): (f64, f64)| if recorded > 0.0 { recorded } else { replayed };
        let weights =
            columns::token_weights(recorded).into_iter().zip(columns::token_weights(replayed));
        let roundoff = precision::roundoff(span.info().precision);
        let floor = judged.measure.noise_floor.min(MAX_FIT_NOISE_FLOOR).max(roundoff.into());
        let mut case = Self {
            catalog,
            span,
            recorded,
            judged,
            wrong: wrong_tokens(replayed, recorded, &judged.variance),
            weights: weights.map(either).collect(),
            loss: 0.0,
            resolution: (FIT_RESOLUTION * floor).powi(2),
            budget: Budget::UNLIMITED,
        };
        case.loss = case.loss_of(replayed);
        case
    }

    pub fn within(&self, budget: Budget) -> Self {
        Self { budget, wrong: self.wrong.clone(), weights: self.weights.clone(), ..*self }
    }

    /// Another case within the same budget.
    pub fn other<'o>(
        &self,
        span: &'o C::Span,
        recorded: &'o Matrix,
        judged: &'o Judged<C::Span>,
    ) -> Case<'o, C> {
        Case { budget: self.budget, ..Case::new(self.catalog, span, recorded, judged) }
    }

    /// Whether the span is the engine's, so that an edit undoes the fault instead of reproducing it.
    pub fn undoing(&self) -> bool {
        self.span.info().trace_is_reference
    }

    /// Orders what the span has and what the trace shows as the engine's, then the reference's.
    pub fn sides<T>(&self, own: T, shown: T) -> (T, T) {
        if self.undoing() { (own, shown) } else { (shown, own) }
    }

    /// The side that the trace comes from, for a message.
    pub fn recorded_side(&self) -> &'static str {
        if self.undoing() { "reference" } else { "engine" }
    }

    /// Whether the tokens before `onset` are right, but for one in ten, which may have taken another expert.
    pub fn is_right_before(&self, onset: usize) -> bool {
        10 * self.wrong.iter().filter(|&&token| token < onset).count() <= onset
    }

    /// The span's output under `edit`, or `None` if that changes no stage.
    pub fn replay(&self, edit: &Edit<C>) -> Option<Matrix> {
        self.replay_all(&[edit])
    }

    fn replay_all(&self, edits: &[&Edit<C>]) -> Option<Matrix> {
        (!self.budget.is_spent()).then(|| self.span.output_with(&self.judged.replayed, edits))?
    }

    /// Holds the recorded output to the span under `edits`, with its own noise floor.
    pub fn judge_with(&self, edits: &[&Edit<C>]) -> Judged<C::Span> {
        self.span.edited(edits).judge(self.recorded)
    }

    /// Each token's relative squared error.
    pub fn errors(&self, output: &Matrix) -> Vec<f64> {
        let rows = output.rows().zip(self.recorded.rows()).zip(&self.weights);
        rows.map(|((a, b), weight)| {
            (columns::squared_distance(a, b) * weight).min(NON_FINITE_ERROR)
        })
        .collect()
    }

    /// How much a token with this error counts in a fit.
    pub fn fit_weight(&self, error: f64) -> f64 {
        (self.resolution + error).recip()
    }

    /// The sum of the logarithms of the tokens' errors. A token that took another expert, or whose
    /// angle has wrapped, then cannot outweigh the rest.
    pub fn loss_of(&self, output: &Matrix) -> f64 {
        self.errors(output).into_iter().map(|error| (error / self.resolution).ln_1p()).sum()
    }

    pub fn loss_with(&self, edit: &Edit<C>) -> f64 {
        self.loss_with_all(&[edit])
    }

    pub fn loss_with_all(&self, edits: &[&Edit<C>]) -> f64 {
        self.replay_all(edits).map_or(self.loss, |output| self.loss_of(&output))
    }

    /// The cosine between the error and the move from the replay to `output`, with every token alike.
    pub fn alignment(&self, output: &Matrix) -> f64 {
        let [error, moved] = [self.recorded, output]
            .map(|x| x.zip(self.judged.expected(), |x, expected| x - expected));
        let dot = |a: &Matrix, b: &Matrix| -> f64 {
            a.rows()
                .zip(b.rows())
                .zip(&self.weights)
                .map(|((a, b), weight)| weight * columns::dot(a, b))
                .sum()
        };
        dot(&error, &moved) / (dot(&error, &error) * dot(&moved, &moved)).sqrt()
    }

    pub fn is_helped_by(&self, edit: &Edit<C>) -> bool {
        self.loss_with(edit) < self.loss - MIN_LOSS_FALL
    }

    /// Whether the recorded output cannot tell `other` from the `fitted` edit.
    pub fn fits_alike(&self, fitted: &Edit<C>, other: &Edit<C>) -> bool {
        self.loss_with(other) <= self.loss_with(fitted) + MIN_LOSS_FALL
    }
}
