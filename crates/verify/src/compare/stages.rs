//! Places what differs between two models' settings and weights on the stages that it affects.

use std::collections::HashMap;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::Graph;

use super::settings;
use super::weights::Comparison;
use crate::replay::StageId;
use crate::schema::{Check, Finding, SettingChange};
use crate::tolerance::measure::Measure;

/// How two models differ, in the terms of a report.
pub struct Differences {
    pub settings: Vec<SettingChange>,
    /// In the order of the stages.
    pub stages: Vec<StageDifference>,
    /// Faults in weights that belong to no stage.
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    /// Whether scales were moved from one module into the next, as by AWQ.
    pub folded_scales: bool,
}

pub struct StageDifference {
    pub stage: StageId,
    /// The id of the cause that a differing setting is, and that setting in words.
    pub setting: Option<(&'static str, String)>,
    /// The first of its weights that differs by more than it may.
    pub weight: Option<Measure>,
}

/// `graph` is the engine's, and `weights` compares the two models.
pub fn differences(
    reference: &Model,
    engine: &Model,
    graph: &Graph,
    weights: Comparison,
) -> Differences {
    let Comparison { divergences: mut differing, mut notes, identical, compared, .. } = weights;
    notes.push(format!("{identical} of {compared} modules have identical weights"));
    let expected = settings::expected(reference, engine);
    let changes = expected.differences(&engine.settings).into_iter();
    let changes =
        changes.map(|(name, reference, engine)| SettingChange { name, reference, engine });

    // A setting may matter only to longer prompts than this one, so it counts by itself.
    let reference_graph = Graph::new(&expected, true);
    let reference_ops: HashMap<_, _> =
        reference_graph.stages.iter().map(|stage| (stage.label(), &stage.op)).collect();
    let mut stages = Vec::new();
    for (id, stage) in graph.stages.iter().enumerate() {
        let setting =
            reference_ops.get(stage.label()).and_then(|op| settings::difference(op, &stage.op));
        let after_head = || settings::of_logits(expected.logits, engine.settings.logits);
        let setting = setting.or_else(|| after_head().filter(|_| id + 1 == graph.stages.len()));
        let measures: Vec<_> = stage
            .op
            .modules()
            .iter()
            .chain(stage.op.parameters())
            .filter_map(|module| differing.remove(module))
            .collect();
        let weight = measures.into_iter().next();
        if setting.is_some() || weight.is_some() {
            stages.push(StageDifference { stage: id, setting, weight });
        }
    }

    // No prompt reaches these, such as the layers of a vision tower past the one that it is read at.
    let mut unreached =
        engine.modules().iter().filter_map(|module| differing.get_key_value(&module.role.name));
    let unreached = unreached.next().map(|(name, measure)| Finding {
        also: unreached.map(|(name, _)| name.clone()).collect(),
        ..Finding::bare(name, Check::Weights, measure.describe())
    });
    Differences {
        settings: changes.collect(),
        stages,
        findings: unreached.into_iter().chain(weights.findings).collect(),
        notes,
        folded_scales: !weights.folds.rows.is_empty(),
    }
}
