//! Compares two traces with no model to replay them. Only their drift can be judged.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::family::known_names::{self, InLayer};
use bloomery_checkpoint::internal::{Names, Role, StageKind, Vision};

use super::drift::logits;
use crate::schema::{Check, Finding, Logits, Report, StageReport, Status};
use crate::tolerance::measure::{self, Measure};
use crate::tolerance::precision;
use crate::tolerance::thresholds::{ASSUMED_LAYERS, DRIFT_GROWTH};
use crate::trace::Trace;
use crate::{Error, Result};

pub fn diff(reference: &Trace, engine: &Trace) -> Result<Report> {
    let drift = measure_drift(reference, engine)?;
    let [ours, theirs] = [(reference, 0), (engine, 1)]
        .map(|(t, side)| format!("{} ({} trace)", t.name, drift.precisions[side]));
    let mut report = Report::new(ours, theirs, reference.ids.len());
    for (name, measure, cosine) in &drift.stages {
        let status = match (measure.test.passes(), report.findings.is_empty()) {
            (true, _) => Status::Ok,
            (false, true) => Status::Diverged,
            (false, false) => Status::Unchecked,
        };
        if status == Status::Diverged {
            report.findings.push(Finding::bare(name, Check::Drift, measure.describe()));
        }
        let (error, limit) = (Some(measure.test.error), Some(measure.test.limit));
        report.stages.push(StageReport {
            name: name.clone(),
            status,
            error,
            limit,
            drift: Some(measure.error),
            cosine: Some(*cosine),
        });
    }
    // With no model there is no list of stages, so the two traces' own stand in.
    let judged = report.stages.iter().filter(|stage| stage.status != Status::Unchecked).count();
    report.coverage = judged as f64 / (drift.stages.len() + drift.unpaired.len()) as f64;
    (report.checks, report.logits, report.unknown_tensors) =
        (vec![Check::Drift], drift.logits, drift.unknown);
    report.notes.push(
        "with no `--model` only drift is compared: a small fault can pass, a quantized engine fails, and a first \
         fault hides later ones"
            .into(),
    );
    Ok(report)
}

struct Drift {
    /// The stages that both hold, in order, each with its cosine.
    stages: Vec<(String, Measure, f64)>,
    /// The stages that only one holds.
    unpaired: Vec<String>,
    unknown: Vec<String>,
    logits: Option<Logits>,
    precisions: [FloatType; 2],
}

fn measure_drift(reference: &Trace, engine: &Trace) -> Result<Drift> {
    // A limit that let such noise add up over the layers would let anything pass.
    if let Some(trace) = [reference, engine].into_iter().find(|trace| trace.origin.int8_activations)
    {
        return Err(trace.error(
            "was run with 8-bit activations, whose noise cannot be predicted without the model"
                .into(),
            "pass `--model`, or record it with `--set quantize.activations=off`",
        ));
    }
    let mut names: Vec<_> =
        reference.stages().chain(engine.stages()).map(|name| (depth(name), name)).collect();
    names.sort_by_key(|&(depth, name)| (depth, depth.and(known_names::order(name)), name));
    names.dedup();
    let unknown = names
        .iter()
        .filter(|(depth, _)| depth.is_none())
        .map(|(_, name)| name.to_string())
        .collect();
    let known = names.iter().filter_map(|&(depth, name)| Some((depth?, name)));
    let (shared, unpaired): (Vec<_>, Vec<_>) =
        known.partition(|(_, name)| reference.has(name) && engine.has(name));
    if shared.is_empty() {
        return Err(Error::Incomparable {
            problem: format!(
                "{} and {} have no stage in common, so there is nothing to compare",
                reference.name, engine.name
            ),
            hint: "record the same stages in both, or pass `--model` to replay each",
        });
    }
    let stages = || shared.iter().map(|(_, name)| *name);
    let lookups: Vec<_> =
        stages().filter(|name| known_names::kind(name).is_some_and(StageKind::is_lookup)).collect();
    let precision = |trace: &Trace| trace.precision(stages(), &lookups);
    let precisions = [precision(reference)?, precision(engine)?];
    let roundoff = precision::roundoff(precision::coarser(precisions[0], precisions[1]));

    let layers = names
        .iter()
        .filter_map(|(depth, _)| depth.filter(|&d| d < usize::MAX - 1))
        .max()
        .unwrap_or(0);
    let (mut stages, mut found_logits) = (Vec::new(), None);
    for (depth, name) in shared {
        let readings = reference.readings(name)?;
        let theirs = measure::nearest(engine.readings(name)?, readings.first());
        let ours = measure::nearest(readings, Some(&theirs));
        if ours.width() != theirs.width()
            && !(name == Role::HEAD && measure::is_padding(ours.width(), theirs.width()))
        {
            return Err(Error::Incomparable {
                problem: format!(
                    "`{name}` is {} wide in one trace and {} in the other",
                    ours.width(),
                    theirs.width()
                ),
                hint: "the traces must come from models of the same shape",
            });
        }
        // With only the last stages recorded the depth is unknown, so a deep model is assumed.
        let depth = if depth < usize::MAX - 1 {
            depth
        } else if layers > 0 {
            layers
        } else {
            ASSUMED_LAYERS * known_names::layer_stages(Names::LLAMA.layers).count()
        };
        let deviation = DRIFT_GROWTH * roundoff * (depth as f32 + 1.0).sqrt();
        let measure = Measure::of(
            &ours,
            &theirs,
            &ours.map(|x| (deviation * x).powi(2)),
            None,
            &BTreeSet::new(),
        );
        stages.push((name.to_owned(), measure, measure::distance(&ours, &theirs).1));
        if name == Role::HEAD {
            found_logits = Some(logits(&ours, &theirs));
        }
    }
    let unpaired = unpaired.into_iter().map(|(_, name)| name.to_owned()).collect();
    Ok(Drift { stages, unpaired, unknown, logits: found_logits, precisions })
}

/// How many stages any decoder with these names may have before this one. That sets its limit.
fn depth(name: &str) -> Option<usize> {
    use StageKind::*;
    let kind = known_names::kind(name).filter(|_| !Vision::owns(name))?;
    let Some(InLayer { stack, layer, stage }) = InLayer::of(name) else {
        return match kind {
            Embedding | PositionEmbedding => Some(0),
            EmbeddingSum => Some(1),
            FinalNorm => Some(usize::MAX - 1),
            Head => Some(usize::MAX),
            _ => None,
        };
    };
    let stages = || known_names::layer_stages(stack);
    let within = stages().position(|known| known == stage)?;
    Some(usize::from(u16::try_from(layer).ok()?) * stages().count() + within + 1)
}
