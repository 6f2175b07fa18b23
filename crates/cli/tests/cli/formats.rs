//! Conversions between quantization formats: exact, or refused with a count.

use std::path::{Path, PathBuf};

use bloomery_checkpoint::Model;
use serde_json::{Value, json};

use crate::expectations::check_weights;
use crate::support::{Scratch, bloomery, fixture, read_json, read_tensors};

const FORMATS: [&str; 6] = ["awq", "gptq", "compressed-tensors", "modelopt", "fp8", "dense"];

/// Each quantized fixture, and the formats that hold it exactly.
const EXACT: [(&str, &[&str]); 15] = [
    ("awq-llama", &["awq", "gptq", "compressed-tensors", "dense"]),
    ("awq-internlm2", &["awq", "gptq", "compressed-tensors", "dense"]),
    ("gptq-v1-sym", &["awq", "gptq", "compressed-tensors", "modelopt", "dense"]),
    ("gptq-v1-mixed", &["gptq", "compressed-tensors", "dense"]),
    ("gptq-v2-act-order", &["gptq", "compressed-tensors", "dense"]),
    ("ct-w4a16-asym", &["awq", "gptq", "compressed-tensors", "dense"]),
    ("ct-odd-bits", &["gptq", "compressed-tensors", "dense"]),
    ("ct-mixed", &["compressed-tensors", "dense"]),
    ("ct-fp8-static", &["compressed-tensors", "modelopt", "fp8"]),
    ("ct-nvfp4", &["compressed-tensors"]),
    ("ct-mxfp4", &["compressed-tensors", "dense"]),
    ("modelopt-fp8-kv", &["compressed-tensors", "modelopt", "fp8"]),
    ("modelopt-nvfp4", &["modelopt"]),
    ("modelopt-int4-awq", &["modelopt", "dense"]),
    ("fp8-ue8m0", &["compressed-tensors", "fp8", "dense"]),
];

/// The bits of every decoded weight.
fn weights(folder: &Path) -> Vec<u32> {
    let model = Model::open(folder).unwrap();
    let values = model.modules().iter().flat_map(|m| model.weight(&m.role.name).unwrap().to_f32());
    values.map(f32::to_bits).collect()
}

fn quantization(folder: &Path) -> Value {
    read_json(&folder.join("config.json"))["quantization_config"].take()
}

/// Converts a fixture with each `--to` in turn.
fn chain(scratch: &Scratch, name: &str, formats: &[&str]) -> PathBuf {
    formats.iter().zip(0..).fold(fixture(name), |source, (format, step)| {
        let out = scratch.path(&format!("{name}-{step}"));
        bloomery!("convert", source, out, "--to", format).exits(0);
        out
    })
}

/// The formats that a refusal calls exact, GGUF aside.
fn named_exact(message: &str) -> Vec<&'static str> {
    let hint = message.rsplit_once("hint:").unwrap().1;
    FORMATS.into_iter().filter(|format| hint.contains(&format!("`--to {format}`"))).collect()
}

#[test]
fn each_conversion_is_exact_or_refused_with_the_exact_targets() {
    for (name, exact) in EXACT {
        let original = weights(&fixture(name));
        for format in FORMATS {
            let out = Scratch::new();
            let run = bloomery!("convert", fixture(name), out, "--to", format);
            if exact.contains(&format) {
                run.exits(0);
                assert!(weights(&out.file("")) == original, "{name} to {format}");
                check_weights(&out.file(""), &fixture(&format!("{name}.expect")));
                assert_eq!(read_json(&out.file("bloomery.json"))["exact"], true);
            } else {
                let run = run.refuses(&["would not be exact", "--allow-lossy"]);
                assert_eq!(named_exact(&run.stderr), exact, "{name} to {format}");
                assert!(out.entries().is_empty());
            }
        }
    }
}

#[test]
fn a_refusal_counts_the_weights_that_allow_lossy_then_changes() {
    for (name, format, why) in [
        ("gptq-v2-act-order", "awq", "act-order"),
        ("gptq-v1-mixed", "awq", "at most 4 bits"),
        ("modelopt-int4-awq", "gptq", "rounds the f32 scales to f16"),
        ("modelopt-int4-awq", "compressed-tensors", "pre_quant_scale"),
        ("modelopt-nvfp4", "compressed-tensors", "reciprocal"),
        ("ct-nvfp4", "modelopt", "reciprocal"),
        ("awq-llama", "modelopt", "no zero points"),
        ("fp8-ue8m0", "modelopt", "one scale for a whole matrix"),
        ("ct-mxfp4", "fp8", "only FP8"),
    ] {
        let out = Scratch::new();
        let refusal = bloomery!("convert", fixture(name), out, "--to", format).refuses(&[why]);
        let counts = refusal.stderr.lines().filter(|line| line.contains("weights would change"));
        let counts =
            counts.map(|line| line.split_whitespace().next().unwrap().parse::<usize>().unwrap());
        bloomery!("convert", fixture(name), out, "--to", format, "--allow-lossy").exits(0);
        let pairs = weights(&fixture(name)).into_iter().zip(weights(&out.file("")));
        assert_eq!(counts.sum::<usize>(), pairs.filter(|(a, b)| a != b).count(), "{name}");
        let record = read_json(&out.file("bloomery.json"));
        assert_eq!(record["exact"], false);
        assert!(record["losses"].to_string().contains(why));
    }
}

