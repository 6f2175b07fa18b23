//! `bloomery bisect`.
#![cfg(unix)]

pub mod engine;
mod trouble;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use self::engine::{Bench, WRONG_STAGE};
use crate::support::{Scratch, bloomery, command, fixture, folder_from, run, trace_of};

/// A decision for each of `names`, as a variable that goes from 0 to 1.
fn switches(names: &str) -> String {
    names.chars().map(|name| format!("[[decision]]\nenv = '{name}'\nvalues = [0, 1]\n")).collect()
}

/// An engine that is right if the sh arithmetic `condition` holds.
fn right_if(condition: &str) -> String {
    format!("if [ $(({condition})) = 1 ]; then cp right \"$1\"; else cp wrong \"$1\"; fi\n")
}

/// The changes of a report, as `NAME=VALUE`.
fn fix(report: &Value) -> Vec<String> {
    let setting =
        |change: &Value| format!("{}={}", change["decision"], change["to"]).replace('"', "");
    report["changes"].as_array().unwrap().iter().map(setting).collect()
}

#[test]
fn both_miscompiles_of_the_opening_case_get_their_narrowest_fix() {
    let bench = Bench::opening_case();
    let report = bench.bisect().exits(0).json();
    assert_eq!(fix(&report), ["fuse-qkv=off", "MAX_EPILOGUES=1"]);
    for (change, stage, hides) in
        [(0, "model.layers.0.self_attn.v_cache", true), (1, "model.layers.0", false)]
    {
        let finding = &report["changes"][change]["findings"][0];
        let cause = &finding["cause"];
        assert_eq!(
            (&finding["stage"], &cause["id"], &cause["confirmed"]),
            (&json!(stage), &json!("fusion"), &json!(true))
        );
        assert_eq!(cause["detail"].as_str().unwrap().contains("fault disappears"), hides);
    }
    let proofs = &report["proofs"];
    assert_eq!([&proofs["tensors"]["status"], &proofs["tokens"]["status"]], ["passed"; 2]);
    assert_eq!(proofs["latency"]["spread"], json!([1.15, 1.15]));
    assert_eq!(report["combinations"], 720);
    assert!(report["runs"].as_u64().unwrap() <= 720 / 25, "{}", report["runs"]);
    assert!(!bench.folder.path("a.case.journal.json").exists());
}

#[test]
fn taps_are_never_the_fix() {
    let bench = Bench::opening_case().with("[4, 3, 2, 1, 0]", "[1, 0]");
    let text = bloomery!("bisect", bench.case).exits(0).stdout;
    assert!(text.starts_with("FIXED by fuse-qkv=off\n"), "{text}");

    let report = bench.with("--fuse-qkv=", "--other=").bisect().exits(1).json();
    assert_eq!((&report["verdict"], fix(&report).len()), (&json!("no-fix"), 0));
    let cause = &report["remaining"][0]["cause"];
    assert_eq!((&cause["id"], &cause["confirmed"]), (&json!("fusion"), &json!(false)));
}

#[test]
fn a_fix_must_agree_with_every_set_of_taps() {
    let taps = "[[decision]]\nenv = 'T'\nkind = 'taps'\nvalues = [0, 1]\n";
    let bench = Bench::scripted(&right_if("A && (B || !T)"), &(taps.to_owned() + &switches("ABC")));
    assert_eq!(fix(&bench.bisect().exits(0).json()), ["A=1", "B=1"]);
}

#[test]
fn taps_that_show_less_do_not_make_a_fusion() {
    let script = format!("if [ $T = 1 ]; then cp thin \"$1\"; else {}fi", right_if("A"));
    let taps = "[[decision]]\nenv = 'T'\nkind = 'taps'\nvalues = [0, 1]\n";
    let report =
        Bench::scripted(&script, &(taps.to_owned() + &switches("A"))).bisect().exits(0).json();
    let finding = &report["changes"][0]["findings"][0];
    assert_eq!(finding["stage"], WRONG_STAGE);
    assert_ne!(finding["cause"]["id"], "fusion");
}

#[test]
fn a_fault_may_need_two_decisions_and_a_broad_switch_is_only_mentioned() {
    let report =
        Bench::scripted(&right_if("B && E || H"), &switches("ABCDEFGH")).bisect().exits(0).json();
    assert_eq!(fix(&report), ["B=1", "E=1"]);
    assert_eq!(report["alternatives"], json!([{"H": "1"}]));
    assert!(report["runs"].as_u64().unwrap() < 256 / 8);
}

#[test]
fn values_in_the_wrong_order_are_pointed_out() {
    let script = format!("if [ $C = 1 ]; then cp other \"$1\"; else {}fi", right_if("A"));
    let bench = Bench::scripted(&script, &switches("ABC"));
    crate::support::edit_tensors(&trace_of("llama"), &bench.folder.path("other"), |trace| {
        trace.get_mut("lm_head").unwrap().edit(|_, x| -x)
    });
    let report = bench.bisect().exits(0).json();
    assert_eq!(fix(&report), ["A=1"]);
    assert!(report["notes"][0].as_str().unwrap().contains("not in order"));
}

