//! Chooses the checks for each pairing of traces and models.

pub mod drift;
pub mod probe;
mod subject;

use std::collections::HashMap;

use bloomery_checkpoint::internal::{ModelExt, Role, room};
use bloomery_checkpoint::{Format, Model, Progress, Unit};
use bloomery_runtime::internal::{Activations, Graph, Image, OptionsExt, Pass, check_ids};
use bloomery_runtime::{Device, Options};

use self::probe::{probe_ids, probe_image};
pub use self::subject::{Extras, Sides, Subject};
use crate::compare::{text_io, weights};
use crate::replay::native::{Outcome, Replay, together};
use crate::report::builder::Inquiry;
use crate::report::findings;
use crate::schema::{Check, Finding, Report, StageReport, Status, Verdict};
use crate::trace::{BoundTrace, Run, Trace, dump, input};
use crate::{Error, Result};

/// The last tokens of an engine's run are decoded one at a time, to exercise its cache.
const DECODE_STEPS: usize = 4;

/// The logits are the widest stage, and judging them holds at least this many copies.
const LOGIT_COPIES: usize = 3;

/// One side of a diff.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Model(&'a Model),
    Trace(&'a Trace),
}

impl<'a> Side<'a> {
    fn trace(self) -> Option<&'a Trace> {
        if let Self::Trace(trace) = self { Some(trace) } else { None }
    }

    pub fn model(self) -> Option<&'a Model> {
        match self {
            Self::Model(model) => Some(model),
            Self::Trace(_) => None,
        }
    }
}

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The checkpoint that an engine given as a trace had loaded.
    pub(crate) model: Option<&'a Model>,
    /// The tokens to run two models on. The default is a built-in probe.
    pub ids: Option<Vec<u32>>,
    /// The image that goes with `ids`.
    pub(crate) image: Option<Image>,
    /// Whether the engine is known to be the reference quantized again. Its codes may then differ
    /// even where its scales are the same.
    pub(crate) requantized: bool,
    /// Whether to leave two models' tokenizers and stop tokens out of the comparison.
    pub(crate) tensors_only: bool,
    /// How to run an engine given as a model.
    pub options: Options,
}

pub fn diff(
    reference: Side,
    engine: Side,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    for side in [reference, engine] {
        if let Side::Trace(trace) = side
            && trace.ids.is_empty()
        {
            return Err(trace.error(
                "has no `input_ids`".into(),
                "save them in the trace, or pass `--prompt` or `--ids`",
            ));
        }
    }
    let tokens = [reference, engine].into_iter().filter_map(|side| Some(side.trace()?.ids.len()));
    let tokens = tokens.chain(request.ids.as_ref().map(Vec::len)).max().unwrap_or(0);
    if let Some(model) = engine.model().or(reference.model()) {
        let bytes = LOGIT_COPIES * tokens * model.settings.vocab_size * size_of::<f32>();
        room::check_memory(
            &format!("a diff of {tokens} tokens"),
            bytes as u64,
            "use fewer tokens",
        )?;
    }
    let mut report = match (reference, engine) {
        (_, Side::Model(_)) if request.model.is_some() => Err(Error::Incomparable {
            problem: "`--model` names the checkpoint behind a trace, but ENGINE is itself a model"
                .into(),
            hint: "leave `--model` out",
        }),
        (Side::Trace(reference), Side::Model(engine)) => {
            trace_and_model(reference, engine, request, progress)
        }
        (Side::Model(reference), Side::Model(engine)) => {
            two_models(reference, engine, request, progress)
        }
        (Side::Model(reference), Side::Trace(engine)) => {
            model_and_trace(reference, engine, request, progress)
        }
        (Side::Trace(reference), Side::Trace(engine)) => {
            two_traces(reference, engine, request, progress)
        }
    }?;
    let models = [reference.model(), engine.model(), request.model];
    let quantizes_activations = |model: &Model| {
        model.kv_cache_scheme().is_some()
            || model.modules().iter().any(|module| !module.activations.is_empty())
    };
    if request.options.decisions().quantize_activations != Activations::AsStated
        && models.into_iter().flatten().any(quantizes_activations)
    {
        report.notes.push(
            "a checkpoint asks for quantized activations, which only `--set quantize.activations=on` simulates and allows for".into(),
        );
    }
    for side in [reference, engine] {
        if let Side::Trace(trace) = side {
            trace.annotate(&mut report);
        }
    }
    let loaded = engine.model().or(request.model).filter(|_| !request.tensors_only);
    if let Some((reference, loaded)) = reference.model().zip(loaded) {
        let (changes, findings) = text_io::compare(reference, loaded)?;
        report.settings.extend(changes);
        report.findings.splice(..0, findings);
    }
    if !report.findings.is_empty() {
        report.verdict = Verdict::Diverge;
    }
    Ok(report)
}

fn trace_and_model(
    reference: &Trace,
    engine: &Model,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let graph = Graph::new(&engine.settings, reference.image.is_some());
    let taps = BoundTrace::new(reference, &graph, &engine.settings)?;
    let mut inquiry =
        Inquiry::new(&graph, describe_trace(&taps), describe_model(engine), &taps, progress);
    let export = replay_reference(engine, &graph, &taps).with_unknown_weights();
    export_and_execution(&mut inquiry, export, request)?;
    Ok(inquiry.finish(false))
}

