//! Token ids and stop tokens, which no tensor shows.

use std::ffi::OsStr;
use std::fs;

use serde_json::{Value, json};

use crate::support::{Scratch, bloomery, fixture};

const BOS: u32 = 276;

fn diff(reference: impl AsRef<OsStr>, engine: impl AsRef<OsStr>, status: i32) -> Value {
    bloomery!("diff", reference, engine, "--ids=1,2,3", "--json").exits(status).json()
}

fn settings(report: &Value) -> Vec<&str> {
    report["settings"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect()
}

/// The report must have one finding, with the confirmed cause `id` and `words` in its detail.
#[track_caller]
fn blames(report: &Value, id: &str, words: &str) {
    let [finding] = &report["findings"].as_array().unwrap()[..] else {
        panic!("{}", report["findings"])
    };
    let cause = &finding["cause"];
    assert_eq!((&cause["id"], &cause["confirmed"]), (&json!(id), &json!(true)));
    assert!(cause["detail"].as_str().unwrap().contains(words), "`{words}` is not in {cause}");
}

fn with_tokenizer(edit: impl FnOnce(&mut Value)) -> Scratch {
    Scratch::copy_of("llama").with_json("tokenizer.json", edit)
}

pub fn with_template(from: &str, to: &str) -> Scratch {
    Scratch::copy_of("llama").with_json("tokenizer_config.json", |config| {
        let template = config["chat_template"].as_str().unwrap();
        assert!(template.contains(from));
        config["chat_template"] = template.replace(from, to).into();
    })
}

pub fn with_stops(ids: Value) -> Scratch {
    Scratch::copy_of("llama").with_json("generation_config.json", |c| c["eos_token_id"] = ids)
}

#[test]
fn two_traces_of_other_ids_are_aligned() {
    let scratch = Scratch::new();
    let trace = |name, ids: &str| {
        let path = scratch.path(name);
        bloomery!("run", fixture("llama"), "--ids", ids, "-n0", "--trace", path).exits(0);
        path
    };
    let reference = trace("reference", &format!("{BOS},5,6,7"));
    for (ids, words) in [
        ("276,276,5,6,7", "doubled in the engine: 276"),
        ("5,6,7", "missing in the engine: 276"),
        ("276,5,8,9,7", "at position 2 the engine has [8, 9] instead of [6]"),
        ("1,2,276,5,6,7,3", "2 more ids before the prompt and 1 after"),
        ("276,5,6", "the reference has 1 more at the end"),
    ] {
        let report = bloomery!("diff", reference, trace("engine", ids), "--json").exits(1).json();
        blames(&report, "token-ids", words);
    }
}

#[test]
fn each_usual_change_to_a_tokenizer_is_listed_and_named() {
    let swap = |file: &mut Value| {
        let vocab = &mut file["model"]["vocab"];
        (vocab["Q"], vocab["~"]) = (vocab["~"].clone(), vocab["Q"].clone());
    };
    let add_eos = |file: &mut Value| {
        let processor = &mut file["post_processor"];
        let eos = json!({"SpecialToken": {"id": "</s>", "type_id": 0}});
        processor["single"].as_array_mut().unwrap().push(eos);
        processor["special_tokens"]["</s>"] =
            json!({"id": "</s>", "ids": [277], "tokens": ["</s>"]});
    };
    let forget_markers = |file: &mut Value| {
        file["added_tokens"].as_array_mut().unwrap().truncate(2);
    };
    for (engine, setting, words) in [
        (
            with_tokenizer(|file| file["post_processor"] = Value::Null),
            "BOS before a prompt",
            "missing in the engine: 276 \"<s>\" (BOS)",
        ),
        (with_tokenizer(add_eos), "EOS after a prompt", "ends the prompt with EOS"),
        (
            with_tokenizer(|file| file["model"]["merges"] = json!([])),
            "token ids",
            "splits the same",
        ),
        (
            with_tokenizer(|file| file["pre_tokenizer"]["add_prefix_space"] = true.into()),
            "token ids",
            "whitespace",
        ),
        (with_tokenizer(swap), "vocabulary", "2 tokens have different ids"),
        (with_tokenizer(forget_markers), "token ids of the chat template", "as plain text"),
        (with_template("{{ bos_token }}", "<s><s>"), "chat template", "doubled in the engine"),
        (with_template("<|im_end|>", ""), "chat template", "lacks template tokens"),
        (with_template("Be brief.", "Be kind."), "chat template", "the chat templates differ"),
        (
            with_template("assistant\n", "assistant\n<|im_start|>"),
            "chat template",
            "extra template",
        ),
    ] {
        let report = diff(fixture("llama"), engine, 1);
        assert!(settings(&report).contains(&setting), "{setting}: {}", report["settings"]);
        blames(&report, "token-ids", words);
    }
}

#[test]
fn a_lost_stop_id_is_a_finding_though_every_tensor_agrees() {
    let forgetful = Scratch::copy_of("llama");
    fs::remove_file(forgetful.file("generation_config.json")).unwrap();
    for engine in [with_stops(json!(277)), forgetful] {
        let report = diff(fixture("llama"), engine, 1);
        assert_eq!(settings(&report), ["end-of-sequence ids"]);
        blames(&report, "stop-token", "279 \"<|im_end|>\"");
    }
}

#[test]
fn harmless_differences_are_listed_and_agree() {
    let bare = Scratch::copy_of("llama");
    fs::remove_file(bare.file("tokenizer.json")).unwrap();
    for (engine, setting) in [
        (bare, "tokenizer"),
        (with_tokenizer(|file| file["model"] = Value::Null), "tokenizer"),
        (with_stops(json!([277, 279, 278])), "end-of-sequence ids"),
        (with_template("{{ bos_token }}", "{{ raise_exception('no') }}"), "chat template"),
        (
            with_tokenizer(|file| file["normalizer"] = json!({"type": "NFC"})),
            "token ids of unusual text",
        ),
    ] {
        assert_eq!(settings(&diff(fixture("llama"), engine, 0)), [setting]);
    }
}

#[test]
fn dates_and_padding_are_no_difference() {
    let dated = |date| with_template("{{ bos_token }}", &format!("<s>Today: {date}\n"));
    let today = dated("{{ strftime_now('%d %b %Y') }}").with_json("tokenizer.json", |file| {
        file["padding"] = json!({
            "strategy": {"Fixed": 512}, "direction": "Left", "pad_to_multiple_of": null,
            "pad_id": 277, "pad_type_id": 0, "pad_token": "</s>",
        });
    });
    assert_eq!(diff(dated("26 Jul 2024"), today, 0)["settings"], json!([]));
}

#[test]
fn faithful_conversions_agree_both_ways() {
    for (source, out) in [
        ("llama", "out.gguf"),
        ("sentencepiece/internlm2", "out.gguf"),
        ("sentencepiece/internlm2", "out"),
    ] {
        let scratch = Scratch::new();
        let (source, out) = (fixture(source), scratch.path(out));
        bloomery!("convert", source, out, "--no-verify").exits(0);
        diff(&source, &out, 0);
        diff(&out, &source, 0);
    }
}

#[test]
fn llama_cpp_knows_the_end_of_a_turn_by_its_text() {
    let source = with_stops(json!(277));
    let gguf = source.path("out.gguf");
    bloomery!("convert", source, gguf, "--no-verify").exits(0);
    assert_eq!(settings(&diff(fixture("llama"), &gguf, 0)), ["end-of-sequence ids"]);
    blames(
        &diff(
            with_stops(json!([277, 5])).with_json("tokenizer_config.json", |config| {
                config["chat_template"] = Value::Null;
            }),
            &gguf,
            1,
        ),
        "stop-token",
        "stop at 5",
    );
}
