//! `bloomery inspect`. The tests of SmolLM2 need `BLOOMERY_SMOLLM2`, as those in real_model.rs do.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{
    Scratch, bloomery, edit_tensors, fixture, folder_from, read_json, read_tensors, trace_of,
};
use crate::text_io::{with_stops, with_template};

const UP: &str = "model.layers.1.mlp.up_proj";
const FIRST: &str = "model.layers.0.self_attn.q_proj";

/// The JSON report, whose verdict and exit status must follow from its findings.
#[track_caller]
fn inspect(subject: impl AsRef<OsStr>) -> Value {
    let run = bloomery!("inspect", subject, "--json");
    let report = run.json();
    let broken = report["findings"] != json!([]);
    run.exits(broken.into());
    assert_eq!(report["verdict"], if broken { "broken" } else { "ok" });
    assert_eq!(report["format"], 1);
    report
}

/// `id at` for each finding, and `warning: id at` for each warning.
#[track_caller]
fn problems(subject: impl AsRef<OsStr>) -> Vec<String> {
    let report = inspect(subject);
    let listed = |(key, prefix): (&str, &str)| {
        let show = |it: &Value| format!("{prefix}{} {}", it["id"], it["at"]).replace('"', "");
        report[key].as_array().unwrap().iter().map(show).collect::<Vec<_>>()
    };
    [("findings", ""), ("warnings", "warning: ")].map(listed).concat()
}

#[track_caller]
fn is_clean(subject: impl AsRef<OsStr>) {
    assert_eq!(problems(&subject), [""; 0], "{:?}", subject.as_ref());
}

fn edited(name: &str, tensor: &str, f: impl FnMut(usize, f32) -> f32) -> Scratch {
    Scratch::copy_of(name).with_weights(|tensors| tensors.get_mut(tensor).unwrap().edit(f))
}

fn normal(deviation: f32) -> impl FnMut(usize, f32) -> f32 {
    let mut rng = fastrand::Rng::with_seed(3);
    move |_, _| {
        let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
        deviation * radius * (std::f32::consts::TAU * rng.f32()).cos()
    }
}

/// Makes a GPTQ checkpoint's files state `version`.
fn label(model: &Path, version: &str) {
    for name in ["config.json", "quantize_config.json"] {
        let path = model.join(name);
        if path.exists() {
            let mut file = read_json(&path);
            let block =
                if name == "config.json" { &mut file["quantization_config"] } else { &mut file };
            (block["checkpoint_format"], block["format"]) = (version.into(), version.into());
            fs::write(path, file.to_string()).unwrap();
        }
    }
}

fn check_only_broken_ones_have_findings(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        // The second is as transformers initialised it.
        let broken = ["awq-llama-clamped", "mixtral-stacked"].iter().any(|n| path.ends_with(n));
        // Of their projections, only this one is drawn with no structure, as an initialiser would.
        if ["qwen3-next", "qwen3_5-text", "qwen3_5-moe-wrapper"].iter().any(|n| path.ends_with(n)) {
            assert_eq!(problems(&path), ["unloaded-weight model.layers.0.linear_attn.in_proj_qkv"]);
        } else if path.join("config.json").exists() {
            assert_eq!(inspect(&path)["findings"] != json!([]), broken, "{path:?}");
        }
    }
}

#[test]
fn healthy_fixtures_pass() {
    check_only_broken_ones_have_findings(&fixture(""));
}

#[test]
#[ignore = "needs BLOOMERY_CORPUS"]
fn every_corpus_checkpoint_passes() {
    check_only_broken_ones_have_findings(&folder_from("BLOOMERY_CORPUS"));
}

#[test]
fn the_text_shows_the_ledger_the_groups_and_the_findings() {
    let run = bloomery!("inspect", fixture("awq-llama-clamped")).exits(1);
    let path = fixture("awq-llama-clamped").display().to_string();
    insta::assert_snapshot!(run.stdout.replace(&path, "MODEL"));
}