#[test]
fn a_lossy_conversion_is_proved_too() {
    for (name, format) in [
        ("gptq-v2-act-order", "awq"),
        ("ct-mixed", "awq"),
        ("ct-nvfp4", "modelopt"),
        ("fp8-ue8m0", "modelopt"),
    ] {
        let out = Scratch::new();
        let run =
            bloomery!("convert", fixture(name), out, "--to", format, "--allow-lossy", "--json");
        assert_eq!(run.exits(0).json()["proof"]["passed"], true);
    }
}

#[test]
fn any_chain_of_exact_conversions_returns_the_same_weights() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut moves = 0;
    for (name, _) in EXACT {
        let (scratch, mut current) = (Scratch::new(), fixture(name));
        for step in 0..10 {
            let (out, format) = (scratch.path(&step.to_string()), FORMATS[rng.usize(..5)]);
            let run = bloomery!("convert", current, out, "--to", format, "--no-verify");
            if run.status == Some(0) {
                (current, moves) = (out, moves + 1);
            } else {
                run.refuses(&["would not be exact"]);
            }
        }
        assert!(weights(&current) == weights(&fixture(name)), "{name}");
    }
    assert!(moves > 40, "{moves}");
}

#[test]
fn a_round_trip_gives_back_the_producers_own_tensors() {
    for (name, formats) in [
        ("awq-llama", &["gptq", "compressed-tensors", "awq"][..]),
        ("gptq-v1-sym", &["modelopt", "awq", "gptq"]),
        ("gptq-v2-act-order", &["compressed-tensors", "gptq"]),
        ("modelopt-fp8-kv", &["compressed-tensors", "modelopt"]),
        ("modelopt-nvfp4", &["modelopt"]),
        ("modelopt-int4-awq", &["modelopt"]),
        ("ct-nvfp4", &["compressed-tensors"]),
        ("ct-mxfp4", &["compressed-tensors"]),
        ("ct-odd-bits", &["compressed-tensors"]),
        ("fp8-ue8m0", &["fp8"]),
    ] {
        let scratch = Scratch::new();
        let [old, new] = [fixture(name), chain(&scratch, name, formats)]
            .map(|folder| read_tensors(&folder.join("model.safetensors")));
        assert!(old == new, "{name}");
    }
}

#[test]
fn gptq_is_v1_unless_zero_points_call_for_v2() {
    for (name, options, version) in [
        ("llama", &["--quantize=W4A16", "--group-size=32"][..], "gptq"),
        ("llama", &["--quantize=W4A16_ASYM", "--group-size=32"], "gptq_v2"),
        ("awq-llama-clamped", &[], "gptq"),
        ("awq-llama", &[], "gptq_v2"),
        // It is v1, and has zero points of 0.
        ("gptq-v1-mixed", &[], "gptq_v2"),
    ] {
        let out = Scratch::new();
        let source = fixture(name);
        let mut command =
            crate::support::command(&["convert".as_ref(), source.as_ref(), out.as_ref()]);
        crate::support::run(command.arg("--to=gptq").args(options)).exits(0);
        let block = quantization(&out.file(""));
        assert_eq!(block["checkpoint_format"], version, "{name}");
        assert_eq!(read_json(&out.file("quantize_config.json")), block);
    }
}

#[test]
fn narrow_codes_widen_exactly_and_say_so() {
    let out = Scratch::new();
    let run = bloomery!("convert", fixture("ct-odd-bits"), out, "--to=gptq").exits(0);
    assert!(run.stderr.contains("take more bits"), "{}", run.stderr);
    assert_eq!(quantization(&out.file(""))["bits"], 8);
    assert!(weights(&out.file("")) == weights(&fixture("ct-odd-bits")));
}

#[test]
fn activation_quantization_is_stated_alike_whatever_the_format() {
    const DOWN: &str = "model.layers.0.mlp.down_proj";
    for (name, input, scale) in [
        ("modelopt-fp8-kv", json!(["tensor", null, false]), Some("input_scale")),
        ("modelopt-nvfp4", json!(["tensor_group", 16, "local"]), Some("input_scale")),
        ("ct-nvfp4", json!(["tensor_group", 16, "local"]), Some("input_global_scale")),
        ("fp8-ue8m0", json!(["group", 32, true]), None),
    ] {
        let model = Model::open(&fixture(name)).unwrap();
        let stated = model.module(DOWN).unwrap().activations.input.clone().unwrap();
        assert_eq!(json!([stated["strategy"], stated["group_size"], stated["dynamic"]]), input);
        let scales = model.activation_scales().unwrap();
        assert_eq!(scales.keys().find_map(|key| key.strip_prefix(DOWN)?.get(1..)), scale);
    }
}

