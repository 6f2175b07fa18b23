//! Tries the causes on each divergence of a sweep, those already found first.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bloomery_runtime::internal::{Activations, Graph, Loader};

use super::confirm::{Candidate, Found, SIMPLE, choose, explain, fall, propose, reaches_floor};
use super::fit::PROGRESS;
use super::{Case, Edit, KINDS, fp16_overflow, together, zero_point_clamp};
use crate::replay::native::Steps;
use crate::replay::native::reading::Trial;
use crate::replay::native::span::{Judged, Span};
use crate::schema::Cause;
use crate::tolerance::measure::{Signature, Test};

/// Two edits together have more ways to fit by chance, so they must leave this share.
const PAIR: f64 = 0.1;
/// How often every cause is tried in vain on divergences that look alike.
const FRUITLESS: usize = 3;
/// The confirmed edits that are tried first on each later span.
const STANDING: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    /// One for each fault in the span.
    pub causes: Vec<Explanation>,
    /// Whether the causes that were confirmed elsewhere are ruled out here.
    pub distinct: bool,
    /// Fails where the stage is within its limit, and yet a simple edit removes most of its error.
    pub test: Option<Test>,
}

#[derive(Clone, Debug)]
pub struct Explanation {
    pub cause: Cause,
    /// The fault's size, where two of unlike sizes are two faults.
    pub size: Option<f64>,
}

