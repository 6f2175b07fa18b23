//! Files that llama.cpp wrote for the tiny models.

use std::fs;
use std::path::PathBuf;

use super::{agrees, diagnosis, diff, dump, halved, llama, mentions, passed, prompt};
use crate::support::{Scratch, bloomery, fixture, trace_of};

const FIRST_KEYS: &str = "model.layers.0.self_attn.k_cache";

fn file(name: &str) -> PathBuf {
    dump("llama-cpp").join(name)
}

#[test]
fn healthy_caches_agree_on_either_side() {
    for name in [
        "f16.session",
        "flash.session",
        "generated.session",
        "bf16.session",
        "bf16-cache.session",
        "slot.bin",
        "v11.session",
        "v4.slot",
    ] {
        let report = agrees(diff!(llama(), file(name)));
        assert_eq!(passed(&report).len(), 4, "{name}");
        mentions(&report, "healthy", "gguf-row-order");
        agrees(diff!(file(name), llama()));
    }
}

#[test]
fn only_a_bf16_gguf_gets_the_limits_of_bf16() {
    mentions(&agrees(diff!(llama(), file("f16.session"))), "engine", "(f16 ");
    mentions(&agrees(diff!(llama(), file("bf16.session"))), "engine", "(bf16 ");
}

#[test]
fn a_fault_shows_in_the_next_layers_cache() {
    let model = halved("model.layers.0.mlp.down_proj");
    for name in ["f16.session", "slot.bin", "q4_0.session"] {
        assert_eq!(
            diff!(model, file(name)).findings(),
            ["model.layers.1.self_attn.k_cache"],
            "{name}"
        );
    }
}

#[test]
fn the_float_model_is_quantized_as_llama_quantize_did() {
    for kind in ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"] {
        let report = agrees(diff!(llama(), file(&format!("{}.session", kind.to_lowercase()))));
        mentions(&report, "healthy", &format!("{kind} projections and a {kind} embedding"));
    }
}

#[test]
fn a_quantized_gguf_serves_as_the_reference_or_as_the_loaded_model() {
    let scratch = Scratch::new();
    let (gguf, session) = (scratch.path("q4_0.gguf"), file("q4_0.session"));
    bloomery!("convert", llama(), gguf, "--quantize=Q4_0", "--no-verify").exits(0);
    agrees(diff!(gguf, session));
    agrees(diff!(llama(), session, "--model", gguf));
    diff!(gguf, file("q4_1.session")).exits(1);
}

#[test]
fn a_mix_that_layer_0_does_not_prove_is_not_assumed() {
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        let keys = tensors.get_mut("model.layers.0.self_attn.k_proj.weight").unwrap();
        keys.edit(|at, x| x * [1.1, 0.9, 1.0][at % 3]);
    });
    let report = diff!(model, file("q4_0.session")).exits(1).json();
    assert!(!report["healthy"].to_string().contains("Q4_0"));
    mentions(&report, "findings", "--model");
}

#[test]
fn a_wrong_rope_base_is_named_under_q4_0() {
    assert_eq!(
        diagnosis(diff!(llama(), file("q4_0-rope-theta.session"))),
        [FIRST_KEYS, "rope-theta"]
    );
}

