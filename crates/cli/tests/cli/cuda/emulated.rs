//! What only the emulated driver can show: the calls made, other devices, and planted bugs.

use std::ffi::OsString;
use std::process::Command;

use super::on_cuda;
use crate::support::{Scratch, fixture, ids_argument, run, trace_of};

fn emulator() -> OsString {
    std::env::var_os("BLOOMERY_EMULATOR").expect("this test needs tools/emulated-gpu")
}

fn generate(model: &str, prompt_tokens: usize, new_tokens: usize) -> Command {
    let mut command = on_cuda("run", &[fixture(model)]);
    let ids = (0..prompt_tokens).map(|index| 3 + index % 90);
    command.args([ids_argument(ids), format!("-n{new_tokens}")]);
    command
}

/// The driver calls that `command` makes, as a name and the rest of the line.
fn calls(command: &mut Command) -> Vec<(String, String)> {
    emulator();
    let log = tempfile::NamedTempFile::new().unwrap();
    run(command.env("BLOOMERY_EMULATOR_LOG", log.path())).exits(0);
    let text = std::fs::read_to_string(log.path()).unwrap();
    let lines = text.lines().map(|line| line.split_once(' ').unwrap());
    lines.map(|(name, rest)| (name.into(), rest.into())).collect()
}

fn named<'a>(calls: &'a [(String, String)], name: &str) -> Vec<&'a str> {
    calls.iter().filter(|call| call.0 == name).map(|call| call.1.as_str()).collect()
}

