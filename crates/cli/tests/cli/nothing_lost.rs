//! No output replaces what the user has, and no result comes from a source that changed meanwhile.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Stdio;

use rustix::fs::{CWD, Mode, mkfifoat};
use sha2::{Digest, Sha256};

use crate::support::{Run, Scratch, bloomery, command, fixture, read_json, run, trace_of};

const FLAGS: [&str; 5] = ["--html", "--junit", "check --junit", "--markdown", "--trace"];

/// Runs the subcommand that has `flag` on `model`, writing to `path`.
fn write(flag: &str, model: &Scratch, path: impl AsRef<Path>) -> Run {
    let (path, case) = (path.as_ref(), fixture("cases/llama.case.toml"));
    match flag {
        "--trace" => bloomery!("run", model, "--ids=1,2", "-n0", flag, path),
        "check --junit" => bloomery!("check", case, "--junit", path),
        "--markdown" => bloomery!("check", case, flag, path),
        _ => bloomery!("diff", model, trace_of("llama"), flag, path),
    }
}

#[test]
fn no_output_flag_replaces_a_file_that_holds_something_else() {
    let model = Scratch::copy_of("llama");
    symlink(model.file("model.safetensors"), model.path("link")).unwrap();
    let others = [
        ("page.html", "<!doctype html>\n<p>mine"),
        ("pytest.xml", "<?xml version=\"1.0\"?><testsuites name=\"pytest\"/>"),
        ("notes.md", "## bloomery check\n\n1 case\n\nMy notes on it\n"),
    ];
    others.iter().for_each(|(name, text)| fs::write(model.path(name), text).unwrap());
    let names = others.map(|(name, _)| name).into_iter();
    for name in names.chain(["link", "model/model.safetensors", "model/config.json"]) {
        let (path, before) = (model.path(name), fs::read(model.path(name)).unwrap());
        for flag in FLAGS {
            write(flag, &model, &path).refuses(&[name, "exists and is not"]);
            assert!(fs::read(&path).unwrap() == before, "{flag} {name}");
        }
    }
}

#[test]
fn an_output_replaces_an_empty_file_or_its_own_kind_and_goes_to_a_device() {
    let model = Scratch::copy_of("llama");
    for flag in FLAGS {
        let path = model.path(flag);
        fs::write(&path, "").unwrap();
        for to in [&path, &path, Path::new("/dev/null")] {
            write(flag, &model, to).exits(0);
        }
        assert!(path.metadata().unwrap().len() > 0);
    }
    assert!(write("--junit", &model, "/dev/stdout").exits(0).stdout.starts_with("<?xml"));
    assert!(write("--trace", &model, "/dev/stdout").exits(0).stdout.contains("input_ids"));
}

#[test]
fn a_report_to_stdout_keeps_the_log_that_stdout_goes_to() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    fs::write(scratch.path("log"), "earlier\n").unwrap();
    let log = File::options().append(true).open(scratch.path("log")).unwrap();
    let mut diff = command(&["diff".as_ref(), model.as_ref(), model.as_ref()]);
    run(diff.args(["--junit", "/dev/stdout"]).stdout(log)).exits(0);
    assert!(fs::read_to_string(scratch.path("log")).unwrap().starts_with("earlier\n<?xml"));
}

#[test]
fn an_output_is_neither_an_input_nor_another_output() {
    let (scratch, model, trace) = (Scratch::new(), fixture("llama"), trace_of("llama"));
    let [map, new, link] = ["map", "new", "link"].map(|name| scratch.path(name));
    fs::write(&map, "").and_then(|()| symlink("new", &link)).unwrap();
    bloomery!("diff", model, trace, "--map", map, "--html", map).refuses(&["is an input too"]);
    bloomery!("diff", model, trace, "--html", new, "--junit", link).refuses(&["two outputs"]);
    assert_eq!(scratch.entries(), ["link", "map"]);
}

#[test]
fn a_journal_may_be_an_empty_file_or_a_device() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    fs::write(scratch.path("empty"), "")
        .and_then(|()| symlink("/dev/null", scratch.path("null")))
        .unwrap();
    for name in ["empty", "null"] {
        bloomery!("bisect", trace_of("llama"), model, "--journal", scratch.path(name)).exits(0);
    }
    assert!(scratch.path("null").exists());
}

