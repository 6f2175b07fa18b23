//! `bloomery check`, and the JUnit report of `diff`.
#![cfg(unix)]

mod record;
mod tokens;

use std::fs;

use crate::bisect::engine::{Bench, WRONG_STAGE};
use crate::support::{Scratch, bloomery, command, fixture, run, trace_of};

const LLAMA: &str =
    "format = 1\nreference = '@/llama.expect/trace.safetensors'\nmodel = '@/llama'\n";
const CLAMPED: &str = "format = 1\nreference = '@/awq-llama'\nmodel = '@/awq-llama-clamped'\n";

#[test]
fn the_fixtures_pass_from_the_root_and_on_every_backend() {
    let root = fixture("..");
    let text = run(command(&["check".as_ref(), "fixtures".as_ref()]).current_dir(root)).exits(0);
    assert_eq!(text.stdout.lines().filter(|line| line.starts_with("ok     cases/")).count(), 6);
    assert!(!text.stdout.contains("not checked") && text.stderr.is_empty(), "{}", text.stderr);
    for option in ["--device=reference", "--dtype=bf16", "--dtype=f16"] {
        bloomery!("check", fixture("cases/llama.case.toml"), option).exits(0);
    }
}

#[test]
fn a_regression_exits_1_and_a_case_that_cannot_run_exits_2() {
    let bench = Bench::of(LLAMA);
    bench.write("b.case.toml", CLAMPED);
    let lines = |text: String| text.lines().map(|line| line[..8].to_owned()).collect::<Vec<_>>();
    assert_eq!(lines(bench.check().exits(1).stdout), ["ok     a", "FAIL   b", "2 cases:"]);

    bench.write("0.case.toml", &LLAMA.replace("format = 1", "format = 9"));
    assert_eq!(
        lines(bench.check().exits(2).stdout),
        ["ERROR  0", "ok     a", "FAIL   b", "3 cases:"]
    );
    let report = bloomery!("check", bench.folder.path(""), "--json").exits(2).json();
    assert_eq!(
        [&report["status"], &report["cases"][2]["proofs"]["tensors"]["status"]],
        ["error", "failed"]
    );
}

#[test]
fn no_case_is_no_pass_and_a_misnamed_one_is_pointed_out() {
    let bench = Bench::of(LLAMA);
    fs::rename(&bench.case, bench.folder.path("a.toml")).unwrap();
    bench.check().refuses(&["holds no case", "a.toml is not run"]);
    bloomery!("check", bench.folder.path("missing")).refuses(&["missing"]);
}

#[test]
fn a_linked_folder_is_searched_once() {
    let (bench, root) = (Bench::of(LLAMA), Scratch::new());
    std::os::unix::fs::symlink(bench.folder.path(""), root.path("linked")).unwrap();
    std::os::unix::fs::symlink(root.path(""), root.path("loop")).unwrap();
    assert!(bloomery!("check", root.path("")).exits(0).stdout.contains("1 case: 1 passed"));
}

#[test]
fn a_case_from_windows_is_the_same_case() {
    let text = format!("\u{feff}{LLAMA}prompt = '''\nThe café in 東京 serves tea, 5€'''\n");
    Bench::of(&text.replace('\n', "\r\n")).check().exits(0);

    let bench = Bench::scripted("printf %s \"$1\" >seen", "").with("{dump}", "{prompt}");
    let bench = bench.with_keys("prompt = '''a\nb'''");
    bench.write("a.case.toml", &bench.read("a.case.toml").replace('\n', "\r\n"));
    bench.check().exits(2);
    assert_eq!(bench.read("seen"), "a\nb");
}

#[test]
fn paths_start_at_the_case_and_not_at_the_current_folder() {
    let bench = Bench::of("format = 1\nreference = 'llama'\nmodel = 'llama'");
    let check = || run(command(&["check".as_ref(), bench.case.as_ref()]).current_dir(fixture("")));
    assert!(check().exits(2).stdout.contains("llama does not exist"));
    std::os::unix::fs::symlink(fixture("llama"), bench.folder.path("llama")).unwrap();
    check().exits(0);
}

#[test]
fn a_conversion_that_fails_its_proof_is_a_regression_and_a_refused_one_is_trouble() {
    let with = |step: &str| Bench::of(&format!("{LLAMA}convert = [{step}]")).check();
    let failed = with("['--reference', '@/awq-llama-clamped.expect/trace.safetensors']").exits(1);
    assert!(failed.stdout.contains("conversion 1 fails verification"));
    assert!(with("[], ['--to', 'onnx']").exits(2).stderr.contains("onnx"));
}

