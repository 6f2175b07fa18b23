//! Chat templates, BOS and stop tokens: where they are kept, and that conversions keep them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::Tokenizer;
use serde_json::{Value, json};

use super::remove;
use crate::support::{Scratch, bloomery, fixture, read_json};

fn tokenizer(path: &Path) -> Tokenizer {
    Model::open(path).unwrap().tokenizer().unwrap().unwrap()
}

#[test]
fn expressions_give_what_jinja2_gives() {
    let model = Scratch::copy_of("llama");
    for (template, text) in read_json(&fixture("text/templates.json")).as_object().unwrap() {
        fs::write(model.file("chat_template.jinja"), template).unwrap();
        let found = tokenizer(&model.file("")).render_chat("Hi");
        assert_eq!(found.unwrap().unwrap(), *text, "{template}");
    }
}

#[test]
fn a_processors_template_reaches_every_output() {
    let expected = read_json(&fixture("llama.expect/text.json"));
    for file in ["chat_template.json", "processor_config.json"] {
        let mut template = Value::Null;
        let model = Scratch::copy_of("llama").with_json("tokenizer_config.json", |config| {
            template = remove(config, "chat_template")
        });
        fs::write(model.file(file), json!({"chat_template": template}).to_string()).unwrap();
        for out in ["out", "m.gguf"].map(|name| model.path(name)) {
            let said = bloomery!("convert", model, out, "--json").exits(0).stdout;
            assert!(said.contains("the chat template renders the same"), "{said}");
            let ids = tokenizer(&out).encode_chat(expected["prompt"].as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), expected["chat_ids"]);
        }
        // transformers' tokenizers read this file, and neither of the others.
        assert_eq!(fs::read_to_string(model.path("out/chat_template.jinja")).unwrap(), template);
    }
}

#[test]
fn named_templates_survive_the_way_to_gguf_and_back() {
    let templates =
        json!([{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]);
    let listed = Scratch::copy_of("llama")
        .with_json("tokenizer_config.json", |config| config["chat_template"] = templates.clone());
    let filed = Scratch::copy_of("llama");
    fs::write(filed.file("chat_template.jinja"), "A").unwrap();
    fs::create_dir(filed.file("additional_chat_templates")).unwrap();
    fs::write(filed.file("additional_chat_templates/tool_use.jinja"), "B").unwrap();
    for model in [listed, filed] {
        bloomery!("convert", model, model.path("m.gguf")).exits(0);
        bloomery!("convert", model.path("m.gguf"), model.path("out"), "--to=dense").exits(0);
        assert_eq!(read_json(&model.path("out/tokenizer_config.json"))["chat_template"], templates);
    }
}

#[test]
fn add_bos_token_wins_in_gguf_as_in_llama_cpps_converter_with_a_warning() {
    let stating = |key: &str, value: bool| {
        Scratch::copy_of("llama")
            .with_json("tokenizer_config.json", |config| config[key] = json!(value))
    };
    let silent = stating("add_bos_token", true)
        .with_json("tokenizer.json", |file| file["post_processor"] = Value::Null);
    // In the fixture, "a" is 64, BOS 276 and EOS 277.
    for (model, warning, ids) in [
        (silent, Some("`add_bos_token` is true"), &[276, 64][..]),
        (stating("add_bos_token", false), Some("`add_bos_token` is false"), &[64]),
        (stating("add_eos_token", true), Some("`add_eos_token` is true"), &[276, 64, 277]),
        (stating("add_bos_token", true), None, &[276, 64]),
    ] {
        let gguf = model.path("m.gguf");
        let run = bloomery!("convert", model, gguf).exits(0);
        let said = run.stdout + &run.stderr;
        assert_eq!(said.contains(warning.unwrap_or("transformers 5")), warning.is_some(), "{said}");
        assert_eq!(tokenizer(&gguf).encode("a").unwrap(), ids);
        let report = bloomery!("diff", model, gguf, "--ids=1,2", "--json").exits(0).json();
        assert_eq!(report["settings"].to_string().contains("a prompt"), warning.is_some());
    }
}

#[test]
fn a_folder_gets_the_stops_that_llama_cpp_knows_by_their_text() {
    let (gguf, scratch) = (fixture("gguf/mistral3.gguf"), Scratch::new());
    let mut stops = read_json(&fixture("gguf/mistral3.json"))["stops"].take();
    // In this vocabulary it is no special token, but an HTML tag.
    remove(&mut stops, "</s>");
    let ids = |all: Vec<&Value>| BTreeSet::from_iter(all.iter().map(|id| id.as_u64().unwrap()));
    bloomery!("convert", gguf, scratch, "--to=dense").exits(0);
    for file in ["config.json", "generation_config.json"] {
        let stated = read_json(&scratch.file(file))["eos_token_id"].take();
        assert_eq!(
            ids(stated.as_array().unwrap().iter().collect()),
            ids(stops.as_object().unwrap().values().collect())
        );
    }
    bloomery!("diff", gguf, scratch).exits(0);
    bloomery!("diff", scratch, gguf).exits(0);
}

#[test]
fn a_stop_that_llama_cpp_knows_needs_none_of_ggufs_three_keys() {
    let with = |ids: Value| crate::text_io::with_stops(ids);
    let model = with(json!([277, 279, 280, 281]));
    bloomery!("convert", model, model.path("m.gguf")).exits(0);
    let model = with(json!([277, 278, 280, 281]));
    bloomery!("convert", model, model.path("m.gguf")).refuses(&["[281] are left out"]);
    let model = with(json!(277));
    let said = bloomery!("convert", model, model.path("m.gguf"), "--json").exits(0).stdout;
    assert!(said.contains("llama.cpp also stops at <|im_end|>"), "{said}");
}
