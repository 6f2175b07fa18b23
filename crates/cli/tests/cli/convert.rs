//! What `convert` writes, and that it writes all of it or nothing.

mod carried;
mod stacked;

use std::fs;

use bloomery_checkpoint::Model;
use serde_json::json;

use crate::support::{Scratch, bloomery, fixture, read_json, read_tensors, trace_of};

const ASYM: [&str; 2] = ["--quantize=W4A16_ASYM", "--group-size=32"];

/// The modules that the model in `scratch` stores quantized.
fn quantized(scratch: &Scratch) -> Vec<String> {
    let model = Model::open(&scratch.file("")).unwrap();
    model
        .modules()
        .iter()
        .filter(|module| module.encoding.scheme().is_some())
        .map(|module| module.role.name.clone())
        .collect()
}

#[test]
fn internlm2_becomes_llama_bit_for_bit() {
    let out = Scratch::new();
    bloomery!("convert", fixture("internlm2"), out, "--reference", trace_of("internlm2")).exits(0);
    let (written, expected) = (
        read_tensors(&out.file("model.safetensors")),
        read_tensors(&fixture("internlm2.expect/weights.safetensors")),
    );
    assert!(written.keys().eq(expected.keys()));
    assert!(written.iter().all(|(name, tensor)| tensor.dtype == safetensors::Dtype::BF16
        && tensor.floats() == expected[name].floats()));
    let config = read_json(&out.file("config.json"));
    assert_eq!((&config["model_type"], &config["attention_bias"]), (&json!("llama"), &json!(true)));
    assert!(
        config.get("auto_map").is_none()
            && read_json(&out.file("tokenizer_config.json")).get("auto_map").is_none()
    );
}

#[test]
fn packed_wqkv_is_split_into_whole_words() {
    let out = Scratch::new();
    bloomery!("convert", fixture("awq-internlm2"), out).exits(0);
    let (written, source) = (
        read_tensors(&out.file("model.safetensors")),
        read_tensors(&fixture("awq-internlm2/model.safetensors")),
    );
    for part in ["qweight", "qzeros"] {
        // A head of 16 is two words, and the key is the fourth of each KV head's five slots.
        let keys: Vec<_> = source[&format!("model.layers.1.attention.wqkv.{part}")]
            .data
            .chunks(40)
            .flat_map(|slots| slots[24..32].to_vec())
            .collect();
        assert_eq!(written[&format!("model.layers.1.self_attn.k_proj.{part}")].data, keys);
    }
}

#[test]
fn awq_zero_points_survive_a_trip_through_compressed_tensors() {
    let (there, back) = (Scratch::new(), Scratch::new());
    bloomery!("convert", fixture("awq-llama"), there, "--to=compressed-tensors").exits(0);
    bloomery!("convert", there, back, "--to=awq").exits(0);
    assert_eq!(
        read_tensors(&back.file("model.safetensors")),
        read_tensors(&fixture("awq-llama/model.safetensors"))
    );
}

#[test]
fn each_scheme_in_each_format_agrees_with_the_float_trace() {
    for scheme in ["W4A16", "W4A16_ASYM"] {
        let weights = ["compressed-tensors", "awq"].map(|format| {
            let out = Scratch::new();
            bloomery!(
                "convert",
                fixture("llama"),
                out,
                "--quantize",
                scheme,
                "--group-size=32",
                "--to",
                format
            )
            .exits(0);
            assert_eq!(
                read_json(&out.file("config.json"))["quantization_config"]["quant_method"],
                format
            );
            assert_eq!(quantized(&out).len(), 14);
            bloomery!("diff", trace_of("llama"), out).exits(0);
            Model::open(&out.file(""))
                .unwrap()
                .weight("model.layers.1.mlp.down_proj")
                .unwrap()
                .to_f32()
        });
        assert_eq!(weights[0], weights[1]);
    }
}

