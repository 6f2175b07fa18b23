//! What the tools behind popular checkpoints leave in them, and the keys that transformers heeds in
//! any family.

use std::fs;

use serde_json::{Value, json};

use super::{is_refused, logits, reads_as, remove, same_as};
use crate::support::{Scratch, Stored, Tensors, bloomery, fixture, read_json, read_tensors};

const UP: &str = "model.layers.1.mlp.up_proj";

fn with(name: &str, settings: Value) -> Scratch {
    Scratch::copy_of(name).with_config(|config| {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

#[test]
fn keys_that_change_any_family_in_transformers_are_refused() {
    for (key, value) in [
        ("is_causal", json!(false)),
        ("is_causal", Value::Null),
        ("use_bidirectional_attention", json!(true)),
        ("attention_chunk_size", json!(4)),
        ("num_kv_shared_layers", json!(1)),
        ("per_layer_config", json!({"1": {"rms_norm_eps": 0.5}})),
        ("configuration_files", json!(["config.4.0.0.json"])),
        ("transformers_weights", json!("other.safetensors")),
        ("layer_types", json!(["full_attention", "chunked_attention"])),
    ] {
        for name in ["llama", "qwen3-bias", "gpt2", "mistral3-wrapper"] {
            is_refused(&with(name, json!({key: value})), &[key]);
        }
    }
}

#[test]
fn the_same_keys_are_read_where_they_change_nothing() {
    let model = with(
        "llama",
        json!({
            "is_causal": true,
            "attention_chunk_size": null,
            "num_kv_shared_layers": 0,
            "per_layer_config": {},
            "transformers_weights": "model.safetensors",
            "layer_types": ["full_attention", "attention"],
            "sliding_window": 4,
        }),
    );
    assert_eq!(same_as(&model, fixture("llama"), &[]).matches("unknown").count(), 0);
    bloomery!("convert", model, model.path("out")).exits(0);
    assert_eq!(read_json(&model.path("out/config.json")).get("transformers_weights"), None);
}

#[test]
fn a_window_that_the_family_lacks_is_refused_if_the_context_reaches_it() {
    for name in ["llama", "internlm2", "gpt2"] {
        is_refused(&with(name, json!({"sliding_window": 4})), &["sliding_window", "decoding"]);
        reads_as(&with(name, json!({"sliding_window": 1 << 20})), name, &[]);
        reads_as(&with(name, json!({"sliding_window": 4, "use_sliding_window": false})), name, &[]);
    }
    let mixed =
        json!({"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]});
    is_refused(&with("mixtral", mixed), &["layer_types", "every layer"]);
}

fn with_yarn(keys: Value) -> Scratch {
    Scratch::copy_of("llama").with_config(|config| {
        let block = config["rope_parameters"].as_object_mut().unwrap();
        let yarn =
            json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64});
        block.extend(
            [yarn, keys].map(|keys| keys.as_object().unwrap().clone()).into_iter().flatten(),
        );
    })
}

#[test]
fn yarns_attn_factor_is_ignored_as_in_transformers_with_a_warning() {
    // DeepSeek-R1-0528-Qwen3-8B's value, which is 1 / (1 + 0.1 ln 4).
    const CANCELLING: f64 = 0.878_248_856_286_941_9;
    let plain = with_yarn(json!({}));
    let words = ["warning", "rope_parameters.attn_factor", "SGLang", "1.0000, not 1.1386"];
    same_as(&with_yarn(json!({"attn_factor": CANCELLING})), &plain, &words);
    same_as(&with_yarn(json!({"extrapolation_factor": 0.5})), &plain, &["extrapolation_factor"]);

    for (keys, same) in [
        (json!({"attn_factor": 1, "extrapolation_factor": 1, "finetuned": true}), plain),
        (
            json!({"attn_factor": CANCELLING, "attention_factor": 1}),
            with_yarn(json!({"attention_factor": 1})),
        ),
    ] {
        assert!(!same_as(&with_yarn(keys), same, &[]).contains("warning"));
    }
}

/// Gives every packed module the bias that AutoGPTQ stores.
fn add_zero_biases(tensors: &mut Tensors) {
    for (name, scales) in tensors.clone() {
        if let Some(module) = name.strip_suffix(".scales") {
            let outputs = scales.shape[1];
            let zeros = Stored { shape: vec![outputs], data: vec![0; 2 * outputs], ..scales };
            tensors.insert(format!("{module}.bias"), zeros);
        }
    }
}

#[test]
fn autogptqs_zero_biases_are_passed_over_and_no_others() {
    let stated = || Scratch::copy_of("gptq-v1-sym").with_weights(add_zero_biases);
    let unstated = stated().with_config(|config| {
        config.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_bias"));
    });
    for model in [stated(), unstated] {
        same_as(&model, fixture("gptq-v1-sym"), &["a bias of zeros"]);
        bloomery!("convert", model, model.path("out")).exits(0);
        let written = read_tensors(&model.path("out/model.safetensors"));
        assert!(written.keys().all(|name| !name.ends_with(".bias")));
        assert_eq!(read_json(&model.path("out/config.json"))["mlp_bias"], false);
    }
    let bias = format!("{UP}.bias");
    let real = stated().with_weights(|all| all.get_mut(&bias).unwrap().edit(|at, _| at as f32));
    is_refused(&real, &["1 unexpected", &bias]);
    let stray =
        stated().with_weights(|all| drop(all.insert("score.bias".into(), all[&bias].clone())));
    is_refused(&stray, &["score.bias"]);
}

#[test]
fn a_note_of_sparsity_with_no_format_and_no_targets_is_passed_over() {
    let note = |format: &str, targets: Value| json!({"format": format, "targets": targets, "global_sparsity": 0.14, "ignore": [UP]});
    let noted = |note: Value| {
        Scratch::copy_of("ct-w4a16-asym")
            .with_config(|config| config["quantization_config"]["sparsity_config"] = note)
    };
    for targets in [json!([]), Value::Null] {
        reads_as(&noted(note("dense", targets.clone())), "ct-w4a16-asym", &[]);
        let alone = json!({"compression_config": {"sparsity_config": note("dense", targets)}});
        reads_as(&with("llama", alone), "llama", &[]);
    }
    is_refused(&noted(note("dense", json!(["Linear"]))), &["sparsity_config"]);
    is_refused(&noted(note("sparse-bitmask", json!([]))), &["sparsity_config"]);
}

/// With an index that puts every tensor in `file`.
fn indexed(name: &str, file: &str) -> Scratch {
    let model = Scratch::copy_of(name);
    let names = read_tensors(&model.file("model.safetensors")).into_keys();
    let index = json!({"weight_map": Value::from_iter(names.map(|name| (name, file)))});
    fs::write(model.file("model.safetensors.index.json"), index.to_string()).unwrap();
    model
}

#[test]
fn mlx_lms_index_of_one_file_earns_no_warning() {
    let model = indexed("llama", "model.safetensors");
    reads_as(&model, "llama", &[]);
    bloomery!("convert", model, model.path("out")).exits(0);
    assert_eq!(logits(model.path("out")).0, logits(&model).0);
    reads_as(&indexed("llama", "model-00001-of-00001.safetensors"), "llama", &["not what"]);
}

#[test]
fn the_missing_part_of_a_quantized_weight_is_named() {
    for (name, part) in [
        ("fp8-ue8m0", "weight_scale_inv"),
        ("modelopt-fp8-kv", "weight_scale"),
        ("modelopt-nvfp4", "weight_scale"),
        ("ct-fp8-static", "weight_scale"),
        ("gptq-v1-sym", "qweight"),
        ("awq-llama", "qweight"),
    ] {
        let key = format!("{UP}.{part}");
        let lose = |model: Scratch| model.with_weights(|all| drop(all.remove(&key).unwrap()));
        let run = bloomery!("run", lose(Scratch::copy_of(name)), "--ids=1", "-n0");
        assert!(!run.refuses(&["1 missing", &format!("{key}\n")]).stderr.contains("unexpected"));
        is_refused(&lose(indexed(name, "model.safetensors")), &[&format!("lacks `{key}`")]);
    }
    // Where the config states no block size, the other modules tell the name.
    let key = format!("{UP}.weight_scale_inv");
    let model = Scratch::copy_of("fp8-ue8m0")
        .with_config(|config| drop(remove(&mut config["quantization_config"], "weight_block_size")))
        .with_weights(|all| drop(all.remove(&key)));
    is_refused(&model, &[&key]);
}
