//! What earlier releases stored still opens, and what programs rely on is still there. A snapshot
//! here may gain lines, and must never lose one.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::support::{Run, Scratch, bloomery, fixture, trace_of};

const VERBS: [&str; 10] = [
    "convert",
    "diff",
    "run",
    "eval",
    "inspect",
    "bisect",
    "check",
    "bench",
    "completions",
    "capture",
];

#[test]
fn what_version_1_stored_opens_whole() {
    let stored = |name| fixture("stored/v1").join(name);
    for (engine, files) in [("engine", 5), ("engine.gguf", 1)] {
        let found = bloomery!("inspect", stored(engine), "--json").json();
        assert_eq!(found["unchanged_files"], files);
        for reference in [trace_of("llama"), stored("int4.trace.safetensors")] {
            assert_eq!(
                bloomery!("diff", reference, stored(engine), "--json").exits(0).json()["coverage"],
                1.0
            );
        }
    }
    let trace =
        &bloomery!("inspect", stored("int4.trace.safetensors"), "--json").exits(0).json()["trace"];
    assert_eq!((&trace["tokens"], &trace["unknown_tensors"]), (&json!(4), &json!([])));
    bloomery!("check", stored("int4.case.toml")).exits(0);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let engine = Scratch::copy_of("stored/v1/engine")
        .with_json("bloomery.json", |record| record["format"] = json!(2));
    let words = ["bloomery.json has record format 2, newer than 1", "upgrade"];
    bloomery!("inspect", engine).refuses(&words);
    bloomery!("run", engine, "--ids=1").refuses(&words);

    let newer = |name: &str, old: &str| {
        let mut bytes = fs::read(fixture("stored/v1").join(name)).unwrap();
        let at = bytes.windows(old.len()).position(|found| found == old.as_bytes()).unwrap();
        bytes[at + old.len() - 1] = b'2';
        fs::write(engine.path(name), bytes).unwrap();
        engine.path(name)
    };
    bloomery!("inspect", newer("int4.trace.safetensors", "\"format\":\"1"))
        .refuses(&["trace format 2, newer than 1"]);
    let checked = bloomery!("check", newer("int4.case.toml", "format = 1")).exits(2);
    assert!(checked.stdout.contains("case format 2, newer than 1"));
}

#[test]
fn each_verb_keeps_its_flags_and_has_examples() {
    let mut all = String::new();
    for verb in VERBS {
        let help = bloomery!(verb, "--help").exits(0).stdout;
        assert!(help.split_once("Examples:").unwrap().1.contains(&format!("bloomery {verb} ")));
        let is_argument =
            |line: &&str| ["Usage:", "  -", "      --"].iter().any(|start| line.starts_with(start));
        for line in help.lines().filter(is_argument) {
            all += &format!("{verb}: {}\n", line.trim().split("  ").next().unwrap());
        }
    }
    insta::assert_snapshot!(all);
}

/// The path of each field. Below those whose keys are the user's, there are none.
fn fields(value: &Value, path: &str, all: &mut BTreeSet<String>) {
    all.insert(path.into());
    match value {
        Value::Array(items) => {
            items.iter().for_each(|item| fields(item, &format!("{path}[]"), all))
        }
        _ if [".files", ".quantization_config"].iter().any(|end| path.ends_with(end)) => {}
        Value::Object(object) => {
            object.iter().for_each(|(key, inner)| fields(inner, &format!("{path}.{key}"), all))
        }
        _ => {}
    }
}

#[test]
fn each_verb_keeps_its_json_fields() {
    let (scratch, llama, text) = (Scratch::new(), fixture("llama"), fixture("eval/text.txt"));
    let (clamped, search) =
        (fixture("awq-llama-clamped"), crate::bisect::engine::Bench::opening_case());
    let runs: [(&str, Run); 12] = [
        (
            "convert",
            bloomery!(
                "convert",
                llama,
                scratch,
                "--quantize=W4A16",
                "--group-size=32",
                "--method=gptq",
                "--calibration",
                text,
                "--json"
            ),
        ),
        ("convert --dry-run", bloomery!("convert", llama, scratch, "--dry-run", "--json")),
        ("diff", bloomery!("diff", trace_of("llama"), clamped, "--json")),
        ("run", bloomery!("run", llama, "--ids=1", "-n2", "--json")),
        (
            "eval",
            bloomery!(
                "eval",
                llama,
                scratch,
                "--text",
                text,
                "--samples=1",
                "--sensitivity",
                "--json"
            ),
        ),
        ("inspect", bloomery!("inspect", clamped, "--json")),
        ("inspect", bloomery!("inspect", trace_of("llama"), "--json")),
        ("bisect", search.bisect()),
        ("check", bloomery!("check", fixture("cases/llama.case.toml"), "--json")),
        ("bench", bloomery!("bench", llama, "-p2", "-n2", "--json")),
        ("trouble", bloomery!("run", "absent", "--json")),
        (
            "trouble",
            bloomery!(
                "run",
                Scratch::copy_of("llama").with_config(|c| c["num_hidden_layers"] = json!(1)),
                "--json"
            ),
        ),
    ];
    let mut all = BTreeSet::new();
    for (verb, run) in &runs {
        assert_eq!(run.status == Some(2), *verb == "trouble", "{verb}: {}", run.stderr);
        fields(&run.json(), &format!("{verb} "), &mut all);
    }
    all.retain(|path| !path.ends_with([' ', ']']));
    insta::assert_snapshot!(Vec::from_iter(all).join("\n"));
}