fn two_models(
    reference: &Model,
    engine: &Model,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let (ids, image) = match &request.ids {
        Some(ids) => (ids.clone(), request.image.clone()),
        None => {
            let mut ids = probe_ids(reference)?;
            ids.retain(|&id| (id as usize) < engine.settings.vocab_size);
            // GGUF states a model only within its context.
            if engine.format == Format::Gguf {
                ids.truncate(engine.settings.max_position_embeddings);
            }
            let image = engine
                .settings
                .vision
                .as_ref()
                .and_then(|_| probe_image(&reference.settings, &mut ids));
            (ids, image)
        }
    };
    check_ids(&ids, engine.settings.vocab_size)?;
    let weights = weights::compare(reference, engine, request.requantized, progress)?;
    let graph = Graph::new(&engine.settings, image.is_some());
    let pass = Pass { image: image.as_ref(), ..Pass::together(&ids, 0) };
    let trace = run(reference, &Options::new(Device::Reference), pass, progress)?;
    let taps = BoundTrace::new(&trace, &graph, &engine.settings)?;
    let mut inquiry =
        Inquiry::new(&graph, describe_model(reference), describe_model(engine), &taps, progress);
    let export = Replay {
        allowances: inquiry.add_models(reference, engine, weights),
        source: Some(reference),
        ..replay_reference(engine, &graph, &taps)
    };
    export_and_execution(&mut inquiry, export, request)?;
    Ok(inquiry.finish(false))
}

/// Replays the reference with the engine's weights. Beside that, runs the engine whole on its
/// device, and replays that run with the same weights.
fn export_and_execution(
    inquiry: &mut Inquiry,
    mut export: Replay,
    request: &Request,
) -> Result<()> {
    let Replay { model: engine, graph, taps: reference, .. } = export;
    let progress = inquiry.progress;
    let pass @ Pass { ids, prefill, .. } = reference.trace.pass();
    // An image's tokens all belong to the first pass.
    let image_token =
        pass.image.and(engine.settings.vision.as_ref()).and_then(|vision| vision.image_token);
    let after_image = ids.iter().rev().take_while(|&&id| Some(id) != image_token).count();
    let split = if prefill < ids.len() {
        prefill
    } else {
        ids.len() - DECODE_STEPS.min(ids.len() / 2).min(after_image)
    };
    let (running, trace) = Run::start(engine, &request.options, Pass { prefill: split, ..pass })?;
    let taps = BoundTrace::new(&trace, graph, &engine.settings)?;
    let execution = replay_engine(engine, graph, &taps, request);
    let task = "checking the export and the execution";
    let [mut exported, executed] =
        both([&export, &execution], Some((running, &taps)), task, progress)?;
    if export.source.is_none() {
        exported = export.tighten(exported, progress)?;
    }
    inquiry.add(Check::Export, exported, &export);
    inquiry.add(Check::Execution, executed, &execution);
    let mut options = request.options;
    options.dtype = Some(options.dtype_for(engine));
    inquiry.report.execution = Some(options);

    // Under dynamic rope, decoding rightly differs from one pass, so drift needs a run like REF's.
    let unlike = split != prefill && engine.settings.rope.is_stretched(ids.len());
    let again = unlike.then(|| run(engine, &request.options, pass, progress)).transpose()?;
    let taps = again
        .as_ref()
        .map_or(Ok(taps.clone()), |trace| BoundTrace::new(trace, graph, &engine.settings))?;
    inquiry.add_drift(reference, &taps)?;
    inquiry.check_drift(&[&export, &replay_engine(engine, graph, &taps, request)])
}

fn model_and_trace(
    reference: &Model,
    engine: &Trace,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let shown = match request.model {
        Some(_) => None,
        None => dump::loaded_model(reference, engine)?,
    };
    let (shown, healthy) = shown.unzip();
    let loaded = request.model.or(shown.as_ref()).unwrap_or(reference);
    let graph = Graph::new(&loaded.settings, engine.image.is_some());
    let taps = BoundTrace::new(engine, &graph, &loaded.settings)?;
    let weights = request
        .model
        .map(|loaded| weights::compare(reference, loaded, request.requantized, progress))
        .transpose()?;
    let (running, trace) = Run::start(reference, &Options::new(Device::Reference), engine.pass())?;
    let reference_taps = BoundTrace::new(&trace, &graph, &loaded.settings)?;
    let mut inquiry =
        Inquiry::new(&graph, describe_model(reference), describe_trace(&taps), &taps, progress);

    let execution = replay_engine(loaded, &graph, &taps, request);
    let (task, running) = ("replaying the engine", Some((running, &reference_taps)));
    if let Some(weights) = weights {
        let export = Replay {
            allowances: weights.allowances.clone(),
            source: Some(reference),
            ..replay_reference(loaded, &graph, &reference_taps)
        };
        let [executed, exported] = both([&execution, &export], running, task, progress)?;
        inquiry.add(Check::Execution, executed, &execution);
        inquiry.add_models(reference, loaded, weights);
        inquiry.add(Check::Export, exported, &export);
    } else {
        let outcomes = together(&[&execution], running, task, progress)?;
        inquiry.add(Check::Engine, outcomes.concat(), &execution);
    }
    inquiry.add_drift(&reference_taps, &taps)?;
    inquiry.check_drift(&[&execution])?;
    inquiry.report.healthy.extend(healthy);
    Ok(inquiry.finish(request.model.is_none()))
}

