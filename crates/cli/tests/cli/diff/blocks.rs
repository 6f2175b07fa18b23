//! What the families with blocks that Llama lacks add to a diff. `gauntlet.rs` has their causes.

use serde_json::Value;

use super::*;

const HEAD: &str = "lm_head";
const RESULT: &str = "result";

/// The report on the fixture `name`, against transformers' trace of it after an edit.
fn report_after(name: &str, change: impl FnOnce(&mut Tensors)) -> Value {
    let scratch = Scratch::new();
    edit_tensors(&trace_of(name), &scratch.path("trace"), change);
    let run = bloomery!("diff", fixture(name), scratch.path("trace"), "--json");
    run.findings();
    run.json()
}

fn rename(tensors: &mut Tensors, from: &str, to: &str) {
    let tensor = tensors.remove(from).unwrap();
    tensors.insert(to.into(), tensor);
}

fn is_untested(report: &Value, id: &str) -> bool {
    report["untested"].as_array().unwrap().iter().any(|gap| gap["id"] == id)
}

#[test]
fn final_logits_come_after_the_cap_or_the_divisor_and_the_head_before() {
    for name in ["gemma2", "granite"] {
        let both = report_after(name, |_| ());
        let head = report_after(name, |tensors| drop(tensors.remove(RESULT)));
        let last = report_after(name, |tensors| {
            tensors.remove(HEAD);
            rename(tensors, RESULT, "logits");
        });
        for (report, untested) in [(both, false), (head, true), (last, false)] {
            assert_eq!(report["verdict"], "agree", "{report}");
            assert_eq!(is_untested(&report, "final-logits"), untested);
            assert!(report["logits"]["kl"].as_f64().unwrap() < 1e-8);
        }
    }
}

#[test]
fn final_logits_that_are_the_head_s_output_never_agree() {
    for (name, cause) in [("gemma2", "soft-cap"), ("granite", "scale-factor")] {
        let beside = report_after(name, |tensors| {
            tensors.insert(RESULT.into(), tensors[HEAD].clone());
        });
        let alone = ["logits", RESULT].map(|stored| {
            report_after(name, |tensors| {
                tensors.remove(RESULT);
                rename(tensors, HEAD, stored);
            })
        });
        for report in alone.iter().chain([&beside]) {
            let finding = &report["findings"][0];
            assert_eq!([&finding["stage"], &finding["cause"]["id"]], [HEAD, cause], "{report}");
            assert!(report["logits"]["kl"].as_f64().unwrap() > 1e-4);
        }
    }
}

#[test]
fn checkpoints_that_differ_only_after_the_head_diverge() {
    for (name, key) in [("gemma2", "final_logit_softcapping"), ("granite", "logits_scaling")] {
        let other = Scratch::copy_of(name).with_config(|config| config[key] = json!(20.0));
        assert_eq!(findings(fixture(name), other), [HEAD]);
    }
}

#[test]
fn checkpoints_that_differ_in_one_value_of_a_parameter_diverge() {
    for (name, layer, tensor) in [
        ("gpt-oss", 1, "self_attn.sinks"),
        ("gpt-oss", 0, "mlp.experts.down_proj_bias"),
        ("deepseek-v3", 1, "mlp.gate.e_score_correction_bias"),
        ("qwen3-next", 0, "linear_attn.A_log"),
        ("qwen3-next", 0, "linear_attn.dt_bias"),
        ("qwen3-next", 0, "linear_attn.conv1d.weight"),
        ("gemma4-experts", 1, "router.per_expert_scale"),
    ] {
        let layer = format!("model.layers.{layer}.");
        let other = Scratch::copy_of(name).with_weights(|tensors| {
            edit(tensors, &format!("{layer}{tensor}"), |at, x| if at == 1 { x + 0.03 } else { x });
        });
        let found = bloomery!("diff", fixture(name), other, "--ids=3", "--json").findings();
        assert!(matches!(&found[..], [stage] if stage.starts_with(&layer)), "{tensor}: {found:?}");
    }
}

#[test]
fn the_rotated_part_of_a_latent_cache_may_have_its_pairs_side_by_side() {
    let report = report_after("deepseek-v3", |tensors| {
        for (_, cache) in tensors.iter_mut().filter(|(name, _)| name.ends_with("v_cache")) {
            let halves = cache.floats();
            cache.edit(|at, _| halves[at / 8 * 8 + at % 8 / 2 + at % 2 * 4]);
        }
    });
    assert_eq!(report["verdict"], "agree", "{report}");
}

#[test]
fn no_tensor_is_taken_for_a_gate_of_one_value_by_its_sign() {
    let report = report_after("qwen3-next", |tensors| {
        let gate = "model.layers.0.mlp.shared_expert_gate";
        edit(tensors, gate, |_, x| 2.0 * x);
        rename(tensors, gate, "stranger");
    });
    assert_eq!(report["verdict"], "agree", "{report}");
}

#[test]
fn what_only_pytorch_can_run_is_left_to_it() {
    let scratch = Scratch::new();
    let (trace, no_python) = (scratch.path("trace"), scratch.path("no-python"));
    let (wrapper, text) = (fixture("gemma4-wrapper"), trace_of("gemma4-wrapper"));
    edit_tensors(&text, &trace, |tensors| {
        tensors.insert("input_features".into(), tensors[HEAD].clone());
    });
    bloomery!("diff", wrapper, text, "--python", no_python).exits(0);
    bloomery!("diff", wrapper, trace, "--python", no_python).refuses(&["no-python"]);

    let refused =
        Scratch::copy_of("olmo3").with_config(|config| config["hidden_act"] = json!("relu"));
    let trace = trace_of("olmo3");
    bloomery!("diff", refused, trace, "--python", no_python).refuses(&["hidden_act", "no-python"]);
    let run = bloomery!("diff", refused, trace, "--replay=native").refuses(&["hidden_act"]);
    assert!(!run.stderr.contains("PyTorch replays"));
}
