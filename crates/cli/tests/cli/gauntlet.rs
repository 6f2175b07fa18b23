//! Faults that an independent engine planted. `tools/gauntlet fixtures` wrote the cases and their truth.

use std::ffi::{OsStr, OsString};

use serde_json::{Value, json};

use crate::support::{Run, command, fixture, read_json, run};

const UNKNOWN: &str = "unknown";

const CORE: &str = "gauntlet";
const SERVING: &str = "gauntlet-serving";
const FAMILIES: &str = "gauntlet-families";

fn manifest() -> Value {
    read_json(&fixture(CORE).join("manifest.json"))
}

/// The cases of all suites.
fn cases() -> Vec<Value> {
    let of_suite =
        |suite| list(&read_json(&fixture(suite).join("manifest.json"))["cases"]).to_vec();
    [CORE, SERVING, FAMILIES].into_iter().flat_map(of_suite).collect()
}

fn serving_case(kind: &str) -> Value {
    cases().into_iter().find(|case| case["suite"] == "serving" && case["kind"] == kind).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn diff(case: &Value) -> Run {
    diff_with(case, &[])
}

/// Paths are the only arguments with a `/`.
fn diff_with(case: &Value, flags: &[&str]) -> Run {
    let folder = fixture(match case["suite"].as_str() {
        Some("serving") => SERVING,
        Some("families") => FAMILIES,
        _ => CORE,
    });
    let words = list(&case["arguments"]).iter().map(|word| word.as_str().unwrap());
    let words = ["diff", "--json"].into_iter().chain(words).chain(flags.iter().copied());
    let arguments: Vec<OsString> = words
        .map(|word| if word.contains('/') { folder.join(word).into() } else { word.into() })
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
    let cases: Vec<_> = cases().into_iter().filter(chosen).collect();
    assert!(!cases.is_empty());
    let mut broken = Vec::new();
    for case in &cases {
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
    // A serving fixture shows the inside of one layer only, so a fault in both may look like two.
    let may_be_two =
        case["suite"] == "serving" && case["layers"] == "all" && case["one_finding"] != true;
    let finding = match findings {
        [finding] => finding,
        [finding, second] if may_be_two && second["cause"]["confirmed"] != true => finding,
        _ => return false,
    };
    let (stage, moved) = (finding["stage"].as_str().unwrap(), case["moved"].as_object().unwrap());
    // A fault in the ids or the stop tokens moves no stage, and is placed before them all.
    let in_the_model = stage.starts_with("model.") || stage == "lm_head";
    if moved.is_empty() { !in_the_model } else { moved.contains_key(stage) }
}

/// Where two edits give the same recorded tensors, either may come first, and neither is confirmed. No
/// replay can reproduce random weights or another sequence's cache, so those are only suspected.
fn names(finding: &Value, case: &Value) -> bool {
    let (cause, id) = (&finding["cause"], &case["cause"]);
    let is_lost =
        id == "unloaded-weight" || case["detail"].as_str().unwrap().contains("another sequence");
    // A trace shows a rank only if it has three tokens for each direction, and these have 13.
    let is_unnameable =
        id == "low-rank-update" && case["suite"] == "serving" && case["sides"] == "model-trace";
    match list(&cause["alternatives"]) {
        _ if is_unnameable && cause.is_null() => true,
        [] => cause["id"] == *id && (cause["confirmed"] == true || is_lost),
        others => cause["confirmed"] == false && (cause["id"] == *id || others.contains(id)),
    }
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

/// The fixture's f16 sums are too short to pass the plain limits, and so are not named.
#[test]
fn the_report_names_how_the_engine_computes() {
    let has_name = |case: &Value| {
        case["faulty"] == false && case["healthy"].is_string() && case["kind"] != "f16-accumulation"
    };
    for case in cases().into_iter().filter(has_name) {
        let report = diff(&case).json();
        assert!(
            list(&report["healthy"]).iter().any(|healthy| healthy["id"] == case["healthy"]),
            "{}: {}",
            case["kind"],
            report["healthy"]
        );
    }
}

#[test]
fn strict_makes_a_loss_of_precision_a_finding_unless_it_is_assumed() {
    for (kind, assumed) in [
        ("tf32-products", "products=tf32"),
        ("fp8-cache", "cache=e5m2"),
        ("int8-activations", "activations=int8"),
    ] {
        let case = serving_case(kind);
        let report = diff_with(&case, &["--strict"]).exits(1).json();
        let [finding] = list(&report["findings"]) else { panic!("{report}") };
        assert_eq!(finding["cause"]["id"], "reduced-precision");
        diff_with(&case, &["--strict", "--assume", assumed]).exits(0);
    }
    diff_with(&serving_case("log-probabilities"), &["--strict"]).exits(0);
}

#[test]
fn quantized_weights_that_are_not_at_hand_fail_unless_assumed_as_coarse_as_they_are() {
    let mut case = serving_case("assumed-int4");
    case["arguments"].as_array_mut().unwrap().truncate(2);
    diff(&case).exits(1);
    diff_with(&case, &["--assume=weights=int8"]).exits(1);
    diff_with(&case, &["--assume=weights=INT4"]).exits(0);
    diff_with(&case, &["--assume=weights=tiny"]).refuses(&["weights=int2", "cache=fp8"]);
}

#[test]
fn the_verdict_is_printed_before_the_report() {
    let run = diff(&serving_case("rope-theta")).exits(1);
    let first = run.json()["findings"][0]["stage"].as_str().unwrap().to_owned();
    assert!(run.stderr.contains(&format!("DIVERGE at {first}")), "{}", run.stderr);
}

#[test]
fn each_known_fault_is_one_finding_at_its_first_stage_with_its_cause() {
    check(
        |case| case["faulty"] == true && case["cause"] != UNKNOWN,
        |case, findings| {
            is_one_finding_in_the_right_place(case, findings) && names(&findings[0], case)
        },
    );
}

#[test]
fn a_fault_of_no_known_kind_is_placed_and_gets_no_confirmed_cause() {
    check(
        |case| case["cause"] == UNKNOWN,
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
