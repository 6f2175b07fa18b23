//! Generation, traces, and the fusion switches.

use serde_json::{Value, json};

use crate::support::{
    Scratch, bloomery, command, fixture, read_json, read_metadata, read_tensors, run,
};

fn expected() -> Value {
    read_json(&fixture("llama.expect/text.json"))
}

#[test]
fn greedy_text_is_that_of_transformers_on_both_backends() {
    let text = expected();
    for device in ["cpu", "reference"] {
        let generate = |flag| {
            bloomery!(
                "run",
                fixture("llama"),
                "--prompt",
                text["prompt"].as_str().unwrap(),
                "-n12",
                "--device",
                device,
                flag
            )
        };
        let found = generate("--json").exits(0).json();
        assert_eq!(
            [&found["prompt_ids"], &found["ids"], &found["text"]],
            [&text["ids"], &text["greedy"], &text["greedy_text"]]
        );
        assert_eq!(
            generate("--threads=1").exits(0).stdout,
            format!("{}\n", text["greedy_text"].as_str().unwrap())
        );
    }
}

#[test]
fn chat_applies_the_model_s_template() {
    let text = expected();
    let found = bloomery!(
        "run",
        fixture("llama"),
        "--chat",
        "--prompt",
        text["prompt"].as_str().unwrap(),
        "-n0",
        "--json"
    );
    assert_eq!(found.exits(0).json()["prompt_ids"], text["chat_ids"]);
}

#[test]
fn any_end_of_sequence_id_stops_it() {
    let text = expected();
    let greedy = text["greedy"].as_array().unwrap();
    let model = Scratch::copy_of("llama").with_json("generation_config.json", |config| {
        config["eos_token_id"] = json!([277, greedy[2]])
    });
    let found = bloomery!("run", model, "--prompt", text["prompt"].as_str().unwrap(), "--json")
        .exits(0)
        .json();
    assert_eq!((&found["ids"], &found["stop"]), (&json!(greedy[..3]), &json!("eos")));
}

#[test]
fn layers_that_share_a_cache_need_only_the_prompt_s_last_token() {
    let trace = read_tensors(&fixture("gemma4-wrapper.expect/trace.safetensors"));
    let (ids, logits) = (trace["input_ids"].ids(), trace["lm_head"].floats());
    for (last, row) in logits.chunks(logits.len() / ids.len()).enumerate() {
        let best = (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        let prompt = crate::support::ids_argument(ids[..=last].iter().copied());
        let found =
            bloomery!("run", fixture("gemma4-wrapper"), prompt, "-n1", "--json").exits(0).json();
        assert_eq!(found["ids"], json!([best]), "token {last}");
    }
}

#[test]
fn a_trace_holds_the_prefill_and_each_token_that_was_fed_back() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace.safetensors");
    let found = bloomery!(
        "run",
        fixture("llama-dynamic"),
        "--ids=1,5,9,4,7,3,8,6,2,11,13",
        "-n4",
        "--trace",
        trace,
        "--json"
    )
    .exits(0)
    .json();
    let (tensors, generated) = (read_tensors(&trace), found["ids"].as_array().unwrap());
    assert_eq!(json!(tensors["input_ids"].ids()[11..]), json!(generated[..3]));
    assert_eq!(read_metadata(&trace)["prefill"], "11");
    assert!(
        tensors.keys().eq(read_tensors(&fixture("llama-dynamic.expect/trace.safetensors")).keys())
    );
    bloomery!("diff", fixture("llama-dynamic"), trace).exits(0);
}

#[test]
fn a_stage_that_a_fusion_does_not_materialise_is_absent() {
    let absent = |model: &str, settings: &[&str]| {
        let scratch = Scratch::new();
        let (model, trace) = (fixture(model), scratch.path("trace"));
        let mut record = command(&[
            "run".as_ref(),
            model.as_ref(),
            "--ids=1,2,3".as_ref(),
            "--trace".as_ref(),
            trace.as_ref(),
        ]);
        run(record.arg("-n2").args(settings.iter().map(|setting| format!("--set=fuse.{setting}"))))
            .exits(0);
        assert_eq!(bloomery!("diff", model, trace, "--json").exits(0).json()["coverage"], 1.0);
        let tensors = read_tensors(&trace);
        let stages = [
            "self_attn.q_proj",
            "self_attn.o_proj",
            "mlp.gate_proj",
            "mlp.up_proj",
            "mlp.down_proj",
        ];
        stages
            .into_iter()
            .filter(|stage| !tensors.contains_key(&format!("model.layers.1.{stage}")))
            .collect::<Vec<_>>()
    };
    let all = ["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
    assert!(absent("llama", &[]).is_empty());
    assert_eq!(absent("llama", &["epilogues=1"]), all);
    assert_eq!(
        absent("llama", &["epilogues=1", "gate_up=off"]),
        ["self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
    );
    // Here the bias takes the first epilogue.
    assert!(absent("llama-bias-linear", &["epilogues=1"]).is_empty());
    assert_eq!(absent("llama-bias-linear", &["epilogues=2"]), all);
}

#[test]
fn decisions_are_listed_reported_and_checked() {
    let help = bloomery!("run", "--help").exits(0).stdout;
    let report =
        bloomery!("diff", fixture("llama"), fixture("llama"), "--set=fuse.qkv=off", "--json")
            .exits(0)
            .json();
    let decisions = report["execution"]["decisions"].as_object().unwrap();
    assert_eq!(decisions["fuse.qkv"], "off");
    assert!(decisions.keys().all(|key| help.contains(key)));
    bloomery!("run", fixture("llama"), "--ids=1", "--set=fuse.all=off")
        .refuses(&["fuse.all", "fuse.qkv"]);
}

#[test]
fn a_trace_replaces_only_a_trace() {
    let model = Scratch::copy_of("llama");
    let record = |to| bloomery!("run", model, "--ids=1,2", "-n0", "--trace", to);
    record(model.file("model.safetensors")).refuses(&["is not a trace"]);
    record(model.path("trace")).exits(0);
    record(model.path("trace")).exits(0);
}

#[test]
fn nan_logits_are_an_error_and_their_trace_is_kept() {
    let model = Scratch::copy_of("llama")
        .with_weights(|t| t.get_mut("model.norm.weight").unwrap().edit(|_, _| f32::NAN));
    bloomery!("run", model, "--ids=1,2", "--trace", model.path("trace")).refuses(&["NaN"]);
    assert_eq!(
        bloomery!("diff", fixture("llama"), model.path("trace"), "--json").findings(),
        ["model.norm"]
    );
}

#[test]
fn a_long_recording_waits_on_disk_and_starts_as_a_short_one_does() {
    let scratch = Scratch::new();
    let record = |tokens: usize, temporary: &str| {
        let ids = crate::support::ids_argument((0..tokens).map(|n| n % 280));
        let mut command = crate::support::command(&["run".as_ref(), fixture("llama").as_ref()]);
        command.args([&ids, "-n0", "--trace"]).arg(scratch.path(&tokens.to_string()));
        crate::support::run(command.env("TMPDIR", scratch.path(temporary)))
    };
    record(12, "absent").exits(0);
    record(7000, "absent").refuses(&["absent"]);
    record(7000, "").exits(0);
    assert_eq!(scratch.entries(), ["12", "7000"]);
    let [short, long] =
        ["12", "7000"].map(|name| crate::support::read_tensors(&scratch.path(name)));
    assert!(short.keys().eq(long.keys()));
    assert!(short.iter().all(|(name, tensor)| long[name].data.starts_with(&tensor.data)));
}
