//! Towers, draft layers and unused weights, which are not run and yet are kept.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Scratch, Tensors, bloomery, fixture, read_json, read_tensors};

const WRAPPERS: [&str; 3] = ["ministral3-wrapper", "qwen3_5-moe-wrapper", "gemma4-wrapper"];
const DRAFT: &str = "model.layers.2.";
const BIAS: &str = "model.layers.1.mlp.gate.e_score_correction_bias";

fn tensors(model: &Scratch, folder: &str) -> Tensors {
    read_tensors(&model.path(folder).join("model.safetensors"))
}

fn config(model: &Scratch, folder: &str) -> Value {
    read_json(&model.path(folder).join("config.json"))
}

fn outside_decoder(mut all: Tensors) -> Tensors {
    all.retain(|name, _| !name.contains("language_model.") && !name.starts_with("lm_head"));
    all
}

/// Makes layer 1 a draft layer too.
fn add_draft(all: &mut Tensors) {
    for (name, tensor) in all.clone() {
        let copy = name.strip_prefix("model.layers.1.").map(|rest| format!("{DRAFT}{rest}"));
        all.extend(copy.map(|name| (name, tensor)));
    }
    all.insert(format!("{DRAFT}enorm.weight"), all["model.norm.weight"].clone());
}

#[test]
fn a_wrapper_keeps_its_tensors_its_config_and_its_processor() {
    for name in WRAPPERS {
        let model = Scratch::copy_of(name);
        fs::write(model.file("preprocessor_config.json"), "{}").unwrap();
        let record = bloomery!("convert", model, model.path("out"), "--json").exits(0).json();
        assert!(tensors(&model, "out") == tensors(&model, "model"), "{name}");
        assert!(model.path("out/preprocessor_config.json").exists());
        assert_eq!(record["source"]["ignored_tensors"], json!({}));
        assert!(
            record["proof"]["shown"].to_string().contains("carried tensors decode to the source's")
        );
        let (old, new) = (config(&model, "model"), config(&model, "out"));
        old.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&new[key], value));
    }
}

#[test]
fn a_tower_stays_in_floats_and_the_config_says_so_unless_it_is_a_target() {
    let model = Scratch::copy_of("qwen3_5-moe-wrapper");
    bloomery!("convert", model, model.path("out"), "--quantize=W8A8").exits(0);
    assert!(outside_decoder(tensors(&model, "out")) == outside_decoder(tensors(&model, "model")));
    let ignore = config(&model, "out")["quantization_config"]["ignore"].take();
    for entry in [
        "model.visual.merger.linear_fc1",
        r"re:(.*\.)?visual\.",
        "model.language_model.layers.0.linear_attn.in_proj_a",
        "model.language_model.layers.0.mlp.shared_expert_gate",
    ] {
        assert!(ignore.as_array().unwrap().contains(&json!(entry)), "{entry}: {ignore}");
    }

    bloomery!("convert", model, model.path("all"), "--quantize=W8A8", "--targets=Linear").exits(0);
    let all = tensors(&model, "all");
    assert_eq!(all["model.visual.merger.linear_fc1.weight"].dtype, Dtype::I8);
    for gate in ["mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_b"] {
        assert_eq!(all[&format!("model.language_model.layers.0.{gate}.weight")].dtype, Dtype::BF16);
    }
}

#[test]
fn text_only_leaves_the_towers_and_keeps_the_rest() {
    const UNUSED: &str = "layers.3.self_attn.k_proj.weight";
    for name in WRAPPERS {
        let model = Scratch::copy_of(name).with_weights(|all| {
            let own = all.get("model.language_model.layers.1.self_attn.k_proj.weight").cloned();
            let own = own.filter(|_| name.starts_with("gemma4"));
            all.extend(own.map(|own| (format!("model.language_model.{UNUSED}"), own)));
        });
        bloomery!("convert", model, model.path("out"), "--text-only").exits(0);
        let (all, config) = (tensors(&model, "out"), config(&model, "out"));
        assert!(all.keys().all(|name| !name.contains("vis") && !name.contains("language_model")));
        assert_eq!(all.contains_key(&format!("model.{UNUSED}")), name.starts_with("gemma4"));
        assert!(config["architectures"][0].as_str().unwrap().ends_with("ForCausalLM"));
        assert_eq!(config.get("vision_config"), None);
    }
}

