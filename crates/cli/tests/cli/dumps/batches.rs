//! Batches and ranks, laid out from transformers' trace. Any start of its tokens is a sequence too.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::by_value::{TOKENS, fused, tensor};
use super::{DOWN, agrees, diff, llama, mentions, passed};
use crate::support::{Scratch, Stored, Tensors, edit_tensors, read_tensors, trace_of};

const LENGTHS: [usize; 3] = [TOKENS, 9, 14];

fn integers(shape: &[usize], values: impl IntoIterator<Item = i64>) -> Stored {
    Stored {
        dtype: Dtype::I64,
        shape: shape.into(),
        data: values.into_iter().flat_map(i64::to_le_bytes).collect(),
    }
}

/// A trace whose rows, in this `shape`, are those of `tokens`. Padding is `None`.
fn of_tokens(
    shape: &[usize],
    tokens: &[Option<usize>],
    edit: impl FnOnce(&mut Tensors),
) -> Scratch {
    let scratch = Scratch::new();
    edit_tensors(&trace_of("llama"), Path::new(&scratch), |tensors| {
        let ids = tensors.remove("input_ids").unwrap().ids();
        for stored in tensors.values_mut() {
            let (values, width) = (stored.floats(), stored.shape[1]);
            let value = |at: usize| {
                tokens[at / width].map_or(f32::NAN, |token| values[token * width + at % width])
            };
            *stored = tensor(&[shape, &[width]].concat(), value);
        }
        tensors.insert(
            "input_ids".into(),
            integers(shape, tokens.iter().map(|token| token.map_or(0, |at| ids[at]))),
        );
        edit(tensors);
    });
    scratch
}

fn padded(on_the_left: bool, edit: impl FnOnce(&mut Tensors)) -> Scratch {
    let row = |length: usize| {
        let start = if on_the_left { TOKENS - length } else { 0 };
        (0..TOKENS).map(move |at| at.checked_sub(start).filter(|&token| token < length))
    };
    let tokens: Vec<_> = LENGTHS.into_iter().flat_map(row).collect();
    let mask = integers(&[3, TOKENS], tokens.iter().map(|token| token.is_some().into()));
    of_tokens(&[3, TOKENS], &tokens, |tensors| {
        tensors.insert("attention_mask".into(), mask);
        edit(tensors);
    })
}

/// Doubles `model.norm` in `rows`, so that the logits are those of another input.
fn spoil(rows: &'static [usize]) -> impl FnOnce(&mut Tensors) {
    move |tensors| {
        let edit =
            |at: usize, x: f32| if rows.contains(&(at / (TOKENS * 64))) { 2.0 * x } else { x };
        tensors.get_mut("model.norm").unwrap().edit(edit);
        tensors.remove("lm_head");
    }
}

#[test]
fn a_padded_batch_is_compared_row_by_row() {
    for on_the_left in [false, true] {
        let batch = padded(on_the_left, |_| {});
        let report = agrees(diff!(llama(), batch));
        assert_eq!((&report["tokens"], &report["coverage"]), (&json!(44), &json!(1.0)));
        agrees(diff!(batch, llama()));
        agrees(diff!(batch, padded(false, |_| {})));
    }
}

#[test]
fn a_finding_names_its_rows() {
    for (rows, words) in [
        (&[1, 2][..], "only rows after the first"),
        (&[2], "only row 2"),
        (&[0, 1, 2], "in all 3 rows"),
    ] {
        let run = diff!(llama(), padded(true, spoil(rows)));
        assert_eq!(run.findings(), ["model.norm"]);
        assert_eq!(run.json()["findings"][0]["rows"], json!(rows));
        mentions(&run.json(), "findings", words);
    }
}

#[test]
fn a_packed_batch_is_split_by_its_positions_or_its_boundaries() {
    let tokens: Vec<_> = LENGTHS.into_iter().flat_map(|length| (0..length).map(Some)).collect();
    let positions = integers(&[1, 44], tokens.iter().map(|token| token.unwrap() as i64));
    for (name, stated) in
        [("position_ids", positions), ("cu_seqlens", integers(&[4], [0, 21, 30, 44]))]
    {
        let batch =
            of_tokens(&[1, 44], &tokens, |tensors| drop(tensors.insert(name.into(), stated)));
        mentions(&agrees(diff!(llama(), batch)), "notes", "each of 3 sequences");
    }
    diff!(llama(), of_tokens(&[1, 44], &tokens, |_| {})).exits(1);
}

