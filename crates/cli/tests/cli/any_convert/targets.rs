//! What counts as a Linear where only names and shapes tell.

use serde_json::json;

use super::{FP8, convert, floats, novel, quantization, quantized};
use crate::support::{Scratch, bloomery};

/// Llama with more matrices in its first layer.
fn llama_with(extra: &[(&str, &[usize])]) -> Scratch {
    novel("llama").with_weights(|all| {
        all.extend(
            extra.iter().map(|(name, shape)| (format!("model.layers.0.{name}"), floats(shape))),
        );
    })
}

#[test]
fn linear_matches_no_embedding_router_convolution_or_state_space_parameter() {
    let source = llama_with(&[
        ("ngram_embeddings.weight", &[40, 64]),
        ("moe.router.weight", &[2, 64]),
        // Only its shape and its neighbours show that this one is a router.
        ("moe.score_proj.weight", &[2, 64]),
        ("moe.experts.0.up_proj.weight", &[32, 64]),
        ("moe.experts.1.up_proj.weight", &[32, 64]),
        ("mixer.conv.weight", &[64, 4]),
        ("mixer.A_log", &[64, 16]),
        ("mixer.dt_proj.weight", &[64, 4]),
    ]);
    convert(&source, &[FP8[0], FP8[1], "--targets", "Linear"]).exits(0);
    let mut found = quantized(&source);
    found.retain(|name| !name.contains(".self_attn.") && !name.contains(".mlp."));
    let experts = [0, 1].map(|expert| format!("model.layers.0.moe.experts.{expert}.up_proj"));
    assert_eq!(found, ["lm_head", &experts[0], &experts[1]]);
    let ignore = quantization(&source)["ignore"].take();
    for name in ["moe.router", "moe.score_proj", "mixer.dt_proj"] {
        assert!(ignore.as_array().unwrap().contains(&json!(format!("model.layers.0.{name}"))));
    }
}

#[test]
fn a_doubtful_matrix_is_refused_until_it_is_named() {
    let source = llama_with(&[("memory.table.weight", &[40, 64])]);
    let with = |flags: &[&str]| convert(&source, &[&FP8, &["--force"][..], flags].concat());
    for flags in [&[][..], &["--targets", "Linear"], &["--targets", "re:model.layers.*"]] {
        with(flags).refuses(&["model.layers.0.memory.table", "--python"]);
    }
    assert_eq!(source.entries(), ["model"]);
    with(&["--ignore", "re:.*table"]).exits(0);
    assert_eq!(quantized(&source).len(), 14);
    with(&["--targets", "re:.*table"]).exits(0);
    assert_eq!(quantized(&source), ["model.layers.0.memory.table"]);
}

#[test]
fn a_tied_head_and_its_embedding_stay_in_floats() {
    let source = novel("llama").with_config(|c| c["tie_word_embeddings"] = json!(true));
    let source = source.with_weights(|all| {
        all.insert("lm_head.weight".into(), all["model.embed_tokens.weight"].clone());
    });
    let flags = [FP8[0], FP8[1], "--targets", "Linear", "--targets", "Embedding"];
    assert!(convert(&source, &flags).exits(0).stderr.contains("may be tied"));
    assert_eq!(quantized(&source).len(), 14);
}

#[test]
fn a_head_that_is_not_stored_is_listed_as_floats() {
    let source = novel("llama").with_weights(|all| drop(all.remove("lm_head.weight")));
    convert(&source, &FP8).exits(0);
    assert!(quantization(&source)["ignore"].as_array().unwrap().contains(&json!("lm_head")));
}

#[test]
fn conv1d_modules_are_not_taken_for_linear() {
    convert(&novel("gpt2"), &FP8).refuses(&["Conv1D"]);

    // Once they are packed, no shape shows which way round their floats go.
    let source = Scratch::new();
    let flags = ["--quantize=W8A16", "--group-size=8", "--to=gptq"];
    bloomery!("convert", crate::support::fixture("gpt2"), source, flags[0], flags[1], flags[2])
        .exits(0);
    let source = source.with_config(|config| config["model_type"] = json!("novel"));
    convert(&source, &["--to", "dense"]).refuses(&["Conv1D", "--python"]);
}
