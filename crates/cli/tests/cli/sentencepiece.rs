//! Folders whose only tokenizer is a SentencePiece model, against the `sentencepiece` library's ids.

use std::fs;
use std::path::Path;

use bloomery_checkpoint::Model;
use serde_json::json;

use crate::support::{Scratch, bloomery, fixture, read_json};

const TOKENIZERS: [&str; 4] = ["internlm2", "prefixed", "normalized", "unigram"];

/// A tiny InternLM2 with the tokenizer `name`.
fn folder_with(name: &str) -> Scratch {
    let scratch = Scratch::copy_of("sentencepiece/internlm2");
    for file in ["tokenizer.model", "tokenizer_config.json"] {
        fs::write(
            scratch.file(file),
            fs::read(fixture("sentencepiece").join(name).join(file)).unwrap(),
        )
        .unwrap();
    }
    scratch
}

#[track_caller]
fn check_ids(model: &Path, name: &str) {
    let tokenizer = Model::open(model).unwrap().tokenizer().unwrap().unwrap();
    for (text, ids) in read_json(&fixture("sentencepiece/ids.json"))[name].as_object().unwrap() {
        let found = tokenizer.encode(text).unwrap();
        assert_eq!(json!(found), *ids, "{name}: {text:?}");
        if name != "normalized" && !text.contains("<|") && !text.contains("<IMG") {
            assert_eq!(tokenizer.decode(&found).unwrap(), *text, "{name}");
        }
    }
}

#[test]
fn ids_are_those_of_sentencepiece() {
    for name in TOKENIZERS {
        check_ids(&folder_with(name).file(""), name);
    }
}

#[test]
fn convert_writes_a_tokenizer_json_that_needs_no_remote_code() {
    for name in TOKENIZERS {
        let source = folder_with(name);
        fs::write(source.file("tokenization_internlm2.py"), "").unwrap();
        bloomery!("convert", source, source.path("out")).exits(0);
        let config = read_json(&source.path("out/tokenizer_config.json"));
        assert_eq!(
            (&config["tokenizer_class"], config.get("auto_map")),
            (&json!("PreTrainedTokenizerFast"), None)
        );
        assert!(!source.path("out/tokenization_internlm2.py").exists());
        fs::remove_file(source.path("out/tokenizer.model")).unwrap();
        check_ids(&source.path("out"), name);
    }
}

#[test]
fn gguf_keeps_the_ids_whether_from_the_model_or_from_its_json() {
    let source = folder_with("internlm2");
    bloomery!("convert", source, source.path("folder")).exits(0);
    for (from, to) in [("model", "a.gguf"), ("folder", "b.gguf")] {
        bloomery!("convert", source.path(from), source.path(to)).exits(0);
        check_ids(&source.path(to), "internlm2");
    }
}

#[test]
fn what_llama_cpp_would_tokenize_otherwise_is_a_loss() {
    for (name, why) in [("normalized", "normalizer"), ("unigram", "unigram")] {
        let source = folder_with(name);
        bloomery!("convert", source, source.path("m.gguf")).refuses(&[why, "--allow-lossy"]);
        bloomery!("convert", source, source.path("m.gguf"), "--allow-lossy").exits(0);
    }
}

#[test]
fn a_damaged_model_is_refused() {
    let source = folder_with("internlm2");
    let whole = fs::read(source.file("tokenizer.model")).unwrap();
    for length in (0..whole.len()).step_by(97) {
        fs::write(source.file("tokenizer.model"), &whole[..length]).unwrap();
        assert!(Model::open(&source.file("")).unwrap().tokenizer().is_err(), "{length}");
    }
    bloomery!("run", source, "--prompt=a").refuses(&["tokenizer.model", "hint"]);
}