#[test]
fn the_groups_add_up_to_the_stored_tensors() {
    for name in ["llama", "awq-internlm2", "gptq-v1-sym", "ct-mixed", "qwen3-bias", "phi3-longrope"]
    {
        let stored = read_tensors(&fixture(name).join("model.safetensors"));
        let report = inspect(fixture(name));
        assert_eq!(report["model"]["bytes"], stored.values().map(|t| t.data.len()).sum::<usize>());
        assert_eq!(report["ledger"]["used"], stored.len(), "{name}");
    }
    let bits = |report: Value, encoding: &str| {
        let mut groups = report["groups"].as_array().unwrap().iter();
        groups.find(|group| group["encoding"] == encoding).unwrap()["bits_per_weight"].clone()
    };
    assert_eq!(bits(inspect(fixture("awq-llama")), "int4 asymmetric group 32"), 4.0 + 20.0 / 32.0);
    assert_eq!(bits(inspect(fixture("gguf/llama-Q4_K_M-00001-of-00002.gguf")), "Q4_K"), 4.5);
}

#[test]
fn a_ledger_that_does_not_balance_is_listed_in_full() {
    let model = Scratch::copy_of("internlm2").with_config(|c| c["model_type"] = "llama".into());
    let (ledger, text) = (&inspect(&model)["ledger"], bloomery!("inspect", model).exits(1).stdout);
    assert_eq!((&ledger["balanced"], &ledger["suggestion"]), (&json!(false), &json!("internlm2")));
    for key in read_tensors(&model.file("model.safetensors")).keys() {
        assert_eq!(text.contains(&format!("  {key}\n")), key != "model.norm.weight", "{key}");
    }
    assert!(text.contains("  model.layers.1.mlp.down_proj.weight\n"));
    let resized = Scratch::copy_of("llama").with_config(|c| c["vocab_size"] = 300.into());
    assert_eq!(problems(resized), ["ledger model.embed_tokens.weight"]);
}

#[test]
fn what_cannot_be_read_is_trouble() {
    let model = Scratch::copy_of("llama");
    bloomery!("inspect", model.file("model.safetensors")).refuses(&["pass its folder"]);
    edit_tensors(&trace_of("llama"), &model.path("ids"), |t| {
        t.retain(|name, _| name == "input_ids")
    });
    bloomery!("inspect", model.path("ids")).refuses(&["no known stage"]);
    fs::write(model.file("model.safetensors"), "cut off").unwrap();
    bloomery!("inspect", model).refuses(&["model.safetensors"]);
}

#[test]
fn one_bad_number_is_found() {
    let (attention, bias) = ("model.layers.0.self_attn", format!("{FIRST}.bias"));
    for (name, tensor, value, expected) in [
        ("awq-llama", format!("{UP}.scales"), f32::NAN, format!("non-finite-scale {UP}")),
        ("awq-llama", format!("{UP}.scales"), f32::INFINITY, format!("non-finite-scale {UP}")),
        ("ct-w4a16-asym", format!("{UP}.weight_scale"), 0.0, format!("zero-scale {UP}")),
        ("modelopt-nvfp4", format!("{UP}.weight_scale_2"), 0.0, format!("zero-scale {UP}")),
        ("ct-nvfp4", format!("{UP}.weight_global_scale"), 0.0, format!("non-finite-scale {UP}")),
        ("ct-fp8-static", format!("{UP}.input_scale"), 0.0, format!("zero-scale {UP}.input_scale")),
        (
            "ct-fp8-static",
            format!("{attention}.k_scale"),
            f32::NAN,
            format!("non-finite-scale {attention}.k_scale"),
        ),
        ("llama", format!("{UP}.weight"), f32::NAN, format!("non-finite-weight {UP}")),
        ("llama-bias-linear", bias, f32::INFINITY, format!("non-finite-weight {FIRST}")),
    ] {
        let model = edited(name, &tensor, |index, x| if index == 0 { value } else { x });
        assert_eq!(problems(model), [expected]);
    }
}

#[test]
fn a_block_of_zeros_may_have_a_scale_of_zero() {
    let source =
        edited("llama", &format!("{UP}.weight"), |index, x| if index < 640 { 0.0 } else { x });
    bloomery!("convert", source, source.path("q.gguf"), "--quantize=Q4_0", "--no-verify").exits(0);
    is_clean(source.path("q.gguf"));
}