fn total_bytes(calls: &[(String, String)], name: &str) -> usize {
    named(calls, name).iter().map(|bytes| bytes.parse::<usize>().unwrap()).sum()
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn a_decode_step_is_one_graph_launch_and_moves_16_bytes() {
    let [short, long] = [2, 7].map(|tokens| calls(&mut generate("llama", 70, tokens)));
    // Two layers of nine kernels, the embedding, the last norm, the head and argmax.
    assert_eq!(named(&long, "graph"), ["22"; 6]);
    assert_eq!(named(&long, "capture").len(), 22);
    assert_eq!(named(&long, "launch"), named(&short, "launch"));
    assert_eq!(named(&long, "allocate").len(), named(&short, "allocate").len());
    for direction in ["upload", "download"] {
        assert_eq!(total_bytes(&long, direction) - total_bytes(&short, direction), 5 * 8);
    }
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn experts_are_routed_within_that_one_launch() {
    let [short, long] = [2, 7].map(|tokens| calls(&mut generate("mixtral", 70, tokens)));
    // In a layer, the router, routing, a copy, three products and two sums replace two products.
    assert_eq!(named(&long, "graph"), ["34"; 6]);
    assert_eq!(named(&long, "launch"), named(&short, "launch"));
    assert_eq!(total_bytes(&long, "download") - total_bytes(&short, "download"), 5 * 8);
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn a_recurrent_state_stays_on_the_device() {
    let [short, long] = [2, 7].map(|tokens| calls(&mut generate("qwen3-next", 10, tokens)));
    assert_eq!(named(&long, "graph").len(), 6);
    assert_eq!(named(&long, "launch"), named(&short, "launch"));
    for direction in ["upload", "download"] {
        assert_eq!(total_bytes(&long, direction) - total_bytes(&short, direction), 5 * 8);
    }
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn recording_changes_no_kernel() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace.safetensors");
    let plain = calls(&mut generate("awq-llama", 9, 4));
    let recorded = calls(generate("awq-llama", 9, 4).arg("--trace").arg(&trace));
    assert_eq!(named(&recorded, "graph").len(), 3);
    assert_eq!(named(&recorded, "capture"), named(&plain, "capture"));
    // The one further launch gives the logits of the prompt's earlier tokens.
    let launches = named(&recorded, "launch");
    let (further, same) = launches.split_last().unwrap();
    assert!(further.ends_with("gemm_dense"), "{further}");
    assert_eq!(same, named(&plain, "launch"));
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn each_fusion_saves_launches() {
    let kernels = |setting: &str| {
        named(&calls(generate("llama", 1, 1).arg("--set").arg(setting)), "capture").len()
    };
    let fused = kernels("fuse.epilogues=2");
    // In each of two layers: two more products; one more; the gate and two sums.
    assert_eq!(kernels("fuse.qkv=off") - fused, 2 * 2);
    assert_eq!(kernels("fuse.gate_up=off") - fused, 2);
    assert_eq!(kernels("fuse.epilogues=0") - fused, 2 * 3);
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn a_tied_head_is_uploaded_once() {
    // 101 rows of 36 in f16, padded to whole tiles.
    let embedding = (112 * 64 * 2).to_string();
    let calls = calls(&mut generate("llama-tied-rope3", 1, 1));
    assert_eq!(named(&calls, "upload").iter().filter(|&&bytes| bytes == embedding).count(), 1);
}

fn refusal(command: &mut Command, variable: &str, value: &str) -> String {
    emulator();
    let refusal = run(command.env(format!("BLOOMERY_EMULATOR_{variable}"), value));
    refusal.exits(2).json()["error"].as_str().unwrap().into()
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn an_unusable_device_is_refused_with_the_reason() {
    let (model, trace) = (fixture("llama"), trace_of("llama"));
    for (variable, value, reason) in [
        ("DEVICES", "0", "found no device"),
        ("CAPABILITY", "75", "has compute capability 7.5, and the kernels need 8.0"),
        ("DRIVER", "11080", "supports CUDA 11.8, and the kernels need 12.1"),
        ("MEMORY", "5000", "and 5000 bytes are free"),
    ] {
        for mut command in [generate("llama", 2, 1), on_cuda("diff", &[&trace, &model])] {
            let message = refusal(&mut command, variable, value);
            assert!(message.contains(reason) && message.contains("hint:"), "{message}");
        }
    }
}

fn bytes_needed(command: &mut Command) -> usize {
    let message = refusal(command, "MEMORY", "1");
    let before = message.split_once(" bytes are needed").expect(&message).0;
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn the_bytes_said_to_be_needed_are_enough_and_hardly_more() {
    let scratch = Scratch::new();
    let models = [
        "llama-bias-linear",
        "llama-tied-rope3",
        "ct-mixed",
        "qwen3-moe",
        "modelopt-int4-awq",
        "ct-nvfp4",
        "qwen3-next",
        "gpt-oss",
        "deepseek-v3",
        "gemma4-experts",
        "gemma4-wrapper",
    ];
    let mut vision = on_cuda("run", &[fixture("internvl-chat")]);
    vision.args(["--prompt=a", "-n2", "--image"]).arg(fixture("internvl-chat.expect/picture.png"));
    for mut command in models.map(|model| generate(model, 30, 3)).into_iter().chain([vision]) {
        command.arg("--set=quantize.activations=on");
        let needed = bytes_needed(command.arg("--trace").arg(scratch.path("trace")));
        let calls = calls(command.env("BLOOMERY_EMULATOR_MEMORY", needed.to_string()));
        let spare = needed - total_bytes(&calls, "allocate");
        assert!(spare < 4096, "{command:?} was refused for {spare} bytes that it does not use");
    }
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn beyond_a_chunk_only_the_cache_grows() {
    let [short, long] = [600, 5600].map(|tokens| bytes_needed(&mut generate("llama", tokens, 1)));
    // Keys and values, in two layers, of two heads of 16 in bf16.
    assert_eq!(long - short, 5000 * 2 * 2 * 2 * 16 * 2);
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn diff_blames_a_planted_kernel_bug_on_the_execution() {
    let emulator = emulator();
    for (bug, stage) in [
        ("dropped-zero-point", "model.layers.0.self_attn.q_proj"),
        ("missing-wait", "model.layers.0.self_attn.o_proj.input"),
    ] {
        let trace = trace_of("awq-llama");
        let diff = on_cuda("diff", &[trace, fixture("awq-llama")]);
        let mut planted = Command::new(&emulator);
        planted.args(["--plant", bug]).arg(diff.get_program()).args(diff.get_args());
        let finding = &run(&mut planted).exits(1).json()["findings"][0];
        assert!(finding["stage"] == stage && finding["check"] == "execution", "{bug}: {finding:#}");
    }
}

#[test]
#[ignore = "needs tools/emulated-gpu"]
fn bench_warms_up_and_times_three_runs_on_one_upload() {
    let mut bench = on_cuda("bench", &[fixture("llama")]);
    let timing = run(bench.args(["-p5", "-n2"])).exits(0).json();
    for rate in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
        assert!(timing[rate].as_f64().unwrap() > 0.0, "{timing}");
    }
    let (calls, once) = (calls(&mut bench), calls(&mut generate("llama", 5, 2)));
    assert_eq!(named(&calls, "graph").len(), 4 * 2);
    assert_eq!(named(&calls, "allocate"), named(&once, "allocate"));
}
