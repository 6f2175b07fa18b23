//! Tries the causes on each failing stage of one replay, beginning with those already found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::confirm::{Candidate, Found, choose, describe_fall, propose, reaches_floor};
use super::thresholds::{
    MAX_CONFIRMED_EDITS, MAX_FAILED_SEARCHES, MIN_LOSS_FALL, PAIR_ERROR_LEFT, PAIR_ROUNDS,
};
use super::{Case, Catalog, Diagnosed, Diagnosis, Edit, Effort, Explanation};
use crate::replay::{
    Categories, Comparison, Judged, Review, Reviewer, Span, StageId, StageInfo, Verdicts,
    categories,
};
use crate::tolerance::measure::Signature;

pub struct Search<'a, C: Catalog> {
    stages: &'a [StageInfo],
    catalog: C,
    /// The causes that lose every tie.
    demoted: &'a [&'static str],
    /// The edits that were confirmed on earlier spans, latest first.
    confirmed: Vec<(Edit<C>, Explanation)>,
    /// The kinds that were confirmed or suspected so far.
    known: BTreeSet<usize>,
    /// By [`Self::failure_class`], how often every cause was tried in vain.
    failed_searches: HashMap<(Categories, i64), usize>,
    diagnoses: BTreeMap<StageId, Diagnosis>,
    tie_winner: Option<&'static str>,
}

/// A span with the edits from earlier spans that help it.
struct Patched<S: Span> {
    /// Indices into [`Search::confirmed`], the most helpful first.
    edits: Vec<usize>,
    span: S,
    judged: Judged<S>,
}

type Reviewed<S> = (Diagnosis, Review<S>);

fn reviewed<S: Span>(causes: Vec<Explanation>, corrected: Option<Judged<S>>) -> Reviewed<S> {
    (Diagnosis { causes, distinct: false }, Review { failure: None, corrected })
}

impl<C: Catalog> Reviewer<C::Span> for Search<'_, C> {
    fn review(&mut self, comparison: &Comparison<C::Span>) -> Review<C::Span> {
        let (diagnosis, review) = self.examine(comparison);
        if comparison.span.info().feeds_later_spans && self.tie_winner.is_none() {
            let mut causes = diagnosis.causes.iter().map(|explanation| &explanation.cause);
            self.tie_winner =
                causes.find(|cause| !cause.alternatives.is_empty()).map(|cause| cause.id);
        }
        let stage = comparison.span.stages().pop().expect("a span has a stage");
        self.diagnoses.insert(stage, diagnosis);
        review
    }
}

