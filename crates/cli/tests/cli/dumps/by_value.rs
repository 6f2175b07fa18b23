//! Tensors of unknown names, made from transformers' trace, which are recognised by their values.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{DOWN, agrees, diagnosis, diff, dump, halved, llama, mentions, passed};
use crate::support::{Scratch, Stored, Tensors, bloomery, edit_tensors, fixture, trace_of};

pub const TOKENS: usize = 21;
pub const HEAD_DIM: usize = 16;

/// A tensor of this `shape`, whose values are `f(index)`.
pub fn tensor(shape: &[usize], f: impl Fn(usize) -> f32) -> Stored {
    let mut made = Stored { dtype: safetensors::Dtype::F32, shape: shape.into(), data: Vec::new() };
    made.set_floats(made.dtype, &Vec::from_iter((0..shape.iter().product()).map(f)));
    made
}

/// `[tokens, width]` tensors, side by side.
pub fn fused(parts: &[&Stored]) -> Stored {
    let floats: Vec<_> = parts.iter().map(|part| (part.floats(), part.shape[1])).collect();
    let row =
        |token: usize| floats.iter().flat_map(move |(all, width)| &all[token * width..][..*width]);
    let values: Vec<_> = (0..TOKENS).flat_map(row).copied().collect();
    tensor(&[TOKENS, values.len() / TOKENS], |at| values[at])
}

fn edited(model: &str, edit: impl FnOnce(&mut Tensors)) -> Scratch {
    let scratch = Scratch::new();
    edit_tensors(&trace_of(model), Path::new(&scratch), edit);
    scratch
}

/// Gives every stage a name that says nothing, and that follows no pattern.
fn scramble(tensors: &mut Tensors) {
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut rename = |(name, tensor): (String, Stored)| match name.as_str() {
        "input_ids" => (name, tensor),
        _ => (String::from_iter((0..8).map(|_| rng.lowercase())), tensor),
    };
    *tensors = std::mem::take(tensors).into_iter().map(&mut rename).collect();
}

/// The same, with the layer's number kept.
fn rename(tensors: &mut Tensors) {
    let rename = |(name, tensor): (String, Stored)| match name.strip_prefix("model.layers.") {
        Some(rest) => (
            format!("t{}_{}", rest[1..].replace(['.', '_'], "").to_uppercase(), &rest[..1]),
            tensor,
        ),
        None => (name, tensor),
    };
    *tensors = std::mem::take(tensors).into_iter().map(rename).collect();
}

fn map_of(report: &Value) -> String {
    let rules = report["map"].as_array().unwrap().iter().map(|rule| rule.as_str().unwrap());
    rules.collect::<Vec<_>>().join("\n")
}

#[test]
fn names_that_say_nothing_give_the_same_verdicts() {
    let trace = edited("llama", scramble);
    let report = agrees(diff!(llama(), trace));
    // Of a key and its cache, or of `down_proj` and `mlp`, only one is needed.
    assert_eq!((passed(&report).len(), &report["coverage"]), (33, &json!(1.0)));
    assert_eq!(diagnosis(diff!(halved(DOWN), trace)), [DOWN, "scale-factor"]);
    assert_eq!(diagnosis(diff!(trace, halved(DOWN))), [DOWN, "scale-factor"]);
    let theta =
        Scratch::copy_of("llama").with_config(|c| c["rope_parameters"]["rope_theta"] = 50.into());
    assert_eq!(diagnosis(diff!(theta, trace)), ["model.layers.0.self_attn.q_rope", "rope-theta"]);
}

#[test]
fn ids_and_layers_are_found_in_a_dump_with_no_known_name() {
    let report = agrees(diff!(llama(), dump("own-names.npz")));
    assert_eq!(map_of(&report), "tokens -> input_ids\nblk\\.(\\d+)\\.out -> model.layers.$1");
}