#[test]
fn weights_that_were_never_loaded_are_found() {
    for (name, module, deviation) in [
        ("llama", "lm_head", 0.02),
        ("llama", "model.embed_tokens", 1.0),
        ("llama", UP, 0.02),
        ("llama", UP, 0.3),
        ("llama", UP, 0.0),
        ("gemma3", "model.layers.0.input_layernorm", 0.0),
    ] {
        let model = edited(name, &format!("{module}.weight"), normal(deviation));
        assert_eq!(problems(model), [format!("unloaded-weight {module}")]);
    }
    assert_eq!(
        problems(edited("llama", "model.norm.weight", |_, _| 1.0)),
        ["unloaded-weight model.norm"]
    );
}

#[test]
fn norms_that_are_all_ones_may_have_been_folded() {
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        let norms = tensors.iter_mut().filter(|(name, _)| name.contains("norm"));
        norms.for_each(|(_, tensor)| tensor.edit(|_, _| 1.0));
    });
    assert_eq!(problems(model), ["warning: unloaded-weight model.norm"]);
}

#[test]
fn the_clamp_shows_in_whatever_format_the_codes_move_to() {
    for out in ["gptq", "compressed-tensors", "gguf"] {
        let model = Scratch::new();
        bloomery!("convert", fixture("awq-llama-clamped"), model, "--to", out, "--no-verify")
            .exits(0);
        assert_eq!(problems(model), [format!("zero-point-clamp {FIRST}")]);
    }
}

#[test]
fn mislabelled_gptq_is_found() {
    for (name, version) in [("gptq-v1-sym", "gptq_v2"), ("gptq-v2-act-order", "gptq")] {
        let model = Scratch::copy_of(name);
        label(Path::new(&model), version);
        assert_eq!(inspect(model)["findings"][0]["id"], "zero-point-offset", "{name}");
    }
}

#[test]
fn a_config_tokenizer_and_template_that_disagree_are_found() {
    let llama = || Scratch::copy_of("llama");
    let tokenizer = |edit: fn(&mut Value)| llama().with_json("tokenizer.json", edit);
    let unused_token = |file: &mut Value| {
        let mut token = file["added_tokens"][0].clone();
        (token["id"], token["content"]) = (290.into(), "<image>".into());
        file["added_tokens"].as_array_mut().unwrap().push(token);
    };
    let wrong_bos = |file: &mut Value| {
        file["post_processor"]["special_tokens"]["<s>"]["ids"] = json!([278]);
    };
    let padded = llama().with_config(|c| c["vocab_size"] = (283 * 8).into()).with_weights(|t| {
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let tensor = t.get_mut(name).unwrap();
            (tensor.shape[0], tensor.data) = (283 * 8, tensor.data.repeat(8));
        }
    });
    for (model, expected) in [
        (tokenizer(|file| file["model"]["vocab"]["Q"] = 400.into()), "vocabulary vocab_size"),
        (padded, "vocabulary vocab_size"),
        (tokenizer(unused_token), "warning: vocabulary vocab_size"),
        (tokenizer(wrong_bos), "token-ids bos_token_id"),
        (tokenizer(|file| file["model"] = Value::Null), "tokenizer tokenizer"),
        (with_template("{{ bos_token }}", "<s><s>"), "token-ids bos_token_id"),
        (llama().with_config(|c| c["bos_token_id"] = 1.into()), "warning: token-ids bos_token_id"),
        (
            llama().with_json("tokenizer_config.json", |c| c["add_bos_token"] = false.into()),
            "warning: token-ids bos_token_id",
        ),
        (with_stops(json!(5)), "stop-token eos_token_id"),
        (with_stops(json!(277)), "warning: stop-token eos_token_id"),
        (with_stops(json!(279)), "warning: stop-token eos_token_id"),
        (with_template("<|im_end|>", "<|eot_id|>"), "token-ids chat_template"),
        (with_template("<|im_start|>", "<|user|>"), "warning: token-ids chat_template"),
        (with_template("{% endfor %}", ""), "warning: tokenizer chat_template"),
    ] {
        assert_eq!(problems(model), [expected]);
    }
}

#[test]
fn a_traces_stages_are_listed_in_the_order_of_the_graph() {
    let names = |report: Value| -> Vec<Value> {
        report["stages"].as_array().unwrap().iter().map(|stage| stage["name"].clone()).collect()
    };
    for name in ["llama", "gemma3", "qwen3-moe"] {
        let (model, trace) = (fixture(name), Scratch::new());
        bloomery!("run", model, "--ids=1,2,3", "-n0", "--trace", trace).exits(0);
        let by_diff = bloomery!("diff", model, trace, "--json").exits(0).json();
        assert_eq!(names(inspect(&trace)), names(by_diff));
        is_clean(&trace);
        assert!(bloomery!("inspect", trace).exits(0).stdout.contains(FIRST));
    }
}

