//! Verdicts: healthy engines agree, and each fault is one finding at its first stage.

use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::json;

use crate::support::{
    Scratch, Stored, Tensors, bloomery, edit_tensors, fixture, ids_argument, read_tensors, trace_of,
};

const FIRST_PROJECTION: &str = "model.layers.0.self_attn.q_proj";
const NONE: [&str; 0] = [];

fn llama_trace(kind: &str) -> PathBuf {
    fixture(&format!("llama.expect/trace-{kind}.safetensors"))
}

#[track_caller]
fn findings(
    reference: impl AsRef<std::ffi::OsStr>,
    engine: impl AsRef<std::ffi::OsStr>,
) -> Vec<String> {
    bloomery!("diff", reference, engine, "--json").findings()
}

fn edit(tensors: &mut Tensors, name: &str, f: impl FnMut(usize, f32) -> f32) {
    tensors.get_mut(name).unwrap().edit(f);
}

fn swap_gate_and_up(tensors: &mut Tensors) {
    let [gate, up] = ["gate", "up"].map(|name| format!("model.layers.1.mlp.{name}_proj.weight"));
    let old = tensors.insert(gate.clone(), tensors[&up].clone()).unwrap();
    tensors.insert(up, old);
}

fn halve_a_projection(tensors: &mut Tensors) {
    edit(tensors, "model.layers.0.mlp.down_proj.weight", |_, x| x / 2.0);
}

fn add_one_to_a_norm(tensors: &mut Tensors) {
    edit(tensors, "model.layers.1.input_layernorm.weight", |_, x| 1.0 + x);
}

fn wrong_theta() -> Scratch {
    Scratch::copy_of("llama")
        .with_config(|config| config["rope_parameters"]["rope_theta"] = json!(10_000))
}

/// The trace `from` after an edit, beside a scratch folder that owns it.
fn edited_trace(from: &Path, change: impl FnOnce(&mut Tensors)) -> (Scratch, PathBuf) {
    let scratch = Scratch::new();
    let path = scratch.path("edited.safetensors");
    edit_tensors(from, &path, change);
    (scratch, path)
}

/// bloomery's own trace of `model`, on the ids of the `llama` fixture.
fn record(model: impl AsRef<std::ffi::OsStr>, scratch: &Scratch, dtype: &str) -> PathBuf {
    let (ids, path) =
        (ids_argument(read_tensors(&trace_of("llama"))["input_ids"].ids()), scratch.path(dtype));
    bloomery!("run", model, ids, "-n0", "--trace", path, "--dtype", dtype).exits(0);
    path
}

fn is_layer_output(name: &str) -> bool {
    name == "input_ids"
        || name == "lm_head"
        || name.strip_prefix("model.layers.").is_some_and(|rest| !rest.contains('.'))
}

/// The broken checkpoint is one finding at `stage`, as a checkpoint and through its trace.
#[track_caller]
fn check(broken: &Scratch, stage: &str) {
    for reference in [trace_of("llama"), llama_trace("bf16"), fixture("llama")] {
        assert_eq!(findings(&reference, broken), [stage], "against {reference:?}");
    }
    for dtype in ["f32", "bf16"] {
        assert_eq!(
            findings(fixture("llama"), record(broken, broken, dtype)),
            [stage],
            "as a {dtype} trace"
        );
    }
}

#[test]
fn healthy_engines_agree_in_every_pairing() {
    for kind in ["f16", "bf16", "decode", "hooks"] {
        let trace = llama_trace(kind);
        assert_eq!(findings(&trace, fixture("llama")), NONE);
        assert_eq!(findings(fixture("llama"), &trace), NONE);
        assert_eq!(findings(trace_of("llama"), &trace), NONE);
        assert_eq!(
            bloomery!("diff", trace_of("llama"), trace, "--model", fixture("llama"), "--json")
                .findings(),
            NONE
        );
    }
}

#[test]
fn bf16_saved_as_f32_agrees() {
    let (_scratch, widened) = edited_trace(&llama_trace("bf16"), |tensors| {
        tensors
            .values_mut()
            .filter(|t| t.dtype == Dtype::BF16)
            .for_each(|t| t.set_floats(Dtype::F32, &t.floats()));
    });
    assert_eq!(findings(fixture("llama"), widened), NONE);
}

#[test]
fn healthy_quantizations_agree_with_the_float_model() {
    let (_scratch, sparse) =
        edited_trace(&trace_of("llama"), |tensors| tensors.retain(|name, _| is_layer_output(name)));
    for engine in ["awq-llama", "ct-w4a16-asym", "ct-mixed", "ct-fp8-static"] {
        for reference in [trace_of("llama"), llama_trace("hooks"), sparse.clone(), fixture("llama")]
        {
            assert_eq!(
                findings(&reference, fixture(engine)),
                NONE,
                "{engine} against {reference:?}"
            );
        }
    }
}

