//! Tokenizers, chat templates and prompts.

use std::fs;

use serde_json::{Value, json};

use super::remove;
use crate::support::{Scratch, bloomery, fixture, read_json};

/// The prompt and ids that transformers gave for the `llama` fixture.
fn expected(key: &str) -> Value {
    read_json(&fixture("llama.expect/text.json"))[key].take()
}

fn prompt() -> String {
    format!("--prompt={}", expected("prompt").as_str().unwrap())
}

#[track_caller]
fn tokenizes_as_the_clean_file(model: &Scratch) {
    let plain = bloomery!("run", model, prompt(), "-n0", "--json").exits(0).json();
    assert_eq!(plain["prompt_ids"], expected("ids"));
    let chat = bloomery!("run", model, prompt(), "--chat", "-n0", "--json").exits(0).json();
    assert_eq!(chat["prompt_ids"], expected("chat_ids"));
}

fn with_tokenizer(edit: impl FnOnce(&mut Value)) -> Scratch {
    Scratch::copy_of("llama").with_json("tokenizer.json", edit)
}

#[test]
fn without_a_tokenizer_everything_works_from_ids() {
    let (model, out) = (fixture("gptq-v1-sym"), Scratch::new());
    let run = bloomery!("run", model, "--ids=1,5", "-n1", "--json").exits(0).json();
    assert_eq!(run["ids"].as_array().unwrap().len(), 1);
    bloomery!("convert", model, out, "--to=awq").exits(0);
    bloomery!("diff", model, out).exits(0);
    bloomery!("run", model, "--prompt=hello").refuses(&["--ids"]);
}

#[test]
fn merges_may_be_strings() {
    tokenizes_as_the_clean_file(&with_tokenizer(|tokenizer| {
        for pair in tokenizer["model"]["merges"].as_array_mut().unwrap() {
            *pair = json!(format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()));
        }
    }));
}

#[test]
fn the_template_may_have_its_own_file_and_is_never_substituted() {
    let mut template = Value::Null;
    let model = Scratch::copy_of("llama")
        .with_json("tokenizer_config.json", |config| template = remove(config, "chat_template"));
    bloomery!("run", model, prompt(), "--chat").refuses(&["no chat template"]);
    fs::write(model.file("chat_template.jinja"), template.as_str().unwrap()).unwrap();
    tokenizes_as_the_clean_file(&model);
}

#[test]
fn saved_truncation_and_padding_never_touch_a_prompt() {
    tokenizes_as_the_clean_file(&with_tokenizer(|tokenizer| {
        tokenizer["truncation"] =
            json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
        tokenizer["padding"] = json!({
            "strategy": {"Fixed": 99}, "direction": "Left", "pad_to_multiple_of": null,
            "pad_id": 277, "pad_type_id": 0, "pad_token": "</s>",
        });
    }));
}

#[test]
fn special_tokens_may_be_objects() {
    tokenizes_as_the_clean_file(&Scratch::copy_of("llama").with_json(
        "tokenizer_config.json",
        |config| {
            for key in ["bos_token", "eos_token"] {
                config[key] =
                    json!({"__type": "AddedToken", "content": config[key], "lstrip": false});
            }
        },
    ));
}

#[test]
fn one_string_under_two_ids_shifts_no_other() {
    let model = with_tokenizer(|tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let mut extra = |id: u32, content: &str| {
            let mut token = added[0].clone();
            (token["id"], token["content"]) = (json!(id), json!(content));
            added.push(token);
        };
        extra(280, "<twice>");
        extra(281, "<twice>");
        extra(282, "<last>");
    });
    tokenizes_as_the_clean_file(&model);
    let run = bloomery!("run", model, "--prompt=<last>", "-n0", "--json").exits(0).json();
    assert_eq!(run["prompt_ids"], json!([276, 282]));
}

#[test]
fn padding_rows_are_never_generated() {
    // The last row would beat the first greedy token, at twice its logit.
    let first = expected("greedy")[0].as_u64().unwrap() as usize;
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        let head = tensors.get_mut("lm_head.weight").unwrap();
        let old = head.floats();
        head.edit(|at, x| if at / 64 == 282 { 2.0 * old[first * 64 + at % 64] } else { x });
    });
    let run = bloomery!("run", model, prompt(), "-n12", "--json").exits(0).json();
    assert_eq!(run["ids"], expected("greedy"));
}

#[test]
fn a_byte_order_mark_changes_no_id() {
    let marked = prompt().replacen('=', "=\u{feff}", 1);
    let plain = bloomery!("run", fixture("llama"), marked, "-n0", "--json").exits(0).json();
    assert_eq!(plain["prompt_ids"], expected("ids"));
    let chat =
        bloomery!("run", fixture("llama"), marked, "--chat", "-n0", "--json").exits(0).json();
    assert_eq!(chat["prompt_ids"], expected("chat_ids"));
}
