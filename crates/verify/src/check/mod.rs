//! The gate for CI: runs a folder of cases, each against its reference. See docs/check.md.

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

use crate::bisect::harness::{Build, Extent, Outcome, Rig, Timed, compare_latency};
use crate::bisect::{Case, Error, Host, Proof, Proofs, Result, Standing};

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
        let proofs = match Case::open(&path).and_then(|case| prove(&Rig::prepare(&case, host)?)) {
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

/// Makes the proofs of the case's first arm. Those after a failed one are not made.
fn prove(rig: &Rig) -> Result<Proofs> {
    let spec = &rig.case.spec;
    if spec.latency.is_some() && (spec.baseline().is_none() || spec.max_ratio().is_none()) {
        return Err(Error::refused(
            format!("{}: `[latency]` checks nothing", rig.case.name),
            "give it a `max_ratio` and a `baseline`",
        ));
    }
    let stated = spec.at_least.unwrap_or_default();
    let least = Extent { coverage: stated.coverage.or(Some(1.0)), ..stated };
    let build = Build::empty(&rig.start())?;
    let tensors = judge(rig.examine(&build)?.unless(|view| view.lack(least)));
    prove_the_rest(rig, &build, tensors)
}

fn judge(outcome: Outcome) -> Proof {
    match &outcome {
        Outcome::Agrees(view) => Standing::Passed.with(view),
        Outcome::Diverges(_, symptoms) => {
            let findings: String = symptoms.iter().map(|symptom| format!("\n{symptom}")).collect();
            Standing::Failed.with(format_args!("{outcome}{findings}"))
        }
        Outcome::Trouble(trouble) => Standing::Error.with(trouble),
    }
}

fn prove_the_rest(rig: &Rig, build: &Build, tensors: Proof) -> Result<Proofs> {
    let moot = || Standing::NotMade.with("an earlier proof did not pass");
    let tokens = if tensors.status.is_bad() { moot() } else { rig.prove_tokens(build)? };
    let sound = !tensors.status.is_bad() && !tokens.status.is_bad();
    let latency = if sound { prove_latency(rig, build)? } else { moot() };
    Ok(Proofs { tensors, tokens, latency })
}

fn prove_latency(rig: &Rig, build: &Build) -> Result<Proof> {
    let Some(case) = baseline(rig)? else {
        return Ok(Standing::NotMade.with("the case has no `[latency]`"));
    };
    let (other, spec) = (Rig::prepare(&case, rig.host)?, &rig.case.spec);
    let other_build = Build::empty(&other.start())?;
    let untimed =
        |trouble| Standing::Error.with(format_args!("the baseline cannot be timed: {trouble}"));
    if other.needs_build()
        && let Err(trouble) = other.build(&other_build)?
    {
        return Ok(untimed(trouble));
    }
    let time =
        |side| if side == Timed::Baseline { other.time(&other_build) } else { rig.time(build) };
    Ok(match compare_latency(spec.repeats(), spec.max_ratio(), time)? {
        Ok(latency) => latency.proof(spec.max_ratio(), "the baseline", rig.timing_method()),
        Err((Timed::Arm, trouble)) => Standing::Error.with(trouble),
        Err((Timed::Baseline, trouble)) => untimed(trouble),
    })
}

/// The arm that the case is timed against, as a case of its own.
fn baseline(rig: &Rig) -> Result<Option<Case>> {
    let (case, mut spec) = (rig.case, rig.case.spec.clone());
    let Some(baseline) = case.spec.baseline().cloned() else { return Ok(None) };
    spec.model = baseline.model.or(rig.given.loaded.clone());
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
