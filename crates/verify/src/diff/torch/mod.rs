//! The checks for each pairing, where a model is replayed by PyTorch.

mod refine;

use std::collections::BTreeSet;
use std::rc::Rc;

use bloomery_checkpoint::internal::{Generic, some_of};
use bloomery_checkpoint::{Progress, Unit};

use self::refine::Replay;
use super::drift::{self, Agreement};
use super::probe::probe_of;
use super::{Request, Side, evidence};
use crate::cause::torch::TorchCatalog;
use crate::cause::{self, Diagnosed, Stopwatch};
use crate::compare::{entries, task, text_io};
use crate::replay::native::arithmetic::{Arithmetic, Cache};
use crate::replay::native::narrow::Rounder;
use crate::replay::torch::{Binding, Numerics, Recording, Server, TorchModel, TorchReplayer};
use crate::replay::{Outcome, Replayer};
use crate::report::builder::{FOLDED, ReportBuilder};
use crate::schema::{Check, Finding, Report, SettingChange, Untested};
use crate::tolerance::measure;
use crate::trace::{Trace, input};
use crate::{Error, Result};

const UNTESTED: [&str; 5] = ["attention", "sliding-window", "rope-scaling", "experts", "weights"];

struct Pairings<'a> {
    server: Rc<Server<'a>>,
    request: &'a Request<'a>,
    progress: &'a dyn Progress,
    stopwatch: Stopwatch,
}

/// Where a replay's model comes from, if the recording is of another.
struct Source<'s, 'a> {
    model: &'s TorchModel<'a>,
    weights: entries::Comparison,
}

/// `loaded` is the checkpoint behind an `engine` that is a trace.
pub fn diff<'a>(
    sides: [Side<'a>; 2],
    loaded: Option<&'a Generic>,
    request: &'a Request,
    progress: &'a dyn Progress,
) -> Result<Report> {
    if request.policy.assumed.accumulation.is_some() {
        return Err(Error::Incomparable {
            problem: "a replay by PyTorch cannot simulate `--assume accumulation=f16`".into(),
            hint: "`--assume products=bf16` allows for about as much",
        });
    }
    if request.policy.assumed.state.is_some() {
        return Err(Error::Incomparable {
            problem: "a replay by PyTorch cannot simulate `--assume state=`".into(),
            hint: "`--assume products=bf16` allows for about as much",
        });
    }
    if let [Side::Trace(reference), Side::Trace(engine)] = sides
        && let Some(report) = input::report_difference(reference, engine)?
    {
        return Ok(report);
    }
    progress.start("starting PyTorch", 0, Unit::Steps);
    let server = Server::start(&request.python, request.options.device)?;
    let pairings = Pairings { server, request, progress, stopwatch: Stopwatch::start() };
    let load = |side| match side {
        Side::Generic(model) => TorchModel::load(&pairings.server, Some(model)),
        Side::Live => TorchModel::load(&pairings.server, None),
        Side::Model(_) | Side::Trace(_) => Err(Error::Incomparable {
            problem: "one model is replayed by PyTorch, and the other is not".into(),
            hint: "pass `--replay torch`",
        }),
    };
    let loaded = loaded.map(|model| load(Side::Generic(model))).transpose()?;
    match (sides, loaded) {
        ([Side::Trace(reference), Side::Trace(engine)], Some(model)) => {
            pairings.two_traces(reference, engine, &model)
        }
        ([reference, Side::Trace(engine)], loaded) => {
            pairings.model_and_trace(&load(reference)?, engine, loaded.as_ref())
        }
        ([Side::Trace(reference), engine], _) => {
            pairings.trace_and_model(reference, &load(engine)?)
        }
        ([reference, engine], _) => pairings.two_models(&load(reference)?, &load(engine)?),
    }
}

