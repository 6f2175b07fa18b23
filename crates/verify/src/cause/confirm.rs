//! Decides which of a span's hypotheses is confirmed, and which is only suspected.

use std::collections::BTreeSet;

use bloomery_runtime::internal::Matrix;

use super::thresholds::{
    AT_QUANTIZATION_FLOOR, AT_ROUNDING_FLOOR, CONTROL_ERROR_LEFT, FLEXIBLE_PENALTY, LOSS_TOLERANCE,
    MAX_ERROR_LEFT, MAX_ERROR_LEFT_IF_AMBIGUOUS, MAX_FAILING_ERROR_LEFT, MAX_FINALISTS,
    NEGLIGIBLE_ERROR, SUSPECTED_ERROR_LEFT, TIE_FACTOR, VALUES_PER_PARAM,
};
use super::{Case, Catalog, Edit, Effort, Explanation, Hypothesis};
use crate::phrase::percent;
use crate::replay::{Judged, Span};
use crate::schema::Cause;
use crate::tolerance::measure::{self, Scope};

/// A hypothesis, and how well it fits.
#[derive(Clone)]
pub struct Candidate<C: Catalog> {
    /// Its cause's index in the catalog.
    pub kind: usize,
    pub hypothesis: Hypothesis<Edit<C>>,
    pub loss: f64,
    /// Once it is chosen, the other causes that fit as well, with their edits.
    pub rivals: Vec<(&'static str, Edit<C>)>,
}

impl<C: Catalog> Candidate<C> {
    /// `result` says what the edit did to the error.
    pub fn explain(self, catalog: C, confirmed: bool, result: &str) -> (Self, Explanation) {
        let (id, fix) = catalog.describe(self.kind);
        let (detail, size) = (self.hypothesis.detail.clone() + result, self.hypothesis.size);
        let cause = Cause { id, confirmed, detail, fix: fix.into(), alternatives: Vec::new() };
        (self, Explanation { cause, size })
    }
}

/// The causes that an attempt settled on.
pub struct Found<C: Catalog> {
    pub causes: Vec<(Candidate<C>, Explanation)>,
    /// The span's replay with those causes, if they are confirmed.
    pub corrected: Option<Judged<C::Span>>,
}

impl<C: Catalog> Default for Found<C> {
    fn default() -> Self {
        Self { causes: Vec::new(), corrected: None }
    }
}

impl<C: Catalog> Found<C> {
    pub fn is_confirmed(&self) -> bool {
        self.corrected.is_some()
    }
}

/// The hypotheses whose edits help, best first, and those that have no edit.
pub fn propose<C: Catalog>(
    case: &Case<C>,
    kinds: &[usize],
    effort: Effort,
) -> (Vec<Candidate<C>>, Vec<Candidate<C>>) {
    let (mut candidates, mut suspicions) = (Vec::new(), Vec::new());
    for &kind in kinds.iter().take_while(|_| !case.budget.is_spent()) {
        let hypotheses = C::propose(&case.within(case.budget.for_one_cause()), kind, effort);
        let case = &case.within(case.budget.for_one_cause());
        for hypothesis in hypotheses {
            let loss = hypothesis.edit.as_ref().map(|edit| case.loss_with(edit));
            let enough_values =
                hypothesis.fitted_params * VALUES_PER_PARAM <= case.recorded.values().len();
            match loss {
                None => suspicions.push(Candidate {
                    kind,
                    hypothesis,
                    loss: case.loss,
                    rivals: Vec::new(),
                }),
                Some(loss) if enough_values && loss < case.loss - LOSS_TOLERANCE => {
                    candidates.push(Candidate { kind, hypothesis, loss, rivals: Vec::new() });
                }
                Some(_) => {}
            }
        }
    }
    candidates.sort_by(|a, b| a.loss.total_cmp(&b.loss));
    (candidates, suspicions)
}

/// A candidate, and the span's replay under its edit.
struct Finalist<C: Catalog> {
    candidate: Candidate<C>,
    judged: Judged<C::Span>,
}

/// The simplest of the `candidates` that are confirmed and fit best, or else one that is suspected.
/// The `demoted` causes lose every tie.
pub fn choose<C: Catalog>(
    case: &Case<C>,
    candidates: &[Candidate<C>],
    demoted: &[&str],
) -> Found<C> {
    let (confirmed, rest): (Vec<_>, Vec<_>) = finalists(case, candidates)
        .into_iter()
        .filter(|finalist| {
            !finalist.is_flexible()
                || (finalist.exceeds_quantization_noise(case) && finalist.beats_control(case))
        })
        .partition(|finalist| reaches_floor(case, &finalist.judged, finalist.fitted_params()));

    let mut tied = best_fits(case, confirmed, demoted).into_iter();
    if let Some(winner) = tied.next() {
        // A cause that the budget left untried might have fitted better.
        let sure = !winner.may_mimic_another_fault(case)
            && !winner.candidate.hypothesis.is_vague
            && !case.budget.is_spent();
        let result = describe_fall(case, &winner.judged, "with that change");
        let (mut candidate, mut explanation) =
            winner.candidate.explain(case.catalog, sure, &result);
        let rivals = tied.filter_map(|Finalist { candidate: other, .. }| {
            Some((case.catalog.describe(other.kind).0, other.hypothesis.edit?))
        });
        // A catalog may reach one cause in two ways.
        let mut named = BTreeSet::from([explanation.cause.id]);
        candidate.rivals = rivals.filter(|rival| named.insert(rival.0)).collect();
        explanation.cause.alternatives = candidate.rivals.iter().map(|rival| rival.0).collect();
        let corrected = sure.then_some(winner.judged);
        return Found { causes: vec![(candidate, explanation)], corrected };
    }
    let explain = |Finalist { candidate, judged }: Finalist<C>| {
        let [before, after] = [case.judged, &judged].map(|judged| percent(judged.measure.error));
        let result = format!("; with that change the error falls from {before} only to {after}");
        candidate.explain(case.catalog, false, &result)
    };
    let suspect = rest.into_iter().find(|finalist| finalist.is_suspected(case));
    Found { causes: suspect.map(explain).into_iter().collect(), corrected: None }
}

/// Of each kind, the best simple hypothesis and the best flexible one.
fn finalists<C: Catalog>(case: &Case<C>, candidates: &[Candidate<C>]) -> Vec<Finalist<C>> {
    let class = |candidate: &Candidate<C>| (candidate.kind, candidate.hypothesis.is_flexible());
    let simplest_as_good = |best: &Candidate<C>| {
        let as_good =
            |c: &&Candidate<C>| class(c) == class(best) && c.loss <= best.loss + LOSS_TOLERANCE;
        candidates.iter().filter(as_good).min_by_key(|c| c.hypothesis.fitted_params)
    };
    let judge = |candidate: &Candidate<C>| {
        let judged = case.judge_with(&[candidate.hypothesis.edit.as_ref()?]);
        Some(Finalist { candidate: candidate.clone(), judged })
    };
    let mut seen = BTreeSet::new();
    let best = candidates.iter().filter(|&c| seen.insert(class(c))).filter_map(simplest_as_good);
    best.take(if case.budget.is_spent() { 1 } else { MAX_FINALISTS }).filter_map(judge).collect()
}

/// Those of `confirmed` that tie for the least error, simplest first.
fn best_fits<C: Catalog>(
    case: &Case<C>,
    mut confirmed: Vec<Finalist<C>>,
    demoted: &[&str],
) -> Vec<Finalist<C>> {
    let score = |finalist: &Finalist<C>| {
        let negligible = NEGLIGIBLE_ERROR * finalist.judged.measure.noise_floor;
        let penalty = if finalist.is_flexible() { FLEXIBLE_PENALTY } else { 1.0 };
        finalist.error_left(case).hypot(negligible) * penalty
    };
    let lowest = confirmed.iter().map(score).fold(f64::INFINITY, f64::min);
    confirmed.retain(|finalist| score(finalist) <= TIE_FACTOR * lowest);
    let is_demoted = |finalist: &Finalist<C>| {
        demoted.contains(&case.catalog.describe(finalist.candidate.kind).0)
    };
    if !confirmed.iter().all(is_demoted) {
        confirmed.retain(|finalist| !is_demoted(finalist));
    }
    let is_specific = |finalist: &Finalist<C>| finalist.candidate.hypothesis.is_specific;
    if confirmed.iter().any(is_specific) {
        confirmed.retain(is_specific);
    }
    // One fitted parameter counts as none.
    confirmed.sort_by_key(|f| (f.fitted_params().saturating_sub(1), f.candidate.kind));
    // An edit with nothing to fit has predicted the output. One with several numbers only describes it.
    if confirmed.first().is_some_and(|simplest| simplest.fitted_params() == 0) {
        confirmed.retain(|finalist| finalist.fitted_params() <= 1);
    }
    confirmed
}

impl<C: Catalog> Finalist<C> {
    fn fitted_params(&self) -> usize {
        self.candidate.hypothesis.fitted_params
    }

