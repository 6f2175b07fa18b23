//! The families with shared caches, per-layer inputs, recurrent state, latents and sinks.

use safetensors::Dtype;
use serde_json::Value;

use super::with_numbers;
use crate::support::{Scratch, bloomery, read_tensors, trace_of};

const FAMILIES: [&str; 11] = [
    "ministral3-wrapper",
    "granite",
    "gemma2",
    "olmo3",
    "qwen3-next",
    "qwen3_5-moe-wrapper",
    "gpt-oss",
    "deepseek-v3",
    "glm4-moe-lite",
    "gemma4-experts",
    "gemma4-wrapper",
];
/// The endings of the routers, the gates and the parameters of states.
const FLOATS: [&str; 12] = [
    "mlp.gate.weight",
    "router.weight",
    "router.proj.weight",
    "shared_expert_gate.weight",
    "in_proj_a.weight",
    "in_proj_b.weight",
    "in_proj_ba.weight",
    "conv1d.weight",
    "A_log",
    "dt_bias",
    "sinks",
    "correction_bias",
];

/// Quantizes every projection of `model`, experts included, into the folder `out` beside it.
#[track_caller]
fn quantize(model: &Scratch, name: &str, out: &str, scheme: &str, method: &str) -> Value {
    let mut command = crate::support::command(&["convert".as_ref(), model.as_ref()]);
    command.arg(model.path(out)).args(["--quantize", scheme, "--method", method, "--json"]);
    command.args(["--group-size=32", "--samples=8", "--window=32", "--targets"]);
    command.arg(r"re:model\.layers\.\d+\.(self_attn|linear_attn|mlp|experts|per_layer)");
    command.arg("--calibration").arg(model.path("text.txt")).arg("--reference").arg(trace_of(name));
    crate::support::run(&mut command).exits(0).json()
}

fn eval(model: &Scratch, out: &str, flag: &str) -> Value {
    let (out, text) = (model.path(out), model.path("text.txt"));
    bloomery!("eval", model, out, "--text", text, "--window=32", "--samples=8", flag, "--json")
        .exits(0)
        .json()
}

#[test]
fn every_method_is_proved_against_the_float_trace_and_leaves_gates_in_floats() {
    for name in FAMILIES {
        let model = with_numbers(name);
        let cases =
            [("W4A16", "awq"), ("W4A16_ASYM", "awq+gptq"), ("FP8", "rtn"), ("NVFP4", "gptq")];
        for (scheme, method) in cases {
            quantize(&model, name, scheme, scheme, method);
            for (key, tensor) in read_tensors(&model.path(scheme).join("model.safetensors")) {
                let is_float = FLOATS.iter().any(|ending| key.ends_with(ending));
                assert!(!is_float || tensor.dtype == Dtype::BF16, "{name} {scheme}: {key}");
            }
        }
    }
}

#[test]
fn gptq_loses_less_than_rounding_where_more_than_the_residual_stream_crosses_layers() {
    for name in ["gemma4-wrapper", "qwen3-next"] {
        let model = with_numbers(name);
        let [rtn, gptq] = ["rtn", "gptq"].map(|method| {
            quantize(&model, name, method, "W4A16", method);
            eval(&model, method, "--device=cpu")["kl"].as_f64().unwrap()
        });
        assert!(gptq < rtn, "{name}: {gptq} and {rtn}");
    }
}

#[test]
fn one_quantized_module_costs_what_the_whole_model_does() {
    for (name, target) in [
        ("gemma4-wrapper", "model.layers.3.per_layer_projection"),
        ("granite", "model.layers.1.mlp.up_proj"),
        ("deepseek-v3", r"re:model\.layers\.1\.mlp\.experts\."),
    ] {
        let model = with_numbers(name);
        let flags = ["--quantize=W4A16", "--group-size=32", "--targets"];
        bloomery!("convert", model, model.path("out"), flags[0], flags[1], flags[2], target)
            .exits(0);
        let report = eval(&model, "out", "--sensitivity");
        let cost = &report["sensitivity"]["modules"][0];
        assert_eq!(cost["target"], target);
        let [alone, whole] = [&cost["kl"], &report["kl"]].map(|kl| kl.as_f64().unwrap());
        // The two runs differ only in the order of their sums.
        approx::assert_relative_eq!(alone, whole, max_relative = 1e-2);
    }
}
