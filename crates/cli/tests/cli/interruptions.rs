//! Nothing is lost, whenever a conversion ends.

use std::collections::BTreeMap;
use std::fs;
use std::io::{PipeReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Scratch, bloomery, command, fixture, limited, run};

fn convert(out: &Path, options: &[&str]) -> Command {
    let mut command = command(&["convert".as_ref(), fixture("llama").as_ref(), out.as_ref()]);
    command.args(options);
    command
}

fn calibrated(out: &Path, method: &str) -> Command {
    let mut command = convert(out, &["--method", method, "--samples=2", "--window=32", "--force"]);
    command.arg("--calibration").arg(fixture("eval/text.txt"));
    command.args(if out.extension().is_some() {
        &["--quantize=Q4_0"][..]
    } else {
        &["--quantize=W4A16", "--group-size=32"]
    });
    command
}

/// Every file below `folder`, by its path from there. A folder has no bytes.
fn tree(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![folder.to_owned()]);
    while let Some(path) = pending.pop() {
        pending
            .extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        found
            .insert(path.strip_prefix(folder).unwrap().into(), fs::read(&path).unwrap_or_default());
    }
    found
}

/// A conversion that cannot get past its first layer: its progress goes to a pipe that is full.
struct Stuck(Child, #[expect(dead_code, reason = "it keeps the pipe open")] PipeReader);

impl Stuck {
    fn start(scratch: &Scratch, out: &Path) -> Self {
        let (reader, mut writer) = std::io::pipe().unwrap();
        fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
        while writer.write(&[0]).is_ok() {}
        fcntl_setfl(&writer, OFlags::empty()).unwrap();
        let mut stuck = Self(calibrated(out, "gptq").stderr(writer).spawn().unwrap(), reader);
        let is_begun = |(path, bytes): (PathBuf, Vec<u8>)| {
            path.iter().any(|part| part == "new") && bytes.len() > 20_000
        };
        while !tree(&scratch.path("")).into_iter().any(is_begun) {
            assert!(stuck.0.try_wait().unwrap().is_none(), "it ended by itself");
            std::thread::sleep(Duration::from_millis(5));
        }
        stuck
    }

    fn end(mut self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        assert_eq!(self.0.wait().unwrap().signal(), Some(signal.as_raw()));
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        drop(self.0.kill());
    }
}

/// A new folder, a model to replace, and a GGUF file.
fn outputs() -> [(Scratch, PathBuf); 3] {
    [(Scratch::new(), "model"), (Scratch::copy_of("mistral"), "model"), (Scratch::new(), "m.gguf")]
        .map(|(scratch, name)| {
            let out = scratch.path(name);
            (scratch, out)
        })
}

#[test]
fn ctrl_c_leaves_everything_as_it_was() {
    for signal in [Signal::INT, Signal::TERM] {
        for (scratch, out) in outputs() {
            let before = tree(&scratch.path(""));
            Stuck::start(&scratch, &out).end(signal);
            assert!(tree(&scratch.path("")) == before);
        }
    }
}

#[test]
fn a_second_conversion_to_one_place_is_refused_until_the_first_is_gone() {
    for (scratch, out) in outputs() {
        let before = tree(&scratch.path(""));
        let first = Stuck::start(&scratch, &out);
        run(&mut convert(&out, &["--force"])).refuses(&["being written by another bloomery"]);
        first.end(Signal::KILL);

        let left = tree(&scratch.path(""));
        assert!(before.iter().all(|(path, bytes)| left.get(path) == Some(bytes)));
        for (path, bytes) in left.iter().filter(|(path, _)| !before.contains_key(*path)) {
            bloomery!("run", scratch.path("").join(path), "--ids=1").refuses(&["unfinished"]);
            // No other program would load it either.
            assert!(
                !bytes.starts_with(b"GGUF")
                    && safetensors::SafeTensors::deserialize(bytes).is_err()
            );
        }
        run(&mut convert(&out, &["--force"])).exits(0);
        assert!(!format!("{:?}", tree(&scratch.path("")).keys()).contains(".bloomery-"));
    }
}

#[test]
fn a_kill_at_any_moment_leaves_the_old_model_or_the_new_and_the_rerun_is_clean() {
    const MOMENTS: u32 = 12;
    for (kind, (clean, out)) in outputs().into_iter().enumerate() {
        let (old, started) = (tree(&out), Instant::now());
        run(&mut convert(&out, &["--force"])).exits(0);
        let (whole, new) = (started.elapsed(), tree(&out));
        for moment in 0..=MOMENTS {
            let (scratch, out) = outputs().into_iter().nth(kind).unwrap();
            let mut child = convert(&out, &["--force"]).stdout(Stdio::null()).spawn().unwrap();
            std::thread::sleep(whole * moment / MOMENTS);
            child.kill().and_then(|()| child.wait()).unwrap();
            if bloomery!("run", out, "--ids=1", "-n1").status != Some(2) {
                let mut left = without_record(tree(&out));
                left.retain(|path, _| !path.to_string_lossy().starts_with(".bloomery"));
                assert!(left == old || left == without_record(new.clone()));
            }
            run(&mut convert(&out, &["--force"])).exits(0);
            assert!(tree(&scratch.path("")).keys().eq(tree(&clean.path("")).keys()));
        }
    }
}

/// It names the output's path.
fn without_record(mut files: BTreeMap<PathBuf, Vec<u8>>) -> BTreeMap<PathBuf, Vec<u8>> {
    files.retain(|path, _| !path.ends_with("bloomery.json"));
    files
}

#[test]
fn a_write_that_finds_no_room_is_a_clear_error_and_changes_nothing() {
    for (scratch, out) in outputs() {
        let before = tree(&scratch.path(""));
        run(&mut limited("-f 40", &convert(&out, &["--force"])))
            .refuses(&["cannot write", "File too large"]);
        let mut trace = command(&["run".as_ref(), fixture("llama").as_ref()]);
        trace.args(["--ids=1,2,3,4,5,6,7,8", "-n0", "--trace"]).arg(scratch.path("trace"));
        run(&mut limited("-f 40", &trace)).refuses(&["cannot write", "File too large"]);
        assert!(tree(&scratch.path("")) == before);
    }
}

#[test]
fn an_output_in_the_source_is_refused_however_it_is_spelled() {
    let model = Scratch::copy_of("llama");
    std::os::unix::fs::symlink(model.file(""), model.path("link")).unwrap();
    let before = tree(&model.path(""));
    for out in ["model", "model/inner", "link", "link/a/b", "absent/../model", "."] {
        bloomery!("convert", model, model.path(out), "--force").refuses(&["overlaps the source"]);
    }
    assert!(tree(&model.path("")) == before);
}

#[test]
fn every_file_has_the_same_bytes_at_any_thread_count() {
    for (name, method) in [("out", "rtn"), ("out", "awq+gptq"), ("out.gguf", "gptq")] {
        let scratch = Scratch::new();
        let [one, three] = ["1", "3"].map(|threads| {
            run(calibrated(&scratch.path(name), method).args(["--threads", threads])).exits(0);
            let mut files = tree(&scratch.path(""));
            files.retain(|path, _| fs::remove_file(scratch.path("").join(path)).is_ok());
            files
        });
        assert!(one == three, "{name} by {method}");
    }
}

#[test]
fn inspect_notices_one_flipped_bit_in_any_file() {
    for (name, file) in [
        ("out", "out/model.safetensors"),
        ("out", "out/config.json"),
        ("out", "out/tokenizer.json"),
        ("m.gguf", "m.gguf"),
    ] {
        let scratch = Scratch::new();
        let (out, path) = (scratch.path(name), scratch.path(file));
        run(&mut convert(&out, &[])).exits(0);
        assert!(!bloomery!("inspect", out).stdout.contains("changed-file"));
        let whole = fs::read(&path).unwrap();
        for at in [0, whole.len() / 2, whole.len() - 1] {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            fs::write(&path, bytes).unwrap();
            let finding = &bloomery!("inspect", out, "--json").exits(1).json()["findings"][0];
            assert_eq!(
                [&finding["id"], &finding["at"]],
                ["changed-file", file.trim_start_matches("out/")]
            );
        }
    }
}

#[test]
fn a_report_goes_through_a_link_and_does_not_replace_it() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    std::os::unix::fs::symlink("report", scratch.path("link")).unwrap();
    bloomery!("diff", model, model, "--junit", scratch.path("link")).exits(0);
    assert!(scratch.path("link").is_symlink());
    assert!(fs::read_to_string(scratch.path("report")).unwrap().contains("<testsuites"));
}
