//! Runs a diff: chooses the checks for each pairing of traces and models, and takes them from
//! the traces to the report.

mod drift;
mod no_model;
pub mod probe;
mod subject;

use bloomery_checkpoint::internal::{Graph, ModelExt, room};
use bloomery_checkpoint::{Format, Model, Progress, Unit};
use bloomery_runtime::internal::{Activations, Image, OptionsExt, Pass, check_ids};
use bloomery_runtime::{Device, Options};

use self::probe::{probe_ids, probe_image};
pub use self::subject::{Extras, Sides, Subject};
use crate::cause::native::NativeCatalog;
use crate::cause::{self, Diagnosed, Search};
use crate::compare::stages::differences;
use crate::compare::{text_io, weights};
use crate::replay::Replayer;
use crate::replay::native::{NativeReplayer, lockstep};
use crate::report::builder::ReportBuilder;
use crate::report::wording::{describe_model, label_model};
use crate::schema::{Check, Report, Verdict};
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
    report.model_labels = [reference, engine].map(|side| side.model().map(label_model));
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
    let bound = BoundTrace::new(reference, &graph, &engine.settings)?;
    let export = NativeReplayer::of_reference(engine, &graph, &bound).with_unknown_weights();
    let mut builder = start_report(&export, [describe_trace(&bound), describe_model(engine)]);
    export_and_execution(&mut builder, export, request, progress)?;
    Ok(builder.finish(false))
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
    check_ids(&ids, &engine.settings)?;
    let weights = weights::compare(reference, engine, request.requantized, progress)?;
    let graph = Graph::new(&engine.settings, image.is_some());
    let pass = Pass { image: image.as_ref(), ..Pass::together(&ids, 0) };
    let trace = run(reference, &Options::new(Device::Reference), pass, progress)?;
    let bound = BoundTrace::new(&trace, &graph, &engine.settings)?;
    let export = NativeReplayer::of_reference(engine, &graph, &bound)
        .with_source(reference, weights.allowances.clone());
    let mut builder = start_report(&export, [reference, engine].map(describe_model));
    builder.add_models(differences(reference, engine, &graph, weights));
    export_and_execution(&mut builder, export, request, progress)?;
    Ok(builder.finish(false))
}

/// Replays the reference with the engine's weights. Beside that, runs the engine whole on its
/// device, and replays that run with the same weights.
fn export_and_execution(
    builder: &mut ReportBuilder,
    mut export: NativeReplayer,
    request: &Request,
    progress: &dyn Progress,
) -> Result<()> {
    let NativeReplayer { model: engine, graph, bound: reference, .. } = export;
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
    let bound = BoundTrace::new(&trace, graph, &engine.settings)?;
    let execution = replay_engine(engine, graph, &bound, request);
    let task = "checking the export and the execution";
    let [mut exported, executed] =
        diagnose_together([&export, &execution], Some((running, &bound)), task, progress)?;
    if export.source.is_none() {
        exported = tighten(&mut export, exported, progress)?;
    }
    builder.add_replay(Check::Export, exported, &export);
    builder.add_replay(Check::Execution, executed, &execution);
    let mut options = request.options;
    options.dtype = Some(options.dtype_for(engine));
    builder.report.execution = Some(options);

    // Under dynamic rope, decoding rightly differs from one pass, so drift needs a run split like REF's.
    let split_differently =
        split != prefill && engine.settings.rope().is_some_and(|rope| rope.is_stretched(ids.len()));
    let again =
        split_differently.then(|| run(engine, &request.options, pass, progress)).transpose()?;
    let bound = again
        .as_ref()
        .map_or(Ok(bound.clone()), |trace| BoundTrace::new(trace, graph, &engine.settings))?;
    drift::add(builder, graph.stages.len(), reference, &bound)?;
    drift::check(builder, &[&export, &replay_engine(engine, graph, &bound, request)], progress)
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
    let bound = BoundTrace::new(engine, &graph, &loaded.settings)?;
    let weights = request
        .model
        .map(|loaded| weights::compare(reference, loaded, request.requantized, progress))
        .transpose()?;
    let (running, trace) = Run::start(reference, &Options::new(Device::Reference), engine.pass())?;
    let reference_bound = BoundTrace::new(&trace, &graph, &loaded.settings)?;
    let execution = replay_engine(loaded, &graph, &bound, request);
    let mut builder = start_report(&execution, [describe_model(reference), describe_trace(&bound)]);

    let (task, running) = ("replaying the engine", Some((running, &reference_bound)));
    if let Some(weights) = weights {
        let export = NativeReplayer::of_reference(loaded, &graph, &reference_bound)
            .with_source(reference, weights.allowances.clone());
        let [executed, exported] =
            diagnose_together([&execution, &export], running, task, progress)?;
        builder.add_replay(Check::Execution, executed, &execution);
        builder.add_models(differences(reference, loaded, &graph, weights));
        builder.add_replay(Check::Export, exported, &export);
    } else {
        let [found] = diagnose_together([&execution], running, task, progress)?;
        builder.add_replay(Check::Engine, found, &execution);
    }
    drift::add(&mut builder, graph.stages.len(), &reference_bound, &bound)?;
    drift::check(&mut builder, &[&execution], progress)?;
    builder.report.healthy.extend(healthy);
    Ok(builder.finish(request.model.is_none()))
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
    let Some(model) = request.model else { return no_model::diff(reference, engine) };
    let graph = Graph::new(&model.settings, engine.image.is_some());
    let (ours, theirs) = (
        BoundTrace::new(reference, &graph, &model.settings)?,
        BoundTrace::new(engine, &graph, &model.settings)?,
    );
    let execution = replay_engine(model, &graph, &theirs, request);
    let mut builder = start_report(&execution, [&ours, &theirs].map(describe_trace));
    let mut export = NativeReplayer::of_reference(model, &graph, &ours).with_unknown_weights();
    let [executed, exported] =
        diagnose_together([&execution, &export], None, "replaying both", progress)?;
    builder.add_replay(Check::Execution, executed, &execution);
    builder.add_replay(Check::Export, tighten(&mut export, exported, progress)?, &export);
    builder.blame_model_for_shared_failures();
    drift::add(&mut builder, graph.stages.len(), &ours, &theirs)?;
    drift::check(&mut builder, &[&export, &execution], progress)?;
    Ok(builder.finish(true))
}

