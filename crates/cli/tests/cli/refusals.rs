//! Trouble exits 2, says what to do, and writes nothing.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Scratch, bloomery, edit_tensors, fixture, trace_of};

/// Every verb refuses `model` with `words`, and leaves nothing beside it.
#[track_caller]
fn check(model: &Scratch, words: &[&str]) {
    let before = model.entries();
    bloomery!("convert", model, model.path("out")).refuses(words);
    bloomery!("run", model, "--ids=1", "--trace", model.path("trace")).refuses(words);
    bloomery!("diff", trace_of("llama"), model).refuses(words);
    assert_eq!(model.entries(), before);
}

#[track_caller]
fn check_config(name: &str, edit: impl FnOnce(&mut Value), words: &[&str]) {
    check(&Scratch::copy_of(name).with_config(edit), words);
}

#[test]
fn internlm2_that_claims_to_be_llama() {
    let model = Scratch::copy_of("internlm2").with_config(|config| {
        (config["model_type"], config["architectures"]) =
            (json!("llama"), json!(["LlamaForCausalLM"]));
    });
    check(&model, &["attention.wqkv", "self_attn.q_proj", "the keys fit the family `internlm2`"]);
    let run = bloomery!("convert", model, model.path("out"), "--json").exits(2);
    assert_eq!(run.json()["ledger"]["unmatched"].as_array().unwrap().len(), 20);
    insta::assert_snapshot!(run.stderr);
}

#[test]
fn a_tensor_too_many_or_too_few() {
    let model =
        Scratch::copy_of("llama").with_weights(|tensors| drop(tensors.remove("lm_head.weight")));
    check(&model, &["missing weights", "lm_head.weight"]);
    check_config(
        "llama",
        |config| config["num_hidden_layers"] = json!(1),
        &["unexpected tensors", "model.layers.1."],
    );
    check_config(
        "llama-bias-linear",
        |config| config["mlp_bias"] = json!(false),
        &["unexpected tensors", "up_proj.bias"],
    );
}

#[test]
fn a_missing_path_or_file() {
    check(&Scratch::new(), &["does not exist", "hint"]);
    for (file, words) in [
        ("config.json", "has no config.json"),
        ("model-00002-of-00003.safetensors", "model-00002-of-00003.safetensors"),
    ] {
        let model = Scratch::copy_of("llama-tied-rope3");
        fs::remove_file(model.file(file)).unwrap();
        check(&model, &[words, "hint"]);
    }
    bloomery!("diff", "traces/ref.safetensors", fixture("llama"))
        .refuses(&["traces/ref.safetensors does not exist"]);
}

#[test]
fn a_shard_that_is_cut_off() {
    let model = Scratch::copy_of("llama-tied-rope3");
    let shard = model.file("model-00002-of-00003.safetensors");
    let bytes = fs::read(&shard).unwrap();
    for length in [bytes.len() - 1, 100, 3, 0] {
        fs::write(&shard, &bytes[..length]).unwrap();
        check(&model, &["model-00002-of-00003.safetensors", "cut off", "again"]);
    }
}

#[test]
fn settings_that_are_unknown_or_impossible() {
    check_config("llama", |c| c["rope_parameters"]["rope_type"] = json!("wavy"), &["wavy"]);
    check_config(
        "llama",
        |c| c["rope_parameters"]["mrope_section"] = json!([1]),
        &["mrope_section"],
    );
    check_config("llama", |c| c["rope_interleaved"] = json!(true), &["rope_interleaved"]);
    check_config("llama", |c| c["rope_theta"] = json!(5.0), &["contradicts `rope_theta`"]);
    check_config("llama", |c| c["num_attention_heads"] = json!(0), &["num_attention_heads"]);
    check_config("llama", |c| c["num_hidden_layers"] = json!(1_000_000), &["at most 1024"]);
    check_config(
        "llama",
        |c| c["num_key_value_heads"] = json!(4),
        &["k_proj", "[32, 64]", "[64, 64]"],
    );
    check_config(
        "gemma3",
        |c| c["final_logit_softcapping"] = json!(30.0),
        &["final_logit_softcapping"],
    );
    check_config("mixtral", |c| c["num_experts_per_tok"] = json!(4), &["num_experts_per_tok"]);
}

#[test]
fn quantization_that_is_unknown() {
    let edit = |pointer: &'static str, value: Value| {
        move |config: &mut Value| {
            *config["quantization_config"].pointer_mut(pointer).unwrap() = value
        }
    };
    check_config("ct-w4a16-asym", edit("/quant_method", json!("hqq")), &["hqq"]);
    check_config(
        "ct-w4a16-asym",
        edit("/config_groups/group_0/targets", json!(["Conv1D"])),
        &["`Conv1D`"],
    );
    check_config(
        "ct-w4a16-asym",
        edit("/config_groups/group_0/weights/strategy", json!("attn_head")),
        &["attn_head"],
    );
    check_config(
        "ct-w4a16-asym",
        edit("/transform_config", json!({"a": 1})),
        &["transform_config"],
    );
    let out = Scratch::new();
    bloomery!("convert", fixture("llama"), out, "--quantize=W4A16")
        .refuses(&["128", "--group-size 32"]);
    bloomery!("convert", fixture("llama"), out, "--quantize=W4A16", "--targets=Liner")
        .refuses(&["`Liner`"]);
    bloomery!("convert", fixture("llama"), out, "--quantize=W4A16", "--targets=q_proj")
        .refuses(&["no module is left to quantize"]);
    assert!(out.entries().is_empty());
}

#[test]
fn traces_that_cannot_be_compared() {
    let scratch = Scratch::new();
    let (trace, model) = (scratch.path("trace.safetensors"), fixture("llama"));
    edit_tensors(&trace_of("llama"), &trace, |tensors| {
        let mut unrelated = tensors["model.norm"].clone();
        unrelated.edit(|index, _| (index * index % 13) as f32 - 6.0);
        tensors.retain(|name, _| name == "input_ids");
        tensors.insert("result_output".into(), unrelated);
    });
    bloomery!("diff", trace, model).refuses(&[
        "nothing to compare",
        "result_output",
        "bloomery.trace",
    ]);
    bloomery!("diff", trace, trace_of("llama")).refuses(&["nothing to compare"]);
    bloomery!("diff", model.join("model.safetensors"), model).refuses(&["pass its folder"]);
    bloomery!("diff", trace_of("internlm2"), model).refuses(&["same shape"]);
    bloomery!("diff", fixture("internlm2"), model).refuses(&["different models"]);
    bloomery!("diff", trace_of("llama"), model, "--ids=1,2").refuses(&["different tokens"]);

    let mut ids = Vec::new();
    edit_tensors(&trace_of("llama"), &trace, |tensors| {
        ids = tensors.remove("input_ids").unwrap().ids()
    });
    bloomery!("diff", trace, model).refuses(&["input_ids", "--ids"]);
    bloomery!("diff", trace, model, crate::support::ids_argument(ids)).exits(0);
}

#[test]
fn input_that_cannot_be_run() {
    bloomery!("run", fixture("llama"), "--ids=283").refuses(&["283", "vocabulary"]);
    bloomery!("run", fixture("llama")).refuses(&["--prompt"]);
    bloomery!("run", fixture("llama-dynamic"), "--prompt=hello").refuses(&["tokenizer", "--ids"]);
}