pub struct Search<'a> {
    steps: &'a Steps<'a>,
    /// The graph of the model that made the trace.
    source: Option<Graph>,
    standing: Vec<(Edit<'a>, Explanation)>,
    /// The kinds that were named so far.
    known: BTreeSet<usize>,
    fruitless: HashMap<(Vec<&'static str>, i64), usize>,
}

impl<'a> Search<'a> {
    pub fn new(steps: &'a Steps<'a>) -> Self {
        let image = steps.replay.taps.trace.image.is_some();
        let source = steps.replay.source.map(|source| Graph::new(&source.settings, image));
        Self {
            steps,
            source,
            standing: Vec::new(),
            known: BTreeSet::new(),
            fruitless: HashMap::new(),
        }
    }

    /// What is wrong with `trial`, and its replay with the confirmed causes applied.
    pub fn diagnose(&mut self, trial: &Trial<'a>) -> (Diagnosis, Option<Judged>) {
        let Trial { span, recorded, judged } = trial;
        let outlier = judged.tail.is_some_and(|tail| !tail.passes());
        let carries_fault = span.carries && !self.standing.is_empty();
        if judged.measure.is_quiet() && !outlier && !carries_fault {
            return Default::default();
        }
        let case = Case::new(self.steps, span, recorded, judged);
        if !recorded.is_finite() {
            let causes = fp16_overflow::explain_non_finite(&case).into_iter().collect();
            return (Diagnosis { causes, ..Diagnosis::default() }, None);
        }
        if judged.passes() {
            return self.second_look(&case, outlier);
        }

        let (standing, base) = self.apply_standing(&case);
        if let Some((_, judged)) = &base
            && reaches_floor(&case, judged, 0)
        {
            let causes = self.needed(&case, &standing, &[]);
            return (Diagnosis { causes, ..Diagnosis::default() }, base.map(|base| base.1));
        }
        let known: Vec<_> = self.known.iter().copied().collect();
        let mut found = self.attempt_both_ways(&case, &known);
        let leaning = !found.0.is_empty() || !standing.is_empty();
        let mut causes = Vec::new();
        let searched = found.1.is_none() && self.may_search(&case);
        if searched {
            let (all, familiar): (Vec<_>, _) = ((0..KINDS.len()).collect(), found.0);
            let on_base =
                base.as_ref().map(|(span, judged)| Case::new(self.steps, span, recorded, judged));
            found = on_base.map(|case| self.attempt(&case, &all)).unwrap_or_default();
            if found.1.is_some() {
                causes = self.needed(&case, &standing, &found.0);
            } else {
                found = self.attempt_both_ways(&case, &all);
            }
            // A loose fit does not outweigh the signs of a fault that is already known.
            let loose =
                found.1.is_none() || found.0.iter().any(|(c, _)| c.hypothesis.freedom > SIMPLE);
            if loose && !familiar.is_empty() {
                (found, causes) = ((familiar, None), Vec::new());
            }
            if found.1.is_none() {
                self.count_fruitless(&case);
            }
        }
        // A known fault whose fitted size is slightly off may still bring the stage within its limit.
        if found.1.is_none() && base.as_ref().is_some_and(|(_, judged)| judged.passes()) {
            let causes = self.needed(&case, &standing, &[]);
            return (Diagnosis { causes, ..Diagnosis::default() }, base.map(|base| base.1));
        }
        causes.extend(self.adopt(found.0));
        (Diagnosis { causes, distinct: searched && !leaning, test: None }, found.1)
    }

    /// A stage that passes may still hold a slight fault: a known one that later stages would
    /// inherit, clamped codes, or one that a simple edit shows beneath the limit.
    fn second_look(&mut self, case: &Case<'a, '_>, outlier: bool) -> (Diagnosis, Option<Judged>) {
        if outlier {
            let clamp = KINDS.iter().position(|kind| kind.id == zero_point_clamp::KIND.id);
            let found = self.attempt_both_ways(case, clamp.as_slice());
            let causes = found.0.into_iter().map(|(_, explanation)| explanation).collect();
            return (Diagnosis { causes, ..Diagnosis::default() }, None);
        }
        let (standing, base) = self.apply_standing(case);
        let slight =
            |after: &Judged| case.judged.measure.slight_fault(&after.measure, case.span.roundoff());
        if let Some((_, judged)) = base {
            let (causes, test) = (self.needed(case, &standing, &[]), slight(&judged));
            return (Diagnosis { causes, distinct: false, test }, Some(judged));
        }
        if case.judged.measure.is_quiet()
            || case.judged.output().quantized
            || !self.may_search(case)
        {
            return Default::default();
        }
        let (causes, mended) = self.attempt(case, &(0..KINDS.len()).collect::<Vec<_>>());
        let Some(test) = mended.as_ref().and_then(slight) else {
            self.count_fruitless(case);
            return Default::default();
        };
        (Diagnosis { causes: self.adopt(causes), distinct: false, test: Some(test) }, mended)
    }

    fn likeness(case: &Case) -> (Vec<&'static str>, i64) {
        let ids: Vec<_> = case.span.steps.iter().map(|step| step.id).collect();
        let kinds = crate::report::findings::kinds(case.library.replay.graph, &ids);
        let measure = &case.judged.measure;
        let size = match measure.signature {
            _ if measure.test.passes() => i64::MIN,
            Signature::Gain(_) => i64::MAX,
            _ => (2.0 * measure.error.log10()).round().clamp(-20.0, 2.0) as i64,
        };
        (kinds.into_iter().collect(), size)
    }

    fn may_search(&self, case: &Case) -> bool {
        self.fruitless.get(&Self::likeness(case)).is_none_or(|&count| count < FRUITLESS)
    }

    fn count_fruitless(&mut self, case: &Case) {
        *self.fruitless.entry(Self::likeness(case)).or_default() += 1;
    }

    /// Remembers causes for later spans.
    fn adopt(&mut self, found: Vec<(Candidate<'a>, Explanation)>) -> Vec<Explanation> {
        for (candidate, explanation) in &found {
            self.known.insert(candidate.kind);
            if let (Some(edit), true) = (&candidate.hypothesis.edit, explanation.cause.confirmed) {
                self.standing.insert(0, (edit.clone(), explanation.clone()));
            }
        }
        self.standing.truncate(STANDING);
        found.into_iter().map(|(_, explanation)| explanation).collect()
    }

    /// The standing edits that help, and the span with them.
    fn apply_standing(&self, case: &Case<'a, '_>) -> (Vec<usize>, Option<(Span<'a>, Judged)>) {
        let mut ranked: Vec<_> =
            self.standing.iter().map(|(edit, _)| case.loss_with(edit)).zip(0..).collect();
        ranked.retain(|(loss, _)| *loss < case.loss - PROGRESS);
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut taken, mut best) = (Vec::<usize>::new(), case.loss);
        for (_, next) in ranked {
            let edits = taken.iter().chain([&next]).map(|&n| self.standing[n].0.clone());
            let loss = case.loss_with(&together(edits.collect()));
            if loss < best - PROGRESS {
                (best, _) = (loss, taken.push(next));
            }
        }
        let span = (!taken.is_empty())
            .then(|| case.edited(&taken.iter().map(|&n| &self.standing[n].0).collect::<Vec<_>>()));
        (
            taken,
            span.map(|span| (span.judge(case.recorded), span)).map(|(judged, span)| (span, judged)),
        )
    }

    /// Those of the `standing` edits that the span fails without, given the `new` ones.
    fn needed(
        &self,
        case: &Case<'a, '_>,
        standing: &[usize],
        new: &[(Candidate<'a>, Explanation)],
    ) -> Vec<Explanation> {
        let is_needed = |&&left_out: &&usize| {
            let others = standing.iter().filter(|&&n| n != left_out).map(|&n| &self.standing[n].0);
            let edits: Vec<_> =
                others.chain(new.iter().filter_map(|new| new.0.hypothesis.edit.as_ref())).collect();
            // The first is the one that helped most.
            (new.is_empty() && left_out == standing[0])
                || !case.edited(&edits).judge(case.recorded).passes()
        };
        standing.iter().filter(is_needed).map(|&n| self.standing[n].1.clone()).collect()
    }

    /// With both models at hand, the fault is made in the reference's step, where nothing that it
    /// destroyed is needed. Undoing it in the engine's is the second choice.
    fn attempt_both_ways(&self, case: &Case<'a, '_>, kinds: &[usize]) -> Found<'a> {
        let mirror = self.mirror(case.span).filter(|_| !kinds.is_empty());
        let forward = mirror.map(|span| {
            let recorded = &case.judged.output().clean;
            self.attempt(&Case::new(self.steps, &span, recorded, &span.judge(recorded)), kinds)
        });
        match forward {
            Some((mut causes, Some(mended))) => {
                // The edit belongs to the other model, so it cannot stand for later spans.
                causes.iter_mut().for_each(|(candidate, _)| candidate.hypothesis.edit = None);
                (causes, Some(mended))
            }
            forward => match self.attempt(case, kinds) {
                (causes, None) if causes.is_empty() => forward.unwrap_or_default(),
                found => found,
            },
        }
    }

    /// A one-step span as the model that made the trace has it, with the engine's noise.
    fn mirror(&self, span: &Span<'a>) -> Option<Span<'a>> {
        let ([step], source) = (&span.steps[..], self.steps.replay.source?) else { return None };
        let stage =
            self.source.as_ref()?.stages.iter().find(|stage| stage.name == step.stage.name)?;
        let mut mirrored = step.clone();
        mirrored.operands =
            Arc::new(Loader::new(source, Activations::Float).ok()?.load(&stage.op).ok()?);
        mirrored.stage.op = stage.op.clone();
        let alike = stage.width == step.stage.width
            && stage.inputs.len() == step.stage.inputs.len()
            && stage.head_dim == step.stage.head_dim
            && mirrored.operands.weights.len() == step.operands.weights.len();
        alike.then(|| Span { steps: vec![mirrored], trace_is_reference: false, ..span.clone() })
    }

    /// Tries `kinds`: their quick proposals, then their searches, then two at once.
    fn attempt(&self, case: &Case<'a, '_>, kinds: &[usize]) -> Found<'a> {
        let (mut candidates, mut suspicions) = propose(case, kinds, |kind| Some(kind.propose));
        let mut found = choose(case, &candidates);
        // What passes is worth a quick look only.
        let fails = !case.judged.passes();
        if found.1.is_none() && fails {
            let (more, also) = propose(case, kinds, |kind| kind.search);
            suspicions.extend(also);
            if !more.is_empty() {
                candidates.extend(more);
                candidates.sort_by(|a, b| a.loss.total_cmp(&b.loss));
                found = choose(case, &candidates);
            }
        }
        if found.1.is_none() && fails && kinds.len() == KINDS.len() && case.span.steps.len() > 1 {
            found = self.pair(case, &candidates, kinds).unwrap_or(found);
        }
        if let (None, Some(suspicion)) = (&found.1, suspicions.into_iter().min_by_key(|s| s.kind)) {
            let explanation = explain(&suspicion, false, String::new(), Vec::new());
            found.0 = vec![(suspicion, explanation)];
        }
        found
    }

    /// Two faults in one span. Each is fitted with the other in place, in turn.
    fn pair(
        &self,
        case: &Case<'a, '_>,
        candidates: &[Candidate<'a>],
        kinds: &[usize],
    ) -> Option<Found<'a>> {
        let simple = |candidate: &Candidate| candidate.hypothesis.freedom <= SIMPLE;
        let best_beside = |other: &Candidate<'a>, kinds: &[usize]| {
            let span = case.edited(&[other.hypothesis.edit.as_ref()?]);
            let judged = span.judge(case.recorded);
            let beside = Case::new(self.steps, &span, case.recorded, &judged);
            propose(&beside, kinds, |kind| Some(kind.propose)).0.into_iter().find(simple)
        };
        let mut first = candidates.iter().find(|candidate| simple(candidate))?.clone();
        let others: Vec<_> = kinds.iter().copied().filter(|&kind| kind != first.kind).collect();
        let mut second = best_beside(&first, &others)?;
        for _ in 0..3 {
            first = best_beside(&second, &[first.kind])?;
            second = best_beside(&first, &[second.kind])?;
            let edits = [first.hypothesis.edit.as_ref()?, second.hypothesis.edit.as_ref()?];
            let judged = case.edited(&edits).judge(case.recorded);
            let alone = |edit| case.edited(&[edit]).judge(case.recorded).measure.error;
            if reaches_floor(case, &judged, 0)
                && edits.iter().all(|edit| judged.measure.error <= PAIR * alone(edit))
            {
                let result = fall(case, &judged, "with this and one other change");
                let causes =
                    [first, second].map(|c| (explain(&c, true, result.clone(), Vec::new()), c));
                return Some((
                    causes.map(|(explanation, c)| (c, explanation)).into(),
                    Some(judged),
                ));
            }
        }
        None
    }
}
