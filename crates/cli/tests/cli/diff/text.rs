//! The text report is worded for people, and the JSON report keeps every field.

use serde_json::json;

use super::{record, wrong_theta};
use crate::support::{Scratch, bloomery, fixture, trace_of};

/// The rest of the header line of `report` that starts with `label`.
#[track_caller]
fn line<'a>(report: &'a str, label: &str) -> &'a str {
    let rest = report.lines().find_map(|line| line.strip_prefix(&format!("  {label} ")));
    rest.unwrap_or_else(|| panic!("no `{label}` line in\n{report}")).trim_start()
}

#[test]
fn a_checkpoint_is_not_called_an_engine() {
    let broken = wrong_theta();
    let junit = broken.path("junit.xml");
    for reference in [trace_of("llama"), fixture("llama")] {
        let run = bloomery!("diff", reference, broken, "--junit", junit).exits(1);
        assert!(line(&run.stdout, "checkpoint").ends_with("(llama, bf16)"));
        for report in [run.stdout, std::fs::read_to_string(&junit).unwrap()] {
            assert!(report.contains("the checkpoint") && !report.contains("engine"), "{report}");
        }
    }
    let report = bloomery!("diff", trace_of("llama"), broken, "--json").json();
    assert!(report["engine"].as_str().unwrap().ends_with("(llama, bf16)"));
}

#[test]
fn a_trace_is_called_an_engine() {
    let broken = wrong_theta();
    let text = bloomery!("diff", fixture("llama"), record(&broken, &broken, "f32")).exits(1).stdout;
    assert!(line(&text, "engine").contains("f32 trace"));
    assert!(text.contains("the engine") && !text.contains("the checkpoint"), "{text}");
}

#[test]
fn gguf_types_go_by_their_names() {
    let scratch = Scratch::new();
    for kind in ["Q8_0", "Q5_0", "Q4_0"] {
        let file = scratch.path(&format!("{kind}.gguf"));
        bloomery!("convert", fixture("llama"), file, "--quantize", kind, "--no-verify").exits(0);
        let text = bloomery!("diff", file, file).exits(0).stdout;
        for side in ["reference", "checkpoint"] {
            let (_, types) = line(&text, side).rsplit_once('(').unwrap();
            assert!(types.contains(kind) && !types.contains("group"), "{text}");
        }
    }
}

#[test]
fn settings_at_their_defaults_are_left_out() {
    let (reference, model) = (trace_of("llama"), fixture("llama"));
    let text = bloomery!("diff", reference, model).exits(0).stdout;
    assert_eq!(line(&text, "run"), "on cpu in f32");
    let text = bloomery!("diff", reference, model, "--set=fuse.qkv=off").exits(0).stdout;
    assert_eq!(line(&text, "run"), "on cpu in f32, fuse.qkv=off");

    let report = bloomery!("diff", reference, model, "--json").json();
    let all = json!({
        "fuse.qkv": "on", "fuse.gate_up": "on", "fuse.epilogues": "0", "quantize.activations": "off"
    });
    assert_eq!(report["execution"]["decisions"], all);
}

#[test]
fn the_default_settings_of_a_trace_are_left_out() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let trace = scratch.path("trace");
    bloomery!("run", model, "--ids=1,2,3", "-n0", "--trace", trace, "--set=fuse.gate_up=off")
        .exits(0);
    let text = bloomery!("diff", trace, model).exits(0).stdout;
    assert!(line(&text, "reference").ends_with("on cpu in f32, fuse.gate_up=off)"), "{text}");
}
