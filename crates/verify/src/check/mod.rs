//! Runs a folder of regression cases, each against its reference. See docs/check.md.

mod record;
mod summary;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::ErrorExt;
pub use record::record;
pub use summary::{CaseReport, Grade, Summary};

use crate::bisect::harness::{Build, CaseRunner, Minimum, Outcome, Timed, compare_latency};
use crate::bisect::{Case, Error, Host, Proof, ProofStatus, Proofs, Result};

const SUFFIX: &str = ".case.toml";

/// Runs every case in or below the folder `root`, or the one case that `root` is. `each` gets
/// every result as it comes.
pub fn check(root: &Path, host: &Host, mut each: impl FnMut(&CaseReport)) -> Result<Summary> {
    let mut paths = Vec::new();
    if root.is_file() {
        paths.push(root.into())
    } else {
        find(root, &mut HashSet::new(), &mut paths, host)?
    }
    if paths.is_empty() {
        return Err(Error::refused(
            format!("{} holds no case", root.display()),
            format!("a case is a file NAME{SUFFIX}; `bloomery check DIR --record NAME` makes one"),
        ));
    }
    paths.sort();
    let mut cases = Vec::new();
    for path in paths {
        let within = path.strip_prefix(root).ok().filter(|_| path != root);
        let name = within.or(path.file_name().map(Path::new)).unwrap_or(&path).to_string_lossy();
        let started = Instant::now();
        let proofs =
            match Case::open(&path).and_then(|case| prove(&CaseRunner::prepare(&case, host)?)) {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                proofs => proofs,
            };
        let report =
            CaseReport::new(name.strip_suffix(SUFFIX).unwrap_or(&name), proofs, started.elapsed());
        each(&report);
        cases.push(report);
    }
    Ok(Summary::new(cases))
}

/// Adds the cases below `folder`. Hidden names are left out, and so are folders that were `seen`.
fn find(
    folder: &Path,
    seen: &mut HashSet<PathBuf>,
    paths: &mut Vec<PathBuf>,
    host: &Host,
) -> Result<()> {
    let failed = || checkpoint::Error::io("read", folder);
    if !seen.insert(folder.canonicalize().map_err(failed())?) {
        return Ok(());
    }
    for entry in fs::read_dir(folder).map_err(failed())? {
        let entry = entry.map_err(failed())?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if name.starts_with('.') {
            continue;
        }
        if path.is_dir() {
            find(&path, seen, paths, host)?;
        } else if name.ends_with(SUFFIX) {
            paths.push(path);
        } else if name.to_lowercase().ends_with(".toml")
            && Case::open(&path).is_ok_and(|case| case.spec.decision.is_empty())
        {
            (host.say)(&format!(
                "warning: {} is not run, as it is not named NAME{SUFFIX}",
                path.display()
            ));
        }
    }
    Ok(())
}

/// Checks the tensors, tokens and latency with the case's original settings. The checks after a
/// failed one are skipped.
fn prove(runner: &CaseRunner) -> Result<Proofs> {
    let spec = &runner.case.spec;
    if spec.latency.is_some() && (spec.baseline().is_none() || spec.max_ratio().is_none()) {
        return Err(Error::refused(
            format!("{}: `[latency]` checks nothing", runner.case.name),
            "give it a `max_ratio` and a `baseline`",
        ));
    }
    let stated = spec.at_least.unwrap_or_default();
    let least = Minimum { coverage: stated.coverage.or(Some(1.0)), ..stated };
    let build = Build::empty(&runner.start())?;
    let tensors = judge(runner.examine(&build)?.unless(|compared| compared.lack(least)));
    prove_the_rest(runner, &build, tensors)
}

fn judge(outcome: Outcome) -> Proof {
    match &outcome {
        Outcome::Agrees(compared) => ProofStatus::Passed.with(compared),
        Outcome::Diverges(_, symptoms) => {
            let findings: String = symptoms.iter().map(|symptom| format!("\n{symptom}")).collect();
            ProofStatus::Failed.with(format_args!("{outcome}{findings}"))
        }
        Outcome::NoVerdict(failure) => ProofStatus::Error.with(failure),
    }
}

fn prove_the_rest(runner: &CaseRunner, build: &Build, tensors: Proof) -> Result<Proofs> {
    let skipped = || ProofStatus::NotMade.with("an earlier check did not pass");
    let tokens = if tensors.status.is_bad() { skipped() } else { runner.prove_tokens(build)? };
    let sound = !tensors.status.is_bad() && !tokens.status.is_bad();
    let latency = if sound { prove_latency(runner, build)? } else { skipped() };
    Ok(Proofs { tensors, tokens, latency })
}

fn prove_latency(runner: &CaseRunner, build: &Build) -> Result<Proof> {
    let Some(case) = baseline(runner)? else {
        return Ok(ProofStatus::NotMade.with("the case has no `[latency]`"));
    };
    let (other, spec) = (CaseRunner::prepare(&case, runner.host)?, &runner.case.spec);
    let other_build = Build::empty(&other.start())?;
    let untimed =
        |failure| ProofStatus::Error.with(format_args!("the baseline cannot be timed: {failure}"));
    if other.needs_build()
        && let Err(failure) = other.build(&other_build)?
    {
        return Ok(untimed(failure));
    }
    let time =
        |side| if side == Timed::Baseline { other.time(&other_build) } else { runner.time(build) };
    Ok(match compare_latency(spec.repeats(), spec.max_ratio(), time)? {
        Ok(latency) => latency.proof(spec.max_ratio(), "the baseline's", runner.timing_method()),
        Err((Timed::Candidate, failure)) => ProofStatus::Error.with(failure),
        Err((Timed::Baseline, failure)) => untimed(failure),
    })
}

/// The baseline that the case is timed against, as a case of its own.
fn baseline(runner: &CaseRunner) -> Result<Option<Case>> {
    let (case, mut spec) = (runner.case, runner.case.spec.clone());
    let Some(baseline) = case.spec.baseline().cloned() else { return Ok(None) };
    spec.model = baseline.model.or(runner.inputs.loaded.clone());
    spec.convert.clear();
    spec.set.extend(baseline.set);
    if let Some(engine) = &mut spec.engine {
        engine.env.extend(baseline.env);
        if let Some(command) = baseline.command {
            engine.bench.get_or_insert_default().command = Some(command);
            (engine.generate, spec.tokens, spec.decision) = (None, None, Vec::new());
        }
    }
    Case::new(case.name.clone(), &case.folder, spec).map(Some)
}