#[test]
fn a_wrong_theta_is_found_at_rope() {
    check(&wrong_theta(), "model.layers.0.self_attn.q_rope");
}

#[test]
fn swapped_gate_and_up_are_found_at_the_gate() {
    check(
        &Scratch::copy_of("llama").with_weights(swap_gate_and_up),
        "model.layers.1.mlp.gate_proj",
    );
}

#[test]
fn a_halved_projection_is_found() {
    check(
        &Scratch::copy_of("llama").with_weights(halve_a_projection),
        "model.layers.0.mlp.down_proj",
    );
}

#[test]
fn a_norm_stored_as_one_plus_w_is_found() {
    check(
        &Scratch::copy_of("llama").with_weights(add_one_to_a_norm),
        "model.layers.1.input_layernorm",
    );
}

#[test]
fn a_random_head_is_found() {
    let mut rng = fastrand::Rng::with_seed(1);
    check(
        &Scratch::copy_of("llama")
            .with_weights(|tensors| edit(tensors, "lm_head.weight", |_, _| rng.f32() - 0.5)),
        "lm_head",
    );
}

#[test]
fn four_faults_are_four_findings() {
    let broken = wrong_theta()
        .with_weights(swap_gate_and_up)
        .with_weights(halve_a_projection)
        .with_weights(add_one_to_a_norm);
    let run = bloomery!("diff", trace_of("llama"), broken).exits(1);
    let text = run
        .stdout
        .replace(trace_of("llama").to_str().unwrap(), "REF")
        .replace(broken.path("").to_str().unwrap(), "");
    // The last digits of a rounding error depend on the CPU.
    let steady = |line: &str| {
        if line.ends_with(" ok") {
            line.split_whitespace().next().unwrap().to_owned() + " ok"
        } else {
            line.into()
        }
    };
    insta::assert_snapshot!(text.lines().map(steady).collect::<Vec<_>>().join("\n"));
}

#[test]
fn clamped_zero_points_are_one_finding_however_they_are_met() {
    let (honest, clamped) = ("awq-llama", "awq-llama-clamped");
    assert_eq!(findings(fixture(honest), fixture(clamped)), [FIRST_PROJECTION]);
    assert_eq!(findings(fixture(honest), trace_of(clamped)), [FIRST_PROJECTION]);
    assert_eq!(findings(trace_of(honest), fixture(clamped)), [FIRST_PROJECTION]);
    for float in [trace_of("llama"), llama_trace("hooks"), fixture("llama")] {
        assert_eq!(findings(float, fixture(clamped)), [FIRST_PROJECTION]);
    }
}

#[test]
fn a_gain_below_the_quantization_noise_is_found() {
    let scaled = |gain| {
        Scratch::copy_of("awq-llama")
            .with_weights(|t| edit(t, "model.layers.1.mlp.up_proj.scales", |_, x| x * gain))
    };
    assert_eq!(findings(trace_of("llama"), scaled(1.12)), ["model.layers.1.mlp.up_proj"]);
    // This trace shows that it came from the same codes, so no noise is allowed for.
    assert_eq!(findings(trace_of("awq-llama"), scaled(1.01)), ["model.layers.1.mlp.up_proj"]);
}

#[test]
fn codes_that_moved_into_smaller_groups_get_no_allowance() {
    let (wide, gguf) = (Scratch::new(), Scratch::new());
    let flags = ["--quantize=W4A16", "--group-size=64", "--ignore=re:.*down_proj"];
    bloomery!("convert", fixture("llama"), wide, flags[0], flags[1], flags[2]).exits(0);
    bloomery!("convert", wide, gguf.path("model.gguf")).exits(0);
    let wide = wide.with_weights(|tensors| {
        tensors.get_mut(&format!("{FIRST_PROJECTION}.weight_packed")).unwrap().data[0] ^= 1
    });
    assert_eq!(findings(wide, gguf.path("model.gguf")), [FIRST_PROJECTION]);
}

#[test]
fn an_unnamed_quantization_is_suspected_and_a_named_one_agrees() {
    let report =
        bloomery!("diff", fixture("llama"), trace_of("awq-llama"), "--json").exits(1).json();
    assert!(report["findings"][0]["hint"].as_str().unwrap().contains("--model"));
    bloomery!("diff", fixture("llama"), trace_of("awq-llama"), "--model", fixture("awq-llama"))
        .exits(0);
}

