//! What is derived from a list of blocks is consistent, in every family.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::container::Store;
use crate::family::{FAMILIES, Family, Naming};

fn try_read(mut config: Value) -> crate::Result<Settings> {
    config.as_object_mut().unwrap().entry("num_hidden_layers").or_insert(json!(3));
    let config = Config::new(config.as_object().unwrap(), "config.json");
    Family::of(&config)?.settings(&config, &Store::default())
}

fn read(config: Value) -> Settings {
    try_read(config).unwrap()
}

fn every_family() -> impl Iterator<Item = Settings> {
    // Six layers have one of each type.
    FAMILIES
        .iter()
        .map(|family| read(json!({"model_type": family.model_type, "num_hidden_layers": 6})))
}

fn differences(a: Value, b: Value) -> Vec<String> {
    let found = read(a).differences(&read(b)).into_iter();
    found.map(|(name, ours, theirs)| format!("{name}: {ours} / {theirs}")).collect()
}

#[test]
fn the_stages_read_every_role_once_and_in_order() {
    for settings in every_family() {
        let (graph, roles) = (Graph::new(&settings, false), Role::all(&settings));
        let read: Vec<_> = graph
            .stages
            .iter()
            .flat_map(|stage| stage.op.modules().iter().chain(stage.op.parameters()))
            .collect();
        assert_eq!(read, roles.iter().map(|role| &role.name).collect::<Vec<_>>());
    }
}

#[test]
fn no_two_stages_share_a_place_or_a_name() {
    for settings in every_family() {
        let (graph, mut taken) = (Graph::new(&settings, false), BTreeSet::new());
        for (id, stage) in graph.stages.iter().enumerate() {
            assert_eq!(graph.at(stage.place), Some(id));
            for name in BTreeSet::from_iter(stage.names()) {
                assert!(taken.insert(name), "{name}");
            }
        }
    }
}

#[test]
fn a_written_config_reads_back_as_the_same_settings() {
    for (family, settings) in FAMILIES.iter().zip(every_family()) {
        let mut written = Naming::of(family).write_config(&settings, Default::default()).unwrap();
        written.insert("num_hidden_layers".into(), settings.layers.len().into());
        assert_eq!(settings.differences(&read(written.into())), [], "{}", family.model_type);
    }
}

#[test]
fn a_key_that_no_layer_uses_is_still_written_and_compared() {
    let config = |inner: usize| json!({"model_type": "qwen3_moe", "intermediate_size": inner});
    let settings = read(config(77));
    assert!(settings.layers.iter().all(|layer| layer.moe().is_some()));
    let family = FAMILIES.iter().find(|family| family.model_type == "qwen3_moe").unwrap();
    let written = Naming::of(family).write_config(&settings, Default::default()).unwrap();
    assert_eq!(written["intermediate_size"], 77);
    assert_eq!(differences(config(77), config(78)), ["intermediate_size: 77 / 78"]);
}

#[test]
fn a_setting_of_some_layers_names_them() {
    let windowed =
        json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(
        differences(windowed, json!({"model_type": "qwen2"})),
        ["sliding_window: 4096 in layers [1, 2] / none"]
    );
}

#[test]
fn one_rope_is_one_difference_whether_or_not_the_layers_slide() {
    for family in ["llama", "mistral", "gemma3_text"] {
        let config = |theta: f64| json!({"model_type": family, "rope_theta": theta});
        assert_eq!(differences(config(500.0), config(1e4)), ["rope: theta 500 / theta 10000"]);
    }
}

#[test]
fn a_config_that_cannot_be_run_as_stated_is_refused_by_its_key() {
    let cases = [
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "topk_method", json!("greedy")),
        ("deepseek_v3", "moe_layer_freq", json!(2)),
        ("deepseek_v3", "n_group", json!(7)),
        ("deepseek_v3", "n_group", json!(256)),
        ("deepseek_v3", "topk_group", json!(9)),
        ("deepseek_v3", "num_experts_per_tok", json!(129)),
        ("deepseek_v3", "num_key_value_heads", json!(8)),
        ("deepseek_v3", "head_dim", json!(192)),
        ("glm4_moe_lite", "first_k_dense_replace", json!(2)),
        ("glm4_moe_lite", "mlp_layer_types", json!(["dense"])),
        ("qwen3_next", "linear_num_key_heads", json!(5)),
        ("qwen3_next", "attn_output_gate", json!(false)),
        ("qwen3_next", "layer_types", json!(vec!["sliding_attention"; 3])),
        ("qwen3_5_moe_text", "mlp_only_layers", json!([0])),
        ("smollm3", "no_rope_layers", json!([1])),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "num_kv_shared_layers", json!(1)),
        ("gemma4_text", "global_head_dim", json!(0)),
        ("gemma4_text", "per_layer_config", json!({"7": {}})),
        ("gemma4_text", "per_layer_config", json!({"0": {"head_dim": 8}})),
        ("gemma4_text", "per_layer_config", json!({"2": {"intermediate_size": 8}})),
        ("gemma4_text", "vocab_size_per_layer_input", json!(5)),
        ("granite", "num_kv_shared_layers", json!(1)),
    ];
    for (family, key, value) in cases {
        let error = try_read(json!({"model_type": family, key: value})).unwrap_err().to_string();
        assert!(error.contains(key), "{family}, {key}: {error}");
    }
}

#[test]
fn gemma_4_s_published_keys_for_its_heads_mean_what_transformers_saves() {
    let config = |key: &str, value| {
        let mut config = json!({"model_type": "gemma4_text", "attention_k_eq_v": true, key: value});
        config["num_global_key_value_heads"] = json!(2);
        config
    };
    let saved =
        config("per_layer_config", json!({"02": {"head_dim": 128, "num_key_value_heads": 2}}));
    assert_eq!(differences(config("global_head_dim", json!(128)), saved.clone()), [""; 0]);
    assert_ne!(differences(config("global_head_dim", json!(64)), saved), [""; 0]);
}

#[test]
fn the_layers_that_have_no_rope_are_compared() {
    let config = |layers: [u8; 3]| json!({"model_type": "smollm3", "no_rope_layers": layers});
    let expected = "rope: theta 2000000 in layers [0, 1] / theta 2000000 in layers [0, 2]";
    assert_eq!(differences(config([1, 1, 0]), config([1, 0, 1])), [expected]);
}
