//! `convert` and `inspect` on families that are not built in. A fixture under another `model_type`
//! stands for one, and its `.expect` folder still has what its producer decodes.

mod experts;
mod inspect;
mod pytorch;
mod targets;

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{
    Run, Scratch, Stored, Tensors, bloomery, command, fixture, read_json, read_tensors, run,
};

const FP8: [&str; 2] = ["--quantize", "FP8_DYNAMIC"];

fn renamed(name: &str, model_type: &str) -> Scratch {
    Scratch::copy_of(name).with_config(|config| {
        config["model_type"] = json!(model_type);
        config["architectures"] = json!(["NovelForCausalLM"]);
    })
}

fn novel(name: &str) -> Scratch {
    renamed(name, "novel")
}

/// Converts `source` into `out` beside it, with no Python.
fn convert(source: &Scratch, flags: &[&str]) -> Run {
    convert_with(source, "/nonexistent/python".as_ref(), flags)
}

fn convert_with(source: &Scratch, python: &OsStr, flags: &[&str]) -> Run {
    let out = source.path("out");
    let mut command = command(&["convert".as_ref(), source.as_ref(), out.as_ref()]);
    run(command.arg("--python").arg(python).args(flags))
}

fn tensors(folder: &Path) -> Tensors {
    read_tensors(&folder.join("model.safetensors"))
}

/// The modules that `out` stores with a scale.
fn quantized(source: &Scratch) -> Vec<String> {
    let names = tensors(&source.path("out")).into_keys();
    names.filter_map(|name| name.strip_suffix(".weight_scale").map(String::from)).collect()
}

fn quantization(source: &Scratch) -> Value {
    read_json(&source.path("out/config.json"))["quantization_config"].take()
}

fn floats(shape: &[usize]) -> Stored {
    let mut stored = Stored { dtype: Dtype::F32, shape: shape.to_vec(), data: Vec::new() };
    let values = (0..shape.iter().product()).map(|at: usize| (at as f32 * 0.7).sin());
    stored.set_floats(Dtype::F32, &values.collect::<Vec<_>>());
    stored
}

#[test]
fn every_format_decodes_to_what_its_producer_decodes() {
    let names = "awq-llama gptq-v1-sym gptq-v1-mixed gptq-v2-act-order ct-w4a16-asym ct-odd-bits \
                 ct-mixed ct-fp8-static ct-nvfp4 ct-mxfp4 modelopt-fp8-kv modelopt-nvfp4 \
                 modelopt-int4-awq fp8-ue8m0";
    for name in names.split_whitespace() {
        let source = novel(name);
        convert(&source, &["--to", "dense", "--allow-lossy"]).exits(0);
        let found = tensors(&source.path("out"));
        let expected = read_tensors(&fixture(&format!("{name}.expect/weights.safetensors")));
        assert!(!expected.is_empty());
        for (key, expected) in expected {
            assert_eq!(found[&key].shape, expected.shape, "{name}: {key}");
            assert!(found[&key].floats() == expected.floats(), "{name}: {key}");
        }
    }
}

#[test]
fn the_tensors_are_those_that_the_built_in_family_gets() {
    let cases: [(&str, &[&str]); 9] = [
        ("awq-llama", &["--to", "compressed-tensors"]),
        ("ct-w4a16-asym", &["--to", "gptq"]),
        ("gptq-v1-sym", &["--to", "awq"]),
        ("ct-fp8-static", &["--to", "modelopt"]),
        ("modelopt-fp8-kv", &["--to", "compressed-tensors"]),
        ("llama", &FP8),
        ("llama", &["--quantize", "NVFP4A16"]),
        ("llama", &["--quantize", "W4A16_ASYM", "--group-size", "32", "--to", "awq"]),
        ("mixtral", &FP8),
    ];
    for (name, flags) in cases {
        let source = novel(name);
        convert(&source, flags).exits(0);
        let (original, known) = (fixture(name), source.path("known"));
        run(command(&["convert".as_ref(), original.as_ref(), known.as_ref()]).args(flags)).exits(0);
        assert!(tensors(&source.path("out")) == tensors(&known), "{name} {flags:?}");
    }
}

/// Adds tensors that no built-in family has.
fn with_oddities(source: Scratch) -> Scratch {
    source.with_weights(|tensors| {
        let raw =
            |dtype, shape: &[usize], data: Vec<u8>| Stored { dtype, shape: shape.into(), data };
        let mut mask = floats(&[1, 4, 4]);
        mask.edit(|at, _| if at % 4 > at / 4 { f32::NEG_INFINITY } else { 0.0 });
        tensors.extend(
            [
                ("model.layers.0.mixer.A_log", floats(&[64, 16])),
                ("model.layers.0.mixer.conv1d.weight", floats(&[64, 1, 4])),
                ("model.layers.0.mixer.k_scale", floats(&[])),
                ("model.layers.0.self_attn.q_norm.weight", floats(&[8, 16])),
                ("model.layers.0.mask", mask),
                ("model.position_ids", raw(Dtype::I64, &[1, 2], (0..16).collect())),
                ("model.flags", raw(Dtype::BOOL, &[3], vec![1, 0, 1])),
                ("model.precise.weight", raw(Dtype::F64, &[1, 2], (0..16).collect())),
                ("model.nothing.weight", raw(Dtype::F32, &[0, 4], Vec::new())),
            ]
            .map(|(name, tensor)| (name.to_owned(), tensor)),
        );
    })
}

