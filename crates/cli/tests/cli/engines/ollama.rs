//! The Modelfile that `--for ollama` writes. `tools/consumers/ollama.py` has Ollama render it.

use std::fs;

use serde_json::json;

use super::convert;
use crate::support::{Run, Scratch, bloomery};

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}<|im_start|>assistant\n";

fn with_template(template: &str) -> Scratch {
    Scratch::copy_of("llama")
        .with_json("tokenizer_config.json", |config| config["chat_template"] = template.into())
}

fn write(source: &Scratch, flags: &str) -> Run {
    convert(source.file(""), &source.path("a b.gguf"), &format!("--for ollama {flags}"))
}

fn modelfile(source: &Scratch) -> String {
    fs::read_to_string(source.path("a b.gguf.Modelfile")).unwrap()
}

#[test]
fn it_names_the_file_and_restates_the_template_and_the_sampling() {
    let source = with_template(CHATML).with_json("generation_config.json", |config| {
        (config["do_sample"], config["top_k"]) = (json!(true), json!(20));
    });
    assert!(write(&source, "").exits(0).stdout.contains("a b.gguf.Modelfile"));
    let text = modelfile(&source);
    for line in [
        "FROM \"./a b.gguf\"\n",
        r#"{{ "<|im_start|>system\n" }}{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}"#,
        r#"{{- if not $last }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ end }}"#,
        "PARAMETER top_k 20\n",
    ] {
        assert!(text.contains(line), "{line}\nis not in\n{text}");
    }
}

#[test]
fn a_template_s_text_cannot_end_the_template() {
    let source = with_template(&format!("\"\"\"\nFROM other{CHATML}"));
    write(&source, "").exits(0);
    let text = modelfile(&source);
    assert_eq!((text.matches("\"\"\"").count(), text.matches("\nFROM").count()), (2, 1), "{text}");
}

#[test]
fn a_template_that_cannot_be_restated_is_left_out_with_a_warning() {
    let source =
        with_template("{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}");
    assert!(write(&source, "").exits(0).stderr.contains("has no TEMPLATE"));
    assert!(!modelfile(&source).contains("TEMPLATE"));
}

#[test]
fn an_edited_modelfile_is_never_replaced() {
    let source = with_template(CHATML);
    write(&source, "").exits(0);
    write(&source, "--force").exits(0);
    let edited = modelfile(&source) + "PARAMETER num_ctx 8192\n";
    fs::write(source.path("a b.gguf.Modelfile"), &edited).unwrap();
    write(&source, "--force").refuses(&["not as bloomery wrote it"]);
    assert_eq!(modelfile(&source), edited);
    bloomery!("inspect", source.path("a b.gguf")).exits(0);
}

#[test]
fn a_modelfile_that_outlives_its_model_is_pointed_out() {
    let source = with_template(CHATML);
    write(&source, "").exits(0);
    let again = convert(source.file(""), &source.path("a b.gguf"), "--force").exits(0);
    assert!(again.stderr.contains("Modelfile was not written for this model"), "{}", again.stderr);
    convert(source.file(""), &source.path("new/"), "--for ollama").refuses(&["not a file's name"]);
}