#[test]
fn the_next_layer_tells_a_norms_epsilon_from_the_embeddings_scale() {
    let session = file("f16.session");
    let epsilon = Scratch::copy_of("llama").with_config(|c| c["rms_norm_eps"] = 0.1.into());
    assert_eq!(diagnosis(diff!(epsilon, session)), [FIRST_KEYS, "norm-eps"]);
    // Once the epsilon is too small to matter, a scaled residual in the first sum is the same function.
    for (factor, stage, words, cause) in [
        (2.0, "model.layers.1.self_attn.k_cache", r#""alternatives":["residual"]"#, "none"),
        (128.0, FIRST_KEYS, "embed_tokens is 128 times", "scale-factor"),
    ] {
        let scaled = Scratch::copy_of("llama").with_weights(|tensors| {
            tensors.get_mut("model.embed_tokens.weight").unwrap().edit(|_, x| x / factor);
        });
        let run = diff!(scaled, session);
        mentions(&run.json(), "findings", words);
        assert_eq!(diagnosis(run), [stage, cause]);
    }
}

#[test]
fn a_rotated_cache_with_sliding_layers_is_read() {
    let session = file("gemma3-q8_0-cache.session");
    let report = agrees(diff!(dump("gemma3-wide"), session));
    assert_eq!(passed(&report).len(), 4);
    mentions(&report, "healthy", "k_cache in Q8_0, after a Hadamard rotation of 128");
    mentions(&report, "healthy", "v_cache in Q8_0, after a Hadamard rotation of 64");
    let model = Scratch::copy_of("dumps/gemma3-wide").with_weights(|tensors| {
        tensors.get_mut("model.layers.1.self_attn.v_proj.weight").unwrap().edit(|_, x| x * 1.1);
    });
    assert_eq!(diff!(model, session).findings(), ["model.layers.1.self_attn.v_cache"]);
    diff!(session, session).refuses(&["--model"]);
}

#[test]
fn the_newest_files_state_their_rotation_and_may_have_appendices() {
    let slot = fs::read(file("gemma3-q8_0-cache-v4.slot")).unwrap();
    assert!(slot.windows(4).any(|magic| magic == b"SCKP"));
    let report = agrees(diff!(dump("gemma3-wide"), file("gemma3-q8_0-cache-v4.slot")));
    mentions(&report, "healthy", "k_cache in Q8_0, after a Hadamard rotation of 128");
}

#[test]
fn the_versions_between_are_laid_out_as_the_oldest() {
    let scratch = Scratch::new();
    for (name, version) in [("f16.session", 10), ("slot.bin", 3)] {
        let mut bytes = fs::read(file(name)).unwrap();
        bytes[4] = version;
        fs::write(scratch.path(name), bytes).unwrap();
        agrees(diff!(llama(), scratch.path(name)));
    }
}

#[test]
fn a_cache_is_compared_with_a_trace_on_the_tokens_that_they_share() {
    let tokens = prompt().1.len();
    for (name, shared) in
        [("f16.session", tokens - 1), ("generated.session", tokens), ("slot.bin", tokens)]
    {
        let report = agrees(diff!(trace_of("llama"), file(name)));
        assert_eq!((passed(&report).len(), &report["tokens"]), (4, &shared.into()), "{name}");
        agrees(diff!(file(name), trace_of("llama"), "--model", llama()));
    }
    assert_eq!(diff!(trace_of("llama"), file("q4_0-rope-theta.session")).findings(), [FIRST_KEYS]);
    agrees(diff!(file("f16.session"), file("slot.bin")));
}

#[test]
fn logits_are_found_by_either_file_or_their_folder_and_alone_need_ids() {
    for name in ["llamacpp-llama.bin", "llamacpp-llama-tokens.bin", ""] {
        assert_eq!(agrees(diff!(llama(), file(name)))["logits"]["top1"], 1.0);
    }
    assert_eq!(passed(&agrees(diff!(trace_of("llama"), file("")))), ["lm_head"]);
    let (scratch, logits) = (Scratch::new(), fs::read(file("llamacpp-llama.bin")).unwrap());
    fs::write(scratch.path("alone"), &logits).unwrap();
    diff!(llama(), scratch.path("alone")).refuses(&["no token ids", "--prompt"]);
    agrees(diff!(llama(), scratch.path("alone"), "--prompt", prompt().0));
    fs::write(scratch.path("alone"), &logits[4..]).unwrap();
    diff!(llama(), scratch.path("alone"), "--prompt", prompt().0)
        .refuses(&["282 logits", "cut off"]);
}

#[test]
fn a_cache_of_another_model_is_refused() {
    diff!(dump("gemma3-wide"), file("f16.session")).refuses(&["32 values", "same shape"]);
    diff!(llama(), file("gemma3-q8_0-cache.session")).refuses(&["1 layers", "same shape"]);
    diff!(fixture("mistral"), file("f16.session")).refuses(&["vocabulary"]);
}
