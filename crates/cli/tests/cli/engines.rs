//! `convert --for`, and the names that engines look for in a config. `tools/serving` holds the same
//! rules against the engines themselves.

mod ollama;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{self, Run, Scratch, bloomery, fixture, read_json, read_tensors};

fn convert(source: impl AsRef<Path>, out: &Path, flags: &str) -> Run {
    let mut command =
        support::command(&["convert".as_ref(), source.as_ref().as_ref(), out.as_ref()]);
    support::run(command.args(flags.split_whitespace()))
}

/// The config of a fixture after each of these conversions in turn.
fn config_after(name: &str, steps: &[&str]) -> Value {
    let scratch = Scratch::new();
    let last = steps.iter().zip(0..).fold(fixture(name), |source, (flags, step)| {
        let out = scratch.path(&step.to_string());
        let warnings = convert(source, &out, flags).exits(0).stderr;
        assert!(!warnings.contains("vLLM"), "{warnings}");
        out
    });
    read_json(&last.join("config.json"))
}

#[test]
fn the_best_exact_format_that_the_engine_loads_is_chosen() {
    for (name, engine, format) in [
        ("llama", "vllm", "dense"),
        ("gptq-v1-sym", "vllm", "gptq"),
        ("awq-llama", "sglang", "awq"),
        ("awq-llama", "llama.cpp", "gguf"),
        ("gptq-v2-act-order", "transformers", "gptq"),
        ("gptq-v2-act-order", "vllm", "dense"),
        ("modelopt-fp8-kv", "transformers", "compressed-tensors"),
        ("modelopt-int4-awq", "vllm", "dense"),
        ("fp8-ue8m0", "vllm", "fp8"),
        ("fp8-ue8m0", "sglang", "compressed-tensors"),
        ("gguf/llama-Q4_K_M-00001-of-00002.gguf", "vllm", "dense"),
    ] {
        let run =
            convert(fixture(name), &Scratch::new().path("out"), &format!("--for {engine} --json"));
        let record = run.exits(0).json();
        assert_eq!(record["output"]["format"], format, "{name} for {engine}");
        assert_eq!((&record["exact"], &record["options"]["for"]), (&json!(true), &json!(engine)));
        let dequantized = format == "dense" && name != "llama";
        assert_eq!(record["warnings"].to_string().contains("written as floats"), dequantized);
    }
}

#[test]
fn asymmetric_gptq_moves_to_a_format_that_vllm_loads() {
    let scratch = Scratch::new();
    let warned = convert(fixture("awq-llama"), &scratch.path("gptq"), "--to gptq").exits(0).stderr;
    assert!(warned.contains("vLLM 0.36 and SGLang 1.0.1 will not load this: asymmetric GPTQ"));
    let run = convert(scratch.path("gptq"), &scratch.path("out"), "--for vllm --json").exits(0);
    assert_eq!(run.json()["output"]["format"], "compressed-tensors");
    assert_eq!(run.json()["warnings"], json!([]));
}

#[test]
fn a_refusal_names_the_engine_the_rule_and_what_works() {
    let split = "--quantize W4A16 --group-size 32 --ignore re:.*v_proj";
    let for_experts = "--for transformers --to compressed-tensors --group-size 8 --quantize";
    for (name, flags, words) in [
        ("awq-llama", "--for vllm --to gptq", &["vLLM 0.36", "asymmetric", "`--to awq`"][..]),
        ("gptq-v2-act-order", "--for vllm --to gptq", &["act-order", "`--to awq --allow-lossy`"]),
        ("fp8-ue8m0", "--for sglang --to fp8", &["skips", "`--to compressed-tensors`"]),
        ("modelopt-nvfp4", "--for transformers --to modelopt", &["does not run"]),
        ("mixtral-stacked", &format!("{for_experts} W4A16_ASYM"), &["experts", "zero points"]),
        (
            "mixtral-stacked",
            &format!("{for_experts} W4A16 --ignore re:.*experts"),
            &["experts that depart"],
        ),
        ("llama", &format!("--for vllm {split}"), &["q, k and v", "all the parts"]),
        ("llama", &format!("--for sglang --to awq {split}"), &["q, k and v", "all the parts"]),
        ("llama", "--for vllm --quantize Q8_0", &["as gguf", "another `--quantize`"]),
        ("llama", "--for ollama --to awq", &["Ollama 0.24", "`--to gguf`"]),
        ("gptq-v1-sym", "--for llama.cpp", &["no vocabulary"]),
        ("llama", "--for tgi", &["vllm, sglang, transformers, llama.cpp, ollama"]),
    ] {
        let out = Scratch::new();
        convert(fixture(name), &out.path("out"), flags).refuses(words);
        assert!(out.entries().is_empty());
    }
}

#[test]
fn a_hint_offers_no_format_that_an_engine_rejects_without_saying_so() {
    let (source, out) = (fixture("gptq-v2-act-order"), Scratch::new());
    bloomery!("convert", source, out, "--to=awq")
        .refuses(&["`--to gptq` (not for vLLM or SGLang)"]);
    bloomery!("convert", source, out, "--to=awq", "--for=vllm")
        .refuses(&["hint: `--to dense` is exact"]);
}

