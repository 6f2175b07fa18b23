//! An agreement says how far it goes, and there is none without evidence.

use std::path::PathBuf;

use safetensors::Dtype;
use serde_json::Value;

use crate::support::{Scratch, Tensors, bloomery, edit_tensors, fixture, ids_argument, trace_of};

/// The trace of a fixture after an edit.
fn edited(scratch: &Scratch, name: &str, edit: impl FnOnce(&mut Tensors)) -> PathBuf {
    let path = scratch.path(&format!("{}.safetensors", scratch.entries().len()));
    edit_tensors(&trace_of(name), &path, edit);
    path
}

fn only(scratch: &Scratch, stages: &[&str]) -> PathBuf {
    edited(scratch, "llama", |tensors| {
        tensors.retain(|name, _| name == "input_ids" || stages.contains(&name.as_str()))
    })
}

fn untested(report: &Value) -> Vec<&str> {
    report["untested"].as_array().unwrap().iter().map(|gap| gap["id"].as_str().unwrap()).collect()
}

#[test]
fn an_embedding_alone_is_no_evidence_and_logits_alone_are() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let (embedding, logits) =
        (only(&scratch, &["model.embed_tokens"]), only(&scratch, &["lm_head"]));
    for (reference, engine) in
        [(&model, &embedding), (&embedding, &model), (&trace_of("llama"), &embedding)]
    {
        bloomery!("diff", reference, engine).refuses(&["nothing past the embedding"]);
    }
    bloomery!("convert", model, scratch, "--reference", embedding)
        .refuses(&["nothing past the embedding"]);
    assert!(!scratch.path("model").exists());
    assert!(bloomery!("diff", model, logits).exits(0).stdout.starts_with("AGREE\n"));
}

#[test]
fn two_constant_sides_are_no_evidence() {
    let zero = |tensors: &mut Tensors| {
        tensors
            .iter_mut()
            .filter(|(name, _)| *name != "input_ids")
            .for_each(|(_, tensor)| tensor.edit(|_, _| 0.0))
    };
    let model = Scratch::copy_of("llama").with_weights(zero);
    let trace = edited(&model, "llama", zero);
    bloomery!("diff", trace, trace).refuses(&["constant"]);
    bloomery!("diff", model, trace).refuses(&["constant"]);
    bloomery!("diff", trace_of("llama"), trace).exits(1);
}

#[test]
fn a_partial_agreement_says_so_and_can_be_refused() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let trace = only(&scratch, &["model.layers.0"]);
    assert!(
        bloomery!("diff", model, trace).exits(0).stdout.starts_with("AGREE in part: coverage 4")
    );
    bloomery!("diff", model, trace, "--min-coverage=0.4").exits(0);
    bloomery!("diff", model, trace, "--min-coverage=0.9").refuses(&["coverage", "90%"]);
    bloomery!("diff", model, trace, "--min-coverage=90").refuses(&["from 0 to 1"]);

    let proof = bloomery!("convert", model, scratch, "--reference", trace).exits(0).stdout;
    let claim = proof.lines().find(|line| line.contains("the reference trace")).unwrap();
    assert!(claim.contains("in part") && !claim.contains("every stage"), "{proof}");
    let recorded = bloomery!(
        "check",
        scratch.path("cases"),
        "--record=thin",
        "--model",
        model,
        "--reference",
        trace
    );
    assert!(recorded.exits(0).stderr.contains("warning: this case will not test"));
}

#[test]
fn what_the_input_cannot_show_is_listed() {
    let scratch = Scratch::new();
    for (name, tokens, expected) in [
        ("llama", 1, &["rope", "attention"][..]),
        ("llama", 8, &[]),
        ("gpt2", 1, &["attention"]),
        ("mistral", 6, &["sliding-window"]),
        ("mistral", 7, &[]),
        ("llama-dynamic", 4, &["rope-scaling"]),
        ("qwen3-moe", 3, &["experts"]),
    ] {
        let (model, trace) = (fixture(name), scratch.path("trace"));
        bloomery!("run", model, ids_argument(1..=tokens), "-n0", "--trace", trace).exits(0);
        assert_eq!(
            untested(&bloomery!("diff", model, trace, "--json").exits(0).json()),
            expected,
            "{name}"
        );
        let text = bloomery!("diff", model, trace).stdout;
        assert_eq!(text.starts_with("AGREE in part: untested"), !expected.is_empty(), "{text}");
    }
}

