//! Tensors that come with names: ONNX's, the transformers debugger's, and the user's own.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{DOWN, agrees, copy_folder, diff, dump, halved, llama, mentions, passed};
use crate::support::{Run, Scratch, edit_tensors, fixture, read_json, trace_of};

const RULES: &str =
    "# The engine's names\nblk\\.(\\d+)\\.out -> model.layers.$1\n\ntokens -> input_ids\n";

fn with_map(rules: &str) -> Run {
    let scratch = Scratch::new();
    fs::write(scratch.path("map"), rules).unwrap();
    diff!(llama(), dump("own-names.npz"), "--map", scratch.path("map"))
}

fn edited_results(name: &str, edit: impl FnOnce(&mut Value)) -> Scratch {
    let (scratch, mut results) = (Scratch::new(), read_json(&dump(name)));
    edit(&mut results["lst"]);
    fs::write(Path::new(&scratch), results.to_string()).unwrap();
    scratch
}

#[test]
fn a_map_names_stages_and_ids_however_it_was_saved() {
    let windows = format!("\u{feff}{}", RULES.replace('\n', "\r\n"));
    for rules in [
        RULES,
        &windows,
        &RULES.replace('\n', "\r"),
        &RULES.replace("$1", r"\1  # as in Python"),
        &RULES.replace(" -> ", "\t->"),
    ] {
        assert_eq!(passed(&agrees(with_map(rules))), ["model.layers.0", "model.layers.1"]);
    }
    mentions(
        &agrees(with_map(&format!("{RULES}result -> lm_head"))),
        "notes",
        "renamed no tensor: 5",
    );
}

#[test]
fn a_faulty_map_is_refused_by_its_line() {
    with_map("\nblk.00.out model.layers.0").refuses(&["line 2", "REGEX -> STAGE"]);
    with_map("blk( -> lm_head").refuses(&["line 1", "unclosed group"]);
    with_map("blk.* -> model.layers.$1").refuses(&["`$1` names no group"]);
    with_map("blk.* -> model.layers.0").refuses(&["would both be"]);
    with_map("blk.00.out -> layer0").refuses(&["`layer0`, which is not a stage"]);
    with_map("blk -> lm_head").refuses(&["renames no tensor", "blk.00.out", "whole name"]);
    with_map(&"a -> lm_head\n".repeat(100_000)).refuses(&["over 1 MiB"]);
}

#[test]
fn a_map_renames_a_traces_unknown_tensors_and_leaves_its_stages() {
    let scratch = Scratch::new();
    edit_tensors(&trace_of("llama"), &scratch.path("trace"), |tensors| {
        let down = tensors.remove(DOWN).unwrap();
        tensors.insert("ffn_out-1".into(), down);
    });
    fs::write(scratch.path("map"), r".*(\d) -> model.layers.$1.mlp.down_proj").unwrap();
    assert_eq!(
        diff!(halved(DOWN), scratch.path("trace"), "--map", scratch.path("map")).findings(),
        [DOWN]
    );
}

#[test]
fn an_onnx_product_is_not_taken_for_a_projection_that_has_a_bias() {
    let model = fixture("llama-bias-linear");
    assert!(passed(&agrees(diff!(model, dump("polygraphy-bias.json")))).contains(&DOWN));
    let products = edited_results("polygraphy-bias.json", |runners| {
        runners[0][1][0]["outputs"]
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !name.contains("proj/Add"));
    });
    assert!(!passed(&agrees(diff!(model, products))).contains(&DOWN));
}

#[test]
fn of_two_polygraphy_runners_onnxruntime_is_the_reference() {
    let with_runner = |name: &'static str| {
        edited_results("polygraphy.json", |runners| {
            let mut iterations = runners[0][1].clone();
            let outputs = &mut iterations[0]["outputs"];
            outputs["/model/layers.1/mlp/down_proj/MatMul_output_0"] =
                outputs["/model/layers.0/Add_output_0"].clone();
            runners.as_array_mut().unwrap().push(json!([name, iterations]));
        })
    };
    let both = with_runner("trt-runner-N0");
    agrees(diff!(both, llama()));
    assert_eq!(diff!(both, both, "--model", llama()).findings()[0], DOWN);
    diff!(llama(), with_runner("onnxrt-runner-N1")).refuses(&["2 runners"]);
}

#[test]
fn of_trtexecs_iterations_the_first_is_compared() {
    let scratch = Scratch::new();
    let folder = copy_folder(&dump("trtexec"), scratch.path("tensors"));
    let other = folder.join("0001__model_layers.0_Add_output_0_to_float.npy");
    fs::copy(other, folder.join("10000_logits_to_float.npy")).unwrap();
    fs::write(folder.join("._0007_logits_to_float.npy"), "left by macOS").unwrap();
    mentions(&agrees(diff!(llama(), folder)), "notes", "first iteration");
}

#[test]
fn a_pickled_array_is_listed_and_not_loaded() {
    assert_eq!(agrees(diff!(llama(), dump("numpy.npz")))["unknown_tensors"], json!(["remark"]));
}

#[test]
fn a_debugger_folder_that_holds_no_whole_prompt_is_refused() {
    let scratch = Scratch::new();
    let folder = copy_folder(&dump("debugger"), scratch.path("debug"));
    let positions =
        folder.join("LlamaForCausalLM.model.layers.1_inputs_kwargs_position_ids.safetensors");
    edit_tensors(&positions, &positions, |tensors| tensors.get_mut("data").unwrap().data[0] = 9);
    diff!(llama(), folder).refuses(&["position 9", "generate"]);
    fs::write(scratch.path("LlamaForCausalLM_debug_tree_FULL_TENSORS.json"), "{}").unwrap();
    diff!(llama(), scratch.path("")).refuses(&["use_repr=False"]);
}
