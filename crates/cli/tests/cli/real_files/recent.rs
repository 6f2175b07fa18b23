//! The families with blocks that Llama lacks, as their publishers store them. That is seldom as
//! `save_pretrained` does.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{one_float, reads_as, remove, renamed};
use crate::support::{Scratch, Stored, Tensors, bloomery, read_json, read_tensors};

fn state(level: &mut Value, keys: Value) {
    level.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
}

/// Spells a rope as transformers 4 did.
fn old_rope(config: &mut Value, mut block: Value) {
    config["rope_theta"] = remove(&mut block, "rope_theta");
    if block.get("partial_rotary_factor").is_some() {
        config["partial_rotary_factor"] = remove(&mut block, "partial_rotary_factor");
    }
    config["rope_scaling"] = if block["rope_type"] == "default" { Value::Null } else { block };
}

/// The fixture with the old spelling of its rope, without the `absent` keys and with the `own`.
fn published(name: &str, absent: &[&str], own: Value) -> Scratch {
    Scratch::copy_of(name).with_config(|config| {
        let rope = remove(config, "rope_parameters");
        old_rope(config, rope.get("full_attention").unwrap_or(&rope).clone());
        absent.iter().for_each(|key| drop(config.as_object_mut().unwrap().shift_remove(*key)));
        state(config, own);
    })
}

/// `model` must be read as the fixture is with no key left unknown, and survive a conversion.
#[track_caller]
fn opens_as(model: &Scratch, name: &str) {
    reads_as(model, name, &[]);
    let record = bloomery!("convert", model, model.path("out"), "--json").exits(0).json();
    assert_eq!(record["source"]["unknown_keys"], json!([]), "{name}");
}

