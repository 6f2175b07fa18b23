//! Gating a server, and searching its flags.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use super::server::{Server, prompt_argument};
use crate::support::{Scratch, bloomery, fixture, folder_from};

#[test]
fn a_recorded_server_is_checked_until_its_model_changes() {
    let (server, model) = (Server::healthy(), Scratch::copy_of("llama"));
    let cases = model.path("cases");
    bloomery!(
        "check",
        cases,
        "--record=live",
        "--model",
        model,
        "--url",
        server.url,
        prompt_argument()
    )
    .exits(0);
    bloomery!("check", cases).exits(0);
    let _model = model.with_config(|config| config["rms_norm_eps"] = json!(0.1));
    assert!(bloomery!("check", cases).exits(1).stderr.contains("norm-eps"));
}

fn case(scratch: &Scratch, reference: PathBuf, rest: &str) -> PathBuf {
    let path = scratch.path("server.case.toml");
    fs::write(&path, format!("format = 1\nreference = {reference:?}\n{rest}")).unwrap();
    path
}

#[test]
fn a_server_that_does_not_start_or_runs_already_gives_no_verdict() {
    let (server, scratch) = (Server::healthy(), Scratch::new());
    let check = |rest: &str| {
        let run = bloomery!("check", case(&scratch, fixture("llama"), rest)).exits(2);
        run.stdout + &run.stderr
    };
    let failing = "command = ['sh', '-c', 'echo no such model >&2; exit 3']";
    let url = "url = 'http://127.0.0.1:{port}'";
    assert!(check(&format!("[engine]\n{url}\n{failing}")).contains("no such model"));
    assert!(
        check(&format!("timeout = 1\n[engine]\n{url}\ncommand = ['sleep', '60']")).contains("hung")
    );
    assert!(
        check(&format!("[engine]\nurl = '{}'\n{failing}", server.url)).contains("answers before")
    );
    assert!(check(&format!("[engine]\n{url}")).contains("`{port}` has no value"));
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP, and is slow: tools/full-check runs it"]
fn bisect_finds_the_flag_of_llama_server() {
    let (scratch, model) = (Scratch::new(), folder_from("BLOOMERY_SMOLLM2").join("source"));
    let (gguf, program) = (scratch.path("f16.gguf"), folder_from("LLAMA_CPP").join("llama-server"));
    bloomery!("convert", model, gguf, "--dtype=f16", "--no-verify").exits(0);
    let rest = format!(
        r#"prompt = "The capital of Spain is"
        [engine]
        url = "http://127.0.0.1:{{port}}/v1"
        command = [{program:?}, "-m", {gguf:?}, "--port", "{{port}}", "{{flags}}"]
        [latency]
        repeats = 3
        [[decision]]
        flag = "--rope-freq-scale"
        values = ["0.5", "1"]"#
    );
    let report = bloomery!("bisect", case(&scratch, model, &rest), "--json").exits(0).json();
    assert!(report["changes"].to_string().contains("rope-freq-scale"), "{report}");
}
