//! Hostile files, under a cap of 4 GB on the address space: exit 2, a message that names the file
//! and the cause, and no output.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Run, Scratch, command, edit_tensors, fixture, limited, run, trace_of};

const WEIGHTS: &str = "model.safetensors";
const PICKLE: &str = "pytorch_model-00001-of-00002.bin";

fn capped(model: &Scratch, arguments: &[&str]) -> Run {
    let before = model.entries();
    let mut command = limited("-v 4000000", command(&[]).args(arguments).arg("--threads=2"));
    let run = run(command.current_dir(model.path("")));
    assert_eq!(model.entries(), before);
    run
}

#[track_caller]
fn check(model: &Scratch, words: &[&str]) {
    capped(model, &["convert", "model", "out"]).refuses(words);
    capped(model, &["run", "model", "--prompt=a", "--chat", "--trace=trace"]).refuses(words);
}

fn with_file(name: &str, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Scratch {
    let model = Scratch::copy_of(name);
    let mut bytes = fs::read(model.file(file)).unwrap_or_default();
    edit(&mut bytes);
    fs::write(model.file(file), bytes).unwrap();
    model
}

fn with_text(file: &str, text: &str) -> Scratch {
    with_file("llama", file, |bytes| *bytes = text.into())
}

fn with_header(name: &str, edit: impl FnOnce(&mut Value)) -> Scratch {
    with_file(name, WEIGHTS, |bytes| {
        let end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let mut header = serde_json::from_slice(&bytes[8..end]).unwrap();
        edit(&mut header);
        let header = header.to_string().into_bytes();
        bytes.splice(..end, (header.len() as u64).to_le_bytes().into_iter().chain(header));
    })
}

#[test]
fn tensors_that_overlap_overflow_or_are_cut_off() {
    let overlapping = |header: &mut Value| {
        header["model.norm.weight"]["data_offsets"] =
            header["model.layers.0.input_layernorm.weight"]["data_offsets"].clone();
    };
    check(&with_header("llama", overlapping), &[WEIGHTS, "invalid offset"]);
    let overflowing =
        |header: &mut Value| header["model.norm.weight"]["shape"] = json!([1u64 << 40, 1u64 << 40]);
    check(&with_header("llama", overflowing), &[WEIGHTS, "overflow"]);
    check(&with_file("llama", WEIGHTS, Vec::clear), &[WEIGHTS, "0 bytes"]);
    check(&with_file("llama", WEIGHTS, |bytes| bytes[..8].fill(0xff)), &[WEIGHTS, "header claims"]);

    // Larger than the cap, and with no data on the disk.
    for (name, file) in [("llama", WEIGHTS), ("ct-pickled", PICKLE)] {
        let model = Scratch::copy_of(name);
        fs::File::options().write(true).open(model.file(file)).unwrap().set_len(5 << 30).unwrap();
        check(&model, &[file, "cut off or damaged"]);
    }
}

#[test]
fn a_file_that_is_an_lfs_pointer_or_no_file_at_all() {
    for file in [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"] {
        let model =
            with_text(file, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
        check(&model, &[file, "Git LFS pointer"]);
        fs::remove_file(model.file(file)).unwrap();
        std::process::Command::new("mkfifo").arg(model.file(file)).status().unwrap();
        check(&model, &[file, "not a regular file"]);
    }
}

#[test]
fn sizes_that_no_model_has() {
    for (key, value, cause) in [
        ("num_attention_heads", json!(0), "expected 1 to"),
        ("num_attention_heads", json!(1 << 20), "at most 4096"),
        ("num_hidden_layers", json!(1_000_000_000), "expected 1 to"),
        ("hidden_size", json!(u64::MAX), "expected 1 to"),
        ("rms_norm_eps", json!(1e300), "f32 cannot hold"),
    ] {
        check(
            &Scratch::copy_of("llama").with_config(|config| config[key] = value),
            &["config.json", key, cause],
        );
    }
}

#[test]
fn json_that_is_too_deep_too_wide_or_never_closed() {
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        check(&with_text(file, &format!("{{\"model\": {}", "[".repeat(200_000))), &[file]);
    }
    check(
        &with_text("config.json", &format!("{{\"a\": [{}0]}}", "0,".repeat(9 << 20))),
        &["config.json", "commas"],
    );
    check(
        &with_text("config.json", &"\\\"".repeat(1 << 20)),
        &["config.json", "not a JSON object"],
    );
}

#[test]
fn weights_and_indices_that_are_out_of_range() {
    let nan = Scratch::copy_of("llama")
        .with_weights(|all| all.get_mut("model.norm.weight").unwrap().edit(|_, _| f32::NAN));
    capped(&nan, &["convert", "model", "out"]).refuses(&["model: `model.norm` holds NaN"]);
    let g_idx = Scratch::copy_of("gptq-v2-act-order").with_weights(|all| {
        all.get_mut("model.layers.0.mlp.up_proj.g_idx").unwrap().data[3] = 0x7f
    });
    capped(&g_idx, &["convert", "model", "out"]).refuses(&[WEIGHTS, "up_proj", "group"]);

    let model = Scratch::copy_of("llama");
    edit_tensors(&trace_of("llama"), &model.path("ids.safetensors"), |all| {
        all.get_mut("input_ids").unwrap().data[3] = 0x7f
    });
    capped(&model, &["diff", "ids.safetensors", "model", "--html=page"])
        .refuses(&["ids.safetensors", "vocabulary"]);
    let index = "model.safetensors.index.json";
    for shard in ["../model.safetensors", "/model.safetensors"] {
        let model = Scratch::copy_of("llama-tied-rope3")
            .with_json(index, |index| index["weight_map"]["model.norm.weight"] = json!(shard));
        check(&model, &[index, "outside its folder"]);
    }
}

#[test]
fn a_pickle_that_asks_for_a_function_and_a_zip_with_absurd_sizes() {
    let at = |bytes: &[u8], text: &[u8]| {
        bytes.windows(text.len()).position(|found| found == text).unwrap()
    };
    let asking = with_file("ct-pickled", PICKLE, |bytes| {
        let at = at(bytes, b"collections\nOrderedDict");
        bytes[at..at + 23].copy_from_slice(b"subprocess\ncheck_output");
    });
    check(&asking, &[PICKLE, "subprocess.check_output"]);
    let absurd = with_file("ct-pickled", PICKLE, |bytes| {
        let entry = at(bytes, b"PK\x01\x02");
        bytes[entry + 20..entry + 28].fill(0x7f);
    });
    check(&absurd, &[PICKLE, "damaged"]);
}

#[test]
fn a_chat_template_that_never_ends_or_takes_all_memory() {
    let repeat = |start: &str, step: &str| {
        format!(
            "{{% set n = namespace(s={start}) %}}{{% for i in range(99999) %}}{{% for j in range(5) %}}{{% set n.s = {step} %}}{{% endfor %}}{{% endfor %}}{{{{ n.s }}}}"
        )
    };
    for template in [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{{ ([1] * 99999999999).count(2) }}".into(),
        format!("{{{{ {}a }}}}", "-".repeat(100_000)),
        format!("{{{{ {}1 }}}}", "-".repeat(1_000_000)),
        repeat("'ab'", "n.s ~ n.s"),
        repeat("[]", "[[[[n.s]]]]"),
    ] {
        let model = with_text("chat_template.jinja", &template);
        capped(&model, &["run", "model", "--prompt=a", "--chat", "--trace=trace"])
            .refuses(&["chat_template.jinja"]);
    }
}

#[test]
fn a_regex_that_never_ends() {
    let endless = r"re:^(?=(.*.*)*(?!\1)!)";
    let model = Scratch::copy_of("llama");
    capped(
        &model,
        &["convert", "model", "out", "--quantize=W8A16", "--group-size=32", "--ignore", endless],
    )
    .refuses(&[endless, "backtrack"]);
    let model = Scratch::copy_of("ct-w4a16-asym")
        .with_config(|config| config["quantization_config"]["ignore"] = json!([endless]));
    check(&model, &["model: ", endless]);

    let counted = r".*(\b{9999}){9999}!";
    let model = Scratch::copy_of("llama");
    capped(
        &model,
        &["convert", "model", "out", "--quantize=W8A16", &format!("--targets=re:{counted}")],
    )
    .refuses(&["repeats"]);
    let split = json!({"type": "Split", "pattern": {"Regex": counted}, "behavior": "Isolated", "invert": false});
    check(
        &model.with_json("tokenizer.json", |file| file["pre_tokenizer"] = split),
        &["tokenizer.json", "repeats"],
    );
}

#[test]
fn a_tokenizer_that_would_crash_its_library() {
    let edits: [fn(&mut Value); 4] = [
        |file| file["model"]["vocab"]["zz"] = json!(4_000_000_000u32),
        |file| file["model"]["continuing_subword_prefix"] = json!("long prefix"),
        |file| file["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": ""}),
        |file| {
            file["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": "/////w=="})
        },
    ];
    for edit in edits {
        let model = Scratch::copy_of("llama").with_json("tokenizer.json", edit);
        check(&model, &["tokenizer.json"]);
    }
}

#[test]
fn a_map_on_a_dump_that_has_no_names() {
    let model = Scratch::copy_of("llama");
    fs::write(model.path("map"), ".*k_cache -> model.norm\n").unwrap();
    let session = fixture("dumps/llama-cpp/f16.session");
    capped(&model, &["diff", "model", Path::to_str(&session).unwrap(), "--map=map"])
        .refuses(&["map"]);
}