impl<'a> Pairings<'a> {
    fn model_and_trace(
        &self,
        reference: &TorchModel<'a>,
        engine: &'a Trace,
        loaded: Option<&TorchModel<'a>>,
    ) -> Result<Report> {
        let model = loaded.unwrap_or(reference);
        let recording = model.open(engine)?;
        let execution = self.replay_engine(model, recording)?;
        let mut builder =
            start_report(&execution, [reference.describe(), execution.replayer.binding.describe()]);
        let Some(loaded) = loaded else {
            self.add(&mut builder, Check::Engine, &execution, None)?;
            add_drift(&mut builder, &execution.replayer, None)?;
            drift::check(&mut builder, &[&execution.replayer], self.progress)?;
            return Ok(builder.finish(true));
        };
        let (source, own) =
            (self.source(reference, loaded)?, reference.record(Some(recording), &[])?);
        let export = self.replay_reference(loaded, own, Some(&source))?;
        self.add(&mut builder, Check::Execution, &execution, None)?;
        add_drift(&mut builder, &execution.replayer, Some(&export.replayer))?;
        drift::check(&mut builder, &[&execution.replayer], self.progress)?;
        let exported = self.report_export(&export, Some(source), Default::default())?;
        Ok(builder.finish(false).joined(exported))
    }

    fn trace_and_model(&self, reference: &'a Trace, engine: &TorchModel<'a>) -> Result<Report> {
        let export = self.replay_reference(engine, engine.open(reference)?, None)?;
        self.report_export(&export, None, [export.replayer.binding.describe(), engine.describe()])
    }

    fn two_models(&self, reference: &TorchModel<'a>, engine: &TorchModel<'a>) -> Result<Report> {
        let ids = match (&self.request.ids, reference.stored.or(engine.stored)) {
            (Some(ids), _) => ids.clone(),
            (None, stored) => probe_of(stored, &reference.about),
        };
        let source = self.source(reference, engine)?;
        self.progress.start("running the reference", 0, Unit::Steps);
        let export = self.replay_reference(engine, reference.record(None, &ids)?, Some(&source))?;
        self.report_export(&export, Some(source), [reference.describe(), engine.describe()])
    }

    fn report_export(
        &self,
        export: &Replay<'a>,
        source: Option<Source<'_, 'a>>,
        sides: [String; 2],
    ) -> Result<Report> {
        let mut builder = start_report(export, sides);
        self.add(&mut builder, Check::Export, export, source.as_ref())?;
        source.map(|source| self.add_source(&mut builder, source, export)).transpose()?;
        add_drift(&mut builder, &export.replayer, None)?;
        drift::check(&mut builder, &[&export.replayer], self.progress)?;
        Ok(builder.finish(false))
    }

    fn two_traces(
        &self,
        reference: &'a Trace,
        engine: &'a Trace,
        model: &TorchModel<'a>,
    ) -> Result<Report> {
        let execution = self.replay_engine(model, model.open(engine)?)?;
        let export = self.replay_reference(model, model.open(reference)?, None)?;
        let sides = [&export, &execution].map(|replay| replay.replayer.binding.describe());
        let mut builder = start_report(&execution, sides);
        self.add(&mut builder, Check::Execution, &execution, None)?;
        add_drift(&mut builder, &execution.replayer, Some(&export.replayer))?;
        drift::check(&mut builder, &[&execution.replayer], self.progress)?;
        let mut exported = self.report_export(&export, None, Default::default())?;
        let mut report = builder.finish(true);
        // Where both traces fail alike, it is the model that they were replayed with that is wrong.
        for finding in &mut report.findings {
            let overlaps = |other: &mut Finding| {
                other.span.contains(&finding.stage) || finding.span.contains(&other.stage)
            };
            if exported.findings.extract_if(.., overlaps).count() > 0 {
                finding.check = Check::Model;
            }
        }
        Ok(report.joined(exported))
    }