#[test]
fn the_loaded_checkpoint_splits_export_from_execution() {
    let check_of = |engine, model| {
        bloomery!("diff", fixture("llama"), trace_of(engine), "--model", fixture(model), "--json")
            .exits(1)
            .json()["findings"][0]["check"]
            .clone()
    };
    assert_eq!(check_of("awq-llama-clamped", "awq-llama"), "execution");
    assert_ne!(check_of("awq-llama-clamped", "awq-llama-clamped"), "execution");
}

#[test]
fn a_stage_that_both_traces_fail_blames_the_model() {
    let report = bloomery!(
        "diff",
        trace_of("llama"),
        llama_trace("f16"),
        "--model",
        wrong_theta(),
        "--json"
    )
    .exits(1)
    .json();
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_eq!(report["findings"][0]["check"], "model");
}

#[test]
fn two_traces_alone_give_the_first_divergence_and_say_so() {
    let broken = Scratch::copy_of("llama").with_weights(halve_a_projection);
    let run = bloomery!("diff", trace_of("llama"), record(&broken, &broken, "f16"), "--json");
    assert!(run.stdout.contains("only drift") && run.json()["coverage"].as_f64().unwrap() < 1.0);
    assert_eq!(run.findings(), ["model.layers.0.mlp.down_proj"]);
}

#[test]
fn traces_of_different_tokens_diverge_at_the_ids() {
    let (_scratch, other) = edited_trace(&trace_of("llama"), |tensors| {
        tensors.get_mut("input_ids").unwrap().data[8] ^= 1
    });
    assert_eq!(findings(trace_of("llama"), other), ["input_ids"]);
}

#[test]
fn with_only_layer_outputs_the_span_is_reported() {
    let (_scratch, sparse) = edited_trace(&llama_trace("bf16"), |tensors| {
        tensors.retain(|name, _| is_layer_output(name))
    });
    assert_eq!(findings(&sparse, fixture("llama")), NONE);
    let run = bloomery!(
        "diff",
        sparse,
        Scratch::copy_of("llama").with_weights(swap_gate_and_up),
        "--json"
    );
    assert_eq!(run.json()["findings"][0]["span"][0], "model.layers.1.input_layernorm");
    assert_eq!(run.findings(), ["model.layers.1"]);
}

#[test]
fn without_the_residual_stream_what_follows_a_fault_is_unchecked() {
    let (_scratch, caches) = edited_trace(&trace_of("llama"), |t| {
        t.retain(|name, _| {
            name.ends_with("cache") || ["input_ids", "lm_head"].contains(&name.as_str())
        })
    });
    let run = bloomery!(
        "diff",
        caches,
        Scratch::copy_of("llama").with_weights(halve_a_projection),
        "--json"
    );
    let report = run.json();
    assert_eq!(report["stages"].as_array().unwrap().last().unwrap()["status"], "unchecked");
    assert!(report["coverage"].as_f64().unwrap() < 0.8);
    assert_eq!(run.findings(), ["model.layers.1.self_attn.k_cache"]);
}

#[test]
fn a_nan_weight_is_one_finding() {
    let stage = "model.layers.0.self_attn.v_proj";
    let broken = Scratch::copy_of("llama").with_weights(|t| {
        edit(t, &format!("{stage}.weight"), |at, x| if at == 7 { f32::NAN } else { x })
    });
    check(&broken, stage);
}