fn two_traces(
    reference: &Trace,
    engine: &Trace,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    if let Some(finding) = input::difference(reference, engine) {
        let mut report = Report::new(reference.name.clone(), engine.name.clone(), engine.ids.len());
        (report.checks, report.findings) = (vec![Check::Input], vec![finding]);
        return Ok(report);
    }
    let Some(model) = request.model else { return drift_alone(reference, engine) };
    let graph = Graph::new(&model.settings, engine.image.is_some());
    let (ours, theirs) = (
        BoundTrace::new(reference, &graph, &model.settings)?,
        BoundTrace::new(engine, &graph, &model.settings)?,
    );
    let mut inquiry =
        Inquiry::new(&graph, describe_trace(&ours), describe_trace(&theirs), &theirs, progress);
    let execution = replay_engine(model, &graph, &theirs, request);
    let mut export = replay_reference(model, &graph, &ours).with_unknown_weights();
    let [executed, exported] = both([&execution, &export], None, "replaying both", progress)?;
    inquiry.add(Check::Execution, executed, &execution);
    inquiry.add(Check::Export, export.tighten(exported, progress)?, &export);
    inquiry.blame_model_for_shared_failures();
    inquiry.add_drift(&ours, &theirs)?;
    inquiry.check_drift(&[&export, &execution])?;
    Ok(inquiry.finish(true))
}

fn drift_alone(reference: &Trace, engine: &Trace) -> Result<Report> {
    let alone = drift::alone(reference, engine)?;
    let [ours, theirs] = [(reference, 0), (engine, 1)]
        .map(|(t, side)| format!("{} ({} trace)", t.name, alone.precisions[side]));
    let mut report = Report::new(ours, theirs, reference.ids.len());
    for (name, measure, cosine) in &alone.stages {
        let status = match (measure.test.passes(), report.findings.is_empty()) {
            (true, _) => Status::Ok,
            (false, true) => Status::Diverged,
            (false, false) => Status::Unchecked,
        };
        if status == Status::Diverged {
            report.findings.push(Finding::bare(name, Check::Drift, findings::describe(measure)));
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
    report.coverage = judged as f64 / (alone.stages.len() + alone.unpaired.len()) as f64;
    (report.checks, report.logits, report.unknown_tensors) =
        (vec![Check::Drift], alone.logits, alone.unknown);
    report.notes.push(
        "with no `--model` only drift is compared: a small fault can pass, quantization cannot, and a first \
         fault hides later ones"
            .into(),
    );
    Ok(report)
}

fn both(
    replays: [&Replay; 2],
    run: Option<(Run, &BoundTrace)>,
    task: &str,
    progress: &dyn Progress,
) -> Result<[Vec<Outcome>; 2]> {
    Ok(together(&replays, run, task, progress)?.try_into().expect("each replay has outcomes"))
}

fn replay_reference<'a>(model: &'a Model, graph: &'a Graph, taps: &'a BoundTrace) -> Replay<'a> {
    Replay {
        model,
        graph,
        taps,
        trace_is_reference: true,
        source: None,
        allowances: HashMap::new(),
        quantized_activations: Activations::Float,
        diagnose: true,
    }
}

fn replay_engine<'a>(
    model: &'a Model,
    graph: &'a Graph,
    taps: &'a BoundTrace,
    request: &Request,
) -> Replay<'a> {
    let quantized_activations = request.options.decisions().quantize_activations;
    Replay {
        trace_is_reference: false,
        quantized_activations,
        ..replay_reference(model, graph, taps)
    }
}

fn run(model: &Model, options: &Options, pass: Pass, progress: &dyn Progress) -> Result<Trace> {
    progress.start(&format!("running on the {} backend", options.device), 0, Unit::Steps);
    Trace::record(model, options, pass)
}

fn describe_trace(taps: &BoundTrace) -> String {
    let producer =
        taps.trace.producer.as_ref().map(|producer| format!(" by {}", producer.escape_debug()));
    format!("{} ({} trace{})", taps.trace.name, taps.precision, producer.unwrap_or_default())
}

fn describe_model(model: &Model) -> String {
    let mut encodings = Vec::new();
    // Norms would only repeat the model's type.
    for module in model
        .modules()
        .iter()
        .filter(|module| module.role.shape[0] > 1 && module.role.name != Role::HEAD)
    {
        let encoding = module.encoding.to_string();
        if !encodings.contains(&encoding) {
            encodings.push(encoding);
        }
    }
    format!("{} ({}, {})", model.name, model.naming.model_type(), encodings.join(" + "))
}
