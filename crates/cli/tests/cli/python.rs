//! What becomes of a Python that is missing, crashes or hangs. `python/tests` has the real one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::support::{Run, bloomery, command, fixture, run, trace_of};

/// A diff whose Python is a shell script. That starts a process of its own, and then runs `then`.
fn with_python(folder: &Path, then: &str) -> Command {
    let python = folder.join("python");
    let script = format!("sleep 600 <&- & echo $! $$ > '{}/pids'; {then}", folder.display());
    fs::write(folder.join("script"), script).unwrap();
    // A file that this process has just written may still be open in another test's child.
    let wrapper = format!("#!/bin/sh\nexec sh '{}/script'\n", folder.display());
    let written = Command::new("sh")
        .args(["-c", "printf %s \"$1\" > \"$0\""])
        .arg(&python)
        .arg(wrapper)
        .status();
    assert!(written.unwrap().success());
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    let (model, trace) = (fixture("llama"), trace_of("llama"));
    let mut diff = command(&["diff".as_ref(), model.as_ref(), trace.as_ref()]);
    diff.args(["--replay=torch", "--python"]).arg(python);
    diff
}

fn is_running(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&state| state != b'Z')
}

#[track_caller]
fn assert_all_ended(folder: &Path) {
    let pids = fs::read_to_string(folder.join("pids")).unwrap();
    let any_runs = || pids.split_whitespace().any(is_running);
    (0..100).take_while(|_| any_runs()).for_each(|_| std::thread::sleep(Duration::from_millis(50)));
    assert!(!any_runs(), "{pids}");
}

fn ends(then: &str, seconds: &str) -> Run {
    let folder = TempDir::new().unwrap();
    let ran = run(with_python(folder.path(), then).env("BLOOMERY_PYTHON_TIMEOUT", seconds));
    assert_all_ended(folder.path());
    ran
}

#[test]
fn a_missing_python_gets_the_command_that_installs_one() {
    bloomery!("diff", fixture("llama"), trace_of("llama"), "--replay=torch", "--python=/no/python")
        .refuses(&["`/no/python` does not start", "pip install torch transformers"]);
}

#[test]
fn a_built_in_family_starts_no_python() {
    bloomery!("diff", fixture("llama"), trace_of("llama"), "--python=/no/python").exits(0);
}

#[test]
fn a_crash_is_no_verdict_and_leaves_no_process() {
    ends("echo out of luck >&2; kill -SEGV $$", "60").refuses(&["SIGSEGV", "out of luck"]);
    ends("exit 1", "60").refuses(&["ended unexpectedly"]);
}

#[test]
fn a_hang_is_no_verdict_and_leaves_no_process() {
    ends("wait", "1").refuses(&["stopped answering", "BLOOMERY_PYTHON_TIMEOUT"]);
}

#[test]
fn an_interrupted_diff_leaves_no_process() {
    let folder = TempDir::new().unwrap();
    let mut diff = with_python(folder.path(), "sleep 0.5; kill -TERM $PPID; wait");
    assert_eq!(run(&mut diff).status, None);
    assert_all_ended(folder.path());
}
