//! Quantization noise is allowed for, and a fault within it is not.

use super::*;

#[test]
fn healthy_quantizations_agree_with_the_float_model() {
    let (_scratch, sparse) =
        edited_trace(&trace_of("llama"), |tensors| tensors.retain(|name, _| is_layer_output(name)));
    for engine in ["awq-llama", "ct-w4a16-asym", "ct-mixed", "ct-fp8-static"] {
        for reference in [trace_of("llama"), llama_trace("hooks"), sparse.clone(), fixture("llama")]
        {
            assert_eq!(
                findings(&reference, fixture(engine)),
                NONE,
                "{engine} against {reference:?}"
            );
        }
    }
}

#[test]
fn clamped_zero_points_are_one_finding_however_they_are_met() {
    let (correct, clamped) = ("awq-llama", "awq-llama-clamped");
    assert_eq!(findings(fixture(correct), fixture(clamped)), [FIRST_PROJECTION]);
    assert_eq!(findings(fixture(correct), trace_of(clamped)), [FIRST_PROJECTION]);
    assert_eq!(findings(trace_of(correct), fixture(clamped)), [FIRST_PROJECTION]);
    for float in [trace_of("llama"), llama_trace("hooks"), fixture("llama")] {
        assert_eq!(findings(float, fixture(clamped)), [FIRST_PROJECTION]);
    }
}

#[test]
fn a_gain_below_the_quantization_noise_is_found() {
    let scaled = |gain| {
        Scratch::copy_of("awq-llama")
            .with_weights(|t| edit(t, "model.layers.1.mlp.up_proj.scales", |_, x| x * gain))
    };
    assert_eq!(findings(trace_of("llama"), scaled(1.12)), ["model.layers.1.mlp.up_proj"]);
    // This trace shows that it came from the same codes, so no noise is allowed for.
    assert_eq!(findings(trace_of("awq-llama"), scaled(1.01)), ["model.layers.1.mlp.up_proj"]);
}

#[test]
fn a_lost_rope_scaling_is_not_confirmed_as_a_theta_amid_quantization_noise() {
    for factor in [2, 8, 32] {
        let scaled = Scratch::copy_of("llama").with_config(|config| {
            config["rope_parameters"] = json!({
                "rope_type": "llama3", "rope_theta": 100_000, "factor": factor,
                "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32,
            });
        });
        let (_scratch, sparse) = edited_trace(&record(&scaled, &scaled, "f32"), |tensors| {
            tensors.retain(|name, _| is_layer_output(name))
        });
        let report = bloomery!("diff", sparse, fixture("ct-w4a16-asym"), "--json").exits(1).json();
        for cause in report["findings"].as_array().unwrap().iter().map(|found| &found["cause"]) {
            assert!(cause["confirmed"] != true || cause["id"] == "rope-scaling", "{cause}");
        }
    }
}

#[test]
fn codes_that_moved_into_smaller_groups_get_no_allowance() {
    let (wide, gguf) = (Scratch::new(), Scratch::new());
    let flags = ["--quantize=W4A16", "--group-size=64", "--ignore=re:.*down_proj"];
    bloomery!("convert", fixture("llama"), wide, flags[0], flags[1], flags[2]).exits(0);
    bloomery!("convert", wide, gguf.path("model.gguf")).exits(0);
    let wide = wide.with_weights(|tensors| {
        tensors.get_mut(&format!("{FIRST_PROJECTION}.weight_packed")).unwrap().data[0] ^= 1
    });
    assert_eq!(findings(wide, gguf.path("model.gguf")), [FIRST_PROJECTION]);
}

#[test]
fn an_unnamed_quantization_is_suspected_and_a_named_one_agrees() {
    let report =
        bloomery!("diff", fixture("llama"), trace_of("awq-llama"), "--json").exits(1).json();
    assert!(report["findings"][0]["hint"].as_str().unwrap().contains("--model"));
    bloomery!("diff", fixture("llama"), trace_of("awq-llama"), "--model", fixture("awq-llama"))
        .exits(0);
}

#[test]
fn the_loaded_checkpoint_splits_export_from_execution() {
    let check_of = |engine, model| {
        bloomery!("diff", fixture("llama"), trace_of(engine), "--model", fixture(model), "--json")
            .exits(1)
            .json()["findings"][0]["check"]
            .clone()
    };
    assert_eq!(check_of("awq-llama-clamped", "awq-llama"), "execution");
    assert_ne!(check_of("awq-llama-clamped", "awq-llama-clamped"), "execution");
}

