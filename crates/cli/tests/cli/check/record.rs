//! `bloomery check --record`.

use std::fs;

use super::tokens::with_token_0_like;
use crate::support::{Scratch, bloomery, command, fixture, ids_argument, read_json, run, trace_of};

#[test]
fn a_recorded_case_moves_with_its_folder_passes_on_other_backends_and_catches_a_change() {
    let (model, moved) = (Scratch::copy_of("llama"), Scratch::new());
    let convert = "--convert=--quantize W4A16_ASYM --group-size 32";
    bloomery!("check", model.path("cases"), "--record=int4", "--model", model, convert).exits(0);
    for name in ["cases", "model"] {
        fs::rename(model.path(name), moved.path(name)).unwrap();
    }
    for option in ["--device=cpu", "--device=reference", "--dtype=bf16", "--set=fuse.epilogues=2"] {
        bloomery!("check", moved.path("cases"), option).exits(0);
    }
    let moved = moved.with_config(|config| config["rope_parameters"]["rope_theta"] = 100.into());
    assert!(bloomery!("check", moved.path("cases")).exits(1).stdout.contains("q_rope"));
}

#[test]
fn a_file_that_a_conversion_names_is_found_from_the_case() {
    let model = Scratch::copy_of("llama");
    fs::copy(trace_of("llama"), model.path("trace")).unwrap();
    let words = ["check", "cases", "--record=a", "--model=model", "--convert=--reference trace"];
    run(command(&words.map(AsRef::as_ref)).current_dir(model.path(""))).exits(0);
    bloomery!("check", model.path("cases")).exits(0);
}

#[test]
fn tokens_are_recorded_only_up_to_a_near_tie() {
    let text = read_json(&fixture("llama.expect/text.json"));
    let (greedy, ids) = (&text["greedy"], ids_argument(text["ids"].as_array().unwrap()));
    let model = with_token_0_like(greedy[2].as_u64().unwrap(), 1.0);
    bloomery!("check", model.path(""), "--record=tie", "--model", model, ids).exits(0);
    let case = fs::read_to_string(model.path("tie.case.toml")).unwrap();
    assert!(case.contains(&format!("tokens = [{}, {}]\n", greedy[0], greedy[1])), "{case}");
}

#[test]
fn nothing_is_overwritten_without_force_nor_written_for_a_case_that_fails() {
    let (scratch, llama) = (Scratch::new(), fixture("llama"));
    for taken in ["a.case.toml", "a.trace.safetensors"] {
        fs::write(scratch.path(taken), "mine").unwrap();
        bloomery!("check", scratch.path(""), "--record=a", "--model", llama)
            .refuses(&[taken, "--force"]);
        assert_eq!(
            (scratch.entries(), fs::read(scratch.path(taken)).unwrap()),
            (vec![taken.into()], b"mine".into())
        );
        fs::remove_file(scratch.path(taken)).unwrap();
    }
    let record = |reference| {
        bloomery!(
            "check",
            scratch.path(""),
            "--record=a",
            "--force",
            "--model",
            llama,
            "--reference",
            trace_of(reference)
        )
    };
    fs::write(scratch.path("a.case.toml"), "mine").unwrap();
    record("awq-llama-clamped").exits(1);
    assert_eq!(fs::read(scratch.path("a.case.toml")).unwrap(), b"mine");
    record("llama").exits(0);
    bloomery!("check", scratch.path("")).exits(0);
    bloomery!("check", scratch.path(""), "--record=../a", "--model", llama)
        .refuses(&["cannot name"]);
}

#[test]
fn a_recorded_command_runs_where_it_did_and_must_go_on_dumping_as_much() {
    let model = Scratch::copy_of("llama");
    let engine = |options: &str| {
        let script = format!(
            "\"$1\" run model --ids=$2 -n0 --trace \"$3\" {options}\n\"$1\" run model --ids=$2 --json -n16 | tr -d ' \\n' | sed 's/.*\"ids\"://; s/].*//'"
        );
        fs::write(model.path("engine.sh"), script).unwrap();
    };
    engine("");
    let words = "check cases/cpu --record=mine --model=model --prints=ids -- sh engine.sh {bloomery} {ids} {dump}";
    run(command(&words.split(' ').map(AsRef::as_ref).collect::<Vec<_>>())
        .current_dir(model.path("")))
    .exits(0);
    assert!(bloomery!("check", model.path("cases")).exits(0).stdout.contains("16 tokens"));
    engine("--set=fuse.epilogues=2");
    assert!(bloomery!("check", model.path("cases")).exits(2).stdout.contains("thin dump"));
}
