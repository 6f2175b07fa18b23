//! Two traces of an architecture whose names bloomery does not know.

use std::path::PathBuf;

use serde_json::Value;

use crate::support::{Scratch, Stored, bloomery, edit_tensors, fixture};

const STAGE: &str = "net.blocks.1.mlp.down_proj";

/// One of transformers' traces of `llama` under other names, with `fault` in one tensor.
fn renamed(scratch: &Scratch, kind: &str, fault: impl Fn(&mut Stored)) -> PathBuf {
    let path = scratch.path(&format!("{}.safetensors", scratch.entries().len()));
    edit_tensors(&fixture(&format!("llama.expect/{kind}.safetensors")), &path, |tensors| {
        let rename =
            |(name, tensor): (String, _)| (name.replace("model.layers", "net.blocks"), tensor);
        *tensors = std::mem::take(tensors).into_iter().map(rename).collect();
        fault(tensors.get_mut(STAGE).unwrap());
    });
    path
}

fn report(fault: impl Fn(&mut Stored)) -> Value {
    let scratch = Scratch::new();
    bloomery!(
        "diff",
        renamed(&scratch, "trace", |_| {}),
        renamed(&scratch, "trace-bf16", fault),
        "--json"
    )
    .json()
}

#[test]
fn every_tensor_is_compared_under_its_own_name() {
    let healthy = report(|_| {});
    assert_eq!((&healthy["verdict"], &healthy["coverage"]), (&"agree".into(), &1.0.into()));
    for gain in [0.0, 1.25] {
        assert_eq!(report(|tensor| tensor.edit(|_, x| gain * x))["findings"][0]["stage"], STAGE);
    }
}

#[test]
fn a_fault_in_the_last_tokens_is_found_and_one_far_token_is_listed() {
    let with_last = |tokens: usize| {
        report(|tensor| {
            let first = tensor.floats().len() - tokens * tensor.shape.last().unwrap();
            tensor.edit(|at, x| if at >= first { -x } else { x });
        })
    };
    assert_eq!(with_last(3)["findings"][0]["stage"], STAGE);
    assert_eq!(with_last(1)["untested"][0]["id"], "single-tokens");
}

#[test]
fn a_tensor_that_cannot_be_paired_counts_against_the_coverage() {
    let report = report(|tensor| tensor.shape = vec![tensor.floats().len()]);
    assert!(report["coverage"].as_f64().unwrap() < 1.0);
    assert_eq!(report["unknown_tensors"][0], STAGE);
}

#[test]
fn the_reference_s_names_show_that_one_far_token_chose_no_expert() {
    let (scratch, layer) = (Scratch::new(), "model.layers.1");
    let [reference, whole] =
        ["trace", "trace-bf16"].map(|kind| fixture(&format!("llama.expect/{kind}.safetensors")));
    edit_tensors(&whole, &scratch.path("layers"), |tensors| {
        tensors.retain(|name, _| name.split('.').count() <= 3);
        let output = tensors.get_mut(layer).unwrap();
        let width = *output.shape.last().unwrap();
        output.edit(|at, x| if at / width == 5 { 1.4 * x } else { x });
    });
    assert_eq!(bloomery!("diff", reference, scratch.path("layers"), "--json").findings(), [layer]);
}