#[test]
fn quantizing_a_quantized_model_again_is_proved() {
    let (once, twice) = (Scratch::new(), Scratch::new());
    bloomery!("convert", fixture("llama"), once, "--quantize=W4A16", ASYM[1]).exits(0);
    for (source, scheme) in [
        (once.file(""), "W4A16"),
        (fixture("awq-llama"), "W4A16_ASYM"),
        (fixture("ct-w4a16-asym"), "W4A16"),
    ] {
        let run =
            bloomery!("convert", source, twice, "--quantize", scheme, ASYM[1], "--force").exits(0);
        assert!(run.stderr.contains("already quantized"));
    }
}

#[test]
fn targets_and_ignore_follow_the_library_s_rules() {
    let chosen = |flags: [&str; 2]| {
        let out = Scratch::new();
        bloomery!("convert", fixture("llama"), out, ASYM[0], ASYM[1], flags[0], flags[1]).exits(0);
        quantized(&out)
    };
    assert_eq!(chosen(["--targets=Linear", "--ignore=re:model"]), ["lm_head"]);
    assert_eq!(chosen(["--targets=Embedding", "--targets=re:q_proj"]), ["model.embed_tokens"]);
    assert_eq!(
        chosen(["--targets=re:.*v_proj", "--ignore=model.layers.0.self_attn.v_proj"]),
        ["model.layers.1.self_attn.v_proj"]
    );
    assert_eq!(chosen(["--ignore=re:.*mlp", "--ignore=Embedding"]).len(), 8);
}

#[test]
fn quantizing_a_tied_embedding_leaves_the_head_in_floats() {
    let out = Scratch::new();
    bloomery!(
        "convert",
        fixture("llama-tied-rope3"),
        out,
        "--quantize=W4A16",
        "--group-size=12",
        "--targets=Embedding"
    )
    .exits(0);
    assert_eq!(quantized(&out), ["model.embed_tokens"]);
    assert_eq!(read_json(&out.file("config.json"))["tie_word_embeddings"], false);
}

#[test]
fn routers_stay_floats_and_a_fused_module_is_quantized_whole() {
    let (moe, phi3) = (Scratch::new(), Scratch::new());
    bloomery!("convert", fixture("mixtral"), moe, "--quantize=W4A16_ASYM", "--group-size=4")
        .exits(0);
    assert_eq!(quantized(&moe).len(), 2 * (4 + 3 * 3));
    bloomery!("diff", trace_of("mixtral"), moe).exits(0);
    let quantize = |target| {
        bloomery!(
            "convert",
            fixture("phi3-longrope"),
            phi3,
            "--quantize=W4A16",
            "--group-size=16",
            "--targets",
            target
        )
    };
    quantize("re:.*q_proj").refuses(&["qkv_proj", "whole"]);
    quantize("re:.*qkv_proj").exits(0);
    assert!(
        read_tensors(&phi3.file("model.safetensors"))
            .contains_key("model.layers.0.self_attn.qkv_proj.weight_packed")
    );
}

#[test]
fn the_record_says_what_was_exact_and_hashes_each_file() {
    let out = Scratch::new();
    bloomery!("convert", fixture("llama"), out, ASYM[0], ASYM[1]).exits(0);
    let record = read_json(&out.file("bloomery.json"));
    assert_eq!(
        [&record["format"], &record["exact"], &record["proof"]["passed"]],
        [&json!(1), &json!(false), &json!(true)]
    );
    assert_eq!(record["options"]["quantize"], "W4A16_ASYM");
    for module in record["modules"].as_array().unwrap() {
        assert_eq!(module["exact"], !module["name"].as_str().unwrap().ends_with("_proj"));
    }
    for (side, folder) in [("source", fixture("llama")), ("output", out.file(""))] {
        let files = record[side]["files"].as_object().unwrap();
        assert_eq!(files.len(), fs::read_dir(fixture("llama")).unwrap().count());
        for (name, hash) in files {
            let bytes = fs::read(folder.join(name)).unwrap();
            assert_eq!(*hash, hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes)), "{name}");
        }
    }
}