    fn is_flexible(&self) -> bool {
        self.candidate.hypothesis.is_flexible()
    }

    fn error_left(&self, case: &Case<C>) -> f64 {
        error_left(case, &self.judged, self.fitted_params())
    }

    fn is_suspected(&self, case: &Case<C>) -> bool {
        self.error_left(case) <= SUSPECTED_ERROR_LEFT * case.judged.measure.error
            || (self.judged.passes() && !self.is_flexible() && halves_error(case, &self.judged))
    }

    /// Quantization noise hides what a flexible fit gets wrong: a few wrong weights on a steady input
    /// look like a bias. Reaching that noise floor proves little, unless the error was far above it.
    fn exceeds_quantization_noise(&self, case: &Case<C>) -> bool {
        self.candidate.hypothesis.corroborated
            || !self.judged.quantized
            || self.error_left(case) <= MAX_ERROR_LEFT * case.judged.measure.error
    }

    /// Across several quantized stages, one fitted number can mimic another fault, as a wrong theta
    /// mimics a missing rope scaling. That is likeliest when undoing a fault, as the reference's
    /// settings are then unknown, and not among the hypotheses.
    fn may_mimic_another_fault(&self, case: &Case<C>) -> bool {
        let share = if case.undoing() { MAX_ERROR_LEFT_IF_AMBIGUOUS } else { MAX_ERROR_LEFT };
        self.fitted_params() > 0
            && !self.candidate.hypothesis.corroborated
            && case.span.stages().len() > 1
            && self.judged.quantized
            && self.error_left(case) > share * case.judged.measure.error
    }

