//! Collects what each check found, and merges it into one report.

use std::collections::{BTreeMap, HashMap};

use bloomery_checkpoint::FloatType;

use super::findings::{self, Divergence, Evidence};
use crate::cause::{Diagnosed, Diagnosis};
use crate::compare::stages::{Differences, StageDifference};
use crate::replay::{
    Allowed, BasisChange, Judgement, Outcome, Replayer, StageId, StageInfo, TraceInfo, categories,
};
use crate::schema::{Check, Finding, Healthy, Report, StageReport, Status, Untested, Verdict};

pub const FOLDED: &str = "scales are folded into norms or projections, as AWQ and SmoothQuant do, and the next projections undo them";

const CUT_SHORT: &str = "the search for causes ran out of time, which changes no verdict. Record more stages or fewer tokens to let it finish";

pub struct ReportBuilder {
    stages: Vec<StageInfo>,
    pub report: Report,
    /// The outcomes of each replay. Those of the first are the ones that the report lists.
    replays: Vec<Vec<Outcome>>,
    divergences: Vec<Divergence>,
    /// By stage: drift and cosine.
    drift: BTreeMap<StageId, (f64, f64)>,
    /// Findings in weights that belong to no stage.
    unplaced: Vec<Finding>,
}

impl ReportBuilder {
    /// `reference` and `engine` say what each side is.
    pub fn new(stages: &[StageInfo], reference: String, engine: String, tokens: usize) -> Self {
        Self {
            stages: stages.to_vec(),
            report: Report::new(reference, engine, tokens),
            replays: Vec::new(),
            divergences: Vec::new(),
            drift: BTreeMap::new(),
            unplaced: Vec::new(),
        }
    }

    /// Enters how two models' settings and weights differ.
    pub fn add_models(&mut self, differences: Differences) {
        self.report.settings = differences.settings;
        self.report.checks.extend([Check::Settings, Check::Weights]);
        self.report.notes.extend(differences.notes);
        if differences.folded_scales {
            self.healthy("folded-scales", FOLDED.into());
        }
        for StageDifference { stage, setting, weight } in differences.stages {
            let category = |id| categories(&self.stages, &[id]);
            let peers =
                (0..self.stages.len()).filter(|&id| category(id) == category(stage)).count();
            let setting = setting.map(|(id, text)| (Check::Settings, Evidence::Setting(id, text)));
            let weight = weight.map(|measure| (Check::Weights, Evidence::Measured(measure)));
            self.divergences.extend(setting.into_iter().chain(weight).map(|(check, evidence)| {
                Divergence {
                    stage,
                    check,
                    span: vec![stage],
                    evidence,
                    peers,
                    cause: None,
                    distinct: false,
                    unsearched: false,
                    pattern: None,
                }
            }));
        }
        self.unplaced.extend(differences.findings);
    }

    /// Enters what `replayer` found.
    pub fn add_replay(&mut self, check: Check, found: Diagnosed, replayer: &impl Replayer) {
        let Diagnosed { outcomes, diagnoses, cut_short, .. } = found;
        if cut_short {
            self.note(CUT_SHORT.into());
        }
        let mut peers = HashMap::new();
        for judgement in outcomes.iter().filter_map(Outcome::judgement) {
            *peers.entry(categories(&self.stages, &judgement.span)).or_insert(0) += 1;
        }
        for (stage, outcome) in outcomes.iter().enumerate() {
            let Some(judgement) = outcome.divergence() else { continue };
            let Diagnosis { causes, distinct } = &diagnoses[&stage];
            // What the settings or weights already show of a stage is the same fault.
            let mut known = self.divergences.iter_mut().filter(|known| known.stage == stage);
            if let Some(known) = known.find(|known| known.check.side() == check) {
                (known.cause, known.distinct) = (causes.first().cloned(), *distinct);
                known.pattern.clone_from(&judgement.pattern);
                continue;
            }
            let each = (0..causes.len().max(1)).map(|n| Divergence {
                stage,
                check,
                span: judgement.span.clone(),
                evidence: Evidence::Measured(judgement.measure.clone()),
                peers: peers[&categories(&self.stages, &judgement.span)],
                cause: causes.get(n).cloned(),
                distinct: *distinct,
                unsearched: cut_short && causes.is_empty() && !distinct,
                pattern: judgement.pattern.clone(),
            });
            self.divergences.extend(each);
        }
        self.add_healthy(&outcomes, replayer);
        self.report.checks.push(check);
        self.report.unknown_tensors.extend_from_slice(replayer.trace().unknown);
        self.replays.push(outcomes);
    }

