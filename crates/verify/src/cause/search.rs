//! Tries the causes on each failing stage of one replay, beginning with those already found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::confirm::{Candidate, Found, choose, describe_fall, propose, reaches_floor};
use super::thresholds::{
    MAX_CONFIRMED_EDITS, MAX_FAILED_SEARCHES, MIN_LOSS_FALL, NEGLIGIBLE_ERROR, PAIR_ERROR_LEFT,
    PAIR_ROUNDS, RIVAL_ERROR,
};
use super::{Budget, Case, Catalog, Diagnosed, Diagnosis, Edit, Effort, Explanation};
use crate::replay::{
    Categories, Comparison, Judged, Reviewer, Span, StageId, StageInfo, Verdicts, categories,
};
use crate::tolerance::measure::Signature;

pub struct Search<'a, C: Catalog> {
    stages: &'a [StageInfo],
    catalog: C,
    plan: Plan<'a>,
    /// The edits that were confirmed on earlier spans, latest first.
    confirmed: Vec<Confirmed<C>>,
    /// The kinds that were confirmed or suspected so far.
    known: BTreeSet<usize>,
    /// By [`Self::failure_class`], how often every cause was tried in vain.
    failed_searches: HashMap<(Categories, i64), usize>,
    diagnoses: BTreeMap<StageId, Diagnosis>,
    tie: Option<Tie>,
    unexplained: Option<StageId>,
    budget: Budget,
    cut_short: bool,
}

/// How a search treats causes that tie.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// The causes that lose every tie.
    pub demoted: &'a [&'static str],
    /// The tie that this search is to decide. Only its causes are tried at its stage.
    pub decides: Option<&'a Tie>,
    /// Whether to try only known edits after the first tie, so that no cause is saved by a second one.
    pub stops_at_tie: bool,
}

/// Causes that fit alike in a span whose unrecorded values later ones read.
#[derive(Clone)]
pub struct Tie {
    pub stage: StageId,
    /// The first was applied.
    pub causes: Vec<&'static str>,
}

struct Confirmed<C: Catalog> {
    edit: Edit<C>,
    explanation: Explanation,
    /// The other causes that have fitted as well wherever it did, with their edits.
    rivals: Vec<(&'static str, Edit<C>)>,
}

/// A span with the edits from earlier spans that help it.
struct Patched<S: Span> {
    /// Indices into [`Search::confirmed`], the most helpful first.
    edits: Vec<usize>,
    span: S,
    judged: Judged<S>,
}

/// With the replay that later spans should read, if the causes are confirmed.
type Reviewed<S> = (Diagnosis, Option<Judged<S>>);

fn stage_of(span: &impl Span) -> StageId {
    span.stages().pop().expect("a span has a stage")
}

fn reviewed<S: Span>(causes: Vec<Explanation>, corrected: Option<Judged<S>>) -> Reviewed<S> {
    (Diagnosis { causes, distinct: false }, corrected)
}

impl<C: Catalog> Reviewer<C::Span> for Search<'_, C> {
    fn review(&mut self, comparison: &Comparison<C::Span>, fails: bool) -> Option<Judged<C::Span>> {
        let (diagnosis, review) = self.examine(comparison, fails);
        self.cut_short |= fails && review.is_none() && self.budget.is_spent();
        let stage = stage_of(&comparison.span);
        if comparison.span.info().feeds_later_spans && self.tie.is_none() {
            let mut causes = diagnosis.causes.iter().map(|explanation| &explanation.cause);
            let tied = causes.find(|cause| cause.confirmed && !cause.alternatives.is_empty());
            let tie = tied.map(|cause| Tie {
                stage,
                causes: [&[cause.id][..], &cause.alternatives].concat(),
            });
            self.tie = self.plan.decides.filter(|tie| tie.stage == stage).cloned().or(tie);
        }
        if fails && review.is_none() && self.is_paused() {
            self.unexplained.get_or_insert(stage);
        }
        self.diagnoses.insert(stage, diagnosis);
        review
    }

    fn reviews_passing_logits(&self, have_outlier: bool) -> bool {
        have_outlier
    }

    fn is_done(&self) -> bool {
        self.unexplained.is_some() || (self.cut_short && self.confirmed.is_empty())
    }
}

