//! What a replay leaves open: too little compared, weights that no token reached, stored scales.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::{Category, StageKind};

use crate::cause::native::fix_for;
use crate::replay::native::scales::StoredScales;
use crate::replay::native::{Replay, untested};
use crate::replay::{Judgement, Outcome};
use crate::report::builder::ReportBuilder;
use crate::schema::{Cause, Check, Finding};
use crate::{Error, Result};

pub fn nothing_past_the_embedding(traces: &str) -> Error {
    Error::Incomparable {
        problem: format!(
            "nothing past the embedding can be compared in {traces}, so agreeing would say nothing of the model"
        ),
        hint: "record the layers' outputs or the logits too, or rename them with `--map`",
    }
}

pub fn all_constant(traces: &str) -> Error {
    Error::Incomparable {
        problem: format!(
            "every stage past the embedding is constant in {traces}, so agreeing would say nothing of the model"
        ),
        hint: "check that the tensors were copied after they were computed, and that the weights were loaded",
    }
}

/// Fails if no stage does, and yet the trace of `replay` holds nothing to go by. Otherwise enters what
/// its input could not show.
pub fn add_limits(builder: &mut ReportBuilder, replay: &Replay) -> Result<()> {
    let (stages, name) = (&replay.replayer.graph.stages, &replay.replayer.bound.trace.name);
    let is_computed = |&id: &usize| {
        !stages[id].kind().is_lookup()
            && !matches!(stages[id].kind(), StageKind::EmbeddingSum | StageKind::ScaledEmbedding)
    };
    let judgements = replay.outcomes.iter().filter_map(Outcome::judgement);
    let computed: Vec<_> =
        judgements.filter(|judgement| judgement.span.iter().any(is_computed)).collect();
    if !builder.has_findings() && computed.iter().all(|judgement| judgement.constant) {
        return Err(if computed.is_empty() {
            nothing_past_the_embedding(name)
        } else {
            all_constant(name)
        });
    }
    for gap in untested(replay) {
        if builder.report.untested.iter().all(|known| known.id != gap.id) {
            builder.report.untested.push(gap);
        }
    }
    Ok(())
}

/// Enters the faults in the checkpoint of `replay` that its stages do not show.
pub fn check_checkpoint(builder: &mut ReportBuilder, replay: &Replay) -> Result<()> {
    let Replay { replayer, outcomes, observed, .. } = replay;
    let (model, stages) = (replayer.model, &replayer.graph.stages);

    // Values after a fault say nothing of the scales.
    let has_right_values = replayer.trace_is_reference || !builder.has_findings();
    let stored = StoredScales::of(model)?;
    let mut misfits: Vec<_> =
        observed.misfit_scales.iter().filter(|_| has_right_values).cloned().collect();
    let known: BTreeSet<_> = misfits.iter().map(|(name, _)| name.clone()).collect();
    misfits.extend(stored.unusable().filter(|(name, _)| !known.contains(name)));
    if let Some(finding) = first_of(misfits) {
        let (id, detail) = ("saturation", finding.evidence.clone());
        let cause = Cause {
            id,
            confirmed: !known.is_empty(),
            detail,
            fix: fix_for(id).into(),
            alternatives: Vec::new(),
        };
        let evidence =
            "an engine that uses the checkpoint's stored scales loses these values".into();
        builder.add_finding(Finding { cause: Some(cause), evidence, ..finding });
    }

    // A lookup reads a few rows, and a mixture a few experts.
    let is_read_whole = |&&id: &&usize| {
        !matches!(stages[id].op.category(), Category::Embedding | Category::Experts)
    };
    let replayed =
        outcomes.iter().filter_map(Outcome::judgement).flat_map(|Judgement { span, .. }| span);
    let read: BTreeSet<_> = replayed
        .filter(is_read_whole)
        .flat_map(|&id| stages[id].op.modules().iter().chain(stages[id].op.parameters()))
        .collect();
    let failed = outcomes
        .iter()
        .filter_map(Outcome::divergence)
        .filter(|failed| !failed.measure.error.is_finite());
    let known: BTreeSet<_> = failed
        .flat_map(|failed| &failed.span)
        .flat_map(|&id| stages[id].op.modules().iter().chain(stages[id].op.parameters()))
        .collect();
    let mut broken = Vec::new();
    for name in model
        .modules()
        .iter()
        .map(|module| &module.role.name)
        .filter(|name| !read.contains(name) && !known.contains(name))
    {
        if !model.weight(name)?.is_finite()
            || model.bias(name)?.is_some_and(|bias| !bias.is_finite())
        {
            broken.push((
                name.clone(),
                "its weights hold NaN or infinite values, though no token reached them".into(),
            ));
        }
    }
    // A NaN that was met already leaves the later stages unread.
    if known.is_empty() {
        first_of(broken).into_iter().for_each(|finding| builder.add_finding(finding));
    }
    Ok(())
}

/// One finding from names, each with its evidence.
fn first_of(places: Vec<(String, String)>) -> Option<Finding> {
    let mut places = places.into_iter();
    let (name, evidence) = places.next()?;
    Some(Finding {
        also: places.map(|(name, _)| name).collect(),
        ..Finding::bare(&name, Check::Weights, evidence)
    })
}
