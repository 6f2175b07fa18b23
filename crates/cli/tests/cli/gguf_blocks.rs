//! GGUF files of the families with newer blocks, against llama.cpp's converter and transformers.

use std::fs;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::gguf::Type;
use serde_json::{Value, json};

use crate::support::{Scratch, bloomery, fixture, folder_from, read_tensors};

const NAMES: [&str; 13] = [
    "ministral3",
    "granite",
    "gemma2",
    "smollm3",
    "olmo3",
    "qwen3-next",
    "qwen3_5",
    "qwen3_5-moe",
    "gpt-oss",
    "deepseek-v3",
    "glm4-moe",
    "gemma4-experts",
    "gemma4-inputs",
];

/// What llama.cpp's converter wrote.
fn theirs(name: &str) -> PathBuf {
    fixture(&format!("gguf-blocks/{name}.gguf"))
}

fn has_transformers_logits(name: &str, model: &Path) {
    bloomery!("diff", fixture(&format!("gguf-blocks/{name}.trace.safetensors")), model).exits(0);
}

/// The file as a folder, with some keys of its config replaced.
fn folder(name: &str, keys: Value) -> Scratch {
    let folder = Scratch::new();
    bloomery!("convert", theirs(name), folder, "--no-verify").exits(0);
    let keys = keys.as_object().unwrap().clone();
    folder.with_config(|config| config.as_object_mut().unwrap().extend(keys))
}

#[test]
fn the_converters_files_give_transformers_logits_and_keep_them_through_a_folder() {
    for name in NAMES {
        let scratch = Scratch::new();
        let paths = [theirs(name), scratch.path("folder"), scratch.path("again.gguf")];
        for pair in paths.windows(2) {
            let record = bloomery!("convert", pair[0], pair[1], "--json").exits(0).json();
            assert_eq!(record["exact"], true, "{name}");
        }
        paths.iter().for_each(|path| has_transformers_logits(name, path));
    }
}

#[test]
fn a_setting_that_llama_cpp_ignores_is_a_loss() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "truncate": false});
    for (name, keys, words) in [
        ("gpt-oss", json!({"swiglu_limit": 2.0}), "limit 7, not alpha 1.702, limit 2"),
        ("gpt-oss", json!({"rope_scaling": yarn}), "not truncated"),
        ("gemma2", json!({"query_pre_attn_scalar": 12}), "query_pre_attn_scalar to be 8, not 12"),
        ("gemma2", json!({"final_logit_softcapping": null}), "softcapping to be 30, not none"),
        ("deepseek-v3", json!({"rms_norm_eps": 1e-5}), "latents' norms to be 1e-5, not 1e-6"),
        ("qwen3-next", json!({"norm_topk_prob": false}), "not renormalised"),
    ] {
        let source = folder(name, keys);
        bloomery!("convert", source, source.path("m.gguf")).refuses(&[words, "--allow-lossy"]);
    }
}

#[test]
fn what_llama_cpp_cannot_run_is_refused_outright() {
    for (name, words) in [
        ("smollm3", "every fourth"),
        ("qwen3-next", "dense layers"),
        ("glm4-moe-lite", "rope_interleave"),
    ] {
        let out = Scratch::new();
        bloomery!("convert", fixture(name), out.path("m.gguf"), "--allow-lossy").refuses(&[words]);
    }
}

#[test]
fn an_epsilon_that_no_config_can_state_is_a_loss_on_the_way_back() {
    let source = folder("deepseek-v3", json!({"rms_norm_eps": 1e-5}));
    let (file, back) = (source.path("m.gguf"), source.path("back"));
    bloomery!("convert", source, file, "--allow-lossy").exits(0);
    bloomery!("convert", file, back).refuses(&["latents' norms to be 1e-6, not 1e-5"]);
    bloomery!("convert", file, back, "--allow-lossy").exits(0);
    bloomery!("diff", source, back).exits(0);
}

