//! What is particular to TensorRT-Edge-LLM, vLLM and SGLang.

use std::fs;

use super::{DOWN, agrees, copy_folder, diff, dump, halved, llama, mentions, passed};
use crate::support::{
    Scratch, Stored, Tensors, edit_tensors, fixture, ids_argument, read_tensors, trace_of,
};

const RANK: &str = "sglang/TP0_PP0_Rank0_pid1";

#[test]
fn edge_llm_logits_are_compared_unless_the_engine_was_cut_short() {
    let report = agrees(diff!(llama(), dump("edgellm-one-layer.safetensors")));
    mentions(&report, "notes", "cut to 1 layers");
    assert_eq!(passed(&report).len(), 2);

    let scratch = Scratch::new();
    edit_tensors(&dump("edgellm.safetensors"), &scratch.path("dump"), |tensors| {
        tensors.retain(|name, _| !name.contains("layer_1"));
    });
    assert!(passed(&agrees(diff!(llama(), scratch.path("dump")))).contains(&"lm_head"));
}

#[test]
fn a_fault_in_an_edge_llm_decode_step_is_seen() {
    let scratch = Scratch::new();
    edit_tensors(&dump("edgellm.safetensors"), &scratch.path("dump"), |tensors| {
        tensors.get_mut("round_1.logits").unwrap().edit(|_, x| x * 1.1);
    });
    assert_eq!(diff!(llama(), scratch.path("dump")).findings(), ["lm_head"]);
}

#[test]
fn an_fp8_cache_is_scaled_as_the_checkpoint_says() {
    assert_eq!(
        passed(&agrees(diff!(fixture("ct-fp8-static"), dump("edgellm-fp8.safetensors")))).len(),
        5
    );
}

#[test]
fn of_an_edge_llm_batch_the_first_sequence_is_compared() {
    let scratch = Scratch::new();
    edit_tensors(&dump("edgellm.safetensors"), &scratch.path("dump"), |tensors| {
        // By round 2 one sequence has ended, and which one is not recorded.
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| !name.starts_with("round_2")) {
            tensor.shape[0] = 2;
            tensor.data.resize(2 * tensor.data.len(), 0);
        }
    });
    let report = agrees(diff!(llama(), scratch.path("dump")));
    mentions(&report, "notes", "first of 2 sequences");
    assert_eq!(report["tokens"], 22);
}

#[test]
fn vllm_layers_are_inferred_only_where_that_is_clear() {
    let states = dump("vllm.safetensors");
    mentions(&agrees(diff!(llama(), states)), "notes", "inferred to be [0, 2]");
    assert_eq!(diff!(halved(DOWN), states).findings(), ["model.layers.1"]);
    let swamp = |t: &mut Tensors| {
        t.get_mut(&format!("{DOWN}.weight")).unwrap().edit(|_, x| x * -8.0);
    };
    diff!(Scratch::copy_of("llama").with_weights(swamp), states)
        .refuses(&["state 2 of 2", "--layers"]);
    diff!(trace_of("llama"), states).refuses(&["--layers"]);
}

#[test]
fn given_vllm_layers_are_used_as_they_are() {
    let states = dump("vllm.safetensors");
    assert_eq!(
        passed(&agrees(diff!(trace_of("llama"), states, "--layers=2,0"))),
        ["model.embed_tokens", "model.layers.1"]
    );
    assert_eq!(diff!(llama(), states, "--layers=0,1").findings(), ["model.layers.0"]);
    diff!(llama(), states, "--layers=2").refuses(&["holds 2 layers"]);
    diff!(llama(), states, "--layers=0,3").refuses(&["model.layers.2", "not a layer"]);
    diff!(llama(), trace_of("llama"), "--layers=0").refuses(&["vLLM"]);
}

#[test]
fn sglang_passes_are_joined_from_the_last_request() {
    let report = agrees(diff!(llama(), dump("sglang")));
    assert_eq!(report["tokens"], 5);
    mentions(&report, "notes", "after Pass00000.pt");
    mentions(&report, "unknown_tensors", "rotary_emb");
}

