//! `bloomery capture`, and a command as the engine. python/tests has the Python programs.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::{agrees, diagnosis, diff, llama, mentions, passed, prompt};
use crate::support::{Scratch, bloomery, command, folder_from, read_tensors, trace_of};

#[test]
fn a_command_that_runs_no_model_is_refused_with_its_output_on_stderr() {
    let out = Scratch::new();
    let run = bloomery!("capture", out, "--json", "--", "echo", "hello").refuses(&[
        "hello",
        "nothing was captured",
        "static",
    ]);
    assert!(run.json()["error"].is_string() && out.entries().is_empty());
    diff!(llama(), "--", "sh", "-c", "exit 3").refuses(&["`sh` failed", "3"]);
    diff!(llama(), "--", "no-such-program", "x").refuses(&["cannot start `no-such-program`"]);
}

#[test]
fn mistakes_are_found_before_the_command_runs() {
    let (model, ran) = (Scratch::copy_of("llama"), "ran");
    let touch = model.path(ran);
    bloomery!("capture", model.file("model.safetensors"), "--", "touch", touch)
        .refuses(&["is not a trace"]);
    bloomery!("capture", model.path("no/out"), "--", "touch", touch).refuses(&["cannot write in"]);
    diff!(model.path("none"), "--", "touch", touch).exits(2);
    diff!(model, model, "--", "touch", touch).refuses(&["both ENGINE and a command"]);
    diff!(model, model, "--light").refuses(&["for a capture"]);
    assert_eq!(model.entries(), ["model"]);
}

#[test]
fn two_dashes_may_still_come_before_names() {
    agrees(diff!("--", llama(), trace_of("llama")));
    agrees(diff!(llama(), "--", trace_of("llama")));
}

/// The tiny Llama as a GGUF of this type, and a script that runs llama.cpp on it with more flags.
fn engine(kind: &str) -> (Scratch, PathBuf) {
    let scratch = Scratch::new();
    let (gguf, script) = (scratch.path("model.gguf"), scratch.path("engine.sh"));
    bloomery!("convert", llama(), gguf, kind, "--no-verify").exits(0);
    let program = folder_from("LLAMA_CPP").join("llama-completion");
    let flags = "-n 4 -no-cnv -t 1 -c 256 --temp 0 --ignore-eos";
    fs::write(&script, format!("{program:?} -m {gguf:?} -p {:?} {flags} \"$@\"", prompt().0))
        .unwrap();
    (scratch, script)
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn llama_cpp_is_captured_past_its_warm_up_and_judged_with_its_own_weights() {
    for kind in ["--dtype=f16", "--quantize=Q4_0"] {
        let (_scratch, script) = engine(kind);
        for flags in [["-fa", "on"], ["-fa", "off"], ["-ub", "8"]] {
            let report = agrees(diff!(llama(), "--", "sh", script, flags[0], flags[1]));
            assert_eq!(report["tokens"], prompt().1.len() + 3);
            assert!(passed(&report).len() > 25 && report["coverage"] == 1.0, "{flags:?}");
            mentions(&report, "notes", "in a second run");
        }
        let run = diff!(llama(), "--", "sh", script, "--rope-freq-base", "100");
        assert_eq!(diagnosis(run), ["model.layers.0.self_attn.q_rope", "rope-theta"]);
    }
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn a_capture_can_be_light_narrow_or_cut_short() {
    let (scratch, script) = engine("--dtype=f16");
    let names = |flag: &str| {
        bloomery!("capture", scratch, flag, "--", "sh", script).exits(0);
        assert_eq!(agrees(diff!(llama(), scratch))["coverage"], 1.0);
        Vec::from_iter(read_tensors(scratch.as_ref().as_ref()).into_keys())
    };
    assert_eq!(
        names("--light"),
        ["cache_k_l0", "cache_k_l1", "cache_v_l0", "cache_v_l1", "input_ids", "lm_head"]
    );
    let narrow = names("--layers=1");
    assert!(
        narrow.contains(&"blk.1.attn_q.out".into())
            && !narrow.iter().any(|name| name.starts_with("blk.0"))
    );
    bloomery!("capture", scratch, "--max-size=30KB", "--", "sh", script)
        .refuses(&["larger than", "--layers"]);
    let cut =
        bloomery!("capture", scratch, "--light", "--max-size=10KB", "--json", "--", "sh", script)
            .exits(0)
            .json();
    mentions(&cut, "notes", "left out: the passes after the capture's limit");
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn what_a_failed_command_computed_is_kept() {
    let (scratch, script) = engine("--dtype=f16");
    let failing = format!("sh {script:?}; exit 7");
    bloomery!("capture", scratch, "--", "sh", "-c", failing).refuses(&["7", "had computed"]);
    agrees(diff!(llama(), scratch));
    fs::remove_file(scratch.path("model.gguf")).unwrap();
    mentions(&agrees(diff!(llama(), scratch)), "notes", "changed or gone");
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn a_server_is_sent_a_request_and_stopped() {
    let (scratch, _) = engine("--dtype=f16");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut diff = command(&["diff".as_ref(), llama().as_ref(), "--json".as_ref(), "--".as_ref()]);
    diff.arg(folder_from("LLAMA_CPP").join("llama-server"))
        .arg("-m")
        .arg(scratch.path("model.gguf"));
    diff.args(["--host", "127.0.0.1", "--port", &port.to_string(), "-t", "1", "-c", "256"]);
    let diff = diff.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let post = |ids: &[u64], count: usize| {
        let body = json!({"prompt": ids, "n_predict": count, "ignore_eos": true}).to_string();
        let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port)).ok()?, Vec::new());
        let head = format!(
            "POST /completion HTTP/1.1\r\nConnection: close\r\nContent-Length: {}",
            body.len()
        );
        write!(stream, "{head}\r\n\r\n{body}")
            .and_then(|()| stream.read_to_end(&mut reply))
            .ok()?;
        reply.starts_with(b"HTTP/1.1 200").then_some(())
    };
    let once_ready = |_| {
        std::thread::sleep(Duration::from_millis(100));
        post(&prompt().1, 3)
    };
    let served = (0..600).find_map(once_ready).and_then(|()| post(&[5], 1));
    kill_process(Pid::from_child(&diff), Signal::INT).unwrap();
    let output = diff.wait_with_output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((served, output.status.code()), (Some(()), Some(0)), "{report}");
    assert_eq!(report["tokens"], prompt().1.len() + 2);
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn a_case_that_names_no_dump_is_captured() {
    let (scratch, script) = engine("--dtype=f16");
    let case = scratch.path("a.case.toml");
    let start = format!(
        "format = 1\nreference = {:?}\n[engine]\ncommand = ['sh', {script:?}, '{{flags}}']\n",
        llama()
    );
    fs::write(&case, &start).unwrap();
    bloomery!("check", case).exits(0);
    let decision = "[[decision]]\nflag = '--rope-freq-base'\nvalues = ['100', '100000']";
    fs::write(&case, start + decision).unwrap();
    bloomery!("check", case).exits(1);
    assert!(bloomery!("bisect", case).stdout.contains("100000"));
}