#[test]
fn configs_in_the_spelling_of_transformers_4_are_read() {
    let deepseek = json!({
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "ep_size": 1,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    });
    let mut kimi = deepseek.clone();
    state(&mut kimi, json!({"model_type": "kimi_k2", "aux_loss_alpha": 0.001, "seq_aux": true}));
    let derived = &["head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers"];
    let cases: [(&str, &[&str], Value); 9] = [
        ("deepseek-v3", derived, deepseek),
        ("deepseek-v3", derived, kimi),
        ("glm4-moe", &[], json!({"num_nextn_predict_layers": 1})),
        (
            "glm4-moe-lite",
            &["mlp_layer_types", "head_dim", "qk_head_dim"],
            json!({"first_k_dense_replace": 1, "topk_method": "noaux_tc", "partial_rotary_factor": 1.0}),
        ),
        ("gpt-oss", &[], json!({"experts_per_token": 2, "initial_context_length": 8})),
        (
            "qwen3-next",
            &["layer_types", "attention_bias"],
            json!({"full_attention_interval": 2, "use_sliding_window": false}),
        ),
        (
            "gemma2",
            &["layer_types"],
            json!({"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 5, "cache_implementation": "hybrid"}),
        ),
        ("granite", &[], json!({})),
        ("smollm3", &[], json!({"max_window_layers": 28, "pretraining_tp": 2})),
    ];
    for (name, absent, own) in cases {
        opens_as(&published(name, absent, own), name);
    }
}

#[test]
fn olmo_3_has_one_rope_block_which_scales_only_its_full_layers() {
    let clean = Scratch::copy_of("olmo3").with_config(|config| {
        for block in config["rope_parameters"].as_object_mut().unwrap().values_mut() {
            block["rope_theta"] = json!(500_000);
        }
    });
    super::same_as(&published("olmo3", &[], json!({"rope_theta": 500_000})), &clean, &[]);
}

#[test]
fn gemma_4_states_the_heads_of_its_full_layers_in_two_keys() {
    let model = Scratch::copy_of("gemma4-experts").with_config(|config| {
        remove(config, "per_layer_config");
        let own = json!({
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "expert_intermediate_size": null,
            "use_bidirectional_attention": "vision",
        });
        state(config, own);
    });
    opens_as(&model, "gemma4-experts");
}

/// Joins the experts' matrices in each layer, as Qwen3.5 is published.
fn stack_experts(all: &mut Tensors) {
    let routers = all.keys().filter_map(|name| name.strip_suffix(".gate.weight"));
    for block in routers.map(String::from).collect::<Vec<_>>() {
        for (whole, parts) in [("gate_up", &["gate", "up"][..]), ("down", &["down"])] {
            let mut data = Vec::new();
            for (expert, part) in (0..4).flat_map(|n| parts.iter().map(move |part| (n, part))) {
                let name = format!("{block}.experts.{expert}.{part}_proj.weight");
                data.extend(all.remove(&name).unwrap().data);
            }
            let stacked = Stored { dtype: Dtype::BF16, shape: vec![4, 32 * parts.len(), 32], data };
            all.insert(format!("{block}.experts.{whole}_proj"), stacked);
        }
    }
}

#[test]
fn qwen3_5_has_stacked_experts_a_draft_layer_and_parameters_in_f32() {
    let model = Scratch::copy_of("qwen3_5-moe-wrapper")
        .with_config(|config| {
            let own = json!({
                "attn_output_gate": true,
                "full_attention_interval": 2,
                "mlp_only_layers": [],
                "mtp_num_hidden_layers": 1,
                "mtp_use_dedicated_embeddings": false,
                "mamba_ssm_dtype": "float32",
            });
            state(&mut config["text_config"], own);
        })
        .with_weights(|all| {
            stack_experts(all);
            for (name, mut tensor) in all.clone() {
                if let Some(rest) = name.strip_prefix("model.language_model.layers.1.") {
                    all.insert(format!("mtp.layers.0.{rest}"), tensor);
                } else if name.ends_with("A_log") || name.ends_with("linear_attn.norm.weight") {
                    tensor.set_floats(Dtype::F32, &tensor.floats());
                    all.insert(name, tensor);
                }
            }
        });
    opens_as(&model, "qwen3_5-moe-wrapper");
    let new = read_tensors(&model.path("out/model.safetensors"));
    for (name, tensor) in read_tensors(&model.file("model.safetensors")) {
        let is_split = name.starts_with("model.") && name.contains(".experts.");
        assert!(is_split || new[&name] == tensor, "{name}");
    }
}

#[test]
fn a_qwen3_5_decoder_may_have_the_names_of_its_wrapper() {
    let model = renamed("qwen3_5-text", |name| {
        name.replace("model.language_model.", "model.").replace("model.", "model.language_model.")
    });
    let model = model.with_weights(|all| drop(all.insert("model.visual.gain".into(), one_float())));
    opens_as(&model, "qwen3_5-text");
}

/// Gives the decoder's projections random FP8 codes with a scale for each square block, or for the
/// whole matrix, and returns the values that these stand for.
fn store_as_fp8(all: &mut Tensors, side: Option<usize>) -> Vec<(String, Vec<f32>)> {
    // Codes of E4M3, with their values.
    const CODES: [(u8, f32); 4] = [(0x38, 1.0), (0xc4, -3.0), (0x40, 2.0), (0xb0, -0.5)];
    let mut rng = fastrand::Rng::with_seed(1);
    let is_projection = |name: &&String| name.contains("model.layers.") && name.contains("_proj");
    let names: Vec<_> = all.keys().filter(is_projection).cloned().collect();
    let quantize = |name: String| {
        let shape = all[&name].shape.clone();
        let grid: Vec<_> =
            side.iter().flat_map(|&side| shape.iter().map(move |n| n.div_ceil(side))).collect();
        let scales: Vec<_> =
            (0..grid.iter().product()).map(|_: usize| f32::from(rng.u8(1..32)) / 256.0).collect();
        let codes: Vec<_> = (0..shape[0] * shape[1]).map(|_| CODES[rng.usize(..4)]).collect();
        let block = |at: usize| {
            side.map_or(0, |side| at / shape[1] / side * grid[1] + at % shape[1] / side)
        };
        let values =
            codes.iter().enumerate().map(|(at, code)| code.1 * scales[block(at)]).collect();
        let mut stored = Stored { shape: grid.clone(), ..one_float() };
        stored.set_floats(if side.is_some() { Dtype::F32 } else { Dtype::BF16 }, &scales);
        if side.is_none() {
            all.insert(name.replace(".weight", ".activation_scale"), stored.clone());
        }
        all.insert(format!("{name}_scale_inv"), stored);
        let data = codes.iter().map(|code| code.0).collect();
        all.insert(name.clone(), Stored { dtype: Dtype::F8_E4M3, shape, data });
        (name, values)
    };
    names.into_iter().map(quantize).collect()
}

#[test]
fn the_fp8_of_deepseek_and_of_ministral_3_is_decoded_and_kept() {
    // The last blocks of `kv_a_proj_with_mqa`, which has 40 rows, are short.
    let blocks = json!({
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [16, 16],
    });
    let whole = json!({
        "activation_scheme": "static",
        "dequantize": false,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        "quant_method": "fp8",
        "weight_block_size": null,
    });
    for (name, side, block) in
        [("deepseek-v3", Some(16), blocks), ("ministral3-wrapper", None, whole)]
    {
        let mut expected = Vec::new();
        let model = Scratch::copy_of(name)
            .with_config(|config| config["quantization_config"] = block.clone())
            .with_weights(|all| expected = store_as_fp8(all, side));
        bloomery!("convert", model, model.path("dense"), "--to=dense", "--allow-lossy").exits(0);
        let dense = read_tensors(&model.path("dense/model.safetensors"));
        assert!(expected.len() >= 14);
        expected.iter().for_each(|(key, values)| assert!(dense[key].floats() == *values, "{key}"));

        for to in ["fp8", "compressed-tensors"] {
            let record =
                bloomery!("convert", model, model.path(to), "--to", to, "--json").exits(0).json();
            assert_eq!(record["exact"], true);
        }
        let [old, new] =
            ["model", "fp8"].map(|own| read_tensors(&model.path(own).join("model.safetensors")));
        assert!(old.keys().eq(new.keys()), "{name}");
        let stated = read_json(&model.path("fp8/config.json"))["quantization_config"].take();
        assert_eq!(stated["weight_block_size"], block["weight_block_size"]);
    }
}