#[test]
fn sglang_logits_are_taken_from_the_file_that_they_landed_in() {
    assert!(passed(&agrees(diff!(llama(), dump("sglang-late-logits")))).contains(&"lm_head"));
    let scratch = Scratch::new();
    let folder = copy_folder(&dump(RANK), scratch.path("passes"));
    fs::remove_file(folder.join("Pass00000.pt")).unwrap();
    mentions(&agrees(diff!(llama(), folder)), "notes", "logits are not compared");
}

#[test]
fn sglang_passes_that_are_not_one_whole_request_are_refused() {
    let scratch = Scratch::new();
    let folder = copy_folder(&dump(RANK), scratch.path("TP0_PP0_Rank0_pid1"));
    fs::remove_file(folder.join("Pass00001.pt")).unwrap();
    diff!(llama(), folder).refuses(&["position 4", "--disable-radix-cache"]);
    copy_folder(&dump(RANK), scratch.path("TP1_PP0_Rank1_pid2"));
    copy_folder(&dump(RANK), scratch.path("TP1_PP0_Rank1_pid3"));
    diff!(llama(), scratch.path("")).refuses(&["several runs"]);
}

#[test]
fn an_sglang_health_check_does_not_replace_the_request_in_any_rank() {
    let scratch = Scratch::new();
    for rank in ["TP0_PP0_Rank0_pid1", "TP1_PP0_Rank1_pid2"] {
        let folder = copy_folder(&dump(RANK), scratch.path(rank));
        fs::copy(folder.join("Pass00000.pt"), folder.join("Pass00003.pt")).unwrap();
    }
    assert_eq!(agrees(diff!(llama(), scratch.path("")))["tokens"], 5);
}

#[test]
fn mlx_lms_prompt_cache_is_read_without_its_spare_room() {
    let (cache, wrong) = (dump("mlx-cache.safetensors"), halved("model.layers.0.mlp.down_proj"));
    let report = agrees(diff!(llama(), cache));
    assert_eq!((passed(&report).len(), &report["tokens"]), (4, &super::prompt().1.len().into()));
    assert_eq!(diff!(wrong, cache).findings(), ["model.layers.1.self_attn.k_cache"]);
}

#[test]
fn an_edge_llm_round_that_adds_no_token_is_passed_over() {
    let scratch = Scratch::new();
    edit_tensors(&dump("edgellm.safetensors"), &scratch.path("dump"), |tensors| {
        tensors
            .insert("round_2.context_lengths".into(), tensors["round_1.context_lengths"].clone());
    });
    assert_eq!(agrees(diff!(llama(), scratch.path("dump")))["tokens"], 22);
}

#[test]
fn a_dump_takes_its_picture_from_the_user_or_from_the_reference_trace() {
    let (scratch, model) = (Scratch::new(), fixture("internvl-chat"));
    let [trace, picture] = ["vision-trace.safetensors", "picture.png"]
        .map(|name| fixture("internvl-chat.expect").join(name));
    let (states, tensors) = (scratch.path("states"), read_tensors(&trace));
    let layer = tensors
        .iter()
        .find(|(name, _)| !name.contains("vision") && name.ends_with("model.layers.0"))
        .unwrap()
        .1;
    edit_tensors(&trace, &states, |dump| {
        let shape = vec![tensors["input_ids"].ids().len(), 1, *layer.shape.last().unwrap()];
        *dump = [
            ("hidden_states".into(), Stored { shape, ..layer.clone() }),
            ("token_ids".into(), tensors["input_ids"].clone()),
        ]
        .into();
    });
    let ids = ids_argument(tensors["input_ids"].ids());
    agrees(diff!(model, states, "--layers=1", ids, "--image", picture));
    agrees(diff!(trace, states, "--layers=1"));
    diff!(model, states, "--layers=1").exits(1);
    diff!(model, trace, ids, "--image", picture).refuses(&["leave `--image` out"]);
}
