//! GPT-2, whose names, norms, positions and weight layout are unlike Llama's. `expectations` has its
//! logits on each backend, and `trained` the published model.

mod trained;

use std::ffi::OsStr;
use std::path::PathBuf;

use serde_json::json;

use crate::support::{
    Scratch, Stored, Tensors, bloomery, edit_tensors, fixture, ids_argument, read_json,
    read_tensors, trace_of,
};

const NONE: [&str; 0] = [];
const WIDTH: usize = 32;

fn hooks() -> PathBuf {
    fixture("gpt2.expect/trace-hooks-bf16.safetensors")
}

fn record(model: impl AsRef<OsStr>, scratch: &Scratch, dtype: &str) -> PathBuf {
    let ids = ids_argument(read_tensors(&trace_of("gpt2"))["input_ids"].ids());
    let path = scratch.path(dtype);
    bloomery!("run", model, ids, "-n0", "--trace", path, "--dtype", dtype).exits(0);
    path
}

/// Gives each value of a tensor the one at `source(index)`.
fn rearrange(tensors: &mut Tensors, name: &str, source: impl Fn(usize) -> usize) {
    let old = tensors[name].floats();
    tensors.get_mut(name).unwrap().edit(|index, _| old[source(index)]);
}

/// The `broken` checkpoint's bf16 trace is one finding at `stage`, with this cause confirmed. So is
/// the checkpoint itself, whatever its cause.
#[track_caller]
fn check(broken: &Scratch, stage: &str, cause: &str) {
    let run = bloomery!("diff", fixture("gpt2"), record(broken, broken, "bf16"), "--json");
    assert_eq!(run.findings(), [stage]);
    let found = &run.json()["findings"][0]["cause"];
    assert_eq!((&found["id"], &found["confirmed"]), (&json!(cause), &json!(true)), "{found}");
    for reference in [trace_of("gpt2"), fixture("gpt2")] {
        assert_eq!(bloomery!("diff", reference, broken, "--json").findings(), [stage]);
    }
}

#[test]
fn every_module_that_bare_hooks_record_is_known() {
    for pair in [[fixture("gpt2"), hooks()], [hooks(), fixture("gpt2")]] {
        let report = bloomery!("diff", pair[0], pair[1], "--json").exits(0).json();
        assert_eq!(report["unknown_tensors"], json!([]));
        assert_eq!(report["coverage"], 1.0);
    }
}

#[test]
fn two_traces_are_compared_under_its_own_names_with_no_model() {
    assert_eq!(bloomery!("diff", trace_of("gpt2"), hooks(), "--json").findings(), NONE);
    let (scratch, stage) = (Scratch::new(), "transformer.h.1.mlp.c_fc");
    edit_tensors(&hooks(), &scratch.path("t"), |t| t.get_mut(stage).unwrap().edit(|_, x| 1.25 * x));
    assert_eq!(
        bloomery!("diff", trace_of("gpt2"), scratch.path("t"), "--json").findings(),
        [stage]
    );
}

#[test]
fn a_square_weight_that_was_not_transposed_is_named() {
    let broken = Scratch::copy_of("gpt2").with_weights(|tensors| {
        rearrange(tensors, "transformer.h.1.attn.c_proj.weight", |at| {
            at % WIDTH * WIDTH + at / WIDTH
        })
    });
    check(&broken, "transformer.h.1.attn.c_proj", "transposed-weight");
}

#[test]
fn positions_that_are_off_by_one_are_named() {
    let broken = Scratch::copy_of("gpt2").with_weights(|tensors| {
        let count = tensors["transformer.wpe.weight"].floats().len();
        rearrange(tensors, "transformer.wpe.weight", |at| (at + WIDTH) % count)
    });
    check(&broken, "transformer.wpe", "position-offset");
}

#[test]
fn a_qkv_that_is_laid_out_by_head_is_named() {
    // Column `[head, part, d]` takes the place of `[part, head, d]`, with 4 heads of 8.
    let by_head = |at: usize| {
        let (row, column) = (at / (3 * WIDTH), at % (3 * WIDTH));
        row * 3 * WIDTH + column / 8 % 3 * WIDTH + column / 24 * 8 + column % 8
    };
    let broken = Scratch::copy_of("gpt2").with_weights(|tensors| {
        rearrange(tensors, "transformer.h.0.attn.c_attn.weight", by_head);
        rearrange(tensors, "transformer.h.0.attn.c_attn.bias", by_head);
    });
    check(&broken, "transformer.h.0.attn.c_attn", "qkv-split");
}