#[test]
fn a_tensor_that_is_like_nothing_is_bound_by_the_other_layers_pattern() {
    let trace = edited("llama", |tensors| {
        tensors.get_mut(DOWN).unwrap().edit(|at, _| (at % 7) as f32);
        tensors.retain(|name, _| !name.ends_with("mlp"));
        rename(tensors);
    });
    assert_eq!(diff!(llama(), trace).findings()[0], DOWN);
}

#[test]
fn projections_that_were_exchanged_in_one_layer_are_not_renamed() {
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        let [gate, up] =
            ["gate", "up"].map(|name| format!("model.layers.1.mlp.{name}_proj.weight"));
        let old = tensors.insert(up, tensors[&gate].clone()).unwrap();
        tensors.insert(gate, old);
    });
    assert_eq!(
        diagnosis(diff!(model, edited("llama", rename))),
        ["model.layers.1.mlp.gate_proj", "swapped-projections"]
    );
}

#[test]
fn other_layouts_are_undone_and_their_map_is_read_again() {
    let trace = edited("llama", |tensors| {
        for layer in 0..2 {
            let mut take =
                |stage: &str| tensors.remove(&format!("model.layers.{layer}.{stage}")).unwrap();
            let qkv = fused(&[
                &take("self_attn.q_proj"),
                &take("self_attn.k_proj"),
                &take("self_attn.v_proj"),
            ]);
            let padded = fused(&[&take("mlp.up_proj"), &tensor(&[TOKENS, 32], |_| 0.0)]);
            let [gate, q, v] = ["mlp.gate_proj", "self_attn.q_rope", "self_attn.v_cache"]
                .map(|stage| take(stage).floats());
            let half = HEAD_DIM / 2;
            let laid_out = [
                ("fused", qkv),
                ("padded", padded),
                ("transposed", tensor(&[96, TOKENS], |at| gate[at % TOKENS * 96 + at / TOKENS])),
                (
                    "paired",
                    tensor(&[TOKENS, 128], |at| {
                        q[at - at % HEAD_DIM + at % HEAD_DIM / 2 + at % 2 * half]
                    }),
                ),
                // Heads first, with room for 40 tokens.
                (
                    "past",
                    tensor(&[1, 2, 40, HEAD_DIM], |at| {
                        let (head, token) = (at / (40 * HEAD_DIM), at / HEAD_DIM % 40);
                        *v.get((2 * token + head) * HEAD_DIM + at % HEAD_DIM).unwrap_or(&f32::NAN)
                    }),
                ),
            ];
            tensors.extend(laid_out.map(|(name, tensor)| (format!("{name}.{layer}"), tensor)));
        }
    });
    let report = agrees(diff!(llama(), trace));
    assert_eq!(passed(&report), passed(&agrees(diff!(llama(), trace_of("llama")))));
    for words in [
        "k_proj, columns 128..160",
        "up_proj, columns 0..96",
        "q_rope, pairs 16",
        "v_cache, axis 2",
    ] {
        mentions(&report, "map", words);
    }
    fs::write(trace.path("map"), map_of(&report)).unwrap();
    let again = agrees(diff!(llama(), trace, "--map", trace.path("map")));
    assert_eq!((passed(&again), &again["map"]), (passed(&report), &json!([])));
    bloomery!(
        "convert",
        llama(),
        trace.path("out"),
        "--reference",
        trace,
        "--map",
        trace.path("map")
    )
    .exits(0);

    for (rule, words) in
        [("columns 0..999", "which is no stage"), ("pairs 3", "`pairs 3` is none of")]
    {
        fs::write(trace.path("map"), format!("fused.0 -> model.layers.0.self_attn.q_proj, {rule}"))
            .unwrap();
        diff!(llama(), trace, "--map", trace.path("map")).refuses(&[words]);
        bloomery!(
            "convert",
            llama(),
            trace.path("no"),
            "--reference",
            trace,
            "--map",
            trace.path("map")
        )
        .refuses(&[words]);
    }
}

