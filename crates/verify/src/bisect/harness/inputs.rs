//! What stays fixed across all runs of a case: the reference, the weights and the input.

use std::path::{Path, PathBuf};

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::{ErrorExt, hub};
use bloomery_runtime::Options;
use tempfile::TempDir;

use super::process::Invocation;
use super::template::mentions;
use super::{Case, Error, Host, Result, scratch};
use crate::diff::probe::{probe_ids, probe_of};
use crate::diff::{Side, Subject};
use crate::replay::torch::{Server, TorchModel};
use crate::trace::dump::Place;
use crate::{Extras, Report, Request, Sides};

pub(crate) struct Inputs {
    pub reference: PathBuf,
    /// The checkpoint that the engine loads: the case's `model`, after its conversions.
    pub loaded: Option<PathBuf>,
    pub map: Option<PathBuf>,
    layers: Vec<usize>,
    /// That checkpoint, or else the reference if it is a model.
    pub model: Option<Subject>,
    /// The case's input, or the reference's, or the built-in prompt. Empty if it is unknown.
    pub ids: Vec<u32>,
    /// Whether the case states the input, or hands `ids` to its engine.
    stated: bool,
    /// Whether the input has an image as well as `ids`.
    pub has_image: bool,
    _converted: Vec<TempDir>,
}

impl Inputs {
    /// Finds the case's files, and runs its conversions.
    pub fn prepare(case: &Case, host: &Host) -> Result<Self> {
        let spec = &case.spec;
        let find = |name: &PathBuf| locate(name, &case.folder, host);
        let reference = find(&spec.reference)?;
        let map = spec.map.as_ref().map(find).transpose()?;
        let mut loaded = spec.model.as_ref().map(find).transpose()?;
        let mut converted = Vec::new();
        for step in 0..spec.convert.len() {
            let (source, folder) = (loaded.expect("a conversion has a model"), scratch()?);
            loaded = Some(convert(case, step, &source, folder.path(), host)?);
            converted.push(folder);
        }

        let (source, trace) =
            match Subject::open_as(&reference, Place::Engine, host.replay, host.progress)? {
                Subject::Trace(trace) => (None, Some(trace)),
                model => (Some(model), None),
            };
        let open = |path| Subject::open_model(path, host.replay, host.progress);
        let model = loaded.as_deref().map(open).transpose()?;
        let models = || source.iter().chain(&model).map(Subject::side);
        let tokenizer = models().find_map(|model| model.tokenizer().transpose());
        let passes_ids = spec.engine.as_ref().is_none_or(|engine| {
            engine.command.iter().chain(engine.env.values()).any(|word| mentions(word, "ids"))
        });
        let ids = match (&spec.ids, spec.prompt.as_ref().zip(tokenizer), &trace) {
            (Some(ids), ..) => ids.clone(),
            (_, Some((prompt, tokenizer)), _) => tokenizer?.encode(prompt)?,
            (.., Some(trace)) if spec.engine.is_some() || spec.prompt.is_none() => {
                trace.ids.clone()
            }
            _ if spec.prompt.is_some() => {
                let problem = format!("{}: `prompt` needs a model with a tokenizer", case.name);
                return Err(Error::refused(problem, "give `ids` instead"));
            }
            _ if passes_ids => match models().next() {
                Some(Side::Model(model)) => probe_ids(model)?,
                Some(Side::Generic(model)) => {
                    let server = Server::start(&host.python, host.options.device)?;
                    probe_of(Some(model), &TorchModel::load(&server, Some(model))?.about)
                }
                _ => Vec::new(),
            },
            _ => Vec::new(),
        };
        let has_image = trace.is_some_and(|trace| trace.image.is_some());
        Ok(Self {
            reference,
            loaded,
            map,
            layers: spec.layers.clone(),
            stated: passes_ids || spec.ids.is_some() || spec.prompt.is_some(),
            model: model.or(source),
            ids,
            has_image,
            _converted: converted,
        })
    }

    /// Compares a dump with the reference.
    pub fn diff(&self, dump: &Path, options: Options, host: &Host) -> crate::Result<Report> {
        let (model, map, layers) = (self.loaded.clone(), self.map.clone(), self.layers.clone());
        let sides = Sides::open(
            &self.reference,
            dump,
            &Extras { model, map, layers, replay: host.replay },
            host.progress,
        )?;
        let [_, Side::Trace(trace)] = sides.sides() else {
            // bloomery would run it, and the engine would go unchecked.
            let problem = "the dump is a model, not the tensors of a run".into();
            return Err(crate::Error::Incomparable { problem, hint: "see docs/dumps.md" });
        };
        // A trace may continue with the tokens that the engine generated.
        let more = trace.ids.strip_prefix(&self.ids[..]).filter(|_| !trace.origin.is_dump());
        let goes_on = more.is_some_and(|more| !more.is_empty());
        let check_ids = !self.ids.is_empty() && !goes_on && (self.stated || trace.ids.is_empty());
        let ids = check_ids.then(|| self.ids.clone());
        sides.diff(
            &Request { ids, options, python: host.python.clone(), ..Request::default() },
            host.progress,
        )
    }
}

/// A path from `folder`, or else a hub id.
pub(crate) fn locate(name: &Path, folder: &Path, host: &Host) -> Result<PathBuf> {
    let path = folder.join(name);
    if path.exists() {
        return Ok(path);
    }
    // A file of that name in the current folder must not be used: paths are relative to the case.
    let fetched = (!name.exists()).then(|| hub::resolve(name, host.progress));
    match fetched {
        Some(Ok(found)) => {
            Ok(std::path::absolute(&found).map_err(checkpoint::Error::io("find", &found))?)
        }
        Some(Err(error @ checkpoint::Error::Hub { .. }))
            if !path.parent().is_some_and(Path::is_dir) =>
        {
            Err(error.into())
        }
        _ => Err(checkpoint::Error::file(
            &path,
            "does not exist",
            "check the path; paths in a case file are relative to its folder",
        )
        .into()),
    }
}

/// Runs one step of `convert` in a process of its own, and returns what it wrote in `folder`.
fn convert(case: &Case, step: usize, source: &Path, folder: &Path, host: &Host) -> Result<PathBuf> {
    let (out, options) = (folder.join("model"), &case.spec.convert[step]);
    let threads = format!("--threads={}", rayon::current_num_threads());
    let mut words =
        vec![host.program.clone().into(), "convert".into(), source.into(), out.clone().into()];
    words.extend(options.iter().map(Into::into));
    words.extend(
        (!options.iter().any(|option| option.starts_with("--threads"))).then(|| threads.into()),
    );
    if let Some(python) = &host.python.program {
        // The step runs in the case's folder.
        let is_path = python.components().count() > 1;
        let python = std::path::absolute(python).ok().filter(|_| is_path).unwrap_or(python.clone());
        words.extend(["--python".into(), python.into()]);
    }
    words.extend(host.python.trust_remote_code.then(|| "--trust-remote-code".into()));
    let timeout = case.spec.timeout();
    let finished =
        Invocation { words, variables: Vec::new(), folder: &case.folder, timeout }.run(host)?;
    let step = step + 1;
    match finished.code() {
        Some(0) => Ok(out),
        Some(1) => Err(Error::Conversion { step, report: finished.stdout.trim_end().into() }),
        _ => Err(Error::refused(
            format!("{}: conversion {step} {}", case.name, finished.failure()),
            "each step of `convert` lists the options of one `bloomery convert`, without SRC and OUT",
        )),
    }
}
