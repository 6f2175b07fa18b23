//! Other engines' dumps as a side of `diff`. fixtures/dumps/README.md says where each came from.

mod batches;
mod by_value;
mod capture;
mod damaged;
mod llama_cpp;
mod names;
mod real_llama_cpp;
mod serving;
mod tokens;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::{Run, Scratch, Tensors, bloomery, fixture, read_json};

const DOWN: &str = "model.layers.1.mlp.down_proj";

/// `diff!(reference, engine, …)` runs `bloomery diff --json`.
macro_rules! diff {
    ($($argument:expr),* $(,)?) => { $crate::support::bloomery!("diff", "--json", $($argument),*) };
}
use diff;

fn dump(name: &str) -> PathBuf {
    fixture("dumps").join(name)
}

fn llama() -> PathBuf {
    fixture("llama")
}

/// The prompt of the dumps, and its ids. Those of every stage hold only the first four.
fn prompt() -> (String, Vec<u64>) {
    let text = read_json(&fixture("llama.expect/text.json"));
    (text["prompt"].as_str().unwrap().into(), serde_json::from_value(text["ids"].clone()).unwrap())
}

/// The fixture, with one module's weight halved.
fn halved(module: &str) -> Scratch {
    let halve =
        |t: &mut Tensors| t.get_mut(&format!("{module}.weight")).unwrap().edit(|_, x| x / 2.0);
    Scratch::copy_of("llama").with_weights(halve)
}

#[track_caller]
fn agrees(run: Run) -> Value {
    run.exits(0).json()
}

/// The stage and the confirmed cause of the only finding.
#[track_caller]
fn diagnosis(run: Run) -> [String; 2] {
    let report = run.exits(1).json();
    let [finding] = &report["findings"].as_array().unwrap()[..] else {
        panic!("{:#}", report["findings"])
    };
    let cause = finding["cause"]["id"].as_str().filter(|_| finding["cause"]["confirmed"] == true);
    [finding["stage"].as_str().unwrap(), cause.unwrap_or("none")].map(String::from)
}

/// The stages that were compared and passed.
fn passed(report: &Value) -> Vec<&str> {
    let stages = report["stages"].as_array().unwrap().iter();
    stages
        .filter(|stage| stage["status"] == "ok")
        .filter_map(|stage| stage["name"].as_str())
        .collect()
}

#[track_caller]
fn mentions(report: &Value, field: &str, words: &str) {
    assert!(report[field].to_string().contains(words), "`{words}` is not in {}", report[field]);
}

/// Copies the files of `from` into the new folder `to`.
fn copy_folder(from: &Path, to: PathBuf) -> PathBuf {
    fs::create_dir(&to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
    to
}

/// One dump of each importer, how many stages it records, and where a wrong `DOWN` first shows.
const DUMPS: [(&str, usize, &str); 8] = [
    ("llama-cpp/llamacpp-llama.bin", 1, "lm_head"),
    ("edgellm.safetensors", 5, "lm_head"),
    ("polygraphy.json", 27, DOWN),
    ("trtexec", 8, "model.layers.1"),
    ("numpy.npz", 8, DOWN),
    ("debugger", 17, DOWN),
    ("vllm.safetensors", 2, "model.layers.1"),
    ("sglang", 31, DOWN),
];

#[test]
fn each_healthy_dump_agrees_on_either_side() {
    for (name, stages, _) in DUMPS {
        let report = agrees(diff!(llama(), dump(name)));
        assert_eq!(passed(&report).len(), stages, "{name}: {:?}", passed(&report));
        agrees(diff!(dump(name), llama()));
    }
}

#[test]
fn each_dump_shows_a_wrong_projection() {
    let model = halved(DOWN);
    for (name, _, stage) in DUMPS {
        let layers = if name.starts_with("vllm") { "--layers=0,2" } else { "--threads=1" };
        assert_eq!(diff!(model, dump(name), layers).findings(), [stage], "{name}");
    }
}

#[test]
fn dumps_are_compared_with_each_other_with_or_without_the_model() {
    for name in ["polygraphy.json", "trtexec", "debugger", "sglang"] {
        let report = agrees(diff!(dump("numpy.npz"), dump(name)));
        assert!(passed(&report).contains(&"model.layers.0"), "{name}");
        assert_eq!(report["logits"]["top1"], 1.0, "{name}");
        agrees(diff!(dump(name), dump("numpy.npz"), "--model", llama()));
    }
}

#[test]
fn a_dump_is_recognised_by_its_content() {
    let scratch = Scratch::new();
    let files = [
        "llama-cpp/f16.session",
        "llama-cpp/slot.bin",
        "edgellm.safetensors",
        "polygraphy.json",
        "numpy.npz",
        "vllm.safetensors",
        "sglang/TP0_PP0_Rank0_pid1/Pass00001.pt",
    ];
    for name in files {
        fs::copy(dump(name), scratch.path("download")).unwrap();
        bloomery!("diff", llama(), scratch.path("download")).exits(0);
    }
}

#[test]
fn the_folder_that_a_producer_was_given_stands_for_its_file() {
    for (name, written_as) in [
        ("edgellm.safetensors", "edgellm_dump.safetensors"),
        ("polygraphy.json", "0000000000.json"),
    ] {
        let scratch = Scratch::new();
        fs::copy(dump(name), scratch.path(written_as)).unwrap();
        agrees(diff!(llama(), scratch.path("")));
        fs::copy(dump(name), scratch.path("edgellm_dump_1.safetensors")).unwrap();
        diff!(llama(), scratch.path("")).refuses(&["2 runs"]);
    }
}
