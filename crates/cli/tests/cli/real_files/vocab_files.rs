//! Tokenizers made of vocab.json and merges.txt, against transformers' ids.

use std::fs;
use std::path::Path;

use bloomery_checkpoint::Model;
use serde_json::{Value, json};

use crate::support::{Scratch, bloomery, fixture, folder_from, read_json};

fn cases() -> Value {
    read_json(&fixture("text/tokenizers.json"))
}

fn folder_of(case: &Value) -> Scratch {
    let model = Scratch::copy_of(case["model"].as_str().unwrap());
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(model.file(name)).ok();
    }
    for name in ["vocab.json", "merges.txt"] {
        fs::write(model.file(name), fs::read(fixture("text").join(name)).unwrap()).unwrap();
    }
    for (name, content) in case["files"].as_object().unwrap() {
        fs::write(model.file(name), content.to_string()).unwrap();
    }
    model
}

#[track_caller]
fn check(model: &Path, name: &str, case: &Value) {
    let tokenizer = Model::open(model).unwrap().tokenizer().unwrap().unwrap();
    assert_eq!(json!(tokenizer.eos_id()), case["eos"], "{name}");
    for (at, (text, ids)) in case["ids"].as_object().unwrap().iter().enumerate() {
        let found = tokenizer.encode(text).unwrap();
        assert_eq!(json!(found), *ids, "{name}: {text:?}");
        assert_eq!(tokenizer.decode(&found).unwrap(), case["decoded"][at], "{name}");
    }
}

#[test]
fn ids_are_those_of_transformers_before_and_after_a_conversion() {
    for (name, case) in cases().as_object().unwrap() {
        let model = folder_of(case);
        check(&model.file(""), name, case);
        // The other models have fewer rows than there are tokens, so they cannot run the proof.
        let verify = if case["model"] == "llama" { "--json" } else { "--no-verify" };
        bloomery!("convert", model, model.path("out"), verify).exits(0);
        fs::remove_file(model.path("out/vocab.json")).unwrap();
        check(&model.path("out"), name, case);
    }
}

#[test]
fn gguf_gets_the_vocabulary_or_names_what_it_would_lose() {
    let case = &cases()["gpt2-unlisted-specials"];
    let model = folder_of(case);
    bloomery!("convert", model, model.path("m.gguf")).exits(0);
    check(&model.path("m.gguf"), "gguf", case);
    let spaced = folder_of(&cases()["gpt2-with-bos-and-space"]);
    bloomery!("convert", spaced, spaced.path("m.gguf")).refuses(&["add_prefix_space"]);
}

#[test]
fn windows_line_ends_and_blank_lines_change_no_merge() {
    let case = &cases()["qwen2-fine-tuned"];
    let model = folder_of(case);
    let merges = fs::read_to_string(model.file("merges.txt")).unwrap();
    fs::write(model.file("merges.txt"), format!("\u{feff}{}\r\n", merges.replace('\n', "\r\n")))
        .unwrap();
    check(&model.file(""), "crlf", case);
}

#[test]
fn another_class_is_never_guessed_at() {
    let model = folder_of(&cases()["qwen2-fine-tuned"])
        .with_json("tokenizer_config.json", |config| {
            config["tokenizer_class"] = json!("CLIPTokenizer")
        });
    bloomery!("run", model, "--ids=1,2", "-n1").exits(0);
    bloomery!("run", model, "--prompt=a").refuses(&["CLIPTokenizer", "--ids"]);
}

#[test]
fn files_that_do_not_belong_together_are_refused() {
    for (file, content, words) in [
        ("merges.txt", "h e\nno such\n", "line 2"),
        ("merges.txt", "", "has 0 merges"),
        ("vocab.json", "{}", "no tokens"),
        ("vocab.json", r#"{"a": 4000000000}"#, "4000000000"),
        ("added_tokens.json", r#"{"<new>": 5}"#, "the id 5"),
    ] {
        let model = folder_of(&cases()["qwen2-older-files"]);
        fs::write(model.file(file), content).unwrap();
        bloomery!("run", model, "--prompt=a").refuses(&[file, words]);
    }
}

#[test]
#[ignore = "needs BLOOMERY_GPT2"]
fn gpt2s_own_files_give_the_ids_of_its_tokenizer_json() {
    let (source, scratch) = (folder_from("BLOOMERY_GPT2").canonicalize().unwrap(), Scratch::new());
    for name in ["config.json", "model.safetensors", "vocab.json", "merges.txt"] {
        std::os::unix::fs::symlink(source.join(name), scratch.path(name)).unwrap();
    }
    let [whole, parts] = [source, scratch.path("")]
        .map(|path| Model::open(&path).unwrap().tokenizer().unwrap().unwrap());
    assert_eq!(parts.tokens(), whole.tokens());
    let text = fs::read_to_string(fixture("README.md")).unwrap() + "<|endoftext|> 你好 🙂";
    assert_eq!(parts.encode(&text).unwrap(), whole.encode(&text).unwrap());
}