#[test]
fn a_row_with_no_token_is_refused() {
    let batch = padded(false, |tensors| {
        tensors.get_mut("attention_mask").unwrap().data[..8 * TOKENS].fill(0)
    });
    diff!(llama(), batch).refuses(&["keeps no token"]);
}

fn shard(whole: &Stored, rank: usize) -> Stored {
    let (values, half) = (whole.floats(), whole.shape[1] / 2);
    tensor(&[TOKENS, half], |at| values[(2 * (at / half) + rank) * half + at % half])
}

/// A file for each of two ranks. They have shards of q, k and v in one tensor, shards of the MLP, and
/// partial sums of `down_proj`.
fn ranks(edit: impl Fn(usize, &mut Tensors)) -> Scratch {
    let (scratch, weights) = (Scratch::new(), read_tensors(&llama().join("model.safetensors")));
    fs::create_dir(Path::new(&scratch)).unwrap();
    for rank in 0..2 {
        edit_tensors(
            &trace_of("llama"),
            &scratch.file(&format!("rank{rank}.safetensors")),
            |tensors| {
                tensors.retain(|name, _| !name.ends_with("_rope") && !name.ends_with(".mlp"));
                let is_sharded = |name: &str| {
                    ["q_proj", "k_proj", "v_proj", "_cache", "gate_proj", "up_proj", "_proj.input"]
                        .iter()
                        .any(|end| name.ends_with(end))
                };
                tensors
                    .iter_mut()
                    .filter(|(name, _)| is_sharded(name))
                    .for_each(|(_, whole)| *whole = shard(whole, rank));
                for layer in (0..2).map(|layer| format!("model.layers.{layer}")) {
                    let qkv = ["q", "k", "v"].map(|name| {
                        tensors.remove(&format!("{layer}.self_attn.{name}_proj")).unwrap()
                    });
                    tensors.insert(format!("{layer}.self_attn.qkv_proj"), fused(&qkv.each_ref()));
                    let down = format!("{layer}.mlp.down_proj");
                    let (x, w) = (
                        tensors[&format!("{down}.input")].floats(),
                        weights[&format!("{down}.weight")].floats(),
                    );
                    let partial = |at: usize| {
                        (0..48).map(|i| x[at / 64 * 48 + i] * w[at % 64 * 96 + 48 * rank + i]).sum()
                    };
                    tensors.insert(down, tensor(&[TOKENS, 64], partial));
                }
                edit(rank, tensors);
            },
        );
    }
    scratch
}

#[test]
fn shards_and_partial_sums_are_joined() {
    let report = agrees(diff!(llama(), ranks(|_, _| {})));
    assert!(
        passed(&report).contains(&DOWN)
            && passed(&report).contains(&"model.layers.1.self_attn.k_proj")
    );
    assert_eq!(report["unknown_tensors"], json!([]));
    mentions(&report, "map", "k_proj, columns 64..80, shards");
    mentions(&report, "map", "down_proj, sum");
    diff!(trace_of("llama"), ranks(|_, _| {})).refuses(&["between ranks", "--model"]);
}

#[test]
fn a_finding_names_its_rank() {
    // A shard, a partial sum, and what should be a copy.
    for stage in ["model.layers.1.mlp.up_proj", DOWN, "model.layers.1.input_layernorm"] {
        let spoil = |rank: usize, tensors: &mut Tensors| {
            tensors.get_mut(stage).unwrap().edit(|_, x| x * [1.0, -1.5][rank])
        };
        let run = diff!(llama(), ranks(spoil));
        assert_eq!(run.findings()[0], stage);
        assert_eq!(run.json()["findings"][0]["ranks"], json!([1]), "{stage}");
        mentions(&run.json()["findings"][0], "evidence", "only rank 1");
    }
}
