//! Collects what each check found, and merges it into one report.

use std::collections::HashMap;

use bloomery_checkpoint::internal::some_of;
use bloomery_checkpoint::{FloatType, Model, Progress};
use bloomery_runtime::internal::{Graph, StageId};

use crate::Result;
use crate::cause::Diagnosis;
use crate::compare::settings;
use crate::compare::weights::Comparison;
use crate::diff::drift;
use crate::replay::native::basis::Kind;
use crate::replay::native::{Outcome, Replay};
use crate::report::findings::{self, Divergence, Evidence, kinds};
use crate::schema::{Check, Finding, Healthy, Report, SettingChange, StageReport, Status};
use crate::tolerance::Allowance;
use crate::tolerance::measure;
use crate::trace::BoundTrace;

/// Error that is carried through a whole model is chaotic, so its limit is this much wider.
const DRIFT_MARGIN: f64 = 3.0;

const FOLDED: &str = "scales are folded into norms or projections, as AWQ and SmoothQuant do, and the next projections undo them";

pub struct Inquiry<'a> {
    graph: &'a Graph,
    pub progress: &'a dyn Progress,
    pub report: Report,
    /// The outcomes of each replay. Those of the first are the ones that the report lists.
    replays: Vec<Vec<Outcome>>,
    divergences: Vec<Divergence>,
    /// By stage: drift and cosine.
    drift: HashMap<StageId, (f64, f64)>,
    /// Findings in weights that no replayed stage stands behind.
    unplaced: Vec<Finding>,
}

impl<'a> Inquiry<'a> {
    pub fn new(
        graph: &'a Graph,
        reference: String,
        engine: String,
        taps: &BoundTrace,
        progress: &'a dyn Progress,
    ) -> Self {
        let report = Report::new(reference, engine, taps.trace.ids.len());
        Self {
            graph,
            progress,
            report,
            replays: Vec::new(),
            divergences: Vec::new(),
            drift: HashMap::new(),
            unplaced: Vec::new(),
        }
    }

    /// Enters two models' settings and weights, and returns what replay must allow for.
    pub fn add_models(
        &mut self,
        reference: &Model,
        engine: &Model,
        weights: Comparison,
    ) -> HashMap<String, Allowance> {
        let expected = settings::expected(reference, engine);
        let changes = expected.differences(&engine.settings).into_iter();
        self.report.settings = changes
            .map(|(name, reference, engine)| SettingChange { name, reference, engine })
            .collect();
        self.report.checks.extend([Check::Settings, Check::Weights]);
        self.report.notes.extend(weights.notes);
        if !weights.folds.rows.is_empty() {
            self.healthy("folded-scales", FOLDED.into());
        }
        self.report.notes.push(format!(
            "{} of {} modules have identical weights",
            weights.identical, weights.compared
        ));

        // A setting may matter only to longer prompts than this one, so it counts by itself.
        let reference_graph = Graph::new(&expected, true);
        let mut differing = weights.divergences;
        let reference_ops: HashMap<_, _> =
            reference_graph.stages.iter().map(|stage| (stage.label(), &stage.op)).collect();
        for (id, stage) in self.graph.stages.iter().enumerate() {
            let stored_as = engine.module(stage.label()).map(|module| module.stored_as.clone());
            let setting =
                reference_ops.get(stage.label()).and_then(|op| settings::difference(op, &stage.op));
            let weights = stage
                .op
                .modules()
                .iter()
                .filter_map(|module| differing.remove(module))
                .collect::<Vec<_>>()
                .into_iter()
                .next();
            let found = [
                (Check::Settings, setting.map(|(id, text)| Evidence::Setting(id, text))),
                (Check::Weights, weights.map(Evidence::Measured)),
            ];
            for (check, evidence) in
                found.into_iter().filter_map(|(check, evidence)| Some((check, evidence?)))
            {
                let own = kinds(self.graph, &[id]);
                let peers = (0..self.graph.stages.len())
                    .filter(|&other| kinds(self.graph, &[other]) == own)
                    .count();
                self.divergences.push(Divergence {
                    stage: id,
                    check,
                    span: vec![id],
                    evidence,
                    stored_as: stored_as.clone(),
                    peers,
                    cause: None,
                    distinct: false,
                    pattern: None,
                });
            }
        }
        // No prompt reaches these, such as the layers of a tower past the one that it is read at.
        let mut unreached =
            engine.modules().iter().filter_map(|module| differing.get_key_value(&module.role.name));
        if let Some((name, measure)) = unreached.next() {
            let also = unreached.map(|(name, _)| name.clone()).collect();
            self.unplaced.push(Finding {
                also,
                ..Finding::bare(name, Check::Weights, findings::describe(measure))
            });
        }
        self.unplaced.extend(weights.findings);
        weights.allowances
    }