    /// Whether this cause leaves clearly less of the real error than of a random one of the same size.
    fn beats_control(&self, case: &Case<C>) -> bool {
        let Some(recorded) = self.judged.passes().then(|| C::control(case)).flatten() else {
            return self.judged.passes();
        };
        let judged = case.span.judge(&recorded);
        let control = case.other(case.span, &recorded, &judged);
        let hypotheses = [Effort::Quick, Effort::Thorough]
            .into_iter()
            .flat_map(|effort| C::propose(&control, self.candidate.kind, effort));
        let share_left = |case: &Case<C>, output: &Matrix| {
            let distance = |output| measure::distance(case.recorded, output).0;
            distance(output) / distance(case.judged.expected())
        };
        let outputs = hypotheses.filter_map(|hypothesis| control.replay(&hypothesis.edit?));
        let by_chance = outputs.map(|output| share_left(&control, &output)).fold(1.0, f64::min);
        share_left(case, self.judged.expected()) <= CONTROL_ERROR_LEFT * by_chance
    }
}

/// The error that an edit leaves, corrected for the degrees of freedom that its fit has used.
fn error_left<C: Catalog>(case: &Case<C>, after: &Judged<C::Span>, fitted_params: usize) -> f64 {
    after.measure.error / (1.0 - fitted_params as f64 / case.recorded.values().len() as f64).sqrt()
}

/// Whether the error has fallen by half, in the very token, head or element that failed.
fn halves_error<C: Catalog>(case: &Case<C>, after: &Judged<C::Span>) -> bool {
    let failed = match case.judged.worst_element {
        Some(element) if case.judged.passes() && !element.passes() => element,
        _ => case.judged.measure.test,
    };
    let error = |judged: &Judged<C::Span>| {
        let (engine, reference) = case.sides(judged.expected(), case.recorded);
        match failed.scope {
            Scope::Stage => judged.measure.error,
            scope => scope.error(reference, engine, case.span.info().head_dim),
        }
    };
    !failed.error.is_finite() || error(after) <= MAX_FAILING_ERROR_LEFT * error(case.judged)
}

/// Whether the edits that gave `after` account for the failure.
pub fn reaches_floor<C: Catalog>(
    case: &Case<C>,
    after: &Judged<C::Span>,
    fitted_params: usize,
) -> bool {
    let floors = if after.quantized { AT_QUANTIZATION_FLOOR } else { AT_ROUNDING_FLOOR };
    let allowed =
        (floors * after.measure.noise_floor).max(MAX_ERROR_LEFT * case.judged.measure.error);
    after.passes() && halves_error(case, after) && error_left(case, after, fitted_params) <= allowed
}

/// The end of a confirmed cause's detail.
pub fn describe_fall<C: Catalog>(case: &Case<C>, after: &Judged<C::Span>, change: &str) -> String {
    let floor = if after.quantized { "quantization noise" } else { "rounding noise" };
    let before = &case.judged.measure;
    match before.test.scope {
        _ if !before.error.is_finite() => format!("; {change} the error falls to {floor}"),
        Scope::Token(_) | Scope::Head(_) => {
            format!("; {change} the error falls from {} to {floor}", percent(before.test.error))
        }
        _ => format!("; {change} the error falls from {} to {floor}", percent(before.error)),
    }
}