    fn source<'s>(
        &self,
        reference: &'s TorchModel<'a>,
        engine: &TorchModel,
    ) -> Result<Source<'s, 'a>> {
        let compare = |(ours, theirs)| entries::compare(ours, theirs, self.progress);
        let weights = reference.stored.zip(engine.stored).map(compare).transpose()?;
        Ok(Source { model: reference, weights: weights.unwrap_or_default() })
    }

    fn bind(&self, model: &TorchModel<'a>, recording: Recording<'a>) -> Result<Rc<Binding<'a>>> {
        self.progress.start("running the model in PyTorch", 0, Unit::Steps);
        Binding::new(model, recording).map(Rc::new)
    }

    /// The engine's own run, with the checkpoint that it loaded.
    fn replay_engine(
        &self,
        model: &TorchModel<'a>,
        recording: Recording<'a>,
    ) -> Result<Replay<'a>> {
        let (binding, assumed) = (self.bind(model, recording)?, self.request.policy.assumed);
        let numerics = Numerics::new(binding.precision, assumed.or(shown_by(&binding)));
        let mut replayer = TorchReplayer::new(binding, numerics, false, None)?;
        replayer.assumed = assumed;
        Replay::refined(replayer, Some(false), "replaying the engine", self.progress)
    }

    /// The reference's run, with the engine's checkpoint.
    fn replay_reference(
        &self,
        model: &TorchModel<'a>,
        recording: Recording<'a>,
        source: Option<&Source>,
    ) -> Result<Replay<'a>> {
        let binding = self.bind(model, recording)?;
        let numerics = Numerics {
            same_weights: Some(
                source.map(|source| source.weights.same.clone()).unwrap_or_default(),
            ),
            ..Numerics::new(binding.precision, shown_by(&binding))
        };
        Replay::refined(
            TorchReplayer::new(binding, numerics, true, None)?,
            source
                .filter(|source| source.model.stored.is_some())
                .map(|source| source.weights.is_calibrated),
            "checking the export",
            self.progress,
        )
    }

    /// Seeks the causes of what fails in `replay`, and enters it all.
    fn add(
        &self,
        builder: &mut ReportBuilder,
        check: Check,
        replay: &Replay<'a>,
        source: Option<&Source<'_, 'a>>,
    ) -> Result<()> {
        let Replay { replayer, outcomes, has_folded_scales } = replay;
        let (binding, budget, first) = (
            &replayer.binding,
            self.request.policy.budget(self.stopwatch),
            replay.failures().next(),
        );
        if let Some(first) =
            first.filter(|_| self.request.policy.announces && !builder.has_findings())
        {
            self.progress.announce(&format!(
                "DIVERGE at {}; looking for the cause",
                replayer.stages()[first].name
            ));
        }
        let in_reference = |source: &Source<'_, 'a>| {
            let numerics = Numerics::new(binding.precision, Arithmetic::default());
            TorchReplayer::new(self.bind(source.model, binding.recording)?, numerics, false, None)
        };
        let reference = source.filter(|_| first.is_some()).map(in_reference).transpose()?;
        let catalog = TorchCatalog { reference: reference.as_ref() };
        let found: Diagnosed =
            cause::diagnose(replayer, catalog, outcomes.clone(), budget, self.progress)?;
        builder.add_replay(check, found, replayer);
        if *has_folded_scales {
            builder.healthy("folded-scales", FOLDED.into());
        }
        binding.model.about.notes.iter().for_each(|note| builder.note(note.clone()));
        if !binding.misfits.is_empty() {
            builder.note(format!(
                "not compared, as their shapes differ: {}",
                some_of(&binding.misfits, 2)
            ));
        }
        let judgement = |id: usize| Outcome::judgement(&outcomes[id]);
        let computed = replayer.recorded_stages().filter(|(_, stage)| stage.is_computed);
        let constant: Vec<_> =
            computed.filter_map(|(id, _)| Some(judgement(id)?.constant)).collect();
        if !builder.has_findings() && !constant.contains(&false) {
            let refuse = if constant.is_empty() {
                evidence::nothing_past_the_embedding
            } else {
                evidence::all_constant
            };
            return Err(refuse(&binding.name));
        }
        // Two checkpoints' settings and weights are compared whatever the input.
        let is_compared = source.is_some_and(|source| source.weights.is_whole);
        for (id, detail) in replayer.about.untested.iter().filter(|_| !is_compared) {
            let known = UNTESTED.into_iter().find(|known| known == id);
            let is_new = builder.report.untested.iter().all(|gap| gap.id != id);
            builder
                .report
                .untested
                .extend(known.filter(|_| is_new).map(|id| Untested { id, detail: detail.clone() }));
        }
        Ok(())
    }

    /// Enters how the reference differs from the checkpoint of `export`, beyond what that replay shows.
    fn add_source(
        &self,
        builder: &mut ReportBuilder,
        source: Source<'_, 'a>,
        export: &Replay<'a>,
    ) -> Result<()> {
        let models = [source.model, &export.replayer.binding.model];
        let [ours, theirs] = models.map(|model| &model.about.settings);
        let keys: BTreeSet<_> = ours
            .keys()
            .filter(|key| theirs.get(*key).is_some_and(|other| *other != ours[*key]))
            .collect();
        builder.report.checks.push(Check::Settings);
        builder.report.settings.extend(keys.iter().map(|&key| {
            let [reference, engine] =
                [ours, theirs].map(|settings| format!("{key} = {}", settings[key]));
            SettingChange { name: "config", reference, engine }
        }));
        if !keys.is_empty() && !builder.has_findings() {
            let detail = format!(
                "the settings that differ, and have no effect on this input: {}",
                some_of(&Vec::from_iter(keys), 3)
            );
            builder.report.untested.push(Untested { id: "settings", detail });
        }
        let Some((reference, engine)) = models[0].stored.zip(models[1].stored) else {
            return Ok(());
        };
        builder.report.checks.push(Check::Weights);
        if let Some(finding) =
            source.weights.finding.filter(|_| !builder.has_findings() && !export.has_folded_scales)
        {
            builder.add_finding(finding);
        }
        if !self.request.tensors_only {
            let (changes, findings) = text_io::compare_generic(reference, engine)?;
            builder.report.settings.extend(changes);
            builder.report.findings.extend(findings);
            builder.report.findings.extend(task::compare(reference, engine)?);
        }
        Ok(())
    }
}