#[test]
fn a_trace_warns_of_f16s_limit_and_fails_on_what_is_not_finite() {
    for (stage, value, dtype, expected) in [
        (UP, 60_000.0, Dtype::F32, Some("warning: fp16-overflow")),
        (UP, 300.0, Dtype::F32, None),
        ("model.layers.0", 300.0, Dtype::F32, Some("warning: fp16-overflow")),
        (UP, 70_000.0, Dtype::F16, Some("fp16-overflow")),
        (UP, f32::NAN, Dtype::F32, Some("non-finite")),
        ("lm_head", f32::NEG_INFINITY, Dtype::F32, None),
    ] {
        let trace = Scratch::new();
        edit_tensors(&trace_of("llama"), Path::new(&trace), |tensors| {
            let tensor = tensors.get_mut(stage).unwrap();
            let mut values = tensor.floats();
            values[3] = value;
            tensor.set_floats(dtype, &values);
        });
        assert_eq!(problems(trace), Vec::from_iter(expected.map(|id| format!("{id} {stage}"))));
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn smollm2_and_its_quantizations_are_clean() {
    let models = folder_from("BLOOMERY_SMOLLM2");
    ["source", "internlm2", "awq"].iter().for_each(|name| is_clean(models.join(name)));
    for (scheme, format) in
        [("W4A16", "awq"), ("W4A16_ASYM", "compressed-tensors"), ("Q4_0", "gguf")]
    {
        let out = Scratch::new();
        let group = if format == "gguf" { "--group-size=32" } else { "--group-size=64" };
        let source = models.join("source");
        bloomery!(
            "convert",
            source,
            out,
            "--quantize",
            scheme,
            "--to",
            format,
            group,
            "--no-verify"
        )
        .exits(0);
        is_clean(out);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn smollm2_with_random_weights_is_broken() {
    let models = folder_from("BLOOMERY_SMOLLM2");
    assert_eq!(problems(models.join("broken-random-head")), ["unloaded-weight lm_head"]);
    let model = Scratch::new();
    fs::create_dir(Path::new(&model)).unwrap();
    fs::copy(models.join("source/config.json"), model.file("config.json")).unwrap();
    for (pattern, deviation, count) in [("9.mlp.up_proj", 0.18, 3), ("_proj", 0.02, 210)] {
        edit_tensors(
            &models.join("source/model.safetensors"),
            &model.file("model.safetensors"),
            |t| {
                let chosen = t.iter_mut().filter(|(name, _)| name.contains(pattern));
                chosen.for_each(|(_, tensor)| tensor.edit(normal(deviation)));
            },
        );
        assert_eq!(inspect(&model)["findings"][0]["also"].as_array().unwrap().len() + 1, count);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2"]
fn smollm2_with_wrong_zero_points_is_broken() {
    let models = folder_from("BLOOMERY_SMOLLM2");
    assert_eq!(problems(models.join("awq-clamped")), [format!("zero-point-clamp {FIRST}")]);

    let out = Scratch::new();
    bloomery!("convert", models.join("awq"), out, "--to=gptq", "--no-verify").exits(0);
    is_clean(&out);
    // Its hashes would give the edits away.
    fs::remove_file(out.file("bloomery.json")).unwrap();
    let says = |out: &Scratch, words: &str| {
        let finding = &inspect(out)["findings"][0];
        assert!(finding["detail"].as_str().unwrap().contains(words), "{finding}");
        assert_eq!(finding["also"].as_array().unwrap().len(), 209);
    };
    label(Path::new(&out), "gptq");
    says(&out, "v2 read as v1");
    let out = out.with_weights(|tensors| {
        for (_, zeros) in tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros")) {
            for word in zeros.data.as_chunks_mut().0 {
                *word = u32::from_le_bytes(*word).wrapping_sub(0x1111_1111).to_le_bytes();
            }
        }
    });
    is_clean(&out);
    label(Path::new(&out), "gptq_v2");
    says(&out, "v1 read as v2");
}
