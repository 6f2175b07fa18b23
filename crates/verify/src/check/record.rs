//! Records a regression case from an engine that is currently correct.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use bloomery_checkpoint::internal::ErrorExt;
use bloomery_checkpoint::{self as checkpoint, Model};
use bloomery_runtime::internal::{Pass, Session};
use bloomery_runtime::{Device, Options};

use super::{CaseReport, Grade, SUFFIX, Summary, judge, prove_the_rest};
use crate::bisect::harness::{Build, CaseRunner, Inputs, Minimum, Spec, locate, scratch};
use crate::bisect::{Case, Draft, Error, Host, Proofs, Result};
use crate::diff::Subject;
use crate::output::write_whole;
use crate::overwrite::OutputKind;
use crate::phrase::coverage;
use crate::trace::Trace;

/// Runs `draft` and, if it passes, writes it as the case `name` in `folder`. Where it has no
/// reference, a trace of its model is written too. Files are replaced only with `force`.
pub fn record(
    folder: &Path,
    name: &str,
    draft: &Draft,
    force: bool,
    host: &Host,
) -> Result<Summary> {
    let name = name.strip_suffix(SUFFIX).unwrap_or(name);
    if name.is_empty() || name.starts_with('.') || name.contains(std::path::is_separator) {
        let hint = "give a file's name that is not hidden, and the folder as DIR";
        return Err(Error::refused(format!("`{name}` cannot name a case"), hint));
    }
    let path = folder.join(format!("{name}{SUFFIX}"));
    let open = |model: &PathBuf| -> Result<_> {
        Ok(Subject::open_model(&locate(model, Path::new("."), host)?, host.replay, host.progress)?)
    };
    let model = draft.model.as_ref().filter(|_| draft.reference.is_none()).map(open).transpose()?;
    // bloomery cannot trace a model that only PyTorch runs, and a server's tokens are its own. The
    // model is then the reference itself.
    let mut draft = draft.clone();
    if model.is_some_and(|model| model.side().needs_torch() || draft.url.is_some()) {
        draft.reference.clone_from(&draft.model);
    }
    let draft = &draft;
    let trace_name = draft.reference.is_none().then(|| format!("{name}.trace.safetensors"));
    let trace_path = trace_name.as_ref().map(|name| folder.join(name));
    let mut targets = [&path].into_iter().chain(&trace_path);
    if let Some(taken) = targets.find(|path| !force && path.symlink_metadata().is_ok()) {
        return Err(checkpoint::Error::file(
            taken,
            "exists",
            "choose another name, or replace it with `--force`",
        )
        .into());
    }

    // `--force` replaces a case, however damaged, but not some other file that a link leads to.
    if path.is_symlink() && path.is_file() && Case::open(&path).is_err() {
        let problem = "is a link to a file that is not a case";
        return Err(
            checkpoint::Error::file(&path, problem, "choose another name, or remove it").into()
        );
    }
    trace_path.iter().try_for_each(|path| OutputKind::Trace.check(path))?;

    let (started, here, kept) = (Instant::now(), Path::new("."), scratch()?);
    let mut spec = Spec::from(draft);
    (spec.set, spec.dtype) = host.settings();
    let unfinished = kept.path().join("trace.safetensors");
    if trace_name.is_some() {
        trace(&spec, host)?.save(&unfinished)?;
        spec.reference = unfinished.clone();
    }
    let case = Case::new(name.into(), here, spec.clone())?;
    let proofs =
        match CaseRunner::prepare(&case, host).and_then(|runner| try_out(runner, &mut spec)) {
            Err(error) if !matches!(error, Error::Conversion { .. }) => return Err(error),
            proofs => proofs,
        };
    let report = CaseReport::new(name, proofs, started.elapsed());
    if report.status != Grade::Passed {
        return Ok(Summary::new(vec![report]));
    }

    fs::create_dir_all(folder).map_err(checkpoint::Error::io("create", folder))?;
    spec.reference = match trace_name {
        Some(name) => name.into(),
        None => relative(&spec.reference, folder)?,
    };
    spec.model = spec.model.map(|model| relative(&model, folder)).transpose()?;
    for option in spec.convert.iter_mut().flatten() {
        // Such as `--calibration=FILE`.
        let at = option.find('=').filter(|_| option.starts_with("--")).map_or(0, |at| at + 1);
        if Path::new(&option[at..]).is_file() {
            let file = relative(Path::new(&option[at..]), folder)?;
            option.replace_range(at.., &file.to_string_lossy());
        }
    }
    if let Some(engine) = &mut spec.engine {
        engine.folder = Some(relative(here, folder)?).filter(|to| to != here);
    }
    let text = toml::to_string(&spec).map_err(|error| {
        Error::refused(
            format!("cannot write {}: {error}", path.display()),
            "use paths that are UTF-8",
        )
    })?;
    if let Some(trace_path) = &trace_path {
        Trace::open(&unfinished)?.save(trace_path)?;
        (host.say)(&format!("wrote {}", trace_path.display()));
    }
    write_whole(&path, &text)?;
    (host.say)(&format!("wrote {}", path.display()));
    Ok(Summary::new(vec![report]))
}