#[test]
fn a_weight_that_no_token_reached_must_be_finite() {
    let model = Scratch::copy_of("llama").with_weights(|weights| {
        let table = weights.get_mut("model.embed_tokens.weight").unwrap();
        let row = table.shape[1];
        table.edit(|at, x| if at == 9 * row { f32::NAN } else { x });
    });
    let trace = model.path("trace");
    bloomery!("run", fixture("llama"), "--ids=1,2,3", "-n0", "--trace", trace).exits(0);
    assert_eq!(bloomery!("diff", trace, model, "--json").findings(), ["model.embed_tokens"]);
    assert_eq!(
        bloomery!("diff", model, model, "--ids=1,2,3", "--json").findings(),
        ["model.embed_tokens"]
    );
}

#[test]
fn a_stored_scale_must_carry_its_values() {
    let name = "modelopt-fp8-kv";
    bloomery!("diff", trace_of(name), fixture(name)).exits(0);
    for (suffix, factor, is_plausible) in [
        ("k_scale", 1e-28, false),
        ("v_scale", 0.05, true),
        ("input_scale", 0.05, true),
        ("k_scale", 1e6, true),
    ] {
        let model = Scratch::copy_of(name).with_weights(|weights| {
            weights
                .iter_mut()
                .filter(|(name, _)| name.ends_with(suffix))
                .for_each(|(_, scale)| scale.edit(|_, x| x * factor));
        });
        let report = bloomery!("diff", trace_of(name), model, "--json").exits(1).json();
        assert!(report["findings"][0]["stage"].as_str().unwrap().ends_with(suffix), "{report}");
        assert_eq!(report["findings"][0]["cause"]["id"], "saturation");
        assert_eq!(
            bloomery!("inspect", model).stdout.contains("uncalibrated-scale"),
            !is_plausible
        );
    }
}

#[test]
fn padding_is_left_out_and_cannot_hide_a_fault_or_a_masked_token() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let padded = |filling: f32, change: fn(usize, f32) -> f32| {
        edited(&scratch, "llama", |tensors| {
            let logits = tensors.get_mut("lm_head").unwrap();
            let (values, width) = (logits.floats(), logits.shape.pop().unwrap());
            let rows = values.chunks(width).flat_map(|row| {
                row.iter().enumerate().map(|(at, &x)| change(width - at, x)).chain([filling; 300])
            });
            logits.set_floats(Dtype::F32, &rows.collect::<Vec<_>>());
            logits.shape.push(width + 300);
        })
    };
    for filling in [f32::NEG_INFINITY, -1e9, 0.0] {
        bloomery!("diff", model, padded(filling, |_, x| x)).exits(0);
        assert_eq!(
            bloomery!("diff", model, padded(filling, |_, x| 1.1 * x), "--json").findings(),
            ["lm_head"]
        );
    }
    let masks_tokens =
        padded(f32::NEG_INFINITY, |from_end, x| if from_end < 40 { f32::NEG_INFINITY } else { x });
    assert_eq!(bloomery!("diff", model, masks_tokens, "--json").findings(), ["lm_head"]);
}

#[test]
fn the_proof_runs_on_the_prompt_that_is_given() {
    let (out, model, prompt) = (Scratch::new(), fixture("llama"), "--prompt=Monday, Tuesday");
    let tokens = &bloomery!("diff", model, model, prompt, "--chat", "--json").json()["tokens"];
    let record = bloomery!("convert", model, out, prompt, "--chat", "--json").exits(0).json();
    assert_eq!(&record["proof"]["probe"]["tokens"], tokens);
    bloomery!("convert", fixture("mistral"), out.path("other"), prompt).refuses(&["tokenizer"]);
    assert_eq!(out.entries(), ["model"]);
}
