//! Why does a stage fail?
//!
//! A cause proposes edits to the failing span, and fits their parameters. An edit that brings the
//! error down to the noise floor confirms its cause. A [`Catalog`] makes the proposals for one
//! replayer, as [`native`] and [`torch`] do. Fitting, confirming and choosing are the same for all.

mod budget;
mod case;
mod confirm;
mod fit;
pub mod native;
mod search;
pub mod signs;
mod thresholds;
pub mod torch;
#[cfg(test)]
pub mod toy;

use std::collections::BTreeMap;

use bloomery_checkpoint::Progress;
use bloomery_runtime::internal::Matrix;

pub use self::budget::{Budget, Stopwatch};
use self::case::Case;
use self::search::{Plan, Search, Tie};
use self::thresholds::{MAX_SIMPLE_PARAMS, MAX_TIE_RETRIES};
use crate::Result;
use crate::replay::{Outcome, Replayer, Span, StageId};
use crate::schema::Cause;

/// The cause, and its fix, of a loss of precision that is not allowed for.
pub const REDUCED_PRECISION: (&str, &str) =
    ("reduced-precision", "compute in full precision, or declare the loss with `--assume`");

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
    /// Whether many other faults have the same effect, so that no fit confirms it.
    is_vague: bool,
    /// The fault's size, where two of different sizes are two faults.
    size: Option<f64>,
    /// Whether it is a suspicion that yields to any edit that is suspected.
    is_guess: bool,
    /// Whether it names the very part that is missing. Other edits that fit as well, such as a gain of
    /// zero on that part, then only say the same less clearly.
    is_specific: bool,
}

impl<E> Hypothesis<E> {
    fn new(edit: E, detail: impl Into<String>) -> Self {
        Self { edit: Some(edit), ..Self::suspicion(detail) }
    }

    fn suspicion(detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self {
            edit: None,
            detail,
            fitted_params: 0,
            corroborated: false,
            is_vague: false,
            size: None,
            is_guess: false,
            is_specific: false,
        }
    }

    fn guess(detail: impl Into<String>) -> Self {
        Self { is_guess: true, ..Self::suspicion(detail) }
    }

    fn fitted(self, fitted_params: usize) -> Self {
        Self { fitted_params, ..self }
    }

    fn vague_if(self, is_vague: bool) -> Self {
        Self { is_vague, ..self }
    }

    fn corroborated(self) -> Self {
        Self { corroborated: true, ..self }
    }

    fn specific(self) -> Self {
        Self { is_specific: true, ..self }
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
    /// Here it is confirmed even if its alternatives fit as well. A finding then only suspects it.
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
    /// Has an entry for each stage that fails.
    pub diagnoses: BTreeMap<StageId, Diagnosis>,
    /// Whether the budget ran out before every cause had been tried.
    pub cut_short: bool,
    /// The first tie.
    tie: Option<Tie>,
    /// The first stage after that tie which no known edit explains.
    unexplained: Option<StageId>,
}

/// Seeks the cause of each failure among `outcomes`, which are the verdicts of `replayer`.
///
/// No verdict changes. A stage that an earlier fault left unchecked gets one, if that fault's cause
/// is confirmed.
///
/// Two causes can give the same output at one stage, and differ only in the unrecorded values that
/// later stages read. The wrong one then makes those fail, so each is tried on the whole trace.
pub fn diagnose<R: Replayer>(
    replayer: &R,
    catalog: impl Catalog<Span = R::Span>,
    outcomes: Vec<Outcome>,
    budget: Budget,
    progress: &dyn Progress,
) -> Result<Diagnosed> {
    if outcomes.iter().all(|outcome| outcome.divergence().is_none()) {
        return Ok(Diagnosed {
            outcomes,
            diagnoses: BTreeMap::new(),
            cut_short: false,
            tie: None,
            unexplained: None,
        });
    }
    let search =
        |demoted: &[&'static str], decides: Option<&Tie>, stops_at_tie, task| -> Result<_> {
            let plan = Plan { demoted, decides, stops_at_tie };
            let mut verdicts = Search::start(replayer.stages(), catalog, plan, budget);
            replayer.replay(&mut verdicts, task, progress)?;
            Ok(Search::finish(verdicts))
        };
    let mut best = search(&[], None, true, "looking for the cause")?;
    let (open, mut winner) = (best.tie.clone(), 0);
    let tie = open.as_ref().map_or(&[][..], |tie| &tie.causes);
    let reach = |found: &Diagnosed| found.unexplained.unwrap_or(StageId::MAX);
    let mut reaches = vec![reach(&best)];
    for tried in (1..tie.len().min(1 + MAX_TIE_RETRIES)).take_while(|_| !budget.is_spent()) {
        let other = search(&tie[..tried], open.as_ref(), true, "trying another cause")?;
        // With no time to find it again, it shows nothing.
        reaches.extend((!other.cut_short).then(|| reach(&other)));
        if !other.cut_short && reach(&other) > reach(&best) {
            (best, winner) = (other, tried);
        }
    }
    let beaten: Vec<_> = tie
        .iter()
        .zip(reaches)
        .filter(|(_, other)| *other < reach(&best))
        .map(|(id, _)| *id)
        .collect();
    if let Some(unexplained) = best.unexplained {
        let further = (!budget.is_spent())
            .then(|| search(&tie[..winner], None, false, "looking for further causes"))
            .transpose()?;
        best = further
            .filter(|further| further.diagnoses.contains_key(&unexplained))
            .unwrap_or(Diagnosed { cut_short: true, ..best });
    }
    for Explanation { cause, .. } in
        best.diagnoses.values_mut().flat_map(|diagnosis| &mut diagnosis.causes)
    {
        cause.alternatives.retain(|id| !(tie.contains(&cause.id) && beaten.contains(id)));
    }

    for (id, (again, first)) in best.outcomes.iter_mut().zip(outcomes).enumerate() {
        if !matches!((&first, &*again), (Outcome::AfterFault, Outcome::Judged(_))) {
            *again = first;
        }
        if again.divergence().is_some() {
            best.diagnoses.entry(id).or_default();
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests;