#[test]
fn force_replaces_the_old_models_files_and_keeps_the_rest() {
    let source = Scratch::copy_of("llama");
    let out = Scratch::copy_of("llama-tied-rope3").with_config(|config| {
        config["auto_map"] = serde_json::json!({"AutoModel": "modeling_llama.LlamaModel"});
    });
    let text = fs::read_to_string(fixture("eval/text.txt")).unwrap();
    fs::create_dir(out.file("runs")).unwrap();
    let mine = [
        "calibration.txt",
        "README.md",
        "runs/log",
        ".env",
        "m.gguf",
        "ref.safetensors",
        "processing_data.py",
    ];
    let stale = ["chat_template.jinja", "quantize_config.json", "modeling_llama.py"];
    mine.iter().chain(&stale).for_each(|name| fs::write(out.file(name), &text).unwrap());
    fs::write(source.file("README.md"), "the source's").unwrap();
    let (quantize, calibration) = ("--quantize=FP8", out.file("calibration.txt"));
    let run = bloomery!("convert", source, out, "--force", quantize, "--calibration", calibration);
    assert!(run.exits(0).stderr.contains("README.md is kept"));

    assert!(mine.iter().all(|name| fs::read_to_string(out.file(name)).unwrap() == text));
    let mut left: Vec<_> =
        fs::read_dir(out.file("")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.retain(|name| !source.file("").join(name).exists() && mine.iter().all(|own| name != own));
    left.sort();
    assert_eq!(left, ["bloomery.json", "runs"]);
    assert!(!bloomery!("inspect", out).stdout.contains("changed-file"));
}

#[test]
fn force_removes_what_a_conversion_copied_unless_it_was_edited_or_is_an_input() {
    let (source, out) = (Scratch::copy_of("llama"), Scratch::new());
    for name in ["LICENSE", "README.md", "text.txt"] {
        fs::copy(fixture("eval/text.txt"), source.file(name)).unwrap();
    }
    bloomery!("convert", source, out).exits(0);
    fs::write(out.file("README.md"), "edited").unwrap();
    let (llama, text) = (fixture("llama"), out.file("text.txt"));
    bloomery!("convert", llama, out, "--force", "--quantize=FP8", "--calibration", text).exits(0);
    assert!(!out.file("LICENSE").exists() && text.exists());
    assert_eq!(fs::read_to_string(out.file("README.md")).unwrap(), "edited");
}

#[test]
fn force_keeps_what_the_record_does_not_list_whatever_its_name() {
    let (source, out) = (fixture("llama"), Scratch::new());
    bloomery!("convert", source, out).exits(0);
    let mine = ["params.json", "vocab.txt", "model.pth", "modeling_notes.py"];
    mine.iter().for_each(|name| fs::write(out.file(name), "mine").unwrap());
    let run = bloomery!("convert", source, out, "--force", "--dtype=f32").exits(0);
    assert!(run.stderr.contains("vocab.txt is kept"), "{}", run.stderr);
    assert!(mine.iter().all(|name| fs::read_to_string(out.file(name)).unwrap() == "mine"));
}

#[test]
fn force_takes_neither_what_the_source_links_to_nor_a_file_named_like_a_record() {
    let (source, out) = (Scratch::copy_of("llama"), Scratch::copy_of("llama"));
    fs::remove_file(source.file("model.safetensors")).unwrap();
    symlink(out.file("model.safetensors"), source.file("model.safetensors")).unwrap();
    bloomery!("convert", source, out, "--force", "--dtype=f16")
        .refuses(&["which this conversion reads"]);
    fs::write(out.path("m.gguf.bloomery.json"), "mine").unwrap();
    bloomery!("convert", source, out.path("m.gguf"), "--force").refuses(&["is not a record"]);
}

/// Converts `source` to `out` beside it, and does `meddle` once it has been opened: the calibration
/// text comes through a pipe, which is read after that.
fn convert_while(source: &Scratch, meddle: impl FnOnce() + Send) -> Run {
    let (pipe, out) = (source.path("pipe"), source.path("out"));
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = File::options().write(true).open(&pipe).unwrap();
            meddle();
            writer.write_all(&fs::read(fixture("eval/text.txt")).unwrap()).unwrap();
        });
        bloomery!("convert", source, out, "--quantize=FP8", "--calibration", pipe)
    })
}

fn cut_short(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(4096).unwrap();
}

#[test]
fn a_source_that_is_written_to_meanwhile_is_refused_and_leaves_nothing() {
    let rewrite = |path: &Path| fs::write(path, fs::read(path).unwrap()).unwrap();
    for (name, meddle, what) in [
        ("model.safetensors", cut_short as fn(&Path), "was cut short"),
        ("model.safetensors", rewrite, "was changed"),
        ("config.json", rewrite, "was changed"),
        ("tokenizer.json", rewrite, "was changed"),
    ] {
        let source = Scratch::copy_of("llama");
        // File times are coarse, and a real source is not written in the instant that it is opened.
        let file = File::options().write(true).open(source.file(name)).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        convert_while(&source, || meddle(&source.file(name))).refuses(&[name, what]);
        assert_eq!(source.entries(), ["model", "pipe"]);
    }
}

#[test]
fn weights_that_are_replaced_meanwhile_are_recorded_as_they_were_read() {
    let source = Scratch::copy_of("llama");
    let (weights, other) = (source.file("model.safetensors"), source.path("other"));
    let hash = hex::encode(Sha256::digest(fs::read(&weights).unwrap()));
    fs::copy(fixture("mistral/model.safetensors"), &other).unwrap();
    let run = convert_while(&source, || fs::rename(&other, &weights).unwrap()).exits(0);
    assert!(run.stderr.contains("was replaced"));
    let record = read_json(&source.path("out/bloomery.json"));
    assert_eq!(record["source"]["files"]["model.safetensors"], hash);
}

#[test]
fn weights_that_are_cut_short_under_a_running_model_end_it_with_an_error() {
    let model = Scratch::copy_of("llama").with_config(|config| drop(config["eos_token_id"].take()));
    for name in ["generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(model.file(name)).unwrap();
    }
    let mut endless = command(&["run".as_ref(), model.as_ref()]);
    endless.args(["--ids=1", "-n1000000"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = endless.spawn().unwrap();
    // Every weight is mapped by the time that it prints a token.
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    cut_short(&model.file("model.safetensors"));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("model.safetensors was cut short"));
}