/// The losses of precision that a trace's own values show.
fn shown_by(binding: &Binding) -> Arithmetic {
    let cache = binding.cache.map(|narrow| Cache::new(Rounder::unscaled(narrow)));
    Arithmetic { cache, ..Arithmetic::default() }
}

fn start_report(replay: &Replay, [reference, engine]: [String; 2]) -> ReportBuilder {
    let tokens = replay.replayer.binding.tokens;
    ReportBuilder::new(replay.replayer.stages(), reference, engine, tokens)
}

/// Enters the distance of the recording of `replayer` from that of `reference`, or else from its
/// model's own run.
fn add_drift(
    builder: &mut ReportBuilder,
    replayer: &TorchReplayer,
    reference: Option<&TorchReplayer>,
) -> Result<()> {
    for (id, stage) in replayer.recorded_stages() {
        let other = match reference {
            None => replayer.own(id)?,
            Some(reference) => match reference
                .stage_named(&replayer.stages()[id].name)
                .filter(|&id| reference.is_recorded(id))
            {
                Some(id) => reference.recorded(id)?,
                None => continue,
            },
        };
        let mut both = [other, replayer.recorded(id)?];
        if replayer.trace_is_reference {
            both.reverse();
        }
        let [ours, theirs] = &both;
        if ours.tokens() != theirs.tokens() {
            continue;
        }
        builder.add_drift(id, measure::distance(ours, theirs));
        if stage.is_logits {
            let mut agreement = Agreement::default();
            agreement.add(ours, theirs);
            builder.report.logits = Some(agreement.finish());
        }
    }
    Ok(())
}