    /// Names each difference that the replay saw and allowed.
    fn add_healthy(&mut self, outcomes: &[Outcome], replayer: &impl Replayer) {
        let judgements = || outcomes.iter().filter_map(Outcome::judgement);
        let TraceInfo { name, precision, .. } = replayer.trace();
        if precision != FloatType::F32 {
            self.healthy("precision", format!("{name} was computed in {precision}"));
        }
        if judgements().any(|judgement| judgement.basis == Some(BasisChange::Scaled)) {
            self.healthy("folded-scales", FOLDED.into());
        }
        if judgements().any(|judgement| judgement.basis == Some(BasisChange::Interleaved)) {
            let detail = "q and k are in GGUF's row order, and rope and attention match it";
            self.healthy("gguf-row-order", detail.into());
        }
        for Allowed { healthy, loss_at } in replayer.allowed() {
            self.report
                .losses
                .extend(loss_at.map(|id| (healthy.clone(), self.stages[id].name.clone())));
            self.healthy(healthy.id, healthy.detail);
        }
        if judgements().any(|judgement| judgement.rerouted) {
            let detail = "some tokens took another expert, as two router logits differ by less than their own error";
            self.healthy("near-tied-router", detail.into());
        }
        let quantized_stages = |judgement: &Judgement| {
            judgement.span.iter().filter(|&&id| replayer.is_quantized(id)).count()
        };
        let quantized: Vec<_> = judgements().filter(|j| quantized_stages(j) > 0).collect();
        if quantized.is_empty() {
            return;
        }
        if quantized
            .iter()
            .all(|judgement| judgement.measure.test.passes() && !judgement.compensated)
        {
            let detail =
                "the engine's weights are quantized, and err no more than their scales predict";
            self.healthy("quantization", detail.into());
        }
        if quantized.iter().all(|judgement| quantized_stages(judgement) > 1) {
            let note =
                "with no projection recorded, a fault as small as the quantization noise can pass";
            self.note(note.into());
            // An assumed grid is the coarsest in use, so its noise leaves room for a large fault.
            if self.report.healthy.iter().any(|healthy| healthy.id == "quantized-weights") {
                let detail =
                    "the projections, as none was recorded and their quantization is not known"
                        .into();
                self.report.untested.push(Untested { id: "projections", detail });
            }
        }
    }

    pub fn note(&mut self, note: String) {
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }

    /// Enters a fault that no replay found, unless its stage has failed already.
    pub fn add_finding(&mut self, finding: Finding) {
        let has_failed =
            self.divergences.iter().any(|known| self.stages[known.stage].name == finding.stage);
        self.unplaced.extend((!has_failed).then_some(finding));
    }

    pub fn has_findings(&self) -> bool {
        !(self.divergences.is_empty()
            && self.unplaced.is_empty()
            && self.report.findings.is_empty())
    }

    pub fn healthy(&mut self, id: &'static str, detail: String) {
        let healthy = Healthy { id, detail };
        if !self.report.healthy.contains(&healthy) {
            self.report.healthy.push(healthy);
        }
    }

    /// What each replay made of stage `id`, if it judged it.
    fn judgements(&self, id: StageId) -> impl Iterator<Item = &Judgement> {
        self.replays.iter().filter_map(move |outcomes| outcomes[id].judgement())
    }

    pub fn is_judged(&self, id: StageId) -> bool {
        self.judgements(id).next().is_some()
    }

    /// Whether some trace has stage `id` in another basis than the model's.
    pub fn is_in_other_basis(&self, id: StageId) -> bool {
        self.judgements(id).any(|judgement| judgement.basis.is_some())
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

    /// Enters the distance and the cosine between the two whole runs at stage `id`.
    pub fn add_drift(&mut self, id: StageId, drift: (f64, f64)) {
        self.drift.insert(id, drift);
    }

    /// Whether the runs are not seen to end as close as the noise floors of all stages together predict.
    pub fn has_unexplained_drift(&self) -> bool {
        let judgements = self.replays.iter().flatten().filter_map(Outcome::judgement);
        let predicted = judgements.map(|j| j.measure.noise_floor.powi(2)).sum::<f64>().sqrt();
        let explained = self.drift.values().last().is_some_and(|&(drift, _)| drift <= predicted);
        !explained
    }

    /// The largest noise floor of any stage.
    pub fn worst_noise_floor(&self) -> f64 {
        let judgements = self.replays.iter().flatten().filter_map(Outcome::judgement);
        judgements.map(|judgement| judgement.measure.noise_floor).fold(0.0, f64::max)
    }

    /// With `unnamed_engine`, the checkpoint that the engine loaded may not be the one replayed.
    pub fn finish(mut self, unnamed_engine: bool) -> Report {
        let count = self.stages.len();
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
        let grouped = findings::group(&self.stages, &self.divergences, unnamed_engine);
        self.report.findings.extend(grouped);
        self.report.findings.sort_by_key(|finding| place(&self.stages, &finding.stage));
        if self.replays.iter().flatten().any(|outcome| matches!(outcome, Outcome::AfterFault)) {
            self.report
                .notes
                .push("a fault carries forward into later stages, which are left unchecked".into());
        }
        self.report.unknown_tensors.sort();
        self.report.unknown_tensors.dedup();
        if !self.report.findings.is_empty() {
            self.report.verdict = Verdict::Diverge;
        }
        self.report
    }

    /// `None` for a stage that lies inside a span.
    fn stage(&self, id: StageId, covered: bool) -> Option<StageReport> {
        let name = self.stages[id].name.as_str();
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
fn place(stages: &[StageInfo], name: &str) -> Option<StageId> {
    let shared = |&id: &StageId| {
        let parts = stages[id].name.split('.').zip(name.split('.'));
        (stages[id].name == name, parts.take_while(|(a, b)| a == b).count())
    };
    (0..stages.len()).rev().max_by_key(shared)
}