    pub fn add(&mut self, check: Check, outcomes: Vec<Outcome>, replay: &Replay) {
        let mut peers = HashMap::new();
        for judgement in outcomes.iter().filter_map(Outcome::judgement) {
            *peers.entry(kinds(self.graph, &judgement.span)).or_insert(0) += 1;
        }
        for (stage, judgement) in outcomes
            .iter()
            .enumerate()
            .filter_map(|(id, outcome)| Some((id, outcome.divergence()?)))
        {
            let Diagnosis { causes, distinct, .. } = &judgement.diagnosis;
            // What the settings or weights already show of a stage is the same fault.
            let mut known = self.divergences.iter_mut().filter(|known| known.stage == stage);
            if let Some(known) = known.find(|known| known.check.side() == check) {
                (known.cause, known.distinct) = (causes.first().cloned(), *distinct);
                known.pattern.clone_from(&judgement.pattern);
                continue;
            }
            let module = replay.model.module(self.graph.stages[stage].label());
            let each = (0..causes.len().max(1)).map(|n| Divergence {
                stage,
                check,
                span: judgement.span.clone(),
                evidence: Evidence::Measured(judgement.measure.clone()),
                stored_as: module.map(|module| module.stored_as.clone()),
                peers: peers[&kinds(self.graph, &judgement.span)],
                cause: causes.get(n).cloned(),
                distinct: *distinct,
                pattern: judgement.pattern.clone(),
            });
            self.divergences.extend(each);
        }
        // Only a replay can tell that a row which is far off was made so by GPTQ.
        let compensated = |id: StageId| outcomes[id].judgement().is_some_and(|j| j.compensated);
        self.divergences.retain(|known| known.check != Check::Weights || !compensated(known.stage));
        self.add_healthy(&outcomes, replay);
        self.report.checks.push(check);
        self.report.unknown_tensors.extend(replay.taps.unknown.iter().cloned());
        self.replays.push(outcomes);
    }

    /// Names each difference that the replay saw and allowed.
    fn add_healthy(&mut self, outcomes: &[Outcome], replay: &Replay) {
        let judgements = || outcomes.iter().filter_map(Outcome::judgement);
        let (trace, precision) = (replay.taps.trace, replay.taps.precision);
        if precision != FloatType::F32 {
            self.healthy("precision", format!("{} was computed in {precision}", trace.name));
        }
        if judgements().any(|judgement| judgement.basis == Some(Kind::Scaled)) {
            self.healthy("folded-scales", FOLDED.into());
        }
        if judgements().any(|judgement| judgement.basis == Some(Kind::Interleaved)) {
            let detail = "q and k are in GGUF's row order, and rope and attention match it";
            self.healthy("gguf-row-order", detail.into());
        }
        let compensated = judgements().filter(|judgement| judgement.compensated);
        let names: Vec<_> =
            compensated.filter_map(|j| Some(self.graph.stages[*j.span.last()?].label())).collect();
        if !names.is_empty() {
            let detail = format!(
                "one column of {} is far off, as GPTQ leaves it beside a token with massive activations",
                some_of(&names, 3)
            );
            self.healthy("error-compensation", detail);
        }
        if judgements().any(|judgement| judgement.near_tied) {
            let detail = "some tokens took another expert, where two logits lie within the router's own error";
            self.healthy("near-tied-router", detail.into());
        }
        let quantized = |id: &StageId| replay.is_quantized(*id);
        let mut judged = outcomes
            .iter()
            .filter_map(Outcome::judgement)
            .filter(|j| j.span.iter().any(quantized))
            .peekable();
        if judged.peek().is_some() {
            let detail =
                "the engine's weights are quantized, and err no more than their scales predict";
            if judged.clone().all(|judgement| judgement.measure.test.passes()) {
                self.healthy("quantization", detail.into());
            }
            if judged.all(|judgement| judgement.span.iter().filter(|id| quantized(id)).count() > 1)
            {
                let note = "with no projection recorded, a fault of the quantization noise's size can pass";
                self.report.notes.push(note.into());
            }
        }
    }

    fn healthy(&mut self, id: &'static str, detail: String) {
        let healthy = Healthy { id, detail };
        if !self.report.healthy.contains(&healthy) {
            self.report.healthy.push(healthy);
        }
    }

    /// Whether stage `id` was compared just as it was recorded.
    fn is_plainly_judged(&self, id: StageId) -> bool {
        self.replays.iter().any(|outcomes| outcomes[id].judgement().is_some())
            && !self.is_rebased(id)
    }

    fn is_rebased(&self, id: StageId) -> bool {
        self.replays
            .iter()
            .filter_map(|outcomes| outcomes[id].judgement())
            .any(|j| j.basis.is_some())
    }

    /// Where both traces fail alike, it is the model that they were replayed with that is wrong.
    pub fn blame_model_for_shared_failures(&mut self) {
        let all = &self.divergences;
        let shared: Vec<_> =
            all.iter().map(|a| all.iter().any(|b| a.check != b.check && a.overlaps(b))).collect();
        for (divergence, _) in self.divergences.iter_mut().zip(shared).filter(|(_, shared)| *shared)
        {
            divergence.check = Check::Model;
        }
    }

