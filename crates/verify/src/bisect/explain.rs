//! Says what each change of a fix removes, and which faults are miscompiled fusions.

use super::arms::Arms;
use super::harness::{Explanation, Kind, Outcome, Result, Symptom};
use super::report::Change;
use super::search::{changed, with};

pub fn changes(arms: &mut Arms, fix: &[usize], watched: &[usize]) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for index in changed(fix) {
        let decision = &arms.rig.decisions[index];
        let (name, value) = (&decision.name, &decision.values[fix[index]]);
        let (mut findings, mut nearest, mut hidden_by) = (Vec::new(), None, None);
        // The nearest value that gave a verdict shows what this change alone removes.
        for before in (0..fix[index]).rev() {
            if let Some(shown) = Shown::by(arms, &with(fix, index, before), watched)? {
                (findings, hidden_by) = (shown.findings, shown.hidden_by);
                nearest = Some(decision.values[before].label.clone());
                break;
            }
        }
        let setting = format!("{name}={}", value.label);
        let detail = match hidden_by {
            Some(taps) => {
                Some(format!("it vanishes when observed, with {taps}; {setting} removes it"))
            }
            None => (decision.kind == Some(Kind::Fusion)).then(|| format!("{setting} removes it")),
        };
        if let Some(detail) = detail {
            blame_fusion(&mut findings, true, &detail, &format!("build with {setting}"));
        }
        changes.push(Change {
            decision: name.clone(),
            from: decision.values[0].label.clone(),
            to: value.label.clone(),
            arguments: value.arguments.clone(),
            env: value.variable.clone().into_iter().collect(),
            nearest,
            findings,
        });
    }
    Ok(changes)
}

/// Where nothing is a fix: what diverges even in the safest arm, or else in the start.
pub fn remaining(arms: &mut Arms, safest: &[usize], watched: &[usize]) -> Result<Vec<Symptom>> {
    for arm in [safest, &arms.rig.start()] {
        let Some(Shown { mut findings, hidden_by }) = Shown::by(arms, arm, watched)? else {
            continue;
        };
        if let Some(taps) = hidden_by {
            let detail = format!("it vanishes when observed, with {taps}; no decision removes it");
            let fix = "add the switch of the fusion that those taps undo as a decision";
            blame_fusion(&mut findings, false, &detail, fix);
        }
        return Ok(findings);
    }
    Ok(Vec::new())
}

/// An arm's divergence.
struct Shown {
    findings: Vec<Symptom>,
    /// The taps with which the same arm agrees, although they show all the same stages and more.
    hidden_by: Option<String>,
}

impl Shown {
    fn by(arms: &mut Arms, arm: &[usize], watched: &[usize]) -> Result<Option<Self>> {
        for &set in watched {
            let poor = arms.tapped(arm, set);
            let Outcome::Diverges(view, findings) = arms.repeat(&poor, 1)? else { continue };
            for richer in arms.tap_sets().skip(set + 1) {
                let rich = arms.tapped(arm, richer);
                let hides = arms.repeat(&rich, 1)?.unless(|rich| rich.lack_beside(&view)).agrees();
                // A fault that comes and goes by itself would look the same in one run of each.
                if hides && arms.repeat(&rich, 2)?.agrees() && !arms.repeat(&poor, 2)?.is_flaky() {
                    let hidden_by = Some(arms.describe(&arms.tapped(&arms.rig.start(), richer)));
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
