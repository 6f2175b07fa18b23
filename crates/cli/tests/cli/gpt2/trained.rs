//! The published openai-community/gpt2, in the folder that `BLOOMERY_GPT2` names. What transformers
//! gives for it is in fixtures/real/gpt2.json, and in the traces that `BLOOMERY_GPT2_TRACES` names.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::expectations::LOGITS;
use crate::support::{Scratch, bloomery, fixture, folder_from, read_json, read_tensors};

fn expected() -> Value {
    read_json(&fixture("real/gpt2.json"))
}

fn prompt() -> String {
    format!("--prompt={}", expected()["prompt"].as_str().unwrap())
}

fn record(model: &Path, scratch: &Scratch, flag: &str) -> PathBuf {
    let path = scratch.path("trace");
    bloomery!("run", model, prompt(), "-n0", "--trace", path, flag).exits(0);
    path
}

#[test]
#[ignore = "needs BLOOMERY_GPT2"]
fn it_gives_the_ids_the_logits_and_the_text_of_transformers() {
    let (model, expected) = (folder_from("BLOOMERY_GPT2"), expected());
    let run = bloomery!("run", model, prompt(), "-n12", "--json").exits(0).json();
    assert_eq!((&run["prompt_ids"], &run["ids"]), (&expected["ids"], &expected["greedy"]));

    let ids: Vec<Vec<usize>> = serde_json::from_value(expected["top_ids"].clone()).unwrap();
    let logits: Vec<Vec<f64>> = serde_json::from_value(expected["top_logits"].clone()).unwrap();
    for device in ["--device=reference", "--device=cpu"] {
        let head = &read_tensors(&record(&model, &Scratch::new(), device))["lm_head"];
        assert_eq!(head.shape[0], ids.len());
        for ((row, ids), logits) in head.floats().chunks(head.shape[1]).zip(&ids).zip(&logits) {
            for (&id, &logit) in ids.iter().zip(logits) {
                approx::assert_relative_eq!(f64::from(row[id]), logit, max_relative = LOGITS);
            }
        }
    }
}

#[test]
#[ignore = "needs BLOOMERY_GPT2"]
fn it_converts_and_quantizes_and_still_agrees() {
    let (model, scratch) = (folder_from("BLOOMERY_GPT2"), Scratch::new());
    let trace = record(&model, &scratch, "--device=reference");
    for flags in [["--to=gptq", "--quantize=W4A16"], ["--to=gguf", "--quantize=Q8_0"]] {
        let out = Scratch::new();
        bloomery!("convert", model, out, flags[0], flags[1], "--reference", trace).exits(0);
    }
}

#[test]
#[ignore = "needs BLOOMERY_GPT2 and LLAMA_CPP"]
fn llama_cpp_runs_its_gguf_and_the_session_agrees() {
    let (model, scratch) = (folder_from("BLOOMERY_GPT2"), Scratch::new());
    let (file, session, expected) = (scratch.path("m.gguf"), scratch.path("session"), expected());
    bloomery!("convert", model, file, "--no-verify").exits(0);
    let mut command = std::process::Command::new(folder_from("LLAMA_CPP").join("llama-completion"));
    command.arg("-m").arg(&file).arg("--prompt-cache").arg(&session);
    command.args([
        "-p",
        expected["prompt"].as_str().unwrap(),
        "-n",
        "12",
        "--temp",
        "0",
        "-no-cnv",
    ]);
    let text = crate::support::run(&mut command).exits(0).stdout;
    assert!(text.trim_end().ends_with(expected["greedy_text"].as_str().unwrap()), "{text}");
    bloomery!("diff", model, session).exits(0);
}

#[test]
#[ignore = "needs BLOOMERY_GPT2 and LLAMA_CPP"]
fn llama_cpp_s_rounded_inputs_are_allowed_for_in_all_of_a_fused_projection() {
    let (model, scratch) = (folder_from("BLOOMERY_GPT2"), Scratch::new());
    let (file, session) = (scratch.path("m.gguf"), scratch.path("session"));
    bloomery!("convert", model, file, "--quantize=Q8_0", "--no-verify").exits(0);
    let mut command = std::process::Command::new(folder_from("LLAMA_CPP").join("llama-completion"));
    command.arg("-m").arg(&file).arg("--prompt-cache").arg(&session);
    crate::support::run(command.args(["-p", &prompt(), "-n", "2", "-no-cnv"])).exits(0);
    bloomery!("diff", file, session).exits(0);
}

#[test]
#[ignore = "needs BLOOMERY_GPT2 and BLOOMERY_GPT2_TRACES"]
fn transformers_agrees_in_every_precision() {
    let (model, traces) = (folder_from("BLOOMERY_GPT2"), folder_from("BLOOMERY_GPT2_TRACES"));
    for name in
        ["f32", "f16", "bf16", "f16-eager", "bf16-eager", "bf16-decode", "hooks-f32", "hooks-bf16"]
    {
        let trace = traces.join(format!("{name}.safetensors"));
        assert_eq!(bloomery!("diff", model, trace, "--json").exits(0).json()["coverage"], 1.0);
    }
    bloomery!("diff", traces.join("f32.safetensors"), model).exits(0);
}
