//! What a newcomer meets first: the README's commands, completions, and `--version`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Scratch, bloomery, fixture, folder_from, run, trace_of};

/// tools/install-check covers the first two, and this is the last.
const ELSEWHERE: [&str; 3] = ["cargo install", "pip install", "cargo test"];

/// Runs each line of the page's `sh` blocks in turn. It must exit 0, or as its comment says. Each
/// verdict and cause in a `text` block must have been printed by the block before it.
fn follow(page: &str) {
    let Some((_, llama_cpp)) = folder_from("BLOOMERY_SMOLLM2").zip(folder_from("LLAMA_CPP")) else {
        return;
    };
    let (root, scratch) = (fixture(".."), Scratch::new());
    std::os::unix::fs::symlink(root.join("docs"), scratch.path("docs")).unwrap();
    let programs = Path::new(env!("CARGO_BIN_EXE_bloomery")).parent().unwrap().display();
    let path = format!("{programs}:{}:{}", llama_cpp.display(), std::env::var("PATH").unwrap());
    let (text, mut said, mut commands) =
        (fs::read_to_string(root.join(page)).unwrap(), String::new(), 0);
    for (kind, block) in
        text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    {
        if kind == "text" {
            let claims = block.lines().filter(|line| {
                ["AGREE", "DIVERGE", "cause (", "fix:"].iter().any(|word| line.contains(word))
            });
            // Figures vary with the CPU, and follow a semicolon.
            claims.for_each(|line| {
                assert!(said.contains(line.split(';').next().unwrap()), "{line}\nis not in\n{said}")
            });
        }
        said.clear();
        let is_command = |line: &&str| kind == "sh" && !line.is_empty() && !line.starts_with('#');
        for line in block
            .lines()
            .filter(is_command)
            .filter(|line| !ELSEWHERE.iter().any(|start| line.starts_with(start)))
        {
            let mut shell = Command::new("sh");
            shell
                .args(["-c", line])
                .current_dir(scratch.path(""))
                .env("PATH", &path)
                .env("HF_HUB_OFFLINE", "1");
            said += &run(&mut shell).exits(line.contains("# exits 1").into()).stdout;
            commands += 1;
        }
    }
    assert!(commands > 4);
}

#[test]
fn the_commands_of_the_readme_work() {
    follow("README.md");
}

#[test]
fn the_commands_of_the_walk_through_work() {
    follow("docs/garbage.md");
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
