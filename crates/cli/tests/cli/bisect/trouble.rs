//! Engines that misbehave, searches that are interrupted, and files that are wrong.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::engine::Bench;
use super::{fix, right_if, switches};
use crate::support::{command, fixture, trace_of};

/// The outcome of the combination with exactly these changes.
fn outcome(report: &Value, changes: Value) -> &str {
    let mut arms = report["arms"].as_array().unwrap().iter();
    arms.find(|arm| arm["changes"] == changes).unwrap()["outcome"].as_str().unwrap()
}

/// Whether the process whose id the engine wrote to `child` still runs.
fn child_runs(bench: &Bench) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", bench.read("child").trim()]).output();
    !matches!(state.unwrap().stdout.trim_ascii(), [] | [b'Z', ..])
}

#[test]
fn a_run_without_a_whole_fresh_dump_never_agrees() {
    for (behaviour, expected) in [
        ("cp right \"$1\"; exit 1", "crashed"),
        ("cp right \"$1\"; kill -KILL $$", "crashed"),
        ("true", "no-dump"),
        ("mkdir \"$1\"", "no-dump"),
        ("cp -p right \"$1\"", "stale-dump"),
        ("ln -s \"$PWD/right\" \"$1\"", "stale-dump"),
        ("cp thin \"$1\"", "thin-dump"),
        ("dd if=right of=\"$1\" count=9", "unreadable"),
    ] {
        let script = format!("if [ $A$B = 10 ]; then {behaviour}; else {}fi", right_if("B"));
        let report = Bench::scripted(&script, &switches("AB")).bisect().exits(0).json();
        assert_eq!(outcome(&report, json!({"A": "1"})), expected, "{behaviour}");
        assert_eq!(fix(&report), ["B=1"]);
    }
}

#[test]
fn a_dump_at_a_fixed_path_is_cleared_between_runs_and_an_older_file_is_kept() {
    let script = "case $A$B in 00 | 01) cp wrong \"$1\" ;; 11) cp right \"$1\" ;; esac";
    let bench = Bench::scripted(script, &format!("dump = 'fixed'\n{}", switches("AB")));
    let report = bench.bisect().exits(0).json();
    assert_eq!(outcome(&report, json!({"A": "1"})), "no-dump");
    assert!(report["notes"][0].as_str().unwrap().contains("more than is needed"));

    bench.write("fixed", "mine");
    bench.bisect().refuses(&["fixed", "exists before"]);
    assert_eq!(bench.read("fixed"), "mine");
}

#[test]
fn a_crash_with_the_safest_settings_does_not_end_the_search() {
    let script = format!("[ $B = 0 ] || exit 1\n{}", right_if("A && C"));
    assert_eq!(
        fix(&Bench::scripted(&script, &switches("ABC")).bisect().exits(0).json()),
        ["A=1", "C=1"]
    );
}

#[test]
fn a_hung_run_is_ended_with_all_that_it_started() {
    let script =
        format!("if [ $A$B = 10 ]; then sleep 600 & echo $! >child; wait; fi\n{}", right_if("B"));
    let bench = Bench::scripted(&script, &switches("AB")).with_keys("timeout = 2");
    let report = bench.bisect().exits(0).json();
    assert_eq!(outcome(&report, json!({"A": "1"})), "hung");
    assert!(!child_runs(&bench));
}

#[test]
fn what_a_run_leaves_running_is_ended_even_if_it_ignores_term() {
    let script = "trap '' TERM; sleep 600 & echo $! >child; cp right \"$1\"";
    let bench = Bench::scripted(script, "");
    bench.check().exits(0);
    assert!(!child_runs(&bench));
}

#[test]
fn a_flaky_combination_is_not_the_fix() {
    // With A alone, the first two runs are lucky.
    let script = format!(
        "[ $A$B != 10 ] || echo >>runs; RUNS=$(wc -l <runs)\n{}",
        right_if("B || A && RUNS < 3")
    );
    let bench = Bench::scripted(&script, &switches("AB"));
    bench.write("runs", "");
    let report = bench.bisect().exits(0).json();
    assert_eq!(outcome(&report, json!({"A": "1"})), "flaky");
    assert_eq!(fix(&report), ["B=1"]);
    assert!(report["proofs"]["tensors"]["detail"].as_str().unwrap().contains("all 10 runs"));
}

#[test]
fn a_start_that_is_right_only_sometimes_is_searched() {
    let bench = Bench::scripted(
        &format!("echo >>runs; RUNS=$(wc -l <runs)\n{}", right_if("A || RUNS % 2")),
        &switches("A"),
    );
    let report = bench.bisect().exits(0).json();
    assert_eq!((outcome(&report, json!({})), fix(&report)), ("flaky", vec!["A=1".into()]));
}

