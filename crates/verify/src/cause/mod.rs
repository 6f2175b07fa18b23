//! Why does a stage fail?
//!
//! A cause proposes edits to the failing span, and fits their parameters. An edit that brings the
//! error down to the noise floor confirms its cause. A [`Catalog`] makes the proposals for one
//! replayer, as [`native`] does. Fitting, confirming and choosing are the same for all.

mod case;
mod confirm;
mod fit;
pub mod native;
mod search;
pub mod signs;
mod thresholds;
#[cfg(test)]
pub mod toy;

use std::collections::{BTreeMap, BTreeSet};

use bloomery_checkpoint::Progress;
use bloomery_runtime::internal::Matrix;

use self::case::Case;
pub use self::search::Search;
use self::thresholds::{MAX_SIMPLE_PARAMS, MAX_TIE_RETRIES};
use crate::Result;
use crate::replay::{Outcome, Replayer, Span, StageId, Verdicts};
use crate::schema::Cause;

/// The causes that can be tried on one replayer's spans. Each is known by its index, its `kind`. Of
/// two that fit equally well with as many parameters, the one with the lower index is named.
pub trait Catalog: Copy {
    type Span: Span;

    fn count(self) -> usize;

    /// The cause's id in the report, and what to change.
    fn describe(self, kind: usize) -> (&'static str, &'static str);

    fn propose(case: &Case<Self>, kind: usize, effort: Effort) -> Vec<Hypothesis<Edit<Self>>>;

    /// What would have been recorded if random weights had caused an error of the same size. A fit
    /// with many parameters must do clearly worse on it.
    fn control(_case: &Case<Self>) -> Option<Matrix> {
        None
    }

    /// The cause of a NaN or an infinity, which no edit reproduces.
    fn explain_non_finite(_case: &Case<Self>) -> Option<Explanation> {
        None
    }

    /// The cause to try on a quantized stage that passes but for an outlier.
    fn outlier_kind(self) -> Option<usize> {
        None
    }

    /// The engine's `span` with the reference's weights and settings, if that model is at hand.
    fn in_reference(self, _span: &Self::Span) -> Option<Self::Span> {
        None
    }
}

type Edit<C> = <<C as Catalog>::Span as Span>::Edit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effort {
    Quick,
    /// The proposals that take many replays. They are made only if no quick one is confirmed.
    Thorough,
}

/// One way in which a cause might explain a failure.
#[derive(Clone)]
pub struct Hypothesis<E> {
    /// `None` where the fault destroyed what an edit would need, so that it can only be suspected.
    edit: Option<E>,
    /// What is wrong with the engine.
    detail: String,
    fitted_params: usize,
    /// Whether the weights show the fault by themselves, apart from the fit.
    corroborated: bool,
    /// The fault's size, where two of different sizes are two faults.
    size: Option<f64>,
}

impl<E> Hypothesis<E> {
    fn new(edit: E, detail: impl Into<String>) -> Self {
        Self { edit: Some(edit), ..Self::suspicion(detail) }
    }

    fn suspicion(detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self { edit: None, detail, fitted_params: 0, corroborated: false, size: None }
    }

    fn fitted(self, fitted_params: usize) -> Self {
        Self { fitted_params, ..self }
    }

    fn corroborated(self) -> Self {
        Self { corroborated: true, ..self }
    }

    fn sized(self, size: f64) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Whether it has so many parameters that it could fit noise too.
    fn is_flexible(&self) -> bool {
        self.fitted_params > MAX_SIMPLE_PARAMS
    }
}

#[derive(Clone, Debug)]
pub struct Explanation {
    pub cause: Cause,
    /// The fault's size, where two of different sizes are two faults.
    pub size: Option<f64>,
}

/// What the search found for one stage.
#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    /// One for each fault in the span.
    pub causes: Vec<Explanation>,
    /// Whether the causes that were confirmed elsewhere are ruled out here.
    pub distinct: bool,
}

/// One replay's verdicts, with the causes of its failures.
pub struct Diagnosed {
    /// By stage.
    pub outcomes: Vec<Outcome>,
    /// Has an entry for each stage that was judged.
    pub diagnoses: BTreeMap<StageId, Diagnosis>,
    /// The first cause that won a tie, and whose edit later stages inherit.
    tie_winner: Option<&'static str>,
}

impl Diagnosed {
    /// How many causes are confirmed, and one more if some failure has no confirmed cause.
    fn count_faults(&self) -> usize {
        let mut faults = BTreeSet::new();
        for (&id, Diagnosis { causes, .. }) in &self.diagnoses {
            if self.outcomes[id].divergence().is_some() {
                let confirmed =
                    |found: &Explanation| found.cause.confirmed.then_some(found.cause.id);
                faults.extend(causes.iter().map(confirmed));
                faults.extend(causes.is_empty().then_some(None));
            }
        }
        faults.len()
    }
}

/// Replays a trace, and seeks the cause of each stage that fails.
pub fn diagnose<R: Replayer>(
    replayer: &R,
    catalog: impl Catalog<Span = R::Span>,
    task: &str,
    progress: &dyn Progress,
) -> Result<Diagnosed> {
    let mut verdicts = Search::start(replayer.stages(), catalog, &[]);
    replayer.replay(&mut verdicts, task, progress)?;
    conclude(replayer, verdicts, progress)
}

/// Ends a replay that began with [`Search::start`].
///
/// Two causes can give the same output at one stage, and differ only in the unrecorded values that
/// later stages read. The wrong one then makes those fail. So if a tie leaves several faults, the
/// trace is replayed with the next cause, and the result with the fewest faults is kept.
pub fn conclude<R: Replayer, C: Catalog<Span = R::Span>>(
    replayer: &R,
    verdicts: Verdicts<Search<C>>,
    progress: &dyn Progress,
) -> Result<Diagnosed> {
    let (mut best, catalog) = Search::finish(verdicts);
    let (mut tie_winner, mut demoted) = (best.tie_winner, Vec::new());
    while let Some(winner) = tie_winner.filter(|id| !demoted.contains(id))
        && best.count_faults() > 1
        && demoted.len() < MAX_TIE_RETRIES
    {
        demoted.push(winner);
        let mut verdicts = Search::start(replayer.stages(), catalog, &demoted);
        replayer.replay(&mut verdicts, "trying another cause", progress)?;
        let (retried, _) = Search::finish(verdicts);
        tie_winner = retried.tie_winner;
        if retried.count_faults() < best.count_faults() {
            best = retried;
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests;
