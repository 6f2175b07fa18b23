//! InternVL: pictures, the tower's stages, and conversion to the layout of transformers.

use std::fs;

use serde_json::json;

use crate::support::{Scratch, bloomery, edit_tensors, fixture, read_json, read_tensors};

const MODEL: &str = "internvl-chat";

fn expected(name: &str) -> std::path::PathBuf {
    fixture("internvl-chat.expect").join(name)
}

#[test]
fn a_picture_gives_the_tiles_and_ids_of_internvl_s_own_preprocessing() {
    let (scratch, text) = (Scratch::new(), read_json(&expected("text.json")));
    let (trace, prompt) = (scratch.path("trace"), text["prompt"].as_str().unwrap());
    bloomery!(
        "run",
        fixture(MODEL),
        "--image",
        expected("picture.png"),
        "--prompt",
        prompt,
        "-n3",
        "--trace",
        trace
    )
    .exits(0);
    let (found, wanted) =
        (read_tensors(&trace), read_tensors(&expected("vision-trace.safetensors")));
    assert_eq!(found["pixel_values"], wanted["pixel_values"]);
    assert!(found["input_ids"].ids().starts_with(&wanted["input_ids"].ids()));
    assert_eq!(bloomery!("diff", fixture(MODEL), trace, "--json").exits(0).json()["coverage"], 1.0);
}

#[test]
fn a_fault_in_the_tower_is_found_at_its_stage() {
    let finding =
        |reference, broken: &Scratch| bloomery!("diff", reference, broken, "--json").findings();
    let halved = |name: &'static str| {
        Scratch::copy_of(MODEL).with_weights(|t| t.get_mut(name).unwrap().edit(|_, x| x / 2.0))
    };
    for reference in [expected("vision-trace.safetensors"), fixture(MODEL)] {
        let stage = "vision_model.encoder.layers.1.mlp.fc1";
        assert_eq!(
            finding(reference.clone(), &halved("vision_model.encoder.layers.1.mlp.fc1.weight")),
            [stage]
        );
        let transposed =
            Scratch::copy_of(MODEL).with_config(|config| config["ps_version"] = json!("v1"));
        assert_eq!(finding(reference, &transposed).len(), 1);
    }
    // The model reads the tower before its last layer, so only the weights can show this.
    assert_eq!(
        finding(fixture(MODEL), &halved("vision_model.encoder.layers.2.ls1")),
        ["vision_model.encoder.layers.2.ls1"]
    );
}

#[test]
fn traces_of_different_pictures_diverge_at_the_pixels() {
    let (scratch, trace) = (Scratch::new(), expected("vision-trace.safetensors"));
    edit_tensors(&trace, &scratch.path("other"), |t| {
        t.get_mut("pixel_values").unwrap().edit(|_, x| x + 0.1)
    });
    assert_eq!(
        bloomery!("diff", trace, scratch.path("other"), "--json").findings(),
        ["pixel_values"]
    );
}

#[test]
fn convert_writes_the_native_layout_with_a_llama_decoder() {
    let out = Scratch::new();
    let record = bloomery!(
        "convert",
        fixture(MODEL),
        out,
        "--json",
        "--reference",
        expected("vision-trace.safetensors")
    )
    .exits(0)
    .json();
    assert_eq!(record["exact"], true);
    let config = read_json(&out.file("config.json"));
    assert_eq!(
        [&config["model_type"], &config["text_config"]["model_type"]],
        ["internvl", "llama"]
    );
    assert_eq!(read_json(&out.file("preprocessor_config.json"))["max_patches"], 6);
    let tensors = read_tensors(&out.file("model.safetensors"));
    assert!(
        ["vision_tower.encoder.layer.2.lambda_1", "language_model.lm_head.weight"]
            .iter()
            .all(|&name| tensors.contains_key(name))
    );
}

#[test]
fn a_sentencepiece_model_gives_the_image_token_and_becomes_tokenizer_json() {
    let source = Scratch::copy_of(MODEL)
        .with_config(|config| config["llm_config"]["vocab_size"] = json!(403))
        .with_weights(|tensors| {
            for tensor in tensors.values_mut().filter(|tensor| tensor.shape[0] == 283) {
                tensor.data = tensor.data.repeat(2)[..tensor.data.len() / 283 * 403].to_vec();
                tensor.shape[0] = 403;
            }
        });
    fs::remove_file(source.file("tokenizer.json")).unwrap();
    for name in ["tokenizer.model", "tokenizer_config.json"] {
        fs::copy(fixture("sentencepiece/internlm2").join(name), source.file(name)).unwrap();
    }
    let out = source.path("out");
    bloomery!("convert", source, out).exits(0);
    assert_eq!(read_json(&out.join("config.json"))["image_token_id"], 400);
    assert!(out.join("tokenizer.json").exists());
    let settings = read_json(&out.join("tokenizer_config.json"));
    assert!(
        settings.get("auto_map").is_none() && settings["context_image_token"] == "<IMG_CONTEXT>"
    );
}

#[test]
fn quantizing_leaves_the_tower_in_floats() {
    let out = Scratch::new();
    bloomery!("convert", fixture(MODEL), out, "--quantize=W4A16_ASYM", "--group-size=4").exits(0);
    let tensors = read_tensors(&out.file("model.safetensors"));
    assert!(
        tensors
            .keys()
            .filter(|name| name.ends_with("weight_packed"))
            .all(|name| name.starts_with("language_model.model.layers"))
    );
    bloomery!("diff", expected("vision-trace.safetensors"), out).exits(0);
}

#[test]
fn text_only_extracts_the_decoder() {
    let out = Scratch::new();
    bloomery!(
        "convert",
        fixture(MODEL),
        out,
        "--text-only",
        "--reference",
        expected("trace.safetensors")
    )
    .exits(0);
    assert_eq!(read_json(&out.file("config.json"))["model_type"], "llama");
    assert!(
        read_tensors(&out.file("model.safetensors"))
            .keys()
            .all(|name| name.starts_with("model.") || name == "lm_head.weight")
    );
    bloomery!("diff", expected("vision-trace.safetensors"), out).refuses(&["no vision tower"]);
}

#[test]
fn what_cannot_be_done_with_a_picture_is_refused() {
    bloomery!("run", fixture("llama"), "--image", expected("picture.png"), "--prompt=a")
        .refuses(&["InternVL"]);
    bloomery!("run", fixture(MODEL), "--image", expected("text.json"), "--prompt=a")
        .refuses(&["text.json"]);
    bloomery!("run", fixture(MODEL), "--image", expected("picture.png"), "--ids=1,282")
        .refuses(&["image tokens"]);
    let old = Scratch::copy_of(MODEL).with_config(|config| config["ps_version"] = json!("v1"));
    bloomery!("convert", old, old.path("out")).refuses(&["ps_version", "--text-only"]);
}