/// A search that was stopped by Ctrl-C in its fourth run.
fn interrupted() -> Bench {
    let hang = "echo >>runs; if [ $(wc -l <runs) -eq 4 ]; then sleep 600 & echo $! >id; mv id child; wait; fi";
    let bench = Bench::scripted(&format!("{hang}\n{}", right_if("B")), &switches("ABC"));
    let bench = bench.with("reference =", "reference = 'reference'\nmodel =");
    fs::copy(trace_of("llama"), bench.folder.path("reference")).unwrap();
    let mut search =
        command(&["bisect".as_ref(), bench.case.as_ref()]).stderr(Stdio::null()).spawn().unwrap();
    while !bench.folder.path("child").exists() {
        assert_eq!(search.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(20));
    }
    Command::new("sh").args(["-c", &format!("kill -INT {}", search.id())]).status().unwrap();
    assert_eq!(search.wait().unwrap().code(), Some(2));
    assert!(!child_runs(&bench));
    bench
}

#[test]
fn an_interrupted_search_goes_on_where_it_was() {
    let bench = interrupted();
    let report = bench.bisect().exits(0).json();
    assert_eq!((fix(&report), &report["resumed_runs"]), (vec!["B=1".into()], &json!(3)));
    // Beside the search's own runs: the interrupted one, and eight pairs for the latency.
    assert_eq!(report["runs"], bench.read("runs").len() - 1 - 16);
}

#[test]
fn a_journal_is_not_reused_once_anything_has_changed() {
    let edits: [fn(Bench) -> Bench; 3] = [
        |bench| bench.with("[0, 1]", "[0, 2]"),
        |bench| {
            let other = fixture("llama.expect/trace-decode.safetensors");
            fs::copy(other, bench.folder.path("reference")).unwrap();
            bench
        },
        |bench| {
            bench.write("engine.sh", &right_if("C"));
            bench
        },
    ];
    for edit in edits {
        let run = edit(interrupted()).bisect().exits(0);
        assert!(run.stderr.contains("starting again"), "{}", run.stderr);
        assert_eq!(run.json()["resumed_runs"], 0);
    }
}

#[test]
fn a_file_that_is_no_journal_of_ours_is_refused_and_kept() {
    let bench = Bench::scripted(&right_if("A"), &switches("A"));
    for (text, words) in
        [("{\"bisect_journal\": 2}", "journal format 2"), ("notes", "not a journal")]
    {
        bench.write("a.case.journal.json", text);
        bench.bisect().refuses(&[words]);
        assert_eq!(bench.read("a.case.journal.json"), text);
    }
}

#[test]
fn a_wrong_case_is_refused_by_name_before_anything_runs() {
    for (old, new, words) in [
        ("format = 1", "format = 2\nnovelty = 1", "case format 2"),
        ("format = 1", "", "format = 1"),
        ("[engine]", "refrence = 'x'\n[engine]", "line 3: unknown field `refrence`"),
        ("env = 'A'", "env = 'A'\nsafe = 1", "unknown field `safe`"),
        ("['sh', 'engine.sh', '{dump}', '{flags}']", "'sh engine.sh'", "a command is a list"),
        ("['sh', 'engine.sh', '{dump}', '{flags}']", "[]", "is empty"),
        ("'sh', 'engine.sh'", "'sh engine.sh'", "cannot start `sh engine.sh`"),
        ("{dump}", "{dmp}", "`{dmp}` has no value"),
        ("{dump}", "{prompt}", "give the case a `prompt`"),
        (", '{flags}']", "]\n[[decision]]\nflag = '-x'\nvalues = [1, 2]", "do not reach `sh`"),
        ("[0, 1]", "[0]", "fewer than two"),
        ("[0, 1]", "[0, 0]", "a value twice"),
        ("[0, 1]", "[0, true]", "wrong type"),
        ("[0, 1]", "[0, 1]\n[[decision]]\nenv = 'A'\nvalues = [2, 3]", "named `A`"),
        ("[engine]", "timeout = -1\n[engine]", "`timeout`"),
        ("[engine]", "tokens = [1]\n[engine]", "generates none"),
        ("[engine]", "[engine]\nbench = { pattern = 'ms' }", "no group"),
        ("/llama'", "/lama'", "does not exist"),
    ] {
        let bench = Bench::scripted("touch ran", &switches("A")).with(old, new);
        bench.bisect().refuses(&[words, "hint:"]);
        assert!(
            !bench.folder.path("ran").exists()
                && !bench.folder.path("a.case.journal.json").exists()
        );
    }
}
