//! `bloomery capture`, and the running of a command that `diff` shares with it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bloomery_checkpoint::internal::one_line;
use bloomery_verify::internal::capture::{Capture, DEFAULT_MAX_BYTES, Ending, Hooks, Settings};
use bloomery_verify::internal::{OutputKind, check_outputs};
use bytesize::ByteSize;
use serde_json::json;

use crate::console::Console;
use crate::{Outcome, signals};

/// Run a program as it is, and write the tensors that it computes as a trace
///
/// It reaches llama.cpp and other ggml programs, and Python programs that use PyTorch, MLX,
/// onnxruntime or OpenVINO. For a server, send one request and then press Ctrl-C. What the command
/// prints goes to stderr. Exits 2 if the command fails, or if nothing was captured.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery capture run.safetensors -- llama-completion -m model.gguf -p Hello -n 8 -no-cnv
  bloomery capture run.safetensors --light -- python my_script.py
  bloomery capture run.safetensors --layers 0,1 -- llama-server -m model.gguf")]
pub struct Args {
    /// The trace to write
    out: PathBuf,

    /// Capture these layers alone, such as 0,1,17
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<usize>())]
    layers: Vec<usize>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    capture: CaptureArgs,

    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Capturing")]
pub struct CaptureArgs {
    /// Capture only the KV cache and the logits, which switches nothing off in the engine
    #[arg(long)]
    light: bool,

    /// Stop capturing in each process at this size, such as 500MB [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,

    /// Whether to run the command again under a light capture, and compare. `auto` does if the first
    /// run switched something off, and was no server [default: auto]
    #[arg(long, value_name = "WHEN", conflicts_with = "light")]
    rerun: Option<Rerun>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Rerun {
    Auto,
    Always,
    Never,
}

/// One run of a command, and what it recorded.
pub struct Run {
    pub hooks: Hooks,
    pub capture: Capture,
    ending: Ending,
}

impl CaptureArgs {
    pub fn is_given(&self) -> bool {
        self.light || self.max_size.is_some() || self.rerun.is_some()
    }

    pub fn settings(&self, layers: &[usize]) -> Settings {
        let max_bytes = self.max_size.map_or(DEFAULT_MAX_BYTES, |size| size.as_u64());
        Settings { light: self.light, layers: layers.into(), max_bytes, ..Settings::default() }
    }

    /// The light run that goes with `first`, if one is called for. If it fails, that is the error.
    pub fn rerun(
        &self,
        first: &Run,
        command: &[OsString],
        console: &Console,
    ) -> Option<Result<Run>> {
        let is_repeatable = matches!(first.ending, Ending::Finished) && !first.capture.listens;
        let is_wanted = match self.rerun.unwrap_or(Rerun::Auto) {
            Rerun::Auto => is_repeatable && first.capture.has_switched_off,
            Rerun::Always => true,
            Rerun::Never => false,
        };
        is_wanted.then(|| {
            console.say("running the command again, with nothing switched off");
            let run = Run::start(first.hooks.light()?, command)?;
            run.check(command, None).map(|()| run)
        })
    }
}

impl Run {
    pub fn start(hooks: Hooks, command: &[OsString]) -> Result<Self> {
        let ending = signals::while_capturing(|stop| hooks.run(command, stop))?;
        let capture = match (hooks.collect(), &ending) {
            (Err(_), Ending::Failed(status)) => bail!(
                "`{}` failed ({status}), and nothing was captured\n\nhint: its own output, above, should say why",
                program(command)
            ),
            (capture, _) => capture?,
        };
        Ok(Self { hooks, capture, ending })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.ending, Ending::Failed(_))
    }

    /// Fails if the command did. `kept` is where its capture is.
    pub fn check(&self, command: &[OsString], kept: Option<&Path>) -> Result<()> {
        let Ending::Failed(status) = self.ending else { return Ok(()) };
        let hint = |path: &Path| {
            format!(
                "\n\nhint: what it had computed is in {}, which `bloomery diff` reads",
                one_line(path.display())
            )
        };
        bail!("`{}` failed ({status}){}", program(command), kept.map(hint).unwrap_or_default())
    }
}

pub fn program(command: &[OsString]) -> String {
    one_line(Path::new(&command[0]).file_name().unwrap_or(&command[0]).display())
}

/// The note on a second run that gave nothing to compare.
pub fn note_on(error: &anyhow::Error) -> String {
    let text = error.to_string();
    format!(
        "what the capture switched off is untested, as in a second run {}",
        text.lines().next().unwrap_or_default()
    )
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    signals::watch(false)?;
    check_outputs(&[(OutputKind::Trace, &Some(args.out.clone()))], &[])?;
    let folder = args.out.with_file_name(".");
    folder.metadata().with_context(|| format!("cannot write in {}", one_line(folder.display())))?;
    let settings = Settings { keeps_weights: false, ..args.capture.settings(&args.layers) };
    let mut first = Run::start(Hooks::new(settings)?, &args.command)?;
    first.capture.save(&args.out)?;
    first.check(&args.command, Some(&args.out))?;
    if let Some(second) = args.capture.rerun(&first, &args.command, console) {
        let note = second.map_or_else(
            |error| note_on(&error),
            |second| first.capture.compare(&second.capture).0,
        );
        first.capture.add_note(note);
        first.capture.save(&args.out)?;
    }
    let ([sequences, tokens, tensors], notes) = (first.capture.size(), first.capture.notes());
    let lines: String = notes.iter().map(|note| format!("note: {}\n", one_line(note))).collect();
    let text = format!(
        "wrote {}: {}\n{lines}",
        one_line(args.out.display()),
        one_line(first.capture.summary())
    );
    let path = args.out.to_string_lossy();
    console.result(text, &json!({"trace": path, "sequences": sequences, "tokens": tokens, "tensors": tensors, "notes": notes}))?;
    Ok(Outcome::Passed)
}