#[test]
fn static_fp8_has_the_names_that_its_engine_reads() {
    for (flags, blocks, scales) in [
        ("", None, ["weight_scale", "input_scale"]),
        ("--for sglang", None, ["weight_scale", "input_scale"]),
        ("--for transformers", Some(&Value::Null), ["weight_scale_inv", "activation_scale"]),
    ] {
        let out = Scratch::new();
        convert(fixture("ct-fp8-static"), &out.path("model"), &format!("--to fp8 {flags}"))
            .exits(0);
        let block = &read_json(&out.file("config.json"))["quantization_config"];
        assert_eq!(block["activation_scheme"], "static");
        assert_eq!(block.get("weight_block_size"), blocks);
        let tensors = read_tensors(&out.file("model.safetensors"));
        assert!(
            scales.iter().all(|s| tensors.contains_key(&format!("model.layers.0.mlp.up_proj.{s}")))
        );
    }
}

#[test]
fn exceptions_name_the_fused_module_too() {
    let narrow = "--quantize W4A16 --group-size 32";
    let wide = "--quantize W8A16 --group-size 32 --targets re:.*0.self_attn.[qkv]_proj";
    let config = config_after("llama", &[&format!("--to gptq {narrow} --ignore re:.*1.mlp"), wide]);
    let rules = &config["quantization_config"]["dynamic"];
    assert_eq!(rules[r"+:^model\.layers\.0\.self_attn\.qkv_proj$"]["bits"], 8);
    assert_eq!(rules[r"-:^model\.layers\.1\.mlp\.gate_up_proj$"], json!({}));

    let config = config_after("llama", &[narrow, wide]);
    let group = &config["quantization_config"]["config_groups"]["group_0"];
    assert_eq!(group["weights"]["num_bits"], 8);
    assert_eq!(group["targets"][3], "model.layers.0.self_attn.qkv_proj");
}

#[test]
fn a_quantized_head_is_targeted_by_name() {
    let config = config_after("llama", &["--quantize W4A16 --group-size 32 --targets Linear"]);
    let targets = &config["quantization_config"]["config_groups"]["group_0"]["targets"];
    assert_eq!(*targets, json!(["Linear", "lm_head"]));
}

#[test]
fn a_skip_list_names_the_parent_of_experts_that_are_all_floats() {
    let flags = "--to awq --quantize W4A16 --group-size 8 --ignore re:.*0.mlp.experts";
    let out = Scratch::new();
    convert(fixture("mixtral-stacked"), &out.path("model"), flags).exits(0);
    let config = read_json(&out.file("config.json"));
    let skipped = config["quantization_config"]["modules_to_not_convert"].as_array().unwrap();
    let parents: Vec<_> =
        skipped.iter().filter(|n| n.as_str().unwrap().ends_with("experts")).collect();
    assert_eq!(parents, ["model.layers.0.block_sparse_moe.experts"]);
}

#[test]
fn every_folder_states_a_version_of_transformers() {
    let gguf = "gguf/llama-Q4_K_M-00001-of-00002.gguf";
    assert_eq!(config_after(gguf, &["--to dense"])["transformers_version"], "4.57.0");
    for (stated, written) in [(Value::Null, "4.57.0"), (json!("5.1.0"), "5.1.0")] {
        for name in ["llama", "internvl-chat"] {
            let source = Scratch::copy_of(name).with_config(|config| {
                if let Some(decoder) = config.get_mut("llm_config") {
                    decoder["transformers_version"] = stated.clone();
                }
                config["transformers_version"] = stated.clone();
            });
            bloomery!("convert", source, source.path("out"), "--no-verify").exits(0);
            assert_eq!(read_json(&source.path("out/config.json"))["transformers_version"], written);
        }
    }
}

#[test]
fn yarn_s_amplitude_is_stated_for_sglang_too() {
    // SGLang's `yarn_get_mscale(4)`, which it multiplies by `attn_factor`.
    const DERIVED: f64 = 1.138629436111989;
    for (amplitude, attn_factor) in [(Value::Null, None), (json!(1.5), Some(1.5 / DERIVED))] {
        let source = Scratch::copy_of("qwen2-yarn-window").with_config(|config| {
            config.as_object_mut().unwrap().remove("rope_parameters");
            config["rope_scaling"] =
                json!({"rope_type": "yarn", "factor": 4.0, "attention_factor": amplitude});
        });
        bloomery!("convert", source, source.path("out")).exits(0);
        let config = read_json(&source.path("out/config.json"));
        assert_eq!(config["rope_scaling"].get("attn_factor").and_then(Value::as_f64), attn_factor);
        let again = bloomery!("convert", source.path("out"), source.path("again")).exits(0);
        assert!(!again.stderr.contains("attn_factor"), "{}", again.stderr);
    }
}