#[test]
fn every_other_tensor_is_carried_bit_for_bit_and_recorded() {
    let source = with_oddities(novel("llama"));
    let record = convert(&source, &[FP8[0], FP8[1], "--json"]).exits(0).json();
    let (old, new) = (tensors(source.as_ref().as_ref()), tensors(&source.path("out")));
    let changed = old.iter().filter(|(name, tensor)| new[*name] != **tensor);
    let changed: Vec<_> = changed.map(|(name, _)| name.replace(".weight", "")).collect();
    assert_eq!(changed, quantized(&source));
    assert!(changed.len() == 14 && changed.iter().all(|name| name.ends_with("_proj")));
    assert_eq!(record["modules"].as_array().unwrap().len(), old.len());
    assert_eq!(record["output"]["family"], "novel");
    assert!(record["proof"]["skipped"].to_string().contains("covers the weights alone"));
}

#[test]
fn dtype_rounds_only_the_floats_and_refuses_an_overflow() {
    let source = with_oddities(novel("llama"));
    convert(&source, &["--dtype", "f16"]).exits(0);
    let new = tensors(&source.path("out"));
    assert_eq!(new["model.layers.0.mixer.A_log"].dtype, Dtype::F16);
    assert_eq!(new["model.position_ids"].data, Vec::from_iter(0..16));
    assert_eq!(read_json(&source.path("out/config.json"))["dtype"], "float16");

    let source = with_oddities(novel("llama"))
        .with_weights(|all| all.get_mut("model.layers.0.mask").unwrap().edit(|_, x| x - 1e9));
    convert(&source, &["--dtype", "f16"]).refuses(&["model.layers.0.mask", "too large for f16"]);
    assert_eq!(source.entries(), ["model"]);
}

#[test]
fn the_config_the_code_and_the_other_files_go_along_and_force_replaces_them() {
    let source = novel("llama").with_config(|config| {
        config["auto_map"] = json!({"AutoModelForCausalLM": "modeling_novel.NovelForCausalLM"});
    });
    fs::create_dir(source.file("1_Pooling")).unwrap();
    let files = [
        ("modeling_novel.py", "raise SystemExit"),
        ("helpers.py", ""),
        ("preprocessor_config.json", "{}"),
        ("modules.json", r#"[{"path": ""}, {"path": "1_Pooling"}]"#),
        ("1_Pooling/config.json", "{}"),
    ];
    files.iter().for_each(|(name, text)| fs::write(source.file(name), text).unwrap());
    convert(&source, &FP8).exits(0);
    convert(&source, &[FP8[0], FP8[1], "--force"]).exits(0);
    for name in files.map(|file| file.0).into_iter().chain(["tokenizer.json"]) {
        let copy = fs::read(source.path("out").join(name)).unwrap();
        assert_eq!(copy, fs::read(source.file(name)).unwrap(), "{name}");
    }
    let mut config = read_json(&source.path("out/config.json"));
    config.as_object_mut().unwrap().remove("quantization_config").unwrap();
    assert_eq!(config, read_json(&source.file("config.json")));
}

#[test]
fn what_needs_a_graph_is_refused() {
    let source = novel("llama");
    let cases: [&[&str]; 7] = [
        &["--to", "gguf"],
        &["--quantize", "Q8_0"],
        &["--for", "ollama"],
        &["--quantize", "W4A16", "--method", "gptq"],
        &["--quantize", "FP8"],
        &["--quantize", "NVFP4"],
        &["--text-only"],
    ];
    for flags in cases {
        convert(&source, flags).refuses(&["needs a built-in family", "`novel`"]);
    }
    bloomery!("run", source, "--ids=1,2").refuses(&["`novel`", "built-in family"]);
    assert_eq!(source.entries(), ["model"]);
}

#[test]
fn a_loss_is_refused_as_in_a_built_in_family() {
    convert(&novel("gptq-v2-act-order"), &["--to", "awq"]).refuses(&["not be exact", "--to gptq"]);
    convert(&novel("ct-fp8-static"), &["--to", "dense"]).refuses(&["scales are dropped"]);
}

#[test]
fn a_part_of_a_quantized_weight_that_is_missing_or_left_over_is_an_error() {
    let module = "model.layers.0.mlp.up_proj";
    let cases = [
        ("awq-llama", "qzeros", "qzeros"),
        ("awq-llama", "qweight", "qzeros"),
        ("ct-w4a16-asym", "weight_scale", "weight_scale"),
        ("ct-w4a16-asym", "weight_packed", "weight_scale"),
        ("ct-w4a16-asym", "weight_shape", "weight_shape"),
        ("fp8-ue8m0", "weight_scale_inv", "weight_scale_inv"),
    ];
    for (name, removed, named) in cases {
        let source = novel(name)
            .with_weights(|all| drop(all.remove(&format!("{module}.{removed}")).unwrap()));
        convert(&source, &["--to", "dense"]).refuses(&[&format!("{module}.{named}")]);
    }
    let unstated = novel("awq-llama").with_config(|c| c["quantization_config"] = Value::Null);
    convert(&unstated, &[]).refuses(&["qweight", "quantization_config"]);
}

#[test]
fn awq_scales_that_apply_at_run_time_are_refused_unless_they_are_ones() {
    let with_scales = |edit: fn(usize, f32) -> f32| {
        let mut scales = floats(&[96]);
        scales.edit(edit);
        let name = "model.layers.0.mlp.act.scales".to_owned();
        novel("awq-llama").with_weights(|all| drop(all.insert(name, scales)))
    };
    convert(&with_scales(|_, x| x + 2.0), &["--to", "gptq"]).refuses(&["act.scales", "run time"]);
    let record = convert(&with_scales(|_, _| 1.0), &["--to", "gptq", "--json"]).exits(0).json();
    assert!(record["source"]["ignored_tensors"].to_string().contains("act.scales"));
}
