//! `bloomery diff`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_verify::{Request, Subject, Verdict, diff, write_whole};

use crate::Outcome;
use crate::common::{Common, Input};
use crate::console::Console;

/// Find the first tensor at which an engine departs from a reference
///
/// Exits 0 if they agree, 1 if they diverge, and 2 if they cannot be compared.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery diff ref.safetensors out                     a trace against a checkpoint
  bloomery diff source engine.safetensors --model out   a checkpoint against an engine's trace")]
pub struct Args {
    /// What is right: a trace file, a model folder, a GGUF file or a hub id
    #[arg(value_name = "REF")]
    reference: PathBuf,

    /// What is in doubt: a trace file, a model folder, a GGUF file or a hub id
    engine: PathBuf,

    /// The checkpoint that the engine loaded, where ENGINE is a trace
    #[arg(long)]
    model: Option<PathBuf>,

    #[command(flatten)]
    input: Input,

    /// The activations' type when bloomery runs ENGINE: f32, f16 or bf16
    #[arg(long)]
    dtype: Option<FloatType>,

    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    #[command(flatten)]
    pub common: Common,
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let mut request = Request::default();
    request.options = args.common.options(args.dtype)?;
    let mut sides =
        [Subject::open(&args.reference, console)?, Subject::open(&args.engine, console)?];
    let model = args.model.as_deref().map(|name| Model::fetch(name, console)).transpose()?;
    let models: Vec<_> =
        sides.iter().filter_map(|subject| subject.side().model()).chain(&model).collect();
    models.iter().for_each(|model| console.opened(model));

    if let Some(prompt) = args.input.prompt(&models)? {
        ensure!(
            prompt.image.is_none() || sides.iter().all(|subject| subject.side().model().is_some()),
            "a trace holds its own `pixel_values`\n\nhint: leave `--image` out"
        );
        (request.ids, request.image) = (Some(prompt.ids), prompt.image);
    }
    for subject in &mut sides {
        if let (Subject::Trace(trace), Some(ids)) = (subject, &request.ids) {
            trace.set_ids(ids)?;
        }
    }
    request.model = model.as_ref();
    let report = diff(sides[0].side(), sides[1].side(), &request, console)?;
    if let Some(path) = &args.html {
        write_whole(path, &report.to_html())?;
    }
    if let Some(path) = &args.junit {
        write_whole(path, &report.to_junit())?;
    }
    console.result(&report, &report)?;
    Ok(if report.verdict == Verdict::Agree { Outcome::Passed } else { Outcome::Failed })
}
