//! What is derived from a list of blocks is consistent, in every family.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::container::Store;
use crate::family::{FAMILIES, Family, Naming};

fn read(mut config: Value) -> Settings {
    config["num_hidden_layers"] = json!(3);
    let config = Config::new(config.as_object().unwrap(), "config.json");
    Family::of(&config).unwrap().settings(&config, &Store::default()).unwrap()
}

fn every_family() -> impl Iterator<Item = Settings> {
    FAMILIES.iter().map(|family| read(json!({"model_type": family.model_type})))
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
        let written = Naming::of(family).write_config(&settings, Default::default()).unwrap();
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