impl<'a, C: Catalog> Search<'a, C> {
    /// Verdicts for a replayer to fill, with a search that follows each.
    pub fn start(
        stages: &'a [StageInfo],
        catalog: C,
        plan: Plan<'a>,
        budget: Budget,
    ) -> Verdicts<'a, Self> {
        let search = Self {
            stages,
            catalog,
            plan,
            confirmed: Vec::new(),
            known: BTreeSet::new(),
            failed_searches: HashMap::new(),
            diagnoses: BTreeMap::new(),
            tie: None,
            unexplained: None,
            budget,
            cut_short: false,
        };
        Verdicts::new(stages, search)
    }

    pub fn finish(verdicts: Verdicts<Self>) -> Diagnosed {
        let (outcomes, Self { diagnoses, tie, unexplained, cut_short, .. }) = verdicts.finish();
        Diagnosed { outcomes, diagnoses, tie, unexplained, cut_short }
    }

    fn examine(&mut self, comparison: &Comparison<C::Span>, fails: bool) -> Reviewed<C::Span> {
        let Comparison { span, recorded, judged } = comparison;
        let may_pass_fault_on = span.info().feeds_later_spans && !self.confirmed.is_empty();
        if !fails && !judged.has_outlier() && !may_pass_fault_on {
            return reviewed(Vec::new(), None);
        }
        let case = Case { budget: self.budget, ..Case::new(self.catalog, span, recorded, judged) };
        if !recorded.is_finite() {
            reviewed(C::explain_non_finite(&case).into_iter().collect(), None)
        } else if !judged.passes() {
            self.examine_failing(&case)
        } else if judged.has_outlier() && !fails {
            let found = self.attempt_on_either_side(&case, self.catalog.outlier_kind().as_slice());
            reviewed(found.causes.into_iter().map(|(_, explanation)| explanation).collect(), None)
        } else {
            self.examine_within_limit(&case, fails)
        }
    }

    /// Tries the edits that are already confirmed, then their kinds fitted anew, then every kind.
    fn examine_failing(&mut self, case: &Case<C>) -> Reviewed<C::Span> {
        let mut patched = self.apply_confirmed(case);
        if let Some(Patched { edits, judged, .. }) =
            patched.take_if(|patched| reaches_floor(case, &patched.judged, 0))
        {
            if let [only] = edits[..] {
                self.drop_rivals(case, only, &judged);
            }
            return reviewed(self.needed(case, &edits, &[]), Some(judged));
        }
        if self.is_paused() {
            return reviewed(Vec::new(), None);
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
        let diagnosis =
            Diagnosis { causes, distinct: searched && !resembles_known && !self.budget.is_spent() };
        (diagnosis, found.corrected)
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
            let edited = case.other(span, case.recorded, judged);
            let found = self.attempt(&edited, &self.all_kinds(case));
            let known = found.is_confirmed().then(|| self.needed(case, edits, &found.causes))?;
            Some((found, known))
        });
        let (found, known) = on_top.unwrap_or_else(|| {
            (self.attempt_on_either_side(case, &self.all_kinds(case)), Vec::new())
        });
        // An unconfirmed or flexible fit does not outweigh the signs of a fault that is already known.
        let weak =
            !found.is_confirmed() || found.causes.iter().any(|(c, _)| c.hypothesis.is_flexible());
        if weak && !suspected.causes.is_empty() { (suspected, Vec::new()) } else { (found, known) }
    }

    /// A stage within its limit may hold a known fault that later stages would inherit, or have
    /// failed for a small one.
    fn examine_within_limit(&mut self, case: &Case<C>, fails: bool) -> Reviewed<C::Span> {
        if let Some(Patched { edits, judged, .. }) = self.apply_confirmed(case) {
            return reviewed(self.needed(case, &edits, &[]), Some(judged));
        }
        if !fails || !self.may_search(case) || self.is_paused() {
            return reviewed(Vec::new(), None);
        }
        let Found { causes, corrected } = self.attempt(case, &self.all_kinds(case));
        if corrected.is_none() {
            self.count_failed_search(case);
        }
        reviewed(self.remember(causes), corrected)
    }

    fn is_paused(&self) -> bool {
        self.plan.stops_at_tie && self.tie.is_some()
    }

    /// The confirmed edit `index` has given `judged` here too. Its rivals are out if they do not.
    fn drop_rivals(&mut self, case: &Case<C>, index: usize, judged: &Judged<C::Span>) {
        let Confirmed { explanation, rivals, .. } = &mut self.confirmed[index];
        rivals.retain(|(_, rival)| {
            let after = case.judge_with(&[rival]);
            reaches_floor(case, &after, 0)
                && after.measure.error
                    <= RIVAL_ERROR
                        * judged.measure.error.max(NEGLIGIBLE_ERROR * judged.measure.noise_floor)
        });
        explanation.cause.alternatives.retain(|id| rivals.iter().any(|(rival, _)| rival == id));
    }

    fn all_kinds(&self, case: &Case<C>) -> Vec<usize> {
        let tie = self.plan.decides.filter(|tie| tie.stage == stage_of(case.span));
        let is_tried = |&kind: &usize| {
            tie.is_none_or(|tie| tie.causes.contains(&self.catalog.describe(kind).0))
        };
        (0..self.catalog.count()).filter(is_tried).collect()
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
        failed.is_none_or(|&count| count < MAX_FAILED_SEARCHES) && !self.budget.is_spent()
    }

    fn count_failed_search(&mut self, case: &Case<C>) {
        *self.failed_searches.entry(self.failure_class(case)).or_default() += 1;
    }

    /// Keeps causes for later spans.
    fn remember(&mut self, found: Vec<(Candidate<C>, Explanation)>) -> Vec<Explanation> {
        for (candidate, explanation) in &found {
            self.known.insert(candidate.kind);
            if let (Some(edit), true) = (&candidate.hypothesis.edit, explanation.cause.confirmed) {
                let (edit, explanation, rivals) =
                    (edit.clone(), explanation.clone(), candidate.rivals.clone());
                self.confirmed.insert(0, Confirmed { edit, explanation, rivals });
            }
        }
        self.confirmed.truncate(MAX_CONFIRMED_EDITS);
        found.into_iter().map(|(_, explanation)| explanation).collect()
    }

    /// Adds confirmed edits to the span for as long as each lowers the loss. `None` if none does.
    fn apply_confirmed(&self, case: &Case<C>) -> Option<Patched<C::Span>> {
        // This is no search, and costs about what the verdict did.
        let case = &case.within(Budget::UNLIMITED);
        let mut ranked: Vec<_> =
            self.confirmed.iter().map(|known| case.loss_with(&known.edit)).zip(0..).collect();
        ranked.retain(|(loss, _)| *loss < case.loss - MIN_LOSS_FALL);
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let look_up =
            |edits: &[usize]| edits.iter().map(|&n| &self.confirmed[n].edit).collect::<Vec<_>>();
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
            let others = edits.iter().filter(|&&n| n != left_out).map(|&n| &self.confirmed[n].edit);
            let others: Vec<_> =
                others.chain(new.iter().filter_map(|new| new.0.hypothesis.edit.as_ref())).collect();
            // The first is the one that helped most.
            (new.is_empty() && left_out == edits[0]) || !case.judge_with(&others).passes()
        };
        edits.iter().filter(is_needed).map(|&n| self.confirmed[n].explanation.clone()).collect()
    }

    /// With both models at hand, first tries to reproduce the fault in the reference's span, which
    /// needs nothing that the fault destroyed. Undoing it in the engine's is the second choice.
    fn attempt_on_either_side(&self, case: &Case<C>, kinds: &[usize]) -> Found<C> {
        if self.budget.is_spent() {
            return Found::default();
        }
        let span = self.catalog.in_reference(case.span).filter(|_| !kinds.is_empty());
        let reproduced = span.map(|span| {
            let recorded = case.judged.expected();
            self.attempt(&case.other(&span, recorded, &span.judge(recorded)), kinds)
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
        let mut found = choose(case, &candidates, self.plan.demoted);
        // A stage that passes is worth only the quick proposals.
        let fails = !case.judged.passes();
        if !found.is_confirmed() && fails {
            let (more, also) = propose(case, kinds, Effort::Thorough);
            suspicions.extend(also);
            if !more.is_empty() {
                candidates.extend(more);
                candidates.sort_by(|a, b| a.loss.total_cmp(&b.loss));
                found = choose(case, &candidates, self.plan.demoted);
            }
        }
        let may_be_two = kinds.len() == self.catalog.count() && case.span.stages().len() > 1;
        if !found.is_confirmed() && fails && may_be_two && !self.budget.is_spent() {
            found = self.attempt_pair(case, &candidates, kinds).unwrap_or(found);
        }
        suspicions.retain(|suspicion| !suspicion.hypothesis.is_guess || found.causes.is_empty());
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
            let beside = case.other(&span, case.recorded, &judged);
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