#[test]
fn two_models_differ_where_no_prompt_reaches() {
    let last_row = |at, x: f32| if at == 282 * 64 { x + 0.5 } else { x };
    let broken = Scratch::copy_of("llama")
        .with_weights(|tensors| edit(tensors, "model.embed_tokens.weight", last_row));
    assert_eq!(findings(fixture("llama"), broken), ["model.embed_tokens"]);
    let dynamic = json!({"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100_000.0});
    let broken =
        Scratch::copy_of("llama").with_config(|config| config["rope_parameters"] = dynamic);
    assert_eq!(findings(fixture("llama"), broken), ["model.layers.0.self_attn.q_rope"]);
}

#[test]
fn small_errors_that_add_up_are_a_finding() {
    // Each stage's gain is under its bf16 limit, and they all push the same way.
    let layers = 60;
    let deep = Scratch::copy_of("llama")
        .with_config(|config| config["num_hidden_layers"] = json!(layers))
        .with_weights(|tensors| {
            let first: Vec<_> =
                tensors.clone().into_iter().filter(|(name, _)| name.contains(".0.")).collect();
            for (layer, (name, tensor)) in
                (0..layers).flat_map(|layer| first.iter().map(move |entry| (layer, entry)))
            {
                let mut tensor = tensor.clone();
                tensor.edit(|_, x| {
                    if name.contains("o_proj") || name.contains("down_proj") { 0.0 } else { x }
                });
                tensors.insert(name.replace(".0.", &format!(".{layer}.")), tensor);
            }
        });
    let (_scratch, creeping) = edited_trace(&record(&deep, &deep, "bf16"), |tensors| {
        tensors.retain(|name, _| is_layer_output(name) && name != "lm_head");
        (0..layers).for_each(|layer| {
            edit(tensors, &format!("model.layers.{layer}"), |_, x| x * 1.009f32.powi(layer + 1))
        });
    });
    let report = bloomery!("diff", deep, creeping, "--json").exits(1).json();
    assert_eq!(report["findings"][0]["check"], "drift");
}

#[test]
fn a_family_s_own_names_and_per_head_shapes_are_read() {
    let (_scratch, renamed) = edited_trace(&trace_of("internlm2"), |tensors| {
        let [q, k, v] = ["q", "k", "v"]
            .map(|p| tensors[&format!("model.layers.0.self_attn.{p}_proj")].floats());
        let tokens = k.len() / 32;
        // Each of the two KV heads has three query heads of 16.
        let fused: Vec<_> = (0..2 * tokens)
            .flat_map(|h| [&q[h * 48..][..48], &k[h * 16..][..16], &v[h * 16..][..16]].concat())
            .collect();
        let rope = tensors["model.layers.0.self_attn.k_rope"].floats();
        let by_head: Vec<_> = (0..2 * tokens)
            .flat_map(|at| rope[(at % tokens * 2 + at / tokens) * 16..][..16].to_vec())
            .collect();
        tensors.retain(|name, _| name == "input_ids");
        for (name, shape, values) in
            [("wqkv", vec![1, tokens, 160], fused), ("k_rope", vec![1, 2, tokens, 16], by_head)]
        {
            let mut tensor = Stored { dtype: Dtype::F32, shape, data: Vec::new() };
            tensor.set_floats(Dtype::F32, &values);
            tensors.insert(format!("language_model.model.layers.0.attention.{name}"), tensor);
        }
    });
    let report = bloomery!("diff", fixture("internlm2"), renamed, "--json").exits(0).json();
    assert_eq!(
        report["stages"].as_array().unwrap().iter().filter(|stage| stage["status"] == "ok").count(),
        4
    );
}

#[test]
fn a_near_tied_router_may_go_either_way_and_a_clear_one_may_not() {
    let (trace, model) = (fixture("qwen3-moe.expect/trace-bf16.safetensors"), fixture("qwen3-moe"));
    assert_eq!(findings(&model, &trace), NONE);
    // Experts 1 and 2 get one router row, so that they tie. An engine with them exchanged takes the other.
    let tie = |tensors: &mut Tensors| {
        let router = tensors["model.layers.0.mlp.gate.weight"].floats();
        edit(tensors, "model.layers.0.mlp.gate.weight", |at, x| {
            if at / 24 == 2 { router[at - 24] } else { x }
        });
    };
    let exchange = |tensors: &mut Tensors| {
        for part in ["gate", "up", "down"] {
            let [a, b] = [1, 2]
                .map(|expert| format!("model.layers.0.mlp.experts.{expert}.{part}_proj.weight"));
            let old = tensors.insert(a, tensors[&b].clone()).unwrap();
            tensors.insert(b, old);
        }
    };
    let (ids, scratch) = (ids_argument(1..60), Scratch::new());
    let trace_with = |model: &Scratch| {
        bloomery!("run", model, ids, "-n0", "--trace", scratch.path("t")).exits(0);
        scratch.path("t")
    };
    let tied = Scratch::copy_of("qwen3-moe").with_weights(tie);
    let run = bloomery!(
        "diff",
        tied,
        trace_with(&Scratch::copy_of("qwen3-moe").with_weights(tie).with_weights(exchange)),
        "--json"
    );
    assert!(run.json()["logits"]["kl"].as_f64().unwrap() > 1e-6, "no token took the other expert");
    assert_eq!(run.findings(), NONE);
    assert_eq!(
        findings(&model, trace_with(&Scratch::copy_of("qwen3-moe").with_weights(exchange))),
        ["model.layers.0.mlp"]
    );
}

#[test]
fn one_token_s_near_tie_loosens_no_other_s_limit() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace");
    bloomery!("run", fixture("mixtral"), ids_argument(1..100), "-n0", "--trace", trace).exits(0);
    edit_tensors(&trace, &trace, |tensors| tensors.retain(|name, _| is_layer_output(name)));
    assert_eq!(findings(&trace, fixture("mixtral")), NONE);
    let quiet = Scratch::copy_of("mixtral").with_weights(|t| {
        edit(t, "model.layers.1.block_sparse_moe.experts.0.w2.weight", |_, x| 0.8 * x)
    });
    assert_eq!(findings(&trace, quiet), ["model.layers.1"]);
}

#[test]
fn a_fault_in_every_layer_is_one_finding_from_layer_outputs_alone() {
    let (_scratch, sparse) =
        edited_trace(&trace_of("llama"), |t| t.retain(|name, _| is_layer_output(name)));
    assert_eq!(findings(&sparse, wrong_theta()), ["model.layers.0"]);
    let scalar =
        Scratch::copy_of("gemma3").with_config(|config| config["query_pre_attn_scalar"] = json!(8));
    assert_eq!(findings(fixture("gemma3"), scalar), ["model.layers.0.self_attn.o_proj.input"]);
}

#[test]
fn wrong_scales_do_not_excuse_themselves() {
    let scaled = |gain| {
        let scale_all = |t: &mut Tensors| {
            t.iter_mut()
                .filter(|(name, _)| name.ends_with("scales"))
                .for_each(|(_, t)| t.edit(|_, x| x * gain))
        };
        Scratch::copy_of("awq-llama").with_weights(scale_all)
    };
    let (_scratch, sparse) =
        edited_trace(&trace_of("llama"), |t| t.retain(|name, _| is_layer_output(name)));
    assert_eq!(findings(sparse, scaled(8.0))[0], "model.layers.0");
    assert_eq!(findings(fixture("awq-llama"), scaled(1.03)), [FIRST_PROJECTION]);
}

#[test]
fn calibrated_scales_and_lost_tokens_are_findings() {
    let scale = "model.layers.1.self_attn.k_scale";
    let broken = Scratch::copy_of("ct-fp8-static").with_weights(|t| edit(t, scale, |_, x| 2.0 * x));
    assert_eq!(findings(fixture("ct-fp8-static"), broken), [scale]);
    let cut = |rows: usize| {
        Scratch::copy_of("llama")
            .with_config(|config| config["vocab_size"] = json!(rows))
            .with_weights(|tensors| {
                for tensor in tensors.values_mut().filter(|tensor| tensor.shape[0] == 283) {
                    tensor.data.truncate(rows * 64 * 2);
                    tensor.shape[0] = rows;
                }
            })
    };
    assert_eq!(findings(fixture("llama"), cut(280)), NONE);
    assert_eq!(findings(fixture("llama"), cut(279)), ["model.embed_tokens"]);
}

#[test]
fn the_probe_stays_within_a_gguf_s_context() {
    let scratch = Scratch::new();
    bloomery!("convert", fixture("llama-dynamic"), scratch.path("model.gguf")).exits(0);
    assert_eq!(findings(fixture("llama-dynamic"), scratch.path("model.gguf")), NONE);
}

#[test]
fn quantized_activations_are_allowed_for_only_with_their_switch() {
    let (scratch, model, on) =
        (Scratch::new(), fixture("ct-fp8-static"), "--set=quantize.activations=on");
    bloomery!("run", model, ids_argument(1..20), "-n3", "--trace", scratch.path("t"), on).exits(0);
    let run = bloomery!("diff", model, scratch.path("t"), "--json");
    assert!(run.stdout.contains("quantize.activations=on` simulates"));
    assert_eq!(run.findings(), [FIRST_PROJECTION]);
    bloomery!("diff", model, scratch.path("t"), on).exits(0);
    bloomery!("diff", trace_of("llama"), model, on).exits(0);
}

#[test]
fn the_json_report_has_its_promised_fields() {
    let report = bloomery!("diff", trace_of("llama"), wrong_theta(), "--json").exits(1).json();
    assert_eq!((&report["format"], &report["coverage"]), (&json!(1), &json!(1.0)));
    assert!(
        report["logits"]["kl"].as_f64().unwrap() > 0.0
            && report["logits"]["top1"].as_f64().unwrap() < 1.0
    );
    let finding = &report["findings"][0];
    assert_eq!(finding["also"][0], "model.layers.0.self_attn.k_rope");
    assert!(finding.get("cause").unwrap().is_null());
    for stage in report["stages"].as_array().unwrap() {
        let [error, limit, _, _] =
            ["error", "limit", "drift", "cosine"].map(|key| stage[key].as_f64().unwrap());
        assert_eq!(stage["status"], if error <= limit { "ok" } else { "diverged" });
    }
}