/// A trace of the model before any conversion, on the reference backend.
fn trace(spec: &Spec, host: &Host) -> Result<Trace> {
    let here = Path::new(".");
    let source = spec.model.as_ref().ok_or_else(|| {
        Error::refused(
            "there is nothing to record a reference from",
            "pass `--model` or `--reference`",
        )
    })?;
    let model = Model::open(&locate(source, here, host)?)?;
    let plain = Spec { convert: Vec::new(), ..spec.clone() };
    let ids = Inputs::prepare(&Case::new("the command line".into(), here, plain)?, host)?.ids;
    if ids.is_empty() {
        let hint = "pass `--prompt` or `--ids`, or give the command `{ids}`";
        return Err(Error::refused("the engine's input is unknown", hint));
    }
    Ok(Session::record(&model, &Options::new(Device::Reference), Pass::together(&ids, 0))?.into())
}

/// Runs the checks, and stores in `spec` what later runs must match.
fn try_out(runner: CaseRunner, spec: &mut Spec) -> Result<Proofs> {
    let build = Build::empty(&runner.start())?;
    let outcome = runner.examine(&build)?;
    if let Some(compared) =
        outcome.compared().filter(|compared| !runner.is_own() || compared.coverage < 1.0)
    {
        let coverage = Some((1000.0 * compared.coverage).floor() / 1000.0);
        spec.at_least = Some(Minimum {
            coverage,
            stages: Some(compared.stages.len()),
            tokens: compared.fixed_tokens(),
        });
    }
    if let Some(compared) = outcome.compared().filter(|_| outcome.agrees()) {
        let uncovered = (compared.coverage < 1.0).then(|| {
            format!("the rest of the model, as its coverage is {}", coverage(compared.coverage))
        });
        for gap in uncovered.iter().chain(&compared.untested) {
            (runner.host.say)(&format!("warning: this case will not test {gap}"));
        }
    }
    let count = spec.new_tokens();
    if let Some(token_checker) = runner
        .token_checker(&build.combination)?
        .filter(|_| runner.engine.generate.is_some() && count > 0)
    {
        spec.tokens =
            Some(token_checker.certain_tokens(count)?).filter(|tokens| !tokens.is_empty());
        spec.max_new_tokens = Some(count);
    }
    prove_the_rest(&runner, &build, judge(outcome))
}

/// The relative path from `folder` to `path`. A hub id stays as it is.
fn relative(path: &Path, folder: &Path) -> Result<PathBuf> {
    if !path.exists() {
        return Ok(path.into());
    }
    let real = |path: &Path| path.canonicalize().map_err(checkpoint::Error::io("find", path));
    // A link keeps its own name, as one into a cache leads elsewhere on another machine.
    let to = match path.file_name() {
        Some(name) => real(&path.with_file_name("."))?.join(name),
        None => real(path)?,
    };
    let from = real(folder)?;
    let shared = to.components().zip(from.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let relative: PathBuf = up.chain(to.components().skip(shared)).collect();
    Ok(if relative.as_os_str().is_empty() { ".".into() } else { relative })
}
