//! Tensors that hold several projections: stacked experts, gpt-oss's MXFP4 and Qwen3-Next's inputs.

use std::path::Path;

use safetensors::Dtype;

use crate::support::{Scratch, Tensors, bloomery, fixture, read_json, read_tensors, trace_of};

const MXFP4: &str = "gpt-oss-mxfp4";
const GATE_UP: &str = "model.layers.0.mlp.experts.gate_up_proj";

fn tensors(folder: &Path) -> Tensors {
    read_tensors(&folder.join("model.safetensors"))
}

#[test]
fn the_tensors_that_transformers_saved_are_written_again() {
    for name in ["gpt-oss", MXFP4, "gemma4-experts", "qwen3-next"] {
        let out = Scratch::new();
        bloomery!("convert", fixture(name), out).exits(0);
        assert!(tensors(&out.file("")) == tensors(&fixture(name)), "{name}");
    }
}

#[test]
fn mxfp4_returns_from_compressed_tensors_as_it_was() {
    let there = Scratch::new();
    let run = bloomery!("convert", fixture(MXFP4), there, "--to=compressed-tensors").exits(0);
    assert!(run.stderr.contains("will not load"), "{}", run.stderr);
    bloomery!("convert", there, there.path("back"), "--for=vllm").exits(0);
    assert!(tensors(&there.path("back")) == tensors(&fixture(MXFP4)));
}

#[test]
fn mxfp4_is_decoded_alike_with_the_family_and_without() {
    let unknown =
        Scratch::copy_of(MXFP4).with_config(|config| config["model_type"] = "novel".into());
    let [with, without] = ["with", "without"].map(|name| unknown.path(name));
    let flags = ["--to=dense", "--dtype=bf16", "--python=/nonexistent/python"];
    bloomery!("convert", fixture(MXFP4), with, flags[0], flags[1], "--reference", trace_of(MXFP4))
        .exits(0);
    bloomery!("convert", unknown, without, flags[0], flags[1], flags[2]).exits(0);
    assert_eq!(read_json(&with.join("bloomery.json"))["exact"], true);
    assert!(tensors(&with) == tensors(&without));
}

#[test]
fn mxfp4_that_lacks_its_scales_is_refused() {
    let model =
        Scratch::copy_of(MXFP4).with_weights(|all| drop(all.remove(&format!("{GATE_UP}_scales"))));
    bloomery!("convert", model, model.path("out")).refuses(&["missing weights", "weight_scale"]);
}

#[test]
fn only_gpt_oss_is_quantized_into_its_blocks() {
    let out = Scratch::new();
    bloomery!("convert", fixture("gpt-oss"), out, "--quantize=MXFP4A16").exits(0);
    let all = tensors(&out.file(""));
    assert_eq!(all[&format!("{GATE_UP}_blocks")].shape, [4, 64, 1, 16]);
    assert_eq!(all["model.layers.0.self_attn.q_proj.weight"].dtype, Dtype::BF16);

    let other = out.path("other");
    bloomery!("convert", fixture("qwen3-next"), other, "--quantize=MXFP4A16", "--to=mxfp4")
        .refuses(&["gpt-oss"]);
    bloomery!(
        "convert",
        fixture("gpt-oss"),
        other,
        "--quantize=MXFP4A16",
        "--ignore=re:.*experts.1"
    )
    .refuses(&["mlp.experts` is one module"]);
}

#[test]
fn experts_that_transformers_loads_only_in_floats_stay_so_unless_the_engine_takes_codes() {
    const EXPERTS: &str = "model.layers.0.experts";
    let (source, out) = (fixture("gemma4-experts"), Scratch::new());
    let run = bloomery!("convert", source, out, "--quantize=FP8_DYNAMIC").exits(0);
    assert!(run.stderr.contains("stacked experts stay in floats"), "{}", run.stderr);
    let name = format!("{EXPERTS}.gate_up_proj");
    assert_eq!(tensors(&out.file(""))[&name], tensors(&source)[&name]);

    bloomery!("convert", source, out.path("vllm"), "--quantize=FP8_DYNAMIC", "--for=vllm").exits(0);
    let all = tensors(&out.path("vllm"));
    assert_eq!(all[&format!("{EXPERTS}.3.up_proj.weight")].dtype, Dtype::F8_E4M3);
    bloomery!(
        "convert",
        out.path("vllm"),
        out.path("again"),
        "--for=transformers",
        "--to=compressed-tensors"
    )
    .refuses(&["experts as Linear modules"]);
}

#[test]
fn a_block_may_not_span_the_heads_of_qwen3_next() {
    let (source, out) = (fixture("qwen3-next"), Scratch::new());
    bloomery!("convert", source, out, "--quantize=FP8_BLOCK", "--group-size=32")
        .refuses(&["in_proj_qkvz", "--group-size"]);
    bloomery!("convert", source, out, "--quantize=FP8_BLOCK", "--group-size=8").exits(0);
}
