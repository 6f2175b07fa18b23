//! Says what each change of a fix removes, and which faults are miscompiled fusions.

use super::harness::{Explanation, Kind, Outcome, Result, Symptom};
use super::report::Change;
use super::search::{changed, with};
use super::trials::Trials;

const HIDDEN: &str = "the fault disappears when more tensors are dumped";

pub fn changes(
    trials: &mut Trials,
    fix: &[usize],
    failing_levels: &[usize],
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for index in changed(fix) {
        let setting = &trials.runner.settings[index];
        let (name, value) = (&setting.name, &setting.values[fix[index]]);
        let (mut findings, mut nearest, mut hidden_by) = (Vec::new(), None, None);
        // The nearest value that gave a verdict shows what this change alone removes.
        for before in (0..fix[index]).rev() {
            if let Some(divergence) =
                Divergence::of(trials, &with(fix, index, before), failing_levels)?
            {
                (findings, hidden_by) = (divergence.findings, divergence.hidden_by);
                nearest = Some(setting.values[before].label.clone());
                break;
            }
        }
        let assignment = format!("{name}={}", value.label);
        let detail = match hidden_by {
            Some(level) => Some(format!("{HIDDEN}, with {level}; {assignment} removes it")),
            None => {
                (setting.kind == Some(Kind::Fusion)).then(|| format!("{assignment} removes it"))
            }
        };
        if let Some(detail) = detail {
            blame_fusion(&mut findings, true, &detail, &format!("build with {assignment}"));
        }
        changes.push(Change {
            decision: name.clone(),
            from: setting.values[0].label.clone(),
            to: value.label.clone(),
            arguments: value.arguments.clone(),
            env: value.variable.clone().into_iter().collect(),
            nearest,
            findings,
        });
    }
    Ok(changes)
}

/// When there is no fix: the findings with the safest values, or else with the original ones.
pub fn remaining(
    trials: &mut Trials,
    safest: &[usize],
    failing_levels: &[usize],
) -> Result<Vec<Symptom>> {
    for combination in [safest, &trials.runner.start()] {
        let Some(Divergence { mut findings, hidden_by }) =
            Divergence::of(trials, combination, failing_levels)?
        else {
            continue;
        };
        if let Some(level) = hidden_by {
            let detail = format!("{HIDDEN}, with {level}; no setting removes it");
            let fix = "find the fusion that dumping those tensors turns off, and add its switch as a `[[decision]]`";
            blame_fusion(&mut findings, false, &detail, fix);
        }
        return Ok(findings);
    }
    Ok(Vec::new())
}

/// How one combination diverges.
struct Divergence {
    findings: Vec<Symptom>,
    /// A dump level at which the same combination agrees, although it dumps the same stages and
    /// more.
    hidden_by: Option<String>,
}

impl Divergence {
    fn of(
        trials: &mut Trials,
        combination: &[usize],
        failing_levels: &[usize],
    ) -> Result<Option<Self>> {
        for &level in failing_levels {
            let fewer = trials.at_dump_level(combination, level);
            let Outcome::Diverges(compared, findings) = trials.repeat(&fewer, 1)? else { continue };
            for higher in trials.dump_levels().skip(level + 1) {
                let more = trials.at_dump_level(combination, higher);
                let hides =
                    trials.repeat(&more, 1)?.unless(|more| more.missing_from(&compared)).agrees();
                // An intermittent fault would look the same in one run of each, so both are
                // repeated.
                if hides
                    && trials.repeat(&more, 2)?.agrees()
                    && !trials.repeat(&fewer, 2)?.is_flaky()
                {
                    let hidden_by = Some(
                        trials.describe(&trials.at_dump_level(&trials.runner.start(), higher)),
                    );
                    return Ok(Some(Self { findings, hidden_by }));
                }
            }
            return Ok(Some(Self { findings, hidden_by: None }));
        }
        Ok(None)
    }
}

/// A cause that `diff` confirmed says what the wrong kernel computes, so it stays as an alternative.
fn blame_fusion(findings: &mut [Symptom], confirmed: bool, detail: &str, fix: &str) {
    for finding in findings {
        let fitted = finding.cause.take().filter(|cause| cause.confirmed);
        let like =
            fitted.as_ref().map(|cause| format!(". It acts like `{}`: {}", cause.id, cause.detail));
        finding.cause = Some(Explanation {
            id: "fusion".into(),
            confirmed,
            detail: detail.to_owned() + &like.unwrap_or_default(),
            fix: fix.into(),
            alternatives: fitted.into_iter().map(|cause| cause.id).collect(),
        });
    }
}
