//! The spellings of config.json.

use std::fs;

use serde_json::{Value, json};

use super::{is_refused, logits, reads_as, remove, same_as};
use crate::support::{Scratch, bloomery, fixture};

fn llama_with(settings: Value) -> Scratch {
    Scratch::copy_of("llama").with_config(|config| {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

#[test]
fn python_floats_are_read_in_every_file_and_carried() {
    let model = Scratch::copy_of("gptq-v1-sym");
    fs::write(model.file("generation_config.json"), r#"{"top_k": 1}"#).unwrap();
    for file in ["config.json", "quantize_config.json", "generation_config.json"] {
        let notes = r#"{"a": NaN, "b": [-Infinity], "c": {"__float__": "Infinity"},"#;
        let text = fs::read_to_string(model.file(file)).unwrap().replacen('{', notes, 1);
        fs::write(model.file(file), text).unwrap();
    }
    reads_as(&model, "gptq-v1-sym", &["unknown config keys"]);
    bloomery!("convert", model, model.path("out")).exits(0);
    let config = fs::read_to_string(model.path("out/config.json")).unwrap();
    assert!(config.contains(r#""a": NaN"#) && config.contains("__float__"), "{config}");
}

#[test]
fn null_means_absent() {
    let nulls = json!({"rope_scaling": null, "quantization_config": null, "mlp_bias": null, "hidden_act": null});
    reads_as(&llama_with(nulls), "llama", &[]);
}

#[test]
fn the_end_of_a_sequence_is_one_id_or_a_list() {
    // The second and third of the greedy tokens that transformers gives.
    for (eos, length) in [(json!(99), 3), (json!([5, 266]), 2)] {
        let model = llama_with(json!({"eos_token_id": eos}));
        let run = bloomery!("run", model, "--prompt=The café in 東京 serves tea, 5€", "--json");
        assert_eq!(run.exits(0).json()["ids"].as_array().unwrap().len(), length);
    }
}

#[test]
fn a_nested_decoder_config_wins_and_a_conflict_is_reported() {
    for level in ["text_config", "llm_config"] {
        let model = Scratch::copy_of("llama").with_config(|config| {
            *config = json!({"model_type": "llama", "rms_norm_eps": 0.5, level: config});
        });
        reads_as(&model, "llama", &["rms_norm_eps", level]);
    }
}

#[test]
fn rope_and_dtype_have_several_spellings() {
    for (block, kind) in [
        ("rope_parameters", "rope_type"),
        ("rope_parameters", "type"),
        ("rope_scaling", "rope_type"),
    ] {
        let model = Scratch::copy_of("llama-bias-linear").with_config(|config| {
            remove(config, "rope_scaling");
            config[block] = json!({kind: "linear", "factor": 4.0});
            if block == "rope_parameters" {
                config[block]["rope_theta"] = remove(config, "rope_theta");
            }
            // The tensors are f32, and their headers decide.
            remove(config, "torch_dtype");
            config["dtype"] = json!("bfloat16");
        });
        reads_as(&model, "llama-bias-linear", &[]);
    }
}

#[test]
fn an_unknown_rope_type_is_refused_by_name() {
    is_refused(&llama_with(json!({"rope_parameters": {"rope_type": "spiral"}})), &["spiral"]);
}

#[test]
fn an_explicit_head_dim_is_checked_against_the_shapes() {
    // The fixture's 16 is not its 64 / 8.
    is_refused(&llama_with(json!({"head_dim": 8})), &["q_proj", "[128, 64]", "[64, 64]"]);
    is_refused(&llama_with(json!({"head_dim": null})), &["q_proj", "[128, 64]"]);
}

#[test]
fn the_sliding_window_switch_is_honoured_and_layer_types_are_preferred() {
    let qwen2 = |settings: Value| {
        let model = llama_with(settings).with_config(|config| {
            (config["model_type"], config["sliding_window"]) = (json!("qwen2"), json!(3));
        });
        model.with_weights(|tensors| {
            for (layer, (name, len)) in
                (0..2).flat_map(|n| [("q", 128), ("k", 32), ("v", 32)].map(|p| (n, p)))
            {
                let mut zeros = super::one_float();
                (zeros.shape, zeros.data) = (vec![len], vec![0; 4 * len]);
                tensors.insert(format!("model.layers.{layer}.self_attn.{name}_proj.bias"), zeros);
            }
        })
    };
    let on =
        |settings| qwen2(settings).with_config(|config| config["use_sliding_window"] = json!(true));
    let (full, sliding) = (
        qwen2(json!({"use_sliding_window": false, "max_window_layers": 0})),
        on(json!({"max_window_layers": 0})),
    );
    same_as(&full, fixture("llama"), &[]);
    assert!(logits(&sliding).0 != logits(&full).0);
    same_as(
        &on(json!({"max_window_layers": 0, "layer_types": vec!["full_attention"; 2]})),
        &full,
        &[],
    );
    same_as(
        &on(json!({"max_window_layers": 2, "layer_types": vec!["sliding_attention"; 2]})),
        &sliding,
        &[],
    );
}

#[test]
fn absent_keys_take_the_familys_defaults_and_tensors_decide_about_biases() {
    let absent = ["attention_bias", "mlp_bias", "hidden_act", "rope_theta", "tie_word_embeddings"];
    let model = Scratch::copy_of("llama-bias-linear");
    let model =
        model.with_config(|config| absent.into_iter().for_each(|key| drop(remove(config, key))));
    reads_as(&model, "llama-bias-linear", &[]);

    let unstated =
        Scratch::copy_of("llama").with_config(|config| drop(remove(config, "rms_norm_eps")));
    same_as(&unstated, llama_with(json!({"rms_norm_eps": 1e-6})), &[]);
}
