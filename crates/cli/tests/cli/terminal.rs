//! A file's text never reaches the terminal as an escape code, or as a line of its own.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Run, Scratch, bloomery, edit_tensors, fixture, read_json, trace_of};

const HOSTILE: &str = "\u{1b}[2J\u{9b}\r\nFORGED";

/// Whether it printed the text at all.
#[track_caller]
fn shows_safely(run: Run) -> bool {
    let printed = run.stdout + &run.stderr;
    assert!(!printed.contains(|c: char| c.is_control() && c != '\n'), "{printed:?}");
    assert!(!printed.lines().any(|line| line.trim_start().starts_with("FORGED")), "{printed}");
    printed.contains("FORGED")
}

fn in_every_verb(model: &Scratch, clean: &str) -> bool {
    let runs = [
        bloomery!("inspect", model),
        bloomery!("inspect", model, "--json"),
        bloomery!("run", model, "--chat", "--prompt=a", "-n0"),
        bloomery!("diff", fixture(clean), model, "--ids=1,2"),
        bloomery!("convert", model, model.path("out")),
        bloomery!("convert", model, model.path("out.gguf")),
    ];
    runs.map(shows_safely).contains(&true)
}

/// The JSON pointer of each string in `value`.
fn strings(value: &Value, at: String) -> Vec<String> {
    match value {
        Value::String(_) => vec![at],
        Value::Array(all) => {
            all.iter().take(1).flat_map(|x| strings(x, format!("{at}/0"))).collect()
        }
        Value::Object(all) => {
            all.iter().flat_map(|(key, x)| strings(x, format!("{at}/{key}"))).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn every_string_of_a_config_is_printed_as_text() {
    let mut shown = 0;
    for (name, file) in [("ct-w4a16-asym", "config.json"), ("llama", "tokenizer_config.json")] {
        for pointer in strings(&read_json(&fixture(name).join(file)), String::new()) {
            let model = Scratch::copy_of(name)
                .with_json(file, |config| *config.pointer_mut(&pointer).unwrap() = HOSTILE.into());
            shown += usize::from(in_every_verb(&model, name));
        }
    }
    assert!(shown >= 5, "{shown}");
}

#[test]
fn names_of_keys_tensors_and_files_and_a_templates_message_are_printed_as_text() {
    let llama = || Scratch::copy_of("llama");
    let with_tensor = |name: String| {
        llama().with_weights(|tensors| {
            drop(tensors.insert(name, tensors["model.norm.weight"].clone()))
        })
    };
    let with_file = |name: &str, text: &str| {
        let model = llama();
        fs::write(model.file(name), text).unwrap();
        model
    };
    for model in [
        llama().with_config(|config| config[HOSTILE] = 1.into()),
        llama().with_config(|config| config["rope_scaling"] = json!({"rope_type": HOSTILE})),
        with_tensor(HOSTILE.into()),
        with_tensor(format!("{HOSTILE}.rotary_emb.inv_freq")),
        with_file(&format!("{HOSTILE}.safetensors"), ""),
        with_file("chat_template.jinja", &format!("{{{{ raise_exception('{HOSTILE}') }}}}")),
    ] {
        assert!(in_every_verb(&model, "llama"));
    }
}

#[test]
fn a_traces_names_are_printed_as_text() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let [first, second] = [1.0, 2.0].map(|gain| {
        let path = scratch.path(&format!("{HOSTILE}{gain}"));
        edit_tensors(&trace_of("llama"), &path, |tensors| {
            let mut tensor = tensors["model.layers.0"].clone();
            tensor.edit(|_, x| x * gain);
            tensors.insert(format!("model.layers.0.{HOSTILE}"), tensor);
        });
        path
    });
    assert!(shows_safely(bloomery!("inspect", first)));
    assert!(shows_safely(bloomery!("diff", first, model)));
    assert!(shows_safely(bloomery!("diff", first, second)));
}

#[test]
fn a_gguf_files_strings_are_printed_as_text() {
    let scratch = Scratch::new();
    let (clean, path) = (scratch.path("clean.gguf"), scratch.path("m.gguf"));
    bloomery!("convert", fixture("llama"), clean).exits(0);
    let bytes = fs::read(&clean).unwrap();
    for word in ["llama.context_length", "output_norm.weight", "tokenizer.ggml.pre"] {
        let at = bytes.windows(word.len()).position(|own| own == word.as_bytes()).unwrap();
        let mut edited = bytes.clone();
        edited[at + word.len() - 8..][..8].copy_from_slice(b"\x1b\nFORGED");
        fs::write(&path, edited).unwrap();
        let runs = [bloomery!("inspect", path), bloomery!("diff", clean, path, "--ids=1,2")];
        assert!(runs.map(shows_safely).contains(&true) || word != "output_norm.weight");
    }
}
