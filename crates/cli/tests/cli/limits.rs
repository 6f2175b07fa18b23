//! Models and inputs that are large in one way: many tensors, a wide vocabulary, a huge picture.

use std::fs;
use std::process::Command;

use approx::assert_relative_eq;
use serde_json::Value;

use crate::support::{
    Scratch, bloomery, command, edit_tensors, fixture, ids_argument, limited, read_json, run,
};

#[test]
fn two_models_with_more_tensors_than_linux_has_maps_are_evaluated() {
    const LAYERS: usize = 94;
    const EXPERTS: usize = 128;
    // Every layer is the first, and every expert is its first, cut down to an inner size of 1.
    let model = Scratch::copy_of("qwen3-moe")
        .with_config(|config| {
            let config = config.as_object_mut().unwrap();
            config.retain(|key, _| {
                !["num_local_experts", "mlp_only_layers", "decoder_sparse_step", "layer_types"]
                    .contains(&key.as_str())
            });
            config.insert("num_hidden_layers".into(), LAYERS.into());
            config.insert("num_experts".into(), EXPERTS.into());
            config.insert("moe_intermediate_size".into(), 1.into());
        })
        .with_weights(|tensors| {
            let sparse = tensors
                .keys()
                .find_map(|name| name.strip_suffix("mlp.gate.weight"))
                .unwrap()
                .to_owned();
            let layers = tensors.clone();
            tensors.retain(|name, _| !name.contains(".layers."));
            for (name, mut tensor) in layers {
                let Some(name) = name.strip_prefix(&sparse) else { continue };
                let mut names = vec![name.to_owned()];
                if name == "mlp.gate.weight" {
                    tensor.data =
                        tensor.data[..tensor.data.len() / tensor.shape[0]].repeat(EXPERTS);
                    tensor.shape[0] = EXPERTS;
                } else if let Some(part) = name.strip_prefix("mlp.experts.0.") {
                    let axis = usize::from(part.starts_with("down"));
                    tensor.data.truncate(tensor.data.len() / tensor.shape[axis]);
                    tensor.shape[axis] = 1;
                    names = (0..EXPERTS).map(|n| format!("mlp.experts.{n}.{part}")).collect();
                } else if name.contains("experts") {
                    continue;
                }
                for (layer, name) in
                    (0..LAYERS).flat_map(|n| names.iter().map(move |name| (n, name)))
                {
                    tensors.insert(format!("model.layers.{layer}.{name}"), tensor.clone());
                }
            }
        });
    fs::copy(fixture("llama/tokenizer.json"), model.file("tokenizer.json")).unwrap();
    // So small a vocabulary has only single characters, and no BOS token.
    let model = model.with_json("tokenizer.json", |file| file["post_processor"] = Value::Null);
    let text = model.file("text.txt");
    fs::write(&text, "1+2*3-4/5").unwrap();
    let run =
        bloomery!("eval", model, model, "--text", text, "--samples=1", "--window=4", "--json");
    assert_eq!(run.exits(0).json()["kl"], 0.0);
}

/// With 283 tokens, this makes a vocabulary about as large as Gemma 3's.
const COPIES: usize = 927;

/// `model` with each token's rows repeated. Every probability is then split evenly among the copies.
fn widened(model: Scratch) -> Scratch {
    let tokens = read_json(&model.file("config.json"))["vocab_size"].as_u64().unwrap() as usize;
    model.with_config(|config| config["vocab_size"] = (tokens * COPIES).into()).with_weights(
        |tensors| {
            for tensor in tensors.values_mut().filter(|tensor| tensor.shape[0] == tokens) {
                (tensor.shape[0], tensor.data) = (tokens * COPIES, tensor.data.repeat(COPIES));
            }
        },
    )
}

/// The JSON of `command`, run with 512 MiB of heap. The logits of 192 tokens alone take 192 MiB.
fn in_little_memory(command: &mut Command) -> Value {
    run(&mut limited("-d 524288", command.args(["--threads=2", "--json"]))).exits(0).json()
}

#[test]
fn a_wide_vocabulary_is_evaluated_in_pieces() {
    let pair = || {
        let edited = Scratch::copy_of("llama").with_weights(|tensors| {
            tensors.get_mut("model.norm.weight").unwrap().edit(|at, x| x * [1.0, 0.5][at % 2]);
        });
        [Scratch::copy_of("llama"), edited]
    };
    let [narrow, wide] = [pair(), pair().map(widened)].map(|[reference, engine]| {
        let mut eval = command(&["eval".as_ref(), reference.as_ref(), engine.as_ref()]);
        eval.arg("--text").arg(fixture("eval/text.txt"));
        in_little_memory(eval.args(["--window=192", "--samples=1"]))
    });
    assert_eq!(wide["tokens"], 191);
    for (key, factor) in [("kl", 1), ("kl_p99", 1), ("top1", 1), ("perplexity", COPIES)] {
        let [narrow, wide] = [&narrow, &wide].map(|report| report[key].as_f64().unwrap());
        assert_relative_eq!(wide, narrow * factor as f64, max_relative = 1e-4);
    }
}

#[test]
fn a_wide_vocabulary_is_diffed_in_pieces() {
    let (model, ids) = (widened(Scratch::copy_of("llama")), ids_argument(1..=192));
    let trace = model.path("trace");
    bloomery!("run", model, ids, "-n0", "--dtype=bf16", "--trace", trace).exits(0);
    for reference in [model.file(""), trace.clone()] {
        let report =
            in_little_memory(&mut command(&["diff".as_ref(), reference.as_ref(), trace.as_ref()]));
        let head = report["stages"].as_array().unwrap().last().unwrap();
        assert_eq!([&head["name"], &head["status"]], ["lm_head", "ok"]);
    }
}

#[test]
fn a_fault_in_the_last_piece_of_the_logits_is_found() {
    let model = widened(Scratch::copy_of("llama"));
    let trace = model.path("trace");
    bloomery!("run", model, ids_argument(1..=34), "-n0", "--trace", trace).exits(0);
    edit_tensors(&trace, &trace, |tensors| {
        let logits = tensors.get_mut("lm_head").unwrap();
        let last_row = 33 * logits.shape[1];
        logits.edit(|at, x| if at >= last_row { f32::NAN } else { x });
    });
    assert_eq!(bloomery!("diff", model, trace, "--json").findings(), ["lm_head"]);
}

#[test]
fn a_picture_with_too_many_pixels_is_refused_from_its_header() {
    let crc = |bytes: &[u8]| {
        let bit = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
        !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))
    };
    let (scratch, model) = (Scratch::new(), fixture("internvl-chat"));
    for [width, height] in [[50_000_000u32, 1], [1, 65_536], [12_000, 12_000]] {
        // The first chunk has its size at byte 16 and its checksum at 29. The pixels stay too few.
        let mut png = fs::read(fixture("internvl-chat.expect/picture.png")).unwrap();
        png[16..24].copy_from_slice(&[width.to_be_bytes(), height.to_be_bytes()].concat());
        let sum = crc(&png[12..29]);
        png[29..33].copy_from_slice(&sum.to_be_bytes());
        fs::write(scratch.path("a.png"), png).unwrap();
        bloomery!("run", model, "--prompt=a", "--image", scratch.path("a.png"))
            .refuses(&["a.png", &format!("{width} × {height} pixels")]);
    }
}
