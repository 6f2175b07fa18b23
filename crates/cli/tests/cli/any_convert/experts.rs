//! Experts that are stored stacked: `mixtral-stacked` has 3, with 24 inner and 32 hidden columns.

use safetensors::Dtype;
use serde_json::json;

use super::{FP8, convert, floats, novel, quantization, quantized, renamed, tensors};
use crate::support::{Scratch, Stored, Tensors, bloomery, fixture};

const EXPERTS: &str = "model.layers.0.mlp.experts";

/// What the built-in family makes of the fixture, under the names of Qwen's experts.
fn built_in() -> Tensors {
    let out = Scratch::new();
    bloomery!("convert", fixture("mixtral-stacked"), out, FP8[0], FP8[1]).exits(0);
    let renames =
        [("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")];
    let rename =
        |name: String| renames.iter().fold(name, |name, (old, new)| name.replace(old, new));
    tensors(out.as_ref().as_ref()).into_iter().map(|(name, own)| (rename(name), own)).collect()
}

#[test]
fn each_expert_becomes_three_linear_modules_where_the_engine_loads_those() {
    let source = renamed("mixtral-stacked", "olmoe");
    convert(&source, &FP8).exits(0);
    assert!(tensors(&source.path("out")) == built_in());

    let source = novel("mixtral-stacked");
    convert(&source, &[FP8[0], FP8[1], "--for", "vllm"]).exits(0);
    assert!(tensors(&source.path("out")) == built_in());
}

#[test]
fn llama4_stores_them_transposed() {
    let source = renamed("mixtral-stacked", "llama4_text").with_weights(|all| {
        for tensor in all.values_mut().filter(|tensor| tensor.shape.len() == 3) {
            let (old, [rows, columns]) = (tensor.floats(), [tensor.shape[1], tensor.shape[2]]);
            let size = rows * columns;
            tensor.edit(|at, _| old[at / size * size + at % rows * columns + at % size / rows]);
            tensor.shape.swap(1, 2);
        }
    });
    convert(&source, &FP8).exits(0);
    assert!(tensors(&source.path("out")) == built_in());
}

#[test]
fn elsewhere_they_stay_in_floats_and_the_config_and_a_warning_say_so() {
    let source = novel("mixtral-stacked");
    assert!(convert(&source, &FP8).exits(0).stderr.contains("stacked experts"));
    let name = format!("{EXPERTS}.gate_up_proj");
    assert_eq!(tensors(&source.path("out"))[&name], tensors(source.as_ref().as_ref())[&name]);
    assert!(quantized(&source).iter().all(|name| name.contains("self_attn")));
    let pattern = json!(r"re:(.*\.)?\d+\.mlp\.experts\.");
    assert!(quantization(&source)["ignore"].as_array().unwrap().contains(&pattern));

    let flags = [FP8[0], FP8[1], "--targets", "re:.*experts", "--for", "transformers", "--force"];
    convert(&source, &flags).refuses(&["would not load", "experts"]);
}

#[test]
fn stacked_fp8_is_decoded_and_moved() {
    // E4M3's 1, 2 and -3, under a scale for each 8x8 block.
    let (codes, values) = ([0x38, 0x40, 0xc4], [1.0, 2.0, -3.0]);
    let source = renamed("mixtral-stacked", "olmoe").with_config(|config| {
        config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [8, 8]});
    });
    let source = source.with_weights(|all| {
        for (part, rows, columns) in [("gate_up_proj", 48, 32), ("down_proj", 32, 24)] {
            let data = (0..3 * rows * columns).map(|at| codes[at % 7 % 3]).collect();
            let stored = Stored { dtype: Dtype::F8_E4M3, shape: vec![3, rows, columns], data };
            all.insert(format!("{EXPERTS}.{part}"), stored);
            all.insert(format!("{EXPERTS}.{part}_scale_inv"), floats(&[3, rows / 8, columns / 8]));
        }
    });
    let scales = floats(&[3, 6, 4]).floats();
    let expected = |at: usize| values[at % 7 % 3] * scales[at / 32 / 8 * 4 + at % 32 / 8];
    let expected: Vec<f32> = (0..3 * 48 * 32).map(expected).collect();
    convert(&source, &["--to", "dense"]).exits(0);
    assert_eq!(tensors(&source.path("out"))[&format!("{EXPERTS}.gate_up_proj")].floats(), expected);

    convert(&source, &["--to", "compressed-tensors", "--force"]).exits(0);
    let dense = source.path("dense");
    bloomery!("convert", source.path("out"), dense, "--to=dense", "--python=/nonexistent").exits(0);
    let up = tensors(&dense)[&format!("{EXPERTS}.2.up_proj.weight")].floats();
    assert_eq!(up, expected[(2 * 48 + 24) * 32..]);
}