#[test]
fn wrong_scales_do_not_excuse_themselves() {
    let scaled = |gain| {
        let scale_all = |t: &mut Tensors| {
            t.iter_mut()
                .filter(|(name, _)| name.ends_with("scales"))
                .for_each(|(_, t)| t.edit(|_, x| x * gain))
        };
        Scratch::copy_of("awq-llama").with_weights(scale_all)
    };
    let (_scratch, sparse) =
        edited_trace(&trace_of("llama"), |t| t.retain(|name, _| is_layer_output(name)));
    assert_eq!(findings(sparse, scaled(8.0))[0], "model.layers.0");
    assert_eq!(findings(fixture("awq-llama"), scaled(1.03)), [FIRST_PROJECTION]);
}

#[test]
fn calibrated_scales_and_lost_tokens_are_findings() {
    let scale = "model.layers.1.self_attn.k_scale";
    let broken = Scratch::copy_of("ct-fp8-static").with_weights(|t| edit(t, scale, |_, x| 2.0 * x));
    assert_eq!(findings(fixture("ct-fp8-static"), broken), [scale]);
    let cut = |rows: usize| {
        Scratch::copy_of("llama")
            .with_config(|config| config["vocab_size"] = json!(rows))
            .with_weights(|tensors| {
                for tensor in tensors.values_mut().filter(|tensor| tensor.shape[0] == 283) {
                    tensor.data.truncate(rows * 64 * 2);
                    tensor.shape[0] = rows;
                }
            })
    };
    assert_eq!(findings(fixture("llama"), cut(280)), NONE);
    assert_eq!(findings(fixture("llama"), cut(279)), ["model.embed_tokens"]);
}

#[test]
fn the_activations_that_a_checkpoint_asks_for_need_no_switch() {
    let (scratch, model, on) =
        (Scratch::new(), fixture("ct-fp8-static"), "--set=quantize.activations=on");
    bloomery!("run", model, ids_argument(1..20), "-n3", "--trace", scratch.path("t"), on).exits(0);
    let report = bloomery!("diff", model, scratch.path("t"), "--json").exits(0).json();
    assert!(report["healthy"].to_string().contains("quantized-activations"));
    let strict = bloomery!("diff", model, scratch.path("t"), "--strict", "--json");
    assert_eq!(strict.findings(), [FIRST_PROJECTION]);
    bloomery!("diff", model, scratch.path("t"), on).exits(0);
    bloomery!("diff", trace_of("llama"), model, on).exits(0);
}

#[test]
fn activations_in_8_bits_are_allowed_for_where_they_are_stated_or_show() {
    let int8 = "--set=quantize.activations=int8";
    for model in ["awq-llama", "gguf/llama-Q4_K_M-00001-of-00002.gguf"].map(fixture) {
        let scratch = Scratch::new();
        let trace = scratch.path("t");
        bloomery!("run", model, ids_argument(1..20), "-n3", "--trace", trace, int8).exits(0);
        let report = bloomery!("diff", model, trace, "--json").exits(0).json();
        assert!(report["healthy"].to_string().contains("int8-activations"));
        bloomery!("diff", trace, trace).refuses(&["8-bit activations", "--model"]);
        bloomery!("diff", trace, trace, "--model", model).exits(0);
        let bytes = std::fs::read(&trace).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        std::fs::write(&trace, safetensors::serialize(tensors, None).unwrap()).unwrap();
        assert!(
            bloomery!("diff", model, trace, "--json").exits(0).stdout.contains("int8-activations")
        );
        bloomery!("diff", model, trace, int8).exits(0);
    }
}

#[test]
fn only_gguf_blocks_get_8_bit_activations_unasked() {
    let rounding = |verb, model, options: &[&str]| {
        let mut command = crate::support::command(&[verb, fixture(model).as_ref()]);
        let found =
            crate::support::run(command.args(options).args(["-n1", "--json"])).exits(0).json();
        found["decisions"]["quantize.activations"].clone()
    };
    let gguf = "gguf/llama-Q4_K_M-00001-of-00002.gguf";
    for (verb, input) in [("run", "--ids=1,2"), ("bench", "-p2")] {
        assert_eq!(rounding(verb.as_ref(), gguf, &[input]), "int8");
        assert_eq!(
            rounding(verb.as_ref(), gguf, &[input, "--set=quantize.activations=off"]),
            "off"
        );
        assert_eq!(rounding(verb.as_ref(), "awq-llama", &[input]), "off");
    }
}