#[test]
fn a_layer_norm_without_its_bias_is_named() {
    let broken = Scratch::copy_of("gpt2").with_weights(|tensors| {
        tensors.get_mut("transformer.h.1.ln_2.bias").unwrap().edit(|_, _| 0.0)
    });
    check(&broken, "transformer.h.1.ln_2", "missing-bias");
}

#[test]
fn another_layer_s_weight_is_named() {
    let broken = Scratch::copy_of("gpt2").with_weights(|tensors| {
        let other = tensors["transformer.h.0.mlp.c_fc.weight"].clone();
        tensors.insert("transformer.h.1.mlp.c_fc.weight".into(), other);
    });
    check(&broken, "transformer.h.1.mlp.c_fc", "wrong-layer-weight");
}

#[test]
fn scores_that_are_not_scaled_are_named() {
    let broken =
        Scratch::copy_of("gpt2").with_config(|config| config["scale_attn_weights"] = json!(false));
    check(&broken, "transformer.h.0.attn.c_proj.input", "attention-scale");
}

#[test]
fn the_published_layout_converts_to_the_tensors_that_transformers_saves() {
    let published = Scratch::copy_of("gpt2").with_weights(|tensors| {
        let bare = |(name, tensor): (String, _)| (name.replace("transformer.", ""), tensor);
        *tensors = std::mem::take(tensors).into_iter().map(bare).collect();
        let mask = Stored {
            dtype: safetensors::Dtype::U8,
            shape: vec![1, 1, 2, 2],
            data: vec![1, 0, 1, 1],
        };
        tensors.extend(
            ["h.0.attn.bias", "h.1.attn.masked_bias"].map(|name| (name.into(), mask.clone())),
        );
    });
    let out = Scratch::new();
    let record = bloomery!("convert", published, out, "--json").exits(0).json();
    assert_eq!(record["source"]["ignored_tensors"].as_object().unwrap().len(), 2);
    assert!(
        read_tensors(&out.file("model.safetensors"))
            == read_tensors(&fixture("gpt2/model.safetensors"))
    );
}

#[test]
fn the_usual_config_keys_win_over_its_own_as_in_transformers() {
    let source = Scratch::copy_of("gpt2").with_config(|config| {
        (config["n_head"], config["num_attention_heads"]) = (json!(2), json!(4));
    });
    let out = Scratch::new();
    bloomery!("convert", source, out, "--reference", trace_of("gpt2")).exits(0);
    let config = read_json(&out.file("config.json"));
    assert_eq!((&config["n_head"], config.get("num_attention_heads")), (&json!(4), None));
}

#[test]
fn it_quantizes_to_each_format_and_says_which_transformers_cannot_load() {
    for (format, scheme, loads) in [
        ("gptq", "W4A16", true),
        ("awq", "W4A16_ASYM", false),
        ("compressed-tensors", "W4A16", false),
        ("compressed-tensors", "FP8_DYNAMIC", false),
        ("gguf", "Q8_0", true),
    ] {
        let out = Scratch::new();
        let flags = ["--to", format, "--quantize", scheme, "--group-size=32", "--json"];
        let mut command =
            crate::support::command(&["convert".as_ref(), fixture("gpt2").as_ref(), out.as_ref()]);
        let record = crate::support::run(command.args(flags)).exits(0).json();
        assert_eq!(record["warnings"].to_string().contains("Conv1D"), !loads, "{format}");
        assert_eq!(bloomery!("diff", trace_of("gpt2"), out, "--json").findings(), NONE);
    }
}

#[test]
fn a_quantized_table_of_positions_agrees() {
    let out = Scratch::new();
    bloomery!(
        "convert",
        fixture("gpt2"),
        out,
        "--quantize=W4A16",
        "--group-size=16",
        "--targets=Embedding"
    )
    .exits(0);
    assert_eq!(bloomery!("diff", trace_of("gpt2"), out, "--json").findings(), NONE);
}

#[test]
fn more_tokens_than_it_has_positions_are_refused() {
    let (model, scratch) = (fixture("gpt2"), Scratch::new());
    let words = ["49 tokens", "48 positions", "hint"];
    bloomery!("run", model, ids_argument([1; 48]), "-n0").exits(0);
    bloomery!("run", model, ids_argument([1; 49]), "-n0").refuses(&words);
    bloomery!("run", model, ids_argument([1; 40]), "-n20").refuses(&words[1..]);
    bloomery!("diff", model, model, ids_argument([1; 49])).refuses(&words);

    let long = scratch.path("long");
    bloomery!("run", fixture("llama"), ids_argument([1; 49]), "-n0", "--trace", long).exits(0);
    bloomery!("diff", model, long).refuses(&words);
    bloomery!("diff", long, model).refuses(&words);
}