#[test]
fn a_quantized_draft_layer_follows_the_model_into_each_format() {
    let model = Scratch::new();
    let flags = ["--quantize=FP8_BLOCK", "--group-size=16", "--to=fp8"];
    bloomery!("convert", fixture("deepseek-v3"), model, flags[0], flags[1], flags[2]).exits(0);
    let model = model.with_weights(add_draft);
    for to in ["fp8", "compressed-tensors", "dense"] {
        bloomery!("convert", model, model.path(to), "--to", to).exits(0);
        let all = tensors(&model, to);
        let projections = all.iter().filter(|(name, _)| name.contains("_proj"));
        let of_draft = projections.filter_map(|(name, own)| Some((name.strip_prefix(DRAFT)?, own)));
        let same = of_draft.map(|(rest, own)| all[&format!("model.layers.1.{rest}")] == *own);
        assert_eq!(same.collect::<Vec<_>>(), vec![true; if to == "dense" { 35 } else { 70 }]);
    }
    assert!(tensors(&model, "fp8") == tensors(&model, "model"));
}

#[test]
fn a_draft_layer_in_floats_is_named_in_the_skip_list() {
    let model = Scratch::copy_of("deepseek-v3").with_weights(add_draft);
    let flags = ["--quantize=FP8_BLOCK", "--group-size=16", "--to=fp8"];
    bloomery!("convert", model, model.path("out"), flags[0], flags[1], flags[2]).exits(0);
    let skipped = config(&model, "out")["quantization_config"]["ignored_layers"].take();
    for name in ["self_attn.o_proj", "mlp.experts"] {
        assert!(skipped.as_array().unwrap().contains(&json!(format!("{DRAFT}{name}"))), "{name}");
    }
}

#[test]
fn a_routing_bias_in_f32_keeps_its_type() {
    let model = Scratch::copy_of("deepseek-v3").with_weights(|all| {
        let bias = all.get_mut(BIAS).unwrap();
        bias.set_floats(Dtype::F32, &bias.floats().iter().map(|x| x + 1e-4).collect::<Vec<_>>());
        add_draft(all);
    });
    bloomery!("convert", model, model.path("out"), "--dtype=f16").exits(0);
    let (old, new) = (tensors(&model, "model"), tensors(&model, "out"));
    for (name, tensor) in &new {
        match name.ends_with("correction_bias") {
            true => assert_eq!(tensor, &old[name]),
            false => assert_eq!(tensor.dtype, Dtype::F16, "{name}"),
        }
    }
}

#[test]
fn inspect_finds_a_nan_in_a_tower() {
    let model = Scratch::copy_of("gemma4-wrapper").with_weights(|all| {
        all.get_mut("model.embed_vision.embedding_projection.weight")
            .unwrap()
            .edit(|_, _| f32::NAN);
    });
    let report = bloomery!("inspect", model).exits(1).stdout;
    assert!(report.contains("non-finite-weight") && report.contains("embed_vision"), "{report}");
}

#[test]
fn a_variant_that_the_family_does_not_run_is_converted_with_no_family() {
    let model = Scratch::copy_of("gemma4-experts")
        .with_config(|config| config["use_bidirectional_attention"] = json!("all"));
    bloomery!("run", model, "--ids=1").refuses(&["use_bidirectional_attention"]);
    let run = bloomery!("convert", model, model.path("out"), "--python=/nonexistent/python");
    assert!(run.exits(0).stderr.contains("use_bidirectional_attention"));
    assert!(tensors(&model, "out") == tensors(&model, "model"));
}
