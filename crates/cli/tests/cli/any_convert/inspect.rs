//! What `inspect` finds with no family.

use serde_json::{Value, json};

use super::{FP8, convert, floats, novel, tensors, with_oddities};
use crate::support::{Scratch, bloomery};

fn inspect(model: &Scratch, status: i32) -> Value {
    bloomery!("inspect", model, "--json").exits(status).json()
}

#[track_caller]
fn check_finding(model: &Scratch, id: &str, at: &str) {
    let finding = inspect(model, 1)["findings"][0].take();
    assert_eq!((&finding["id"], &finding["at"]), (&json!(id), &json!(at)));
}

#[test]
fn a_healthy_model_passes_and_every_byte_is_in_a_group() {
    for name in ["llama", "awq-llama", "ct-mixed", "gptq-v2-act-order", "qwen3-moe"] {
        let model = with_oddities(novel(name));
        let (report, stored) = (inspect(&model, 0), tensors(model.as_ref().as_ref()));
        assert_eq!(report["ledger"]["used"], stored.len(), "{name}");
        let bytes: usize = stored.values().map(|tensor| tensor.data.len()).sum();
        assert_eq!(report["model"]["bytes"], bytes, "{name}");
        assert_eq!(report["model"]["built_in"], false);
    }
}

#[test]
fn the_report_does_not_claim_that_no_weight_is_missing() {
    let text = bloomery!("inspect", novel("llama")).exits(0).stdout;
    assert!(!text.contains("no weight is missing") && text.contains("missing weights"), "{text}");
}

#[test]
fn faults_in_the_weights_are_found() {
    let q_proj = "model.layers.0.self_attn.q_proj";
    let clamped = inspect(&novel("awq-llama-clamped"), 1);
    assert_eq!(clamped["findings"][0]["id"], "zero-point-clamp");
    let edited = |name: &str, edit: fn(usize, f32) -> f32| {
        with_oddities(novel("llama")).with_weights(|all| all.get_mut(name).unwrap().edit(edit))
    };
    let a_log = "model.layers.0.mixer.A_log";
    check_finding(
        &edited(a_log, |at, x| if at == 5 { f32::NAN } else { x }),
        "non-finite-weight",
        a_log,
    );
    check_finding(&edited(&format!("{q_proj}.weight"), |_, _| 0.0), "unloaded-weight", q_proj);
    let qzeros = format!("{q_proj}.qzeros");
    check_finding(
        &novel("awq-llama").with_weights(|all| drop(all.remove(&qzeros))),
        "unloaded-weight",
        &qzeros,
    );
}

#[test]
fn a_matrix_that_may_be_unused_gets_only_a_warning() {
    let mut zeros = floats(&[64, 64]);
    zeros.edit(|_, _| 0.0);
    let model =
        novel("llama").with_weights(|all| drop(all.insert("pooler.dense.weight".into(), zeros)));
    assert_eq!(inspect(&model, 0)["warnings"][0]["at"], "pooler.dense");
}

#[test]
fn the_hashes_of_an_output_are_checked() {
    let source = novel("llama");
    convert(&source, &FP8).exits(0);
    bloomery!("inspect", source.path("out")).exits(0);
    std::fs::write(source.path("out/generation_config.json"), "{}").unwrap();
    let report = bloomery!("inspect", source.path("out"), "--json").exits(1).json();
    assert_eq!(report["findings"][0]["id"], "changed-file");
}
