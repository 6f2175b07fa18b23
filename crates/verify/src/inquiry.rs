//! Collects what each check found, and merges it into one report.

use std::collections::HashMap;

use bloomery_checkpoint::{Model, Progress};
use bloomery_runtime::{Graph, Op, StageId};

use crate::findings::{self, Divergence, Evidence, kinds};
use crate::noise::Allowance;
use crate::replay::{Outcome, Replay};
use crate::report::{Check, Finding, Report, SettingChange, StageReport, Status};
use crate::taps::Taps;
use crate::weights::Comparison;
use crate::{Result, drift, measure};

/// Error that is carried through a whole model is chaotic, so its limit is this much wider.
const DRIFT_MARGIN: f64 = 3.0;

pub struct Inquiry<'a> {
    graph: &'a Graph,
    pub progress: &'a dyn Progress,
    pub report: Report,
    /// The outcomes of each replay. Those of the first are the ones that the report lists.
    replays: Vec<Vec<Outcome>>,
    divergences: Vec<Divergence>,
    /// By stage: drift and cosine.
    drift: HashMap<StageId, (f64, f64)>,
}

impl<'a> Inquiry<'a> {
    pub fn new(
        graph: &'a Graph,
        reference: String,
        engine: String,
        taps: &Taps,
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
        }
    }

    /// Enters two models' settings and weights, and returns what replay must allow for.
    pub fn add_models(
        &mut self,
        reference: &Model,
        engine: &Model,
        weights: Comparison,
    ) -> HashMap<String, Allowance> {
        // GGUF states a model only for texts within its context.
        let mut expected = reference.settings.clone();
        if engine.format == bloomery_checkpoint::format::Format::Gguf {
            expected = expected.within_context();
        }
        let changes = expected.differences(&engine.settings).into_iter();
        self.report.settings = changes
            .map(|(name, reference, engine)| SettingChange { name, reference, engine })
            .collect();
        self.report.checks.extend([Check::Settings, Check::Weights]);
        self.report.notes.extend(weights.notes);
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
                reference_ops.get(stage.label()).and_then(|op| changed_setting(op, &stage.op));
            let weights = stage
                .op
                .modules()
                .iter()
                .filter_map(|module| differing.remove(module))
                .collect::<Vec<_>>()
                .into_iter()
                .next();
            let found = [
                (Check::Settings, setting.map(Evidence::Setting)),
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
                });
            }
        }
        // No prompt reaches these, such as the layers of a tower past the one that it is read at.
        let mut unreached =
            engine.modules().iter().filter_map(|module| differing.get_key_value(&module.role.name));
        if let Some((name, measure)) = unreached.next() {
            let also = unreached.map(|(name, _)| name.clone()).collect();
            self.report.findings.push(Finding {
                also,
                ..Finding::bare(name, Check::Weights, findings::describe(measure))
            });
        }
        self.report.findings.extend(weights.findings);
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
            // What the settings or weights already show of a stage is the same fault.
            if self
                .divergences
                .iter()
                .any(|known| known.stage == stage && known.check.side() == check)
            {
                continue;
            }
            self.divergences.push(Divergence {
                stage,
                check,
                span: judgement.span.clone(),
                evidence: Evidence::Measured(judgement.measure.clone()),
                stored_as: replay
                    .model
                    .module(self.graph.stages[stage].label())
                    .map(|module| module.stored_as.clone()),
                peers: peers[&kinds(self.graph, &judgement.span)],
            });
        }
        let quantized = |id: &StageId| replay.is_quantized(*id);
        let mut judged = outcomes
            .iter()
            .filter_map(Outcome::judgement)
            .filter(|j| j.span.iter().any(quantized))
            .peekable();
        if judged.peek().is_some() {
            let mut note =
                "quantization noise is allowed for, as the engine's own scales predict it"
                    .to_owned();
            if judged.all(|judgement| judgement.span.iter().filter(|id| quantized(id)).count() > 1)
            {
                note += "; with no projection recorded, a fault of the noise's size can pass";
            }
            self.report.notes.push(note);
        }
        self.report.checks.push(check);
        self.report.unknown_tensors.extend(replay.taps.unknown.iter().cloned());
        self.replays.push(outcomes);
    }

    /// Where both traces fail alike, it is the model that they were replayed with that is wrong.
    pub fn blame_model_for_shared_failures(&mut self) {
        let overlap =
            |a: &Divergence, b: &Divergence| a.span.contains(&b.stage) || b.span.contains(&a.stage);
        let all = &self.divergences;
        let shared: Vec<_> =
            all.iter().map(|a| all.iter().any(|b| a.check != b.check && overlap(a, b))).collect();
        for (divergence, _) in self.divergences.iter_mut().zip(shared).filter(|(_, shared)| *shared)
        {
            divergence.check = Check::Model;
        }
    }

    /// Measures the distance between two whole runs, wherever both are recorded.
    pub fn add_drift(&mut self, reference: &Taps, engine: &Taps) -> Result<()> {
        for id in (0..self.graph.stages.len()).filter(|&id| reference.has(id) && engine.has(id)) {
            let (Some(ours), Some(theirs)) = (reference.read(id, None)?, engine.read(id, None)?)
            else {
                continue;
            };
            let theirs = engine.read(id, Some(&ours))?.unwrap_or(theirs);
            let ours = reference.read(id, Some(&theirs))?.unwrap_or(ours);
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
            let Some(last) = (0..self.graph.stages.len()).rfind(|&id| replay.taps.has(id)) else {
                continue;
            };
            let taps = replay.taps.only(last);
            let whole = Replay { taps: &taps, allowances: replay.allowances.clone(), ..**replay };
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
        self.report.stages = (0..count).filter_map(|id| self.stage(id, covered[id])).collect();
        self.report.findings.extend(findings::group(self.graph, &self.divergences, unnamed_engine));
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

/// How one stage's settings differ between the reference and the engine.
fn changed_setting(reference: &Op, engine: &Op) -> Option<String> {
    if let (Op::Rope { rope: a, head_dim }, Op::Rope { rope: b, head_dim: other }) =
        (reference, engine)
        && head_dim == other
        && a.same_as(b, *head_dim, usize::MAX)
    {
        return None;
    }
    let settings = |op: &Op| match op {
        Op::Embed { scale, .. } => format!("an embedding scale of {scale}"),
        Op::RmsNorm { eps, plus_one: true, .. } => {
            format!("norm gains of 1 + w and epsilon {eps:e}")
        }
        Op::RmsNorm { eps, .. } | Op::LayerNorm { eps, .. } => format!("norm epsilon {eps:e}"),
        Op::Experts(shape) => {
            let weights = if shape.normalize { "renormalised" } else { "not renormalised" };
            format!(
                "the top {} of {} experts, {weights}, with {}",
                shape.top_k,
                shape.modules.len() / 3,
                shape.activation.name()
            )
        }
        Op::Rope { rope, head_dim } => format!("rope {rope} on heads of {head_dim}"),
        Op::Gated(activation) | Op::Activate(activation) => {
            format!("the activation {}", activation.name())
        }
        Op::Attention(shape) => {
            let window =
                shape.window.map_or("no window".into(), |window| format!("a window of {window}"));
            format!(
                "{} heads over {}; a score scale of {}; {window}",
                shape.heads, shape.kv_heads, shape.scale
            )
        }
        _ => String::new(),
    };
    let (reference, engine) = (settings(reference), settings(engine));
    // Only what differs is said, so that one fault reads the same in every layer.
    let own = |text: &str, other: &str| {
        text.split("; ")
            .filter(|part| !other.split("; ").any(|p| p == *part))
            .collect::<Vec<_>>()
            .join(" and ")
    };
    (reference != engine).then(|| {
        format!(
            "the engine has {}, the reference {}",
            own(&engine, &reference),
            own(&reference, &engine)
        )
    })
}