#[test]
fn yarn_with_any_mscale_is_exact_in_latent_attention() {
    for mscales in [
        json!({}),
        json!({"mscale": 0.707, "mscale_all_dim": 0.707}),
        json!({"mscale": 1.0, "mscale_all_dim": 0.5}),
    ] {
        let mut yarn =
            json!({"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 8});
        yarn.as_object_mut().unwrap().extend(mscales.as_object().unwrap().clone());
        let source = folder("deepseek-v3", json!({"rope_scaling": yarn}));
        bloomery!("convert", source, source.path("m.gguf")).exits(0);
    }
}

#[test]
fn a_scale_with_more_digits_than_f32_is_no_loss() {
    let source = folder("granite", json!({"attention_multiplier": 128f64.sqrt().recip()}));
    bloomery!("convert", source, source.path("m.gguf")).exits(0);
    bloomery!("diff", source, source.path("m.gguf")).exits(0);
}

#[test]
fn a_draft_layer_is_passed_over_and_a_tower_is_a_loss() {
    let model = Model::open(&theirs("glm4-moe")).unwrap();
    assert_eq!(model.settings.layers.len(), 2);
    assert!(model.ledger.ignored["blk.2.nextn.eh_proj.weight"].contains("draft"));
    let (wrapper, out) = (fixture("gemma4-wrapper"), Scratch::new());
    bloomery!("convert", wrapper, out.path("m.gguf")).refuses(&["tower", "--text-only"]);
    bloomery!("convert", wrapper, out.path("m.gguf"), "--text-only").exits(0);
}

#[test]
fn a_tied_head_is_copied_where_llama_cpp_needs_one() {
    let source = folder("olmo3", json!({"tie_word_embeddings": true}))
        .with_weights(|tensors| drop(tensors.remove("lm_head.weight")));
    bloomery!("convert", source, source.path("m.gguf")).exits(0);
    assert_eq!(Model::open(&source.path("m.gguf")).unwrap().embedding().stored_as, "token_embd");
    assert!(!Model::open(&source.path("m.gguf")).unwrap().shares_embedding());
}

#[test]
fn quantizing_leaves_routers_gates_and_state_parameters_in_f32() {
    let scratch = Scratch::new();
    bloomery!("convert", theirs("qwen3_5-moe"), scratch.path("m.gguf"), "--quantize=Q8_0").exits(0);
    let model = Model::open(&scratch.path("m.gguf")).unwrap();
    let type_of =
        |role| Type::of(model.module(&format!("model.layers.0.{role}")).unwrap().encoding);
    for role in ["in_proj_a", "in_proj_b", "conv1d", "A_log", "dt_bias"]
        .map(|own| format!("linear_attn.{own}"))
    {
        assert_eq!(type_of(role), Some(Type::F32));
    }
    assert_eq!(type_of("mlp.shared_expert_gate".into()), Some(Type::F32));
    assert_eq!(type_of("linear_attn.in_proj_qkv".into()), Some(Type::Q8_0));
}

#[test]
fn deepseek_v2s_softmax_routing_is_refused() {
    const KEY: &[u8] = b"deepseek2.expert_gating_func";
    let (mut bytes, scratch) = (fs::read(theirs("deepseek-v3")).unwrap(), Scratch::new());
    // The value follows the key and its four bytes of type.
    let at = bytes.windows(KEY.len()).position(|window| window == KEY).unwrap() + KEY.len() + 4;
    bytes[at] = 1;
    fs::write(scratch.path("m.gguf"), bytes).unwrap();
    bloomery!("run", scratch.path("m.gguf"), "--ids=1").refuses(&["expert_gating_func", "sigmoid"]);
}

#[test]
fn damaged_settings_are_an_error_or_a_model_and_never_a_panic() {
    let (scratch, mut rng) = (Scratch::new(), fastrand::Rng::with_seed(5));
    for name in NAMES {
        let whole = fs::read(theirs(name)).unwrap();
        let end = whole.windows(10).position(|window| window == b"tokenizer.").unwrap();
        for _ in 0..200 {
            let mut bytes = whole.clone();
            bytes[rng.usize(..end)] = [0, 1, 3, 0xff][rng.usize(..4)];
            fs::write(scratch.path("m.gguf"), bytes).unwrap();
            let Ok(model) = Model::open(&scratch.path("m.gguf")) else { continue };
            for module in model.modules() {
                assert_eq!(model.weight(&module.role.name).unwrap().shape(), module.role.shape);
            }
        }
    }
}

#[test]
fn mxfp4_blocks_come_back_byte_for_byte() {
    let source = Scratch::copy_of("gpt-oss-mxfp4").with_config(|config| {
        (config["swiglu_limit"], config["rope_parameters"]["truncate"]) = (json!(7), json!(true));
    });
    let (file, back) = (source.path("m.gguf"), source.path("back"));
    bloomery!("convert", source, file).exits(0);
    let expert = "model.layers.1.mlp.experts.3.up_proj";
    let stored = Model::open(&file).unwrap().module(expert).unwrap().encoding;
    assert_eq!(Type::of(stored), Some(Type::MXFP4));
    bloomery!("convert", file, back, "--to=mxfp4").exits(0);
    let [ours, theirs] =
        [back, source.file("")].map(|own| read_tensors(&own.join("model.safetensors")));
    let coded = theirs.keys().filter(|name| name.ends_with("_blocks") || name.ends_with("_scales"));
    assert_eq!(coded.filter(|&name| ours[name].data == theirs[name].data).count(), 8);
}

#[test]
fn gemma_4s_tokenizer_keeps_its_merges() {
    let tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "a", "b", "c", "▁", "ab", "bc", "abc"];
    let vocab: serde_json::Map<_, _> =
        tokens.iter().zip(0..).map(|(&text, id)| (text.into(), json!(id))).collect();
    let tokenizer = json!({
        "added_tokens": [{"id": 2, "content": "<bos>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing", "pair": [],
            "single": [{"SpecialToken": {"id": "<bos>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [2], "tokens": ["<bos>"]}},
        },
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocab, "merges": ["b c", "a b", "ab c"]},
    });
    let source = Scratch::copy_of("gemma4-experts");
    fs::write(source.file("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(source.file("tokenizer_config.json"), r#"{"bos_token": "<bos>"}"#).unwrap();
    bloomery!("convert", source, source.path("m.gguf")).exits(0);
    // By scores, `a` and `bc` would merge too.
    let read = Model::open(&source.path("m.gguf")).unwrap().tokenizer().unwrap().unwrap();
    assert_eq!(read.encode("abc ab").unwrap(), [2, 4, 9, 7, 8]);
}

#[test]
#[ignore = "needs LLAMA_CPP"]
fn llama_cpp_runs_our_files_and_its_captures_agree() {
    let program = folder_from("LLAMA_CPP").join("llama-completion");
    let kinds = ["--dtype=f16", "--quantize=Q8_0"].into_iter().cycle();
    for (name, kind) in
        ["qwen3_5-moe", "gpt-oss", "gemma4-inputs", "deepseek-v3"].into_iter().zip(kinds)
    {
        let scratch = Scratch::new();
        let file = scratch.path("m.gguf");
        bloomery!("convert", theirs(name), file, kind, "--no-verify").exits(0);
        let diff = bloomery!(
            "diff",
            theirs(name),
            "--json",
            "--",
            program,
            "-m",
            file,
            "-p",
            "The café serves tea.",
            "-n",
            "3",
            "--temp",
            "0",
            "-no-cnv",
            "--ignore-eos",
            "-c",
            "256",
            "-t",
            "1"
        );
        assert_eq!(diff.exits(0).json()["coverage"], 1.0, "{name}");
    }
}