    /// Measures the distance between two whole runs, wherever both are recorded.
    pub fn add_drift(&mut self, reference: &BoundTrace, engine: &BoundTrace) -> Result<()> {
        for id in (0..self.graph.stages.len()).filter(|&id| reference.has(id) && engine.has(id)) {
            let Some([ours, theirs]) =
                drift::pair(reference, engine, id)?.filter(|_| !self.is_rebased(id))
            else {
                continue;
            };
            self.drift.insert(id, measure::distance(&ours, &theirs));
            if id == self.graph.stages.len() - 1 {
                self.report.logits = Some(drift::logits(&ours, &theirs));
            }
        }
        Ok(())
    }

    /// Errors that each pass can still add up. Where the runs end further apart than their stages'
    /// floors explain, each trace is replayed as one span, from the ids to its last stage.
    pub fn check_drift(&mut self, replays: &[&Replay]) -> Result<()> {
        self.report.checks.push(Check::Drift);
        let judgements = self.replays.iter().flatten().filter_map(Outcome::judgement);
        let explained =
            judgements.map(|judgement| judgement.measure.floor.powi(2)).sum::<f64>().sqrt();
        let last = self.drift.iter().max_by_key(|(id, _)| **id);
        if !self.divergences.is_empty() || last.is_some_and(|(_, (drift, _))| *drift <= explained) {
            return Ok(());
        }
        for replay in replays {
            let Some(last) = (0..self.graph.stages.len())
                .rfind(|&id| replay.taps.has(id) && self.is_plainly_judged(id))
            else {
                continue;
            };
            let taps = replay.taps.only(last);
            let whole = Replay {
                taps: &taps,
                allowances: replay.allowances.clone(),
                diagnose: false,
                ..**replay
            };
            let outcomes = whole.run("simulating the drift", self.progress)?;
            let Some(mut measure) = outcomes[last].divergence().map(|found| found.measure.clone())
            else {
                continue;
            };
            measure.test.limit *= DRIFT_MARGIN;
            if !measure.test.passes() {
                let evidence = format!(
                    "every stage passes alone, but end to end: {}",
                    findings::describe(&measure)
                );
                self.report.findings.push(Finding::bare(
                    self.graph.stages[last].label(),
                    Check::Drift,
                    evidence,
                ));
                break;
            }
        }
        Ok(())
    }

    /// With `unnamed_engine`, the checkpoint that the engine loaded may not be the one replayed.
    pub fn finish(mut self, unnamed_engine: bool) -> Report {
        let count = self.graph.stages.len();
        let mut covered = vec![true; count];
        for outcomes in &self.replays {
            let mut judged = vec![false; count];
            outcomes
                .iter()
                .filter_map(Outcome::judgement)
                .flat_map(|j| &j.span)
                .for_each(|&id| judged[id] = true);
            covered.iter_mut().zip(judged).for_each(|(covered, judged)| *covered &= judged);
        }
        self.report.coverage =
            covered.iter().filter(|&&covered| covered).count() as f64 / count as f64;
        self.divergences.sort_by_key(|divergence| divergence.stage);
        self.report.findings.append(&mut self.unplaced);
        self.report.stages = (0..count).filter_map(|id| self.stage(id, covered[id])).collect();
        self.report.findings.extend(findings::group(self.graph, &self.divergences, unnamed_engine));
        self.report.findings.sort_by_key(|finding| place(self.graph, &finding.stage));
        if self.replays.iter().flatten().any(|outcome| matches!(outcome, Outcome::Shadowed)) {
            self.report
                .notes
                .push("a fault carries forward into later stages, which are left unchecked".into());
        }
        self.report.unknown_tensors.sort();
        self.report.unknown_tensors.dedup();
        self.report
    }

    /// `None` for a stage that lies inside a span.
    fn stage(&self, id: StageId, covered: bool) -> Option<StageReport> {
        let name = self.graph.stages[id].label();
        let divergence = self.divergences.iter().find(|divergence| divergence.stage == id);
        let replayed = self.replays.iter().find_map(|outcomes| outcomes[id].divergence());
        let listed =
            replayed.or(self.replays[0][id].judgement()).map(|judgement| judgement.measure.test);
        let (status, test) = match divergence.map(|divergence| &divergence.evidence) {
            Some(Evidence::Measured(measure)) if replayed.is_none() => {
                (Status::Diverged, Some(measure.test))
            }
            Some(_) => (Status::Diverged, listed),
            None if self.report.findings.iter().any(|finding| finding.stage == name) => {
                (Status::Diverged, listed)
            }
            None if !covered => (Status::Unchecked, None),
            None => (Status::Ok, Some(listed?)),
        };
        let (drift, cosine) = self.drift.get(&id).copied().unzip();
        let (error, limit) = test.map(|test| (test.error, test.limit)).unzip();
        Some(StageReport { name: name.into(), status, error, limit, drift, cosine })
    }
}

/// The first stage that is `name`, or else shares the most of its path.
fn place(graph: &Graph, name: &str) -> Option<StageId> {
    let shared = |id: &StageId| {
        let parts = graph.stages[*id].label().split('.').zip(name.split('.'));
        (graph.stages[*id].label() == name, parts.take_while(|(a, b)| a == b).count())
    };
    (0..graph.stages.len()).rev().max_by_key(shared)
}
