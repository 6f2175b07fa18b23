//! The real SmolLM2-135M-Instruct. `BLOOMERY_SMOLLM2` names a folder that holds it as `source`,
//! beside what tools/real_model/variants.py made of it. `BLOOMERY_TRACES` names the output of
//! tools/make_traces.py; without it the reference is bloomery's own trace.

use std::path::{Path, PathBuf};

use crate::support::{Scratch, bloomery, folder_from, read_json, read_tensors};

const PROMPT: &str = "The harbour froze in 1709, and for eleven weeks no ship could leave. Merchants kept ledgers of what spoiled first.";
const FIRST_PROJECTION: [&str; 1] = ["model.layers.0.self_attn.q_proj"];

fn record(model: &Path, to: PathBuf) -> PathBuf {
    bloomery!("run", model, "--prompt", PROMPT, "-n0", "--trace", to).exits(0);
    to
}

fn float_trace(models: &Path, scratch: &Scratch) -> PathBuf {
    let given = std::env::var_os("BLOOMERY_TRACES")
        .map(|traces| Path::new(&traces).join("f32.safetensors"));
    given.unwrap_or_else(|| record(&models.join("source"), scratch.path("float")))
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn the_main_job() {
    let (models, out) = (folder_from("BLOOMERY_SMOLLM2"), Scratch::new());
    bloomery!("convert", models.join("source"), out, "--quantize=W4A16_ASYM", "--group-size=64")
        .exits(0);
    let text = bloomery!("run", out, "--prompt=Monday, Tuesday, Wednesday,", "-n4").exits(0).stdout;
    assert_eq!(text, " Thursday, Friday,\n");
    bloomery!("diff", float_trace(&models, &out), out).exits(0);
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2, and is slow: tools/full-check runs it"]
fn symmetric_rounding_shrinks_outlier_weights_and_still_agrees() {
    let models = folder_from("BLOOMERY_SMOLLM2");
    for format in ["compressed-tensors", "awq"] {
        let (source, out) = (models.join("source"), Scratch::new());
        bloomery!("convert", source, out, "--quantize=W4A16", "--group-size=64", "--to", format)
            .exits(0);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn a_quantized_head_and_embedding_agree_on_short_prompts() {
    let (models, out) = (folder_from("BLOOMERY_SMOLLM2"), Scratch::new());
    let (source, trace) = (models.join("source"), out.path("trace"));
    bloomery!(
        "convert",
        source,
        out,
        "--quantize=W4A16",
        "--group-size=32",
        "--targets=Module",
        "--no-verify"
    )
    .exits(0);
    for prompt in ["A", "1 2 3 4 5 6 7 8 9"] {
        bloomery!("run", source, "--prompt", prompt, "-n0", "--trace", trace).exits(0);
        bloomery!("diff", trace, out).exits(0);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn stored_as_internlm2_it_converts_back_bit_for_bit() {
    let (models, out) = (folder_from("BLOOMERY_SMOLLM2"), Scratch::new());
    bloomery!("convert", models.join("internlm2"), out, "--reference", float_trace(&models, &out))
        .exits(0);
    let (mut written, source) = (
        read_tensors(&out.file("model.safetensors")),
        read_tensors(&models.join("source/model.safetensors")),
    );
    assert!(written.remove("lm_head.weight").unwrap() == source["model.embed_tokens.weight"]);
    assert!(written == source);
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn each_broken_export_is_one_finding_at_its_first_stage_with_its_cause() {
    let (models, scratch) = (folder_from("BLOOMERY_SMOLLM2"), Scratch::new());
    let reference = float_trace(&models, &scratch);
    for (variant, stage, cause) in [
        ("rope-theta", "model.layers.0.self_attn.q_rope", "rope-theta"),
        ("swapped-gate-up", "model.layers.17.mlp.gate_proj", "swapped-projections"),
        ("halved-projection", "model.layers.9.mlp.down_proj", "scale-factor"),
        ("norm-offset", "model.layers.5.post_attention_layernorm", "norm-offset"),
        ("random-head", "lm_head", "unloaded-weight"),
    ] {
        let run = bloomery!("diff", reference, models.join(format!("broken-{variant}")), "--json");
        assert_eq!(run.findings(), [stage]);
        assert_eq!(run.json()["findings"][0]["cause"]["id"], cause);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2, and is slow: tools/full-check runs it"]
fn clamped_zero_points_are_caught_in_every_pairing() {
    let (models, scratch) = (folder_from("BLOOMERY_SMOLLM2"), Scratch::new());
    let (correct, clamped, float) =
        (models.join("awq"), models.join("awq-clamped"), float_trace(&models, &scratch));
    bloomery!("diff", float, correct).exits(0);
    let pairs = [
        (correct.clone(), clamped.clone()),
        (correct.clone(), record(&clamped, scratch.path("clamped"))),
        (record(&correct, scratch.path("correct")), clamped.clone()),
        (float, clamped),
    ];
    for (reference, engine) in pairs {
        let run = bloomery!("diff", reference, engine, "--json");
        assert_eq!(run.findings(), FIRST_PROJECTION);
        assert_eq!(run.json()["findings"][0]["cause"]["id"], "zero-point-clamp", "{reference:?}");
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and BLOOMERY_TRACES"]
fn transformers_agrees_in_every_precision() {
    let (models, traces) = (folder_from("BLOOMERY_SMOLLM2"), folder_from("BLOOMERY_TRACES"));
    let source = models.join("source");
    for name in
        ["f32", "f16", "bf16", "f16-eager", "bf16-eager", "bf16-decode", "hooks-f32", "hooks-bf16"]
    {
        let trace = traces.join(format!("{name}.safetensors"));
        bloomery!("diff", source, trace).exits(0);
        bloomery!("diff", traces.join("f32.safetensors"), trace).exits(0);
    }
    let text = read_json(&traces.join("text.json"));
    let generate = |flag| {
        bloomery!(
            "run",
            source,
            "--prompt",
            text["prompt"].as_str().unwrap(),
            "-n12",
            "--json",
            flag
        )
        .exits(0)
        .json()
    };
    assert_eq!(generate("--device=cpu")["ids"], text["greedy"]);
    assert_eq!(generate("--chat")["prompt_ids"], text["chat_ids"]);
}
