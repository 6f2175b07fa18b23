//! What a newcomer meets first: the README's commands, completions, and `--version`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::support::{Scratch, bloomery, fixture, folder_from, run, trace_of};

/// tools/install-check covers the first two, and this is the last.
const ELSEWHERE: [&str; 3] = ["cargo install", "pip install", "cargo test"];
/// The program is built already, so a test calls it in place of this. `.ci/run` runs it as typed.
const CARGO_RUN: &str = "cargo run --release --";

/// The language and the lines of each of the page's code blocks.
fn code_blocks(page: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(fixture("..").join(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    blocks.map(|(language, lines)| (language.into(), lines.into())).collect()
}

/// Runs each line of the `sh` blocks in turn, and counts them. It must exit 0, or as its comment
/// says. Each verdict and cause in a `text` block must have been printed by the block before it.
fn follow(blocks: &[(String, String)], llama_cpp: Option<PathBuf>) -> usize {
    let scratch = Scratch::new();
    for folder in ["docs", "fixtures"] {
        std::os::unix::fs::symlink(fixture("..").join(folder), scratch.path(folder)).unwrap();
    }
    let ours = Path::new(env!("CARGO_BIN_EXE_bloomery")).parent().unwrap().to_owned();
    let usual = env::var_os("PATH").unwrap();
    let folders = [ours].into_iter().chain(llama_cpp).chain(env::split_paths(&usual));
    let path = env::join_paths(folders).unwrap();
    let (mut said, mut commands) = (String::new(), 0);
    for (language, block) in blocks {
        if language == "text" {
            let claims = block.lines().filter(|line| {
                ["AGREE", "DIVERGE", "cause (", "fix:"].iter().any(|word| line.contains(word))
            });
            // Figures vary with the CPU, and follow a semicolon.
            claims.for_each(|line| {
                assert!(said.contains(line.split(';').next().unwrap()), "{line}\nis not in\n{said}")
            });
        }
        said.clear();
        let is_command =
            |line: &&str| language == "sh" && !line.is_empty() && !line.starts_with('#');
        for line in block
            .lines()
            .filter(is_command)
            .filter(|line| !ELSEWHERE.iter().any(|start| line.starts_with(start)))
        {
            let mut shell = Command::new("sh");
            shell
                .args(["-c", &line.replace(CARGO_RUN, "bloomery")])
                .current_dir(scratch.path(""))
                .env("PATH", &path)
                .env("HF_HUB_OFFLINE", "1");
            said += &run(&mut shell).exits(line.contains("# exits 1").into()).stdout;
            commands += 1;
        }
    }
    commands
}

/// The commands name SmolLM2 by its hub id. Making `BLOOMERY_SMOLLM2` leaves it in the hub's cache.
fn follow_with_smollm2(page: &str) {
    folder_from("BLOOMERY_SMOLLM2");
    assert!(follow(&code_blocks(page), Some(folder_from("LLAMA_CPP"))) > 4);
}

#[test]
fn the_first_command_of_the_readme_names_a_cause_offline() {
    let blocks = code_blocks("README.md");
    assert!(blocks[0].1.contains(CARGO_RUN) && blocks[1].1.contains("cause ("));
    assert_eq!(follow(&blocks[..2], None), 1);
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn the_commands_of_the_readme_work() {
    follow_with_smollm2("README.md");
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn the_commands_of_the_walk_through_work() {
    follow_with_smollm2("docs/garbage.md");
}

#[test]
fn the_diff_that_adds_a_family_is_the_source_s() {
    let blocks = code_blocks("docs/extending.md");
    let (_, diff) = blocks.iter().find(|block| block.0 == "diff").unwrap();
    for file in diff.split("+++ ").skip(1) {
        let (path, lines) = file.split_once('\n').unwrap();
        let source = fs::read_to_string(fixture("..").join(path)).unwrap();
        for added in lines.lines().filter_map(|line| line.strip_prefix('+')) {
            assert!(source.lines().any(|line| line == added), "{path}: {added}");
        }
    }
}

#[test]
fn bash_completes_verbs_and_flags() {
    let script = bloomery!("completions", "bash").exits(0).stdout;
    let scratch = Scratch::new();
    fs::write(scratch.path("script"), script).unwrap();
    for (typed, completed) in [
        ("bloomery insp", "inspect"),
        ("bloomery convert --quan", "--quantize"),
        ("bloomery-diff --ht", "--html"),
    ] {
        let ask = format!(
            "source ./script; COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             $(complete -p $COMP_WORDS | grep -o ' _[a-z_]*') $COMP_WORDS ${{COMP_WORDS[COMP_CWORD]}} ${{COMP_WORDS[COMP_CWORD - 1]}}; echo $COMPREPLY"
        );
        assert_eq!(
            run(Command::new("bash").args(["-c", &ask]).current_dir(scratch.path("")))
                .stdout
                .trim(),
            completed
        );
    }
}

#[test]
fn the_verbose_version_names_the_kernels_and_the_gpu() {
    let plain = bloomery!("--version").exits(0).stdout;
    assert_eq!(plain, format!("bloomery {}\n", env!("CARGO_PKG_VERSION")));
    let kernels =
        &bloomery!("bench", fixture("llama"), "-p1", "-n1", "--json").exits(0).json()["simd"];
    for run in [bloomery!("--version", "--verbose"), bloomery!("--verbose", "-V")] {
        let text = run.exits(0).stdout;
        assert!(text.starts_with(&plain) && text.contains("\ngpu "), "{text}");
        assert!(text.contains(&format!("\nkernels  {}\n", kernels.as_str().unwrap())), "{text}");
    }
}

#[test]
fn a_pipe_gets_no_escape_codes() {
    let out = Scratch::new();
    for run in [
        bloomery!("--help"),
        bloomery!("convert", fixture("llama"), out),
        bloomery!("diff", trace_of("llama"), fixture("awq-llama-clamped")),
        bloomery!("diff"),
    ] {
        assert!(!(run.stdout + &run.stderr).contains(['\x1b', '\r']));
    }
}