#[test]
fn a_dump_must_show_as_much_as_the_case_says() {
    let thin = Bench::scripted("cp thin \"$1\"", "");
    assert!(thin.check().exits(0).stdout.contains("tokens not checked"));
    assert!(
        thin.with_keys("at_least.stages = 2").check().exits(2).stdout.contains("1 stage, not 2")
    );

    let early = Bench::scripted("cp early \"$1\"", "");
    crate::support::edit_tensors(&trace_of("llama"), &early.folder.path("early"), |trace| {
        trace.retain(|name, _| ["input_ids", "model.layers.0"].contains(&name.as_str()))
    });
    assert!(early.check().exits(2).stdout.contains("of the model, not 100%"));
    early.with_keys("at_least.coverage = 0.4").check().exits(0);
}

#[test]
fn a_dump_of_another_input_does_not_pass() {
    let run = Bench::scripted("cp right \"$1\"", "").with_keys("ids = [1, 2, 3]").check();
    assert!(matches!(run.status, Some(1 | 2)) && !run.stdout.contains("ok  "), "{}", run.stdout);
}

#[test]
fn latency_is_held_to_a_ratio_of_the_baseline() {
    let timed = "env.MS = '12'\nbench = { command = ['sh', '-c', 'echo $MS'], pattern = '(.+)' }\n";
    let with = |latency: &str| {
        Bench::scripted("cp right \"$1\"", &format!("{timed}[latency]\n{latency}")).check()
    };
    with("max_ratio = 1.25\nbaseline.env.MS = '10'").exits(0);
    assert!(
        with("max_ratio = 1.25\nbaseline.command = ['echo', '8']")
            .exits(1)
            .stdout
            .contains("1.50 of the baseline")
    );
    assert!(
        with("max_ratio = 2\nbaseline.command = ['false']")
            .exits(2)
            .stdout
            .contains("baseline cannot be timed")
    );
    assert!(with("max_ratio = 2").exits(2).stdout.contains("checks nothing"));

    let own = format!(
        "{LLAMA}latency = {{ max_ratio = 1e9, repeats = 3, baseline.set = ['fuse.qkv=off'] }}"
    );
    assert!(Bench::of(&own).check().exits(0).stdout.contains("3 interleaved pairs"));
}

#[test]
fn names_stay_text_in_every_report() {
    let bench = Bench::scripted("echo '</failure> ``` <img>' >&2; exit 1", "");
    fs::rename(&bench.case, bench.folder.path("<b>&`x`|[y](z)\n# \u{1b}\u{ffff}.case.toml"))
        .unwrap();
    let (junit, markdown) = (bench.folder.path("junit.xml"), bench.folder.path("summary.md"));
    let run = bloomery!("check", bench.folder.path(""), "--junit", junit, "--markdown", markdown)
        .exits(2);
    assert_eq!(run.stdout.lines().count(), 2);

    let xml = bench.read("junit.xml");
    assert!(
        xml.contains("errors=\"1\"")
            && xml.contains("&lt;b&gt;&amp;")
            && xml.contains("&lt;/failure&gt;"),
        "{xml}"
    );
    assert!(!xml.contains(['\u{1b}', '\u{ffff}']));
    let page = bench.read("summary.md");
    assert!(
        page.contains("- **ERROR** `` <b>&`x`|[y](z)\\n# \\u{1b}\u{ffff} ``: `tensors: crashed"),
        "{page}"
    );
    assert!(page.ends_with("  ````\n  </failure> ``` <img>\n  ````\n"), "{page}");
}

#[test]
fn the_junit_report_of_diff_fails_where_diff_does() {
    let (bench, scratch) = (Bench::scripted("", ""), Scratch::new());
    let junit = |dump, status| {
        let file = scratch.path("junit.xml");
        bloomery!("diff", fixture("llama"), bench.folder.path(dump), "--junit", file).exits(status);
        fs::read_to_string(file).unwrap()
    };
    let (right, wrong) = (junit("right", 0), junit("wrong", 1));
    let failure = format!("<failure message=\"{WRONG_STAGE}: ");
    assert!(
        right.contains("failures=\"0\"") && right.contains("<testcase name=\"lm_head\""),
        "{right}"
    );
    assert!(wrong.contains(&failure) && wrong.contains("<failure message=\"DIVERGE"), "{wrong}");
}