#[test]
fn nvfp4_input_scales_are_inverted_with_the_weights() {
    let out = Scratch::new();
    bloomery!("convert", fixture("ct-nvfp4"), out, "--to=modelopt", "--allow-lossy").exits(0);
    let [old, new] =
        [fixture("ct-nvfp4"), out.file("")].map(|f| read_tensors(&f.join("model.safetensors")));
    for (from, to) in
        [("input_global_scale", "input_scale"), ("weight_global_scale", "weight_scale_2")]
    {
        let key = |suffix| format!("model.layers.1.mlp.up_proj.{suffix}");
        assert_eq!(new[&key(to)].floats(), [1.0 / old[&key(from)].floats()[0]]);
    }
}

#[test]
fn dropping_a_calibrated_scale_is_a_loss() {
    let out = Scratch::new();
    bloomery!("convert", fixture("modelopt-fp8-kv"), out, "--to=dense")
        .refuses(&["18 calibrated activation scales are dropped"]);
}

#[test]
fn a_dry_run_lists_each_role_and_writes_nothing() {
    let (source, out) = (fixture("gptq-v2-act-order"), Scratch::new());
    let plan = |format| {
        bloomery!("convert", source, out, "--to", format, "--dry-run", "--allow-lossy", "--json")
            .exits(0)
            .json()
    };
    let q_proj = json!({
        "name": "model.layers.0.self_attn.q_proj",
        "source": "model.layers.0.self_attn.q_proj",
        "from": "int4 asymmetric group 32 with g_idx",
        "to": "int4 asymmetric group 32",
        "action": "quantize",
        "bytes": 64 * 64 / 2 + 2 * 64 / 2 + 2 * 64 * 2,
        "exact": false,
        "error": null,
    });
    assert_eq!(plan("awq")["modules"][2], q_proj);
    assert!(
        plan("compressed-tensors")["modules"]
            .as_array()
            .unwrap()
            .iter()
            .all(|m| m["exact"] == true)
    );
    let refused =
        bloomery!("convert", source, out, "--to=awq", "--dry-run").refuses(&["act-order"]);
    assert!(refused.stdout.contains("model.layers.1.mlp.down_proj"), "{}", refused.stdout);
    assert!(out.entries().is_empty());
}

#[test]
fn a_layout_that_no_current_loader_takes_earns_a_warning() {
    for (name, format, warning) in [
        ("gptq-v2-act-order", "compressed-tensors", "`actorder: group`"),
        ("ct-mixed", "compressed-tensors", "a quantized embedding"),
        ("gptq-v1-sym", "modelopt", "W4A16_AWQ"),
    ] {
        let run = bloomery!("convert", fixture(name), Scratch::new(), "--to", format).exits(0);
        assert!(run.stderr.contains(warning), "{}", run.stderr);
    }
    let run = bloomery!("convert", fixture("gptq-v1-sym"), Scratch::new(), "--to=awq").exits(0);
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
}

#[test]
fn a_scheme_that_the_format_lacks_is_refused() {
    let out = Scratch::new();
    bloomery!(
        "convert",
        fixture("llama"),
        out,
        "--to=modelopt",
        "--quantize=W4A16_ASYM",
        "--group-size=32"
    )
    .refuses(&["no zero points"]);
    bloomery!("convert", fixture("llama"), out, "--to=gptq").refuses(&["--quantize"]);
}

#[test]
fn per_tensor_fp8_is_read_and_kept_under_either_spelling() {
    for (blocks, weight_scale, input_scale) in [
        (None, "weight_scale", "input_scale"),
        (Some(Value::Null), "weight_scale_inv", "activation_scale"),
    ] {
        let source = Scratch::copy_of("ct-fp8-static")
            .with_config(|config| {
                config["quantization_config"] =
                    json!({"quant_method": "fp8", "activation_scheme": "static"});
                if let Some(null) = blocks {
                    config["quantization_config"]["weight_block_size"] = null;
                }
            })
            .with_weights(|tensors| {
                let spell = |name: String| {
                    name.replace("weight_scale", weight_scale).replace("input_scale", input_scale)
                };
                *tensors =
                    std::mem::take(tensors).into_iter().map(|(name, t)| (spell(name), t)).collect();
            });
        bloomery!("convert", source, source.path("out")).exits(0);
        check_weights(&source.path("out"), &fixture("ct-fp8-static.expect"));
        let [old, new] = [source.file(""), source.path("out")]
            .map(|f| read_tensors(&f.join("model.safetensors")));
        assert!(old.keys().eq(new.keys()));
    }
}