impl<'a, C: Catalog> Search<'a, C> {
    /// Verdicts for a replayer to fill, with a search that follows each. The `demoted` causes lose
    /// every tie. [`super::conclude`] takes them afterwards.
    pub fn start(
        stages: &'a [StageInfo],
        catalog: C,
        demoted: &'a [&'static str],
    ) -> Verdicts<'a, Self> {
        let search = Self {
            stages,
            catalog,
            demoted,
            confirmed: Vec::new(),
            known: BTreeSet::new(),
            failed_searches: HashMap::new(),
            diagnoses: BTreeMap::new(),
            tie_winner: None,
        };
        Verdicts::new(stages, search)
    }

    pub(super) fn finish(verdicts: Verdicts<Self>) -> (Diagnosed, C) {
        let (outcomes, Self { diagnoses, tie_winner, catalog, .. }) = verdicts.finish();
        (Diagnosed { outcomes, diagnoses, tie_winner }, catalog)
    }

    fn examine(&mut self, comparison: &Comparison<C::Span>) -> Reviewed<C::Span> {
        let Comparison { span, recorded, judged } = comparison;
        let may_pass_fault_on = span.info().feeds_later_spans && !self.confirmed.is_empty();
        if judged.measure.is_clearly_noise() && !judged.has_outlier() && !may_pass_fault_on {
            return reviewed(Vec::new(), None);
        }
        let case = Case::new(self.catalog, span, recorded, judged);
        if !recorded.is_finite() {
            reviewed(C::explain_non_finite(&case).into_iter().collect(), None)
        } else if !judged.passes() {
            self.examine_failing(&case)
        } else if judged.has_outlier() {
            let found = self.attempt_on_either_side(&case, self.catalog.outlier_kind().as_slice());
            reviewed(found.causes.into_iter().map(|(_, explanation)| explanation).collect(), None)
        } else {
            self.examine_passing(&case)
        }
    }

    /// Tries the edits that are already confirmed, then their kinds fitted anew, then every kind.
    fn examine_failing(&mut self, case: &Case<C>) -> Reviewed<C::Span> {
        let mut patched = self.apply_confirmed(case);
        if let Some(Patched { edits, judged, .. }) =
            patched.take_if(|patched| reaches_floor(case, &patched.judged, 0))
        {
            return reviewed(self.needed(case, &edits, &[]), Some(judged));
        }
        let known: Vec<_> = self.known.iter().copied().collect();
        let mut found = self.attempt_on_either_side(case, &known);
        let resembles_known = !found.causes.is_empty() || patched.is_some();
        let mut causes = Vec::new();
        let searched = !found.is_confirmed() && self.may_search(case);
        if searched {
            (found, causes) = self.search_all(case, patched.as_ref(), found);
            if !found.is_confirmed() {
                self.count_failed_search(case);
            }
        }
        // A known fault whose fitted size is slightly off may still bring the stage within its limit.
        if let Some(Patched { edits, judged, .. }) =
            patched.filter(|patched| !found.is_confirmed() && patched.judged.passes())
        {
            return reviewed(self.needed(case, &edits, &[]), Some(judged));
        }
        causes.extend(self.remember(found.causes));
        let diagnosis = Diagnosis { causes, distinct: searched && !resembles_known };
        (diagnosis, Review { failure: None, corrected: found.corrected })
    }

    /// Tries every kind: on top of the known faults, and then alone. Also gives the known faults that
    /// are needed beside what it finds. `suspected` is what the known kinds gave by themselves.
    fn search_all(
        &self,
        case: &Case<C>,
        patched: Option<&Patched<C::Span>>,
        suspected: Found<C>,
    ) -> (Found<C>, Vec<Explanation>) {
        let on_top = patched.and_then(|Patched { edits, span, judged }| {
            let edited = Case::new(self.catalog, span, case.recorded, judged);
            let found = self.attempt(&edited, &self.all_kinds());
            let known = found.is_confirmed().then(|| self.needed(case, edits, &found.causes))?;
            Some((found, known))
        });
        let (found, known) = on_top
            .unwrap_or_else(|| (self.attempt_on_either_side(case, &self.all_kinds()), Vec::new()));
        // An unconfirmed or flexible fit does not outweigh the signs of a fault that is already known.
        let weak =
            !found.is_confirmed() || found.causes.iter().any(|(c, _)| c.hypothesis.is_flexible());
        if weak && !suspected.causes.is_empty() { (suspected, Vec::new()) } else { (found, known) }
    }

    /// A stage that passes may still hold a small fault: a known one that later stages would inherit,
    /// or a new one whose edit removes more of the error than rounding can cause.
    fn examine_passing(&mut self, case: &Case<C>) -> Reviewed<C::Span> {
        let failure = |after: &Judged<C::Span>| {
            case.judged.measure.fault_within_limit(&after.measure, case.span.info().roundoff)
        };
        if let Some(Patched { edits, judged, .. }) = self.apply_confirmed(case) {
            let diagnosis = Diagnosis { causes: self.needed(case, &edits, &[]), distinct: false };
            return (diagnosis, Review { failure: failure(&judged), corrected: Some(judged) });
        }
        if case.judged.measure.is_clearly_noise() || case.judged.quantized || !self.may_search(case)
        {
            return reviewed(Vec::new(), None);
        }
        let Found { causes, corrected } = self.attempt(case, &self.all_kinds());
        let failure = corrected.as_ref().and_then(failure);
        if failure.is_none() {
            self.count_failed_search(case);
            return reviewed(Vec::new(), None);
        }
        (
            Diagnosis { causes: self.remember(causes), distinct: false },
            Review { failure, corrected },
        )
    }

    fn all_kinds(&self) -> Vec<usize> {
        (0..self.catalog.count()).collect()
    }

    /// What failures that look alike share: their categories, and their error to half a decade.
    fn failure_class(&self, case: &Case<C>) -> (Categories, i64) {
        let measure = &case.judged.measure;
        let size = match measure.signature {
            _ if measure.test.passes() => i64::MIN,
            Signature::Gain(_) => i64::MAX,
            _ => (2.0 * measure.error.log10()).round().clamp(-20.0, 2.0) as i64,
        };
        (categories(self.stages, &case.span.stages()), size)
    }

    fn may_search(&self, case: &Case<C>) -> bool {
        let failed = self.failed_searches.get(&self.failure_class(case));
        failed.is_none_or(|&count| count < MAX_FAILED_SEARCHES)
    }

    fn count_failed_search(&mut self, case: &Case<C>) {
        *self.failed_searches.entry(self.failure_class(case)).or_default() += 1;
    }

    /// Keeps causes for later spans.
    fn remember(&mut self, found: Vec<(Candidate<C>, Explanation)>) -> Vec<Explanation> {
        for (candidate, explanation) in &found {
            self.known.insert(candidate.kind);
            if let (Some(edit), true) = (&candidate.hypothesis.edit, explanation.cause.confirmed) {
                self.confirmed.insert(0, (edit.clone(), explanation.clone()));
            }
        }
        self.confirmed.truncate(MAX_CONFIRMED_EDITS);
        found.into_iter().map(|(_, explanation)| explanation).collect()
    }

    /// Adds confirmed edits to the span for as long as each lowers the loss. `None` if none does.
    fn apply_confirmed(&self, case: &Case<C>) -> Option<Patched<C::Span>> {
        let mut ranked: Vec<_> =
            self.confirmed.iter().map(|(edit, _)| case.loss_with(edit)).zip(0..).collect();
        ranked.retain(|(loss, _)| *loss < case.loss - MIN_LOSS_FALL);
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let look_up =
            |edits: &[usize]| edits.iter().map(|&n| &self.confirmed[n].0).collect::<Vec<_>>();
        let (mut edits, mut best) = (Vec::new(), case.loss);
        for (_, next) in ranked {
            edits.push(next);
            match case.loss_with_all(&look_up(&edits)) {
                loss if loss < best - MIN_LOSS_FALL => best = loss,
                _ => _ = edits.pop(),
            }
        }
        let span = (!edits.is_empty()).then(|| case.span.edited(&look_up(&edits)))?;
        Some(Patched { judged: span.judge(case.recorded), span, edits })
    }

    /// Those of the confirmed `edits` that the span fails without, given the `new` ones.
    fn needed(
        &self,
        case: &Case<C>,
        edits: &[usize],
        new: &[(Candidate<C>, Explanation)],
    ) -> Vec<Explanation> {
        let is_needed = |&&left_out: &&usize| {
            let others = edits.iter().filter(|&&n| n != left_out).map(|&n| &self.confirmed[n].0);
            let others: Vec<_> =
                others.chain(new.iter().filter_map(|new| new.0.hypothesis.edit.as_ref())).collect();
            // The first is the one that helped most.
            (new.is_empty() && left_out == edits[0]) || !case.judge_with(&others).passes()
        };
        edits.iter().filter(is_needed).map(|&n| self.confirmed[n].1.clone()).collect()
    }

    /// With both models at hand, first tries to reproduce the fault in the reference's span, which
    /// needs nothing that the fault destroyed. Undoing it in the engine's is the second choice.
    fn attempt_on_either_side(&self, case: &Case<C>, kinds: &[usize]) -> Found<C> {
        let span = self.catalog.in_reference(case.span).filter(|_| !kinds.is_empty());
        let reproduced = span.map(|span| {
            let recorded = case.judged.expected();
            self.attempt(&Case::new(self.catalog, &span, recorded, &span.judge(recorded)), kinds)
        });
        let mut reproduced = reproduced.unwrap_or_default();
        if reproduced.is_confirmed() {
            // The edit belongs to the other model, so later spans cannot reuse it.
            reproduced.causes.iter_mut().for_each(|(c, _)| c.hypothesis.edit = None);
            return reproduced;
        }
        let undone = self.attempt(case, kinds);
        if undone.causes.is_empty() { reproduced } else { undone }
    }

    /// Tries `kinds`: their quick proposals, then their thorough ones, then two at once.
    fn attempt(&self, case: &Case<C>, kinds: &[usize]) -> Found<C> {
        let (mut candidates, mut suspicions) = propose(case, kinds, Effort::Quick);
        let mut found = choose(case, &candidates, self.demoted);
        // A stage that passes is worth only the quick proposals.
        let fails = !case.judged.passes();
        if !found.is_confirmed() && fails {
            let (more, also) = propose(case, kinds, Effort::Thorough);
            suspicions.extend(also);
            if !more.is_empty() {
                candidates.extend(more);
                candidates.sort_by(|a, b| a.loss.total_cmp(&b.loss));
                found = choose(case, &candidates, self.demoted);
            }
        }
        let may_be_two = kinds.len() == self.catalog.count() && case.span.stages().len() > 1;
        if !found.is_confirmed() && fails && may_be_two {
            found = self.attempt_pair(case, &candidates, kinds).unwrap_or(found);
        }
        if !found.is_confirmed()
            && let Some(suspicion) = suspicions.into_iter().min_by_key(|s| s.kind)
        {
            found.causes = vec![suspicion.explain(self.catalog, false, "")];
        }
        found
    }

    /// Two faults in one span. Each is fitted with the other in place, in turn.
    fn attempt_pair(
        &self,
        case: &Case<C>,
        candidates: &[Candidate<C>],
        kinds: &[usize],
    ) -> Option<Found<C>> {
        let simple = |candidate: &Candidate<C>| !candidate.hypothesis.is_flexible();
        let best_beside = |other: &Candidate<C>, kinds: &[usize]| {
            let span = case.span.edited(&[other.hypothesis.edit.as_ref()?]);
            let judged = span.judge(case.recorded);
            let beside = Case::new(self.catalog, &span, case.recorded, &judged);
            propose(&beside, kinds, Effort::Quick).0.into_iter().find(simple)
        };
        let mut first = candidates.iter().find(|candidate| simple(candidate))?.clone();
        let others: Vec<_> = kinds.iter().copied().filter(|&kind| kind != first.kind).collect();
        let mut second = best_beside(&first, &others)?;
        for _ in 0..PAIR_ROUNDS {
            first = best_beside(&second, &[first.kind])?;
            second = best_beside(&first, &[second.kind])?;
            let edits = [first.hypothesis.edit.as_ref()?, second.hypothesis.edit.as_ref()?];
            let judged = case.judge_with(&edits);
            let alone = |edit| case.judge_with(&[edit]).measure.error;
            if reaches_floor(case, &judged, 0)
                && edits.iter().all(|edit| judged.measure.error <= PAIR_ERROR_LEFT * alone(edit))
            {
                let result = describe_fall(case, &judged, "with this and one other change");
                let causes = [first, second].map(|c| c.explain(self.catalog, true, &result));
                return Some(Found { causes: causes.into(), corrected: Some(judged) });
            }
        }
        None
    }
}
