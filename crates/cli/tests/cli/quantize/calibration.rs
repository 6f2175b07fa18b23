//! Calibration text as people have it.

use std::fs;

use serde_json::{Value, json};

use super::{text, warnings};
use crate::support::{Run, Scratch, bloomery, fixture, read_json};

fn calibrate(name: &str, contents: impl AsRef<[u8]>) -> Run {
    let out = Scratch::new();
    fs::write(out.path(name), contents).unwrap();
    let run = bloomery!(
        "convert",
        fixture("llama"),
        out,
        "--quantize=FP8",
        "--calibration",
        out.path(name),
        "--samples=3",
        "--window=50",
        "--no-verify",
        "--json"
    );
    assert_eq!(out.entries().contains(&"model".into()), run.status == Some(0));
    run
}

fn tokens(name: &str, contents: impl AsRef<[u8]>) -> Value {
    calibrate(name, contents).exits(0).json()["calibration"]["sha256"].clone()
}

#[test]
fn text_and_messages_give_the_windows_of_transformers_however_they_were_saved() {
    let expected = read_json(&fixture("eval/expected.json"));
    for (name, key) in [("text.txt", "text_sha256"), ("records.jsonl", "records_sha256")] {
        let clean = fs::read_to_string(fixture("eval").join(name)).unwrap();
        assert_eq!(tokens(name, &clean), expected[key]);
        assert_eq!(
            tokens("saved on Windows", format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
            expected[key]
        );
    }
    let records = fs::read_to_string(fixture("eval/records.jsonl")).unwrap();
    let list: Value =
        records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    assert_eq!(tokens("list.json", format!("{list:#}")), expected["records_sha256"]);
}

#[test]
fn a_short_text_is_used_with_a_warning() {
    let record = calibrate("a.txt", "Only a few words.").exits(0).json();
    assert!(warnings(&record).contains("only enough text for 1 of the 3 windows"));
}

#[test]
fn text_that_cannot_serve_is_refused_by_cause() {
    calibrate("a.txt", "").refuses(&["a.txt", "too little text"]);
    calibrate("a.txt", b"\xff\xfeh\0i\0").refuses(&["a.txt", "UTF-8"]);
    let good = json!({"text": "fine"});
    calibrate("a.jsonl", format!("{good}\n\n{{\"prompt\": \"x\"}}\n"))
        .refuses(&["a.jsonl", "line 3", "`text`"]);
    calibrate("a.jsonl", format!("{good}\n{{\"text\": \"cut")).refuses(&["a.jsonl", "line 2"]);
    calibrate("a.json", "[".repeat(200_000)).refuses(&["a.json", "recursion limit"]);
}

#[test]
fn what_needs_calibration_says_so() {
    let convert = |model, option| {
        bloomery!("convert", fixture(model), Scratch::new(), "--quantize=FP8_DYNAMIC", option)
    };
    convert("llama", "--method=gptq").refuses(&["`--method gptq` needs", "--calibration"]);
    bloomery!("convert", fixture("llama"), Scratch::new(), "--quantize=NVFP4")
        .refuses(&["static activation scales", "NVFP4A16"]);
    bloomery!(
        "convert",
        fixture("mistral"),
        Scratch::new(),
        "--quantize=FP8",
        "--calibration",
        text()
    )
    .refuses(&["no tokenizer"]);
    let unused = format!("--calibration={}", text().display());
    assert!(convert("llama", &unused).exits(0).stderr.contains("`--calibration` is not used"));
}