#[test]
fn flags_and_prompts_reach_the_engine_as_they_are() {
    let prompt = "it's $(touch x) {dump} \"and\" ; more";
    let decisions = "[[decision]]\nflag = '--a'\nvalues = [0.5, false]\n\
        [[decision]]\nflag = '--b='\nvalues = ['x y', 2]\n\
        [[decision]]\nflag = '-c'\nvalues = [true, false]\n\
        [[decision]]\nname = 'd'\nvalues = [['-d', 1], []]\n";
    let bench = Bench::scripted("printf '%s|' \"$@\" >seen; exit 3", decisions)
        .with("'{dump}'", "'{prompt}', '{{dump}}', '${HOME}'")
        .with_keys(&format!("prompt = '''{prompt}'''"));
    bench.bisect().refuses(&["the original settings", "crashed", "exit status: 3"]);
    assert_eq!(bench.read("seen"), format!("{prompt}|{{dump}}|${{HOME}}|--a|0.5|--b=x y|-c|-d|1|"));
}

#[test]
fn a_proof_that_cannot_be_made_says_so_and_a_failed_one_exits_1() {
    let bench = Bench::scripted(&right_if("A"), &switches("A"));
    let proofs = &bench.bisect().exits(0).json()["proofs"];
    assert_eq!(
        [&proofs["tokens"]["status"], &proofs["latency"]["status"]],
        ["not-made", "measured"]
    );

    let generate = "generate = { command = ['echo', '1,2,3'], prints = 'ids' }\n[[decision]]";
    let bench = bench
        .with("[[decision]]", generate)
        .with_keys("prompt = 'The café in 東京 serves tea, 5€'");
    let text = bloomery!("bisect", bench.case).exits(1).stdout;
    assert!(
        text.starts_with("NOT PROVED") && text.contains("at token 1 the engine gives 1"),
        "{text}"
    );
}

#[test]
fn latency_runs_in_turns_and_is_held_to_its_limit() {
    let timed = "bench = { command = ['sh', '-c', 'printf $A >>order; echo $((10 + 5 * A))'], pattern = '(.+)' }\n";
    let bench = Bench::scripted(&right_if("A"), &(timed.to_owned() + &switches("A")))
        .with_keys("latency = { max_ratio = 1.4, repeats = 3 }");
    let latency = &bench.bisect().exits(1).json()["proofs"]["latency"];
    assert_eq!(
        (&latency["status"], &latency["ratio"], &latency["pairs"]),
        (&json!("failed"), &json!(1.5), &json!(3))
    );
    assert_eq!(bench.read("order"), "01100110");
}

#[test]
fn a_healthy_model_has_nothing_to_fix_and_a_broken_export_no_fix() {
    let scratch =
        Scratch::copy_of("llama").with_config(|config| config["rms_norm_eps"] = json!(0.1));
    let journal = scratch.path("journal");
    let bisect = |model: &Path| {
        bloomery!("bisect", trace_of("llama"), model, "--json", "--journal", journal)
    };
    let healthy = bisect(&fixture("llama")).exits(0).json();
    assert_eq!([&healthy["verdict"], &healthy["proofs"]["tokens"]["status"]], ["agree", "passed"]);
    let broken = bisect(Path::new(&scratch)).exits(1).json();
    assert_eq!(broken["verdict"], "no-fix");
    assert_eq!(broken["arms"][1]["changes"], json!({"fuse.qkv": "off", "fuse.gate_up": "off"}));
}

#[test]
fn bloomery_searches_its_own_decisions() {
    // This gain takes one norm's output past f16's range, and harms nothing else.
    let model = Scratch::copy_of("llama").with_weights(|weights| {
        weights.get_mut("model.layers.1.input_layernorm.weight").unwrap().edit(|_, x| x * 65536.0);
        for name in
            ["q", "k", "v"].map(|name| format!("model.layers.1.self_attn.{name}_proj.weight"))
        {
            weights.get_mut(&name).unwrap().edit(|_, x| x / 65536.0);
        }
    });
    let (reference, journal) = (trace_of("llama"), model.path("journal"));
    let start = ["--dtype=f16", "--set=fuse.epilogues=2"];
    let report =
        bloomery!("bisect", reference, model, start[0], start[1], "--journal", journal, "--json")
            .exits(0)
            .json();
    assert!(matches!(&fix(&report)[..], [change] if change.starts_with("dtype=")), "{report}");
    let proofs = &report["proofs"];
    assert_eq!([&proofs["tokens"]["status"], &proofs["latency"]["status"]], ["passed", "not-made"]);
    assert!(proofs["latency"]["detail"].as_str().unwrap().contains("settings cannot be timed"));
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn stock_llama_cpp_has_one_harmful_flag_among_harmless_ones() {
    let (programs, models) = (folder_from("LLAMA_CPP"), folder_from("BLOOMERY_SMOLLM2"));
    let bench = Bench::of(&fs::read_to_string(fixture("engine/llama-cpp.toml")).unwrap());
    bloomery!(
        "convert",
        models.join("source"),
        bench.folder.path("smollm2.gguf"),
        "--dtype=f16",
        "--no-verify"
    )
    .exits(0);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path =
        std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&path))).unwrap();
    let report = run(
        command(&["bisect".as_ref(), bench.case.as_ref(), "--json".as_ref()]).env("PATH", path)
    )
    .exits(0)
    .json();
    assert_eq!(fix(&report), ["rope-freq-base=absent"]);
    assert_eq!(report["changes"][0]["findings"][0]["stage"], "model.layers.0.self_attn.k_cache");
    let proofs = ["tensors", "tokens", "latency"].map(|proof| &report["proofs"][proof]["status"]);
    assert_eq!(proofs, ["passed", "passed", "measured"]);
    assert!(report["arms"].as_array().unwrap().len() <= 96 / 10);
}