#[test]
fn a_failed_proof_exits_1_and_leaves_the_old_output() {
    let (out, wrong) = (Scratch::new(), trace_of("llama"));
    let run =
        bloomery!("convert", fixture("awq-llama-clamped"), out, "--reference", wrong).exits(1);
    assert!(run.stdout.contains("model.layers.0.self_attn.q_proj"));
    assert!(out.entries().is_empty());

    let old = Scratch::copy_of("llama");
    bloomery!("convert", fixture("awq-llama-clamped"), old, "--force", "--reference", wrong)
        .exits(1);
    assert!(quantized(&old).is_empty());
    assert_eq!(
        fs::read_dir(old.file("")).unwrap().count(),
        fs::read_dir(fixture("llama")).unwrap().count()
    );
}

#[test]
fn only_force_replaces_a_model_and_nothing_replaces_other_files() {
    let out = Scratch::copy_of("llama-tied-rope3");
    bloomery!("convert", fixture("awq-llama"), out).refuses(&["--force"]);
    bloomery!("convert", out, out.file("inner"), "--force").refuses(&["overlaps"]);
    bloomery!("convert", fixture("awq-llama"), out, "--force").exits(0);
    assert!(!out.file("model.safetensors.index.json").exists() && !quantized(&out).is_empty());

    fs::create_dir(out.path("other")).unwrap();
    fs::write(out.path("other/notes.txt"), "mine").unwrap();
    bloomery!("convert", fixture("llama"), out.path("other"), "--force")
        .refuses(&["holds no model"]);
    fs::remove_file(out.path("other/notes.txt")).unwrap();
    bloomery!("convert", fixture("llama"), out.path("other")).exits(0);
}

#[test]
fn dropping_calibrated_scales_needs_consent() {
    let out = Scratch::new();
    bloomery!("convert", fixture("ct-fp8-static"), out, "--to=dense").refuses(&["--allow-lossy"]);
    let record = bloomery!(
        "convert",
        fixture("ct-fp8-static"),
        out,
        "--to=dense",
        "--allow-lossy",
        "--json"
    )
    .exits(0)
    .json();
    assert_eq!((&record["exact"], record["losses"].as_array().unwrap().len()), (&json!(false), 1));
}

#[test]
fn a_dtype_rounds_and_one_that_overflows_is_refused() {
    let out = Scratch::new();
    let huge = Scratch::copy_of("llama")
        .with_weights(|t| t.get_mut("model.norm.weight").unwrap().edit(|_, x| x * 1e6));
    bloomery!("convert", huge, out, "--dtype=f16").refuses(&["model.norm", "too large"]);
    assert!(out.entries().is_empty());
    bloomery!("convert", fixture("awq-llama"), out, "--to=dense", "--dtype=bf16").exits(0);
    assert!(
        read_tensors(&out.file("model.safetensors"))
            .values()
            .all(|tensor| tensor.dtype == safetensors::Dtype::BF16)
    );
}

#[test]
fn a_wrapper_s_ignored_tower_is_said_and_recorded() {
    let out = Scratch::new();
    let run = bloomery!("convert", fixture("gemma3-wrapper"), out, "--json").exits(0);
    assert!(run.stderr.contains("leaves the vision tower out"));
    assert!(
        run.json()["source"]["ignored_tensors"]
            .as_object()
            .unwrap()
            .keys()
            .any(|name| name.contains("vision_tower"))
    );
    assert_eq!(read_json(&out.file("config.json"))["model_type"], "gemma3_text");
}

#[test]
fn the_single_verb_programs_equal_the_verbs() {
    let out = Scratch::new();
    let program = |path| std::process::Command::new(path);
    crate::support::run(
        program(env!("CARGO_BIN_EXE_bloomery-convert")).arg(fixture("llama")).arg(&out),
    )
    .exits(0);
    let alone = crate::support::run(
        program(env!("CARGO_BIN_EXE_bloomery-diff")).arg(trace_of("llama")).arg(&out),
    )
    .exits(0);
    assert_eq!(alone.stdout, bloomery!("diff", trace_of("llama"), out).stdout);
}