/// Replays with each of `replayers` side by side, and seeks the causes of what fails. `run` fills
/// its trace on the way.
fn diagnose_together<const N: usize>(
    replayers: [&NativeReplayer; N],
    run: Option<(Run, &BoundTrace)>,
    task: &str,
    progress: &dyn Progress,
) -> Result<[Diagnosed; N]> {
    let catalogs: Vec<_> = replayers.into_iter().map(NativeCatalog::new).collect::<Result<_>>()?;
    let start = |catalog| Search::start(replayers[0].stages(), catalog, &[]);
    let mut verdicts: Vec<_> = catalogs.iter().map(start).collect();
    lockstep(&replayers, &mut verdicts, run, task, progress)?;
    let conclude = |(replayer, verdicts)| cause::conclude(replayer, verdicts, progress);
    let found: Vec<_> = replayers.into_iter().zip(verdicts).map(conclude).collect::<Result<_>>()?;
    Ok(found.try_into().ok().expect("there is one for each replayer"))
}

/// Where `found` shows that the trace was made from the model's own codes, replays it again without
/// allowing for their noise.
fn tighten(
    replayer: &mut NativeReplayer,
    found: Diagnosed,
    progress: &dyn Progress,
) -> Result<Diagnosed> {
    if !replayer.tighten(&found.outcomes) {
        return Ok(found);
    }
    let catalog = NativeCatalog::new(replayer)?;
    cause::diagnose(replayer, &catalog, "replaying with the same codes", progress)
}

/// `sides` says what the reference and the engine are.
fn start_report(replayer: &NativeReplayer, sides: [String; 2]) -> ReportBuilder {
    let [reference, engine] = sides;
    ReportBuilder::new(replayer.stages(), reference, engine, replayer.bound.trace.ids.len())
}

fn replay_engine<'a>(
    model: &'a Model,
    graph: &'a Graph,
    bound: &'a BoundTrace,
    request: &Request,
) -> NativeReplayer<'a> {
    NativeReplayer::of_engine(model, graph, bound, request.options.decisions().quantize_activations)
}

fn run(model: &Model, options: &Options, pass: Pass, progress: &dyn Progress) -> Result<Trace> {
    progress.start(&format!("running on the {} backend", options.device), 0, Unit::Steps);
    Trace::record(model, options, pass)
}

fn describe_trace(bound: &BoundTrace) -> String {
    let producer =
        bound.trace.producer.as_ref().map(|producer| format!(" by {}", producer.escape_debug()));
    format!("{} ({} trace{})", bound.trace.name, bound.precision, producer.unwrap_or_default())
}

#[cfg(test)]
mod tests;
