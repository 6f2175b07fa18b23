//! Faults that an independent engine planted. `tools/gauntlet fixtures` wrote the cases and their truth.

use std::ffi::{OsStr, OsString};

use serde_json::{Value, json};

use crate::support::{Run, command, fixture, read_json, run};

const UNKNOWN: &str = "unknown";

fn manifest() -> Value {
    read_json(&fixture("gauntlet/manifest.json"))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Paths are the only arguments with a `/`.
fn diff(case: &Value) -> Run {
    let words = list(&case["arguments"]).iter().map(|word| word.as_str().unwrap());
    let arguments: Vec<OsString> =
        ["diff", "--json"]
            .into_iter()
            .chain(words)
            .map(|word| {
                if word.contains('/') { fixture("gauntlet").join(word).into() } else { word.into() }
            })
            .collect();
    run(&mut command(&arguments.iter().map(OsString::as_os_str).collect::<Vec<&OsStr>>()))
}

/// The findings of a case, after checking that its verdict and exit status go with them.
fn findings(case: &Value) -> Vec<Value> {
    let run = diff(case);
    run.findings();
    list(&run.json()["findings"]).to_vec()
}

/// Holds the findings of each chosen case to a claim, and lists all the cases that break it.
#[track_caller]
fn check(chosen: impl Fn(&Value) -> bool, holds: impl Fn(&Value, &[Value]) -> bool) {
    let manifest = manifest();
    let cases: Vec<_> = list(&manifest["cases"]).iter().filter(|case| chosen(case)).collect();
    assert!(!cases.is_empty());
    let mut broken = Vec::new();
    for case in cases {
        let found = findings(case);
        if !holds(case, &found) {
            let said: Vec<_> =
                found.iter().map(|f| format!("{} {}", f["stage"], f["cause"])).collect();
            let planted = format!("{} {}, moved {}", case["kind"], case["detail"], case["moved"]);
            broken.push(format!("seed {}: {planted}: found {said:?}", case["seed"]));
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

fn is_one_finding_in_the_right_place(case: &Value, findings: &[Value]) -> bool {
    let [finding] = findings else { return false };
    let (stage, moved) = (finding["stage"].as_str().unwrap(), case["moved"].as_object().unwrap());
    // A fault in the ids or the stop tokens moves no stage, and is placed before them all.
    let in_the_model = stage.starts_with("model.") || stage == "lm_head";
    if moved.is_empty() { !in_the_model } else { moved.contains_key(stage) }
}

/// Where two edits give the same recorded tensors, either may come first. No replay can reproduce
/// random weights, so they are only suspected.
fn confirms(finding: &Value, id: &Value) -> bool {
    let cause = &finding["cause"];
    (cause["confirmed"] == true || id == "unloaded-weight")
        && (cause["id"] == *id || list(&cause["alternatives"]).contains(id))
}

#[test]
fn healthy_engines_and_checkpoints_agree() {
    check(|case| case["faulty"] == false, |_, findings| findings.is_empty());
}

#[test]
fn the_report_names_each_healthy_difference() {
    let manifest = manifest();
    for (kind, ids) in [
        ("widened", &["precision"][..]),
        ("gguf-order", &["gguf-row-order"]),
        ("folded-int4", &["folded-scales", "quantization"]),
        ("near-ties", &["near-tied-router"]),
    ] {
        let case = list(&manifest["cases"]).iter().find(|case| case["kind"] == kind).unwrap();
        let report = diff(case).json();
        let named: Vec<_> = list(&report["healthy"]).iter().map(|h| h["id"].clone()).collect();
        assert!(ids.iter().all(|&id| named.contains(&id.into())), "{kind}: {named:?}");
    }
}

#[test]
fn each_known_fault_is_one_finding_at_its_first_stage_with_its_cause() {
    check(
        |case| case["faulty"] == true && case["kind"] != UNKNOWN,
        |case, findings| {
            is_one_finding_in_the_right_place(case, findings)
                && confirms(&findings[0], &case["kind"])
        },
    );
}

#[test]
fn a_fault_of_no_known_kind_is_placed_and_gets_no_confirmed_cause() {
    check(
        |case| case["kind"] == UNKNOWN,
        |case, findings| {
            is_one_finding_in_the_right_place(case, findings)
                && findings[0]["cause"]["confirmed"] != true
        },
    );
}

#[test]
fn four_defects_behind_one_symptom_are_four_findings() {
    let case = &manifest()["four_defects"];
    let found = findings(case);
    let named = found.iter().map(|f| json!({"stage": f["stage"], "cause": f["cause"]["id"]}));
    assert_eq!(named.collect::<Vec<_>>(), list(&case["findings"]));
    // The miscompiles have no cause to name, so their evidence is the lead.
    for (at, clue) in [(1, "right values, in the wrong columns"), (2, "only in columns 8 to 15")] {
        assert!(found[at]["evidence"].as_str().unwrap().contains(clue), "{}", found[at]);
    }
    let report = diff(case).json();
    assert!(list(&report["healthy"]).iter().all(|healthy| healthy["id"] != "quantization"));
}
