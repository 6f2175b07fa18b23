//! Every checkpoint `NAME` against the `NAME.expect` that its producer gave, in fixtures/ and in
//! the folder that `BLOOMERY_CORPUS` names.

use std::fs;
use std::path::{Path, PathBuf};

use approx::assert_abs_diff_eq;
use bloomery_checkpoint::Model;

use crate::support::{Scratch, fixture, folder_from, read_json, read_tensors};

/// The bar for f32 logits: relative L2, for the worst token as well as for all.
pub const LOGITS: f64 = 1e-4;

/// Each checkpoint in `folder` with its expectations.
pub fn cases(folder: &Path) -> Vec<(PathBuf, PathBuf)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let expectations =
        paths.filter(|path| path.extension().is_some_and(|ending| ending == "expect"));
    let mut cases: Vec<_> =
        expectations.map(|expect| (expect.with_extension(""), expect)).collect();
    cases.sort();
    assert!(!cases.is_empty(), "no NAME.expect in {folder:?}");
    cases
}

/// The weights decode exactly, and fall in the expected config groups.
#[track_caller]
pub fn check_weights(checkpoint: &Path, expect: &Path) {
    let model = Model::open(checkpoint).unwrap_or_else(|error| panic!("{checkpoint:?}: {error}"));
    let weights = expect.join("weights.safetensors");
    for (name, expected) in weights.exists().then(|| read_tensors(&weights)).into_iter().flatten() {
        let found = match name.rsplit_once('.').unwrap() {
            (role, "bias") => model.bias(role).unwrap().unwrap(),
            (role, _) => model.weight(role).unwrap(),
        };
        assert!(found.to_f32() == expected.floats(), "{checkpoint:?}: {name} decodes wrongly");
    }
}

fn check_groups(checkpoint: &Path, expect: &Path) {
    let path = expect.join("groups.json");
    if path.exists() {
        let model = Model::open(checkpoint).unwrap();
        let groups = model
            .modules()
            .iter()
            .filter_map(|module| Some((module.stored_as.clone(), module.group.clone()?.into())));
        assert_eq!(serde_json::Value::Object(groups.collect()), read_json(&path), "{checkpoint:?}");
    }
}

/// `diff` agrees with each expected trace, and the logits of a whole run are within the bar.
#[track_caller]
pub fn check_runs(checkpoint: &Path, expect: &Path, options: &[&str]) {
    for trace in ["trace.safetensors", "vision-trace.safetensors"].map(|name| expect.join(name)) {
        if !trace.exists() {
            continue;
        }
        let mut command =
            crate::support::command(&["diff".as_ref(), trace.as_ref(), checkpoint.as_ref()]);
        let report = crate::support::run(command.args(options).arg("--json")).exits(0).json();
        assert_eq!(report["coverage"], 1.0, "{checkpoint:?}");
        let head = report["stages"].as_array().unwrap().last().unwrap();
        assert_eq!(head["name"], "lm_head");
        // The drift is an RMS over tokens, so this bounds each one.
        let worst_token =
            head["drift"].as_f64().unwrap() * report["tokens"].as_f64().unwrap().sqrt();
        assert!(
            worst_token <= LOGITS,
            "{checkpoint:?} {options:?}: the logits are off by {worst_token}"
        );
    }
}

/// Each token's error in the logits, measured here on the trace that `run` writes, and not by `diff`.
pub fn logit_errors(checkpoint: &Path, trace: &Path, options: &[&str]) -> Vec<f64> {
    let (scratch, expected) = (Scratch::new(), read_tensors(trace));
    let prefill = crate::support::read_metadata(trace)
        .get("prefill")
        .map_or(usize::MAX, |n| n.parse().unwrap());
    let ids = crate::support::ids_argument(expected["input_ids"].ids().into_iter().take(prefill));
    let mut command = crate::support::command(&["run".as_ref(), checkpoint.as_ref(), ids.as_ref()]);
    crate::support::run(command.args(options).args(["-n0", "--trace"]).arg(scratch.path("trace")))
        .exits(0);
    let (found, width) =
        (read_tensors(&scratch.path("trace"))["lm_head"].floats(), expected["lm_head"].shape[1]);
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
    };
    let error = |(found, expected): (&[f32], &[f32])| {
        norm(&mut found.iter().zip(expected).map(|(a, b)| a - b))
            / norm(&mut expected.iter().copied())
    };
    found.chunks(width).zip(expected["lm_head"].floats().chunks(width)).map(error).collect()
}

fn check_folder(folder: &Path) {
    let check = |checkpoint: &Path, expect: &Path| {
        check_weights(checkpoint, expect);
        check_groups(checkpoint, expect);
        for error in logit_errors(checkpoint, &expect.join("trace.safetensors"), &[]) {
            assert_abs_diff_eq!(error, 0.0, epsilon = LOGITS);
        }
        check_runs(checkpoint, expect, &["--device=reference"]);
        check_runs(checkpoint, expect, &["--device=cpu"]);
        check_runs(checkpoint, expect, &["--set=fuse.epilogues=2"]);
        check_runs(
            checkpoint,
            expect,
            &["--set=fuse.epilogues=1", "--set=fuse.qkv=off", "--set=fuse.gate_up=off"],
        );

        // Its default conversion, and its dense form, must meet the same expectations.
        for format in [&[][..], &["--to=dense", "--allow-lossy"]] {
            let scratch = Scratch::new();
            let mut command = crate::support::command(&[
                "convert".as_ref(),
                checkpoint.as_ref(),
                scratch.as_ref(),
            ]);
            crate::support::run(command.args(format)).exits(0);
            check_weights(&scratch.file(""), expect);
            check_runs(&scratch.file(""), expect, &[]);
        }
    };
    check_each(folder, check);
}

/// Checks every case in `folder`, and then names all that failed.
pub fn check_each(folder: &Path, check: impl Fn(&Path, &Path) + std::panic::RefUnwindSafe) {
    let mut failed = cases(folder);
    failed.retain(|(checkpoint, expect)| {
        std::panic::catch_unwind(|| check(checkpoint, expect)).is_err()
    });
    assert!(
        failed.is_empty(),
        "{:?}",
        failed.iter().map(|case| case.0.file_name().unwrap()).collect::<Vec<_>>()
    );
}

#[test]
fn every_fixture_meets_its_expectations() {
    check_folder(&fixture(""));
}

#[test]
#[ignore = "needs BLOOMERY_CORPUS"]
fn every_corpus_checkpoint_meets_its_expectations() {
    check_folder(&folder_from("BLOOMERY_CORPUS"));
}