#[test]
fn a_look_alike_that_later_stages_do_not_read_raises_no_alarm() {
    // An engine that scales its queries shows neither the projection nor the rope as the model has them.
    let trace = edited("llama", |tensors| {
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(".q_")) {
            tensor.edit(|_, x| x / 4.0);
        }
        rename(tensors);
    });
    let report = agrees(diff!(llama(), trace));
    assert_eq!(report["coverage"], 1.0);
    mentions(&report, "unknown_tensors", "QPROJ");
}

#[test]
fn of_two_tensors_that_are_equally_near_neither_is_bound() {
    let trace = edited("llama", |tensors| {
        let gate = tensors.remove("model.layers.0.mlp.gate_proj").unwrap().floats();
        for (name, sign) in [("a", 0.2), ("b", -0.2)] {
            tensors.insert(name.into(), tensor(&[TOKENS, 96], |at| gate[at] + sign * gate[at ^ 1]));
        }
    });
    assert_eq!(agrees(diff!(llama(), trace))["unknown_tensors"], json!(["a", "b"]));
}

#[test]
fn tensors_that_stop_matching_leave_no_agreement() {
    let trace = edited("llama", |tensors| {
        tensors.retain(|name, _| {
            ["input_ids", "model.layers.0", "model.layers.1"].contains(&name.as_str())
        });
        tensors.get_mut("model.layers.1").unwrap().edit(|at, _| (at % 7) as f32);
        scramble(tensors);
    });
    diff!(llama(), trace).refuses(&["up to `model.layers.0`", "may diverge"]);
}

#[test]
fn names_that_an_npz_may_have_are_known_in_a_trace() {
    let trace = edited("llama", |tensors| {
        let mut take = |name: &str| tensors.remove(name).unwrap();
        let renamed = [
            ("logits", "lm_head"),
            ("input_ids", "input_ids"),
            ("present.0.key", "model.layers.0.self_attn.k_cache"),
        ];
        *tensors = renamed.map(|(new, old)| (new.into(), take(old))).into();
    });
    let report = agrees(diff!(trace_of("llama"), trace));
    assert_eq!(passed(&report), ["model.layers.0.self_attn.k_cache", "lm_head"]);
}

#[test]
fn every_family_is_recognised_under_other_names() {
    for name in ["gemma3", "gpt2", "mixtral", "phi3-longrope", "qwen3-bias", "awq-llama"] {
        let report = agrees(diff!(fixture(name), edited(name, scramble)));
        assert!(passed(&report).len() > 20 && report["coverage"] == 1.0, "{name}");
    }
}

#[test]
fn what_is_a_stage_only_in_the_prefill_or_only_nearly_is_not_bound() {
    let (model, scratch) = (fixture("deepseek-v3"), Scratch::new());
    let (own, trace) = (scratch.path("own"), scratch.path("trace"));
    bloomery!("run", model, crate::support::ids_argument(3..43), "-n5", "--trace", own).exits(0);
    edit_tensors(&own, &trace, |tensors| {
        // The same module gives the values for a prompt, and attention's output in decode.
        let mut values = tensors["model.layers.1.self_attn.value_states"].clone();
        let prefill = 40 * values.shape[1];
        values.edit(|at, x| if at < prefill { x } else { -x });
        // Each of a token's experts, of which the first is most of their sum.
        let sum = &tensors["model.layers.1.mlp.experts"];
        let (all, width) = (sum.floats(), sum.shape[1]);
        let each = tensor(&[sum.shape[0], 3 * width], |at| {
            let (token, column) = (at / (3 * width), at % (3 * width));
            if column < width && column % 8 > 0 { all[token * width + column] } else { 0.0 }
        });
        tensors.retain(|name, _| !name.contains("_states") && !name.ends_with(".experts"));
        tensors.extend([("unembed".into(), values), ("switch".into(), each)]);
    });
    let report = agrees(diff!(model, trace));
    assert!(report["map"].as_array().is_none_or(Vec::is_empty), "{}", report["map"]);
}