#[test]
fn mxfp4_weights_that_all_round_the_same_way_are_healthy() {
    let model = Scratch::copy_of("llama").with_weights(|tensors| {
        for name in ["model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"] {
            tensors.get_mut(name).unwrap().edit(|_, x| x.abs());
        }
        // Each becomes 2/64, as the next level is 3/64.
        tensors.get_mut("model.layers.0.self_attn.v_proj.weight").unwrap().edit(|_, _| 2.3 / 64.0);
    });
    let out = Scratch::new();
    bloomery!("convert", model, out, "--quantize=MXFP4A16", "--no-verify").exits(0);
    assert_eq!(findings(&model, &out), [""; 0]);
}

#[test]
fn a_float_model_s_trace_gets_no_allowance_for_8_bit_activations() {
    let (trace, int8) = (Scratch::new(), "--set=quantize.activations=int8");
    bloomery!("run", fixture("llama"), "--ids=1,2", "-n0", "--trace", trace, int8).exits(0);
    assert!(
        !crate::support::read_metadata(trace.as_ref().as_ref())
            .contains_key("quantize.activations")
    );
}

#[test]
fn static_activations_without_their_scale_pass_nowhere() {
    let scale = format!("{FIRST_PROJECTION}.input_scale");
    let broken = Scratch::copy_of("ct-fp8-static").with_weights(|t| drop(t.remove(&scale)));
    assert_eq!(findings(trace_of("llama"), &broken), [scale.as_str()]);
    assert!(bloomery!("inspect", broken).exits(1).stdout.contains(&scale));
    bloomery!("convert", broken, broken.path("out")).refuses(&[&scale, "is missing"]);
    bloomery!("convert", broken, broken.path("out"), "--to=dense", "--allow-lossy").exits(0);
}

#[test]
fn lost_zero_points_are_not_taken_for_an_adapter() {
    let (float, out) = (fixture("llama"), Scratch::new());
    bloomery!("convert", float, out, "--quantize=W4A16_ASYM", "--group-size=32", "--to=awq")
        .exits(0);
    let out = out.with_weights(|tensors| {
        let zeros = tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros"));
        zeros.for_each(|(_, zeros)| zeros.data.fill(0x88));
    });
    let report = bloomery!("diff", float, out, "--json").exits(1).json();
    assert_eq!(report["findings"][0]["cause"]["id"], "zero-point-offset");
}

#[test]
fn weights_that_passed_through_bf16_may_be_stored_in_f32() {
    let (name, scratch) = ("llama-bias-linear", Scratch::new());
    let (narrow, wide) = (scratch.path("narrow"), scratch.path("wide"));
    bloomery!("convert", fixture(name), narrow, "--dtype=bf16", "--allow-lossy").exits(0);
    bloomery!("convert", narrow, wide, "--dtype=f32").exits(0);
    assert_eq!(findings(trace_of(name), &wide), NONE);
}

#[test]
fn weights_that_underflowed_in_f16_may_be_stored_in_bf16() {
    let name = format!("{FIRST_PROJECTION}.weight");
    let with = |first: f32| {
        let edit = |at, x| if at == 0 { first } else { x };
        Scratch::copy_of("llama").with_weights(|t| t.get_mut(&name).unwrap().edit(edit))
    };
    // f16's smallest step is 2⁻²⁴.
    assert_eq!(findings(with(1.25 * 2f32.powi(-24)), with(2f32.powi(-24))), NONE);
}

#[test]
fn an_offset_of_one_token_s_logits_is_no_fault() {
    let logits_by = |change: fn(f32) -> f32| {
        edited_trace(&trace_of("llama"), |tensors| {
            tensors.retain(|name, _| ["input_ids", "lm_head"].contains(&name.as_str()));
            for tensor in tensors.values_mut() {
                tensor.data.truncate(tensor.data.len() / tensor.shape[0]);
                tensor.shape[0] = 1;
            }
            tensors.get_mut("lm_head").unwrap().edit(|_, x| change(x));
        })
    };
    assert_eq!(findings(fixture("llama"), &logits_by(|x| x + 0.25).1), NONE);
    assert_eq!(findings(fixture("llama"), &logits_by(|x| x * 1.25).1), ["lm_head"]);
}

#[test]
fn an_assumed_quantization_with_no_projection_recorded_agrees_only_in_part() {
    let (_scratch, layers) =
        edited_trace(&trace_of("awq-llama"), |all| all.retain(|name, _| is_layer_output(name)));
    let run = bloomery!("diff", fixture("llama"), layers, "--assume=weights=int4", "--json");
    assert_eq!(run.exits(0).json()["untested"][0]["id"], "projections");
}
