//! `bloomery diff`.

use std::path::PathBuf;

use anyhow::Result;
use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::mapped;
use bloomery_verify::internal::{self, Arithmetic, OutputKind, Policy, Replay, check_outputs};
use bloomery_verify::{Error, Extras, Request, Sides, Verdict};

use crate::common::{Common, Input, ReplayArgs};
use crate::console::Console;
use crate::{Outcome, Subcommand};

/// Find the first tensor at which an engine diverges from a reference, and the cause
///
/// A trace is a safetensors file of one run's activations, as `bloomery run --trace` writes it. A
/// dump is the same in another engine's own format. Exits 0 if the two sides agree, 1 if they
/// diverge, and 2 if they cannot be compared.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery diff ref.safetensors out                     a trace against a checkpoint
  bloomery diff source engine.safetensors --model out   a checkpoint against an engine's trace
  bloomery diff model.gguf run.session                  a GGUF against llama.cpp's KV cache
  bloomery diff source outputs.json --map names.txt     a checkpoint against a Polygraphy run")]
pub struct Args {
    /// The side that is known to be correct: a trace, an engine's dump, a model folder, a GGUF file
    /// or a hub id
    #[arg(value_name = "REF")]
    reference: PathBuf,

    /// The side to check: a trace, an engine's dump, a model folder, a GGUF file or a hub id
    engine: PathBuf,

    /// The checkpoint that the engine loaded, if ENGINE is a trace or a dump
    #[arg(long)]
    model: Option<PathBuf>,

    /// Rename unknown tensors by the rules in this file, one `REGEX -> STAGE` a line
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,

    /// The layer ids of vLLM's hidden states, such as 2,18,33 [default: inferred]
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = |id: &str| id.trim().parse::<usize>())]
    layers: Vec<usize>,

    #[command(flatten)]
    input: Input,

    /// Activation dtype, if ENGINE is a checkpoint that bloomery runs: f32, f16 or bf16
    #[arg(long)]
    dtype: Option<FloatType>,

    #[arg(long, value_name = "KEY=VALUE", help = format!("Allow for a loss of precision that the trace cannot show. May be repeated:\n{}", Arithmetic::HELP))]
    assume: Vec<Arithmetic>,

    /// Report TF32, a quantized cache and other losses of precision as findings, unless they are
    /// assumed
    #[arg(long)]
    strict: bool,

    /// Exit 2 instead of agreeing if less than this share of the model was compared, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    min_coverage: f64,

    /// Also write the report as one self-contained HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// For `bloomery.diff`: also write the JSON report to this file in its temporary folder
    #[arg(long, hide = true, requires = "parent_python")]
    json_file: Option<PathBuf>,

    /// For `bloomery.diff`: REF is a module that the Python which started bloomery holds
    #[arg(long, hide = true, requires = "parent_python", conflicts_with = "python")]
    live: bool,

    #[command(flatten)]
    replay: ReplayArgs,

    #[command(flatten)]
    common: Common,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("expected a number from 0 to 1, such as 0.9")
}

/// Whether a folder of a built-in family was refused for its settings or its set of tensors.
fn may_open_for_torch(error: &Error) -> bool {
    use bloomery_checkpoint::Error::{Ledger, Unsupported, Within};
    match error {
        Error::Checkpoint(Ledger(imbalance)) => imbalance.gguf.is_none(),
        Error::Checkpoint(Within { path, cause }) => {
            path.is_dir() && matches!(**cause, Unsupported { .. })
        }
        _ => false,
    }
}

impl Subcommand for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (
            &self.common,
            [&mut self.reference, &mut self.engine].into_iter().chain(&mut self.model).collect(),
        )
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let [reference, engine] = [&args.reference, &args.engine].map(Some);
    check_outputs(
        &[(OutputKind::Html, &args.html), (OutputKind::Junit, &args.junit)],
        &[reference, engine, args.model.as_ref(), args.map.as_ref(), args.input.image.as_ref()],
    )?;
    let mut request = Request::default();
    request.options = args.common.options(args.dtype)?;
    let policy = Policy {
        assumed: args.assume.iter().fold(Arithmetic::default(), |earlier, later| later.or(earlier)),
        strict: args.strict,
        min_coverage: args.min_coverage,
        announces: true,
    };
    internal::set_policy(&mut request, policy);
    let mut extras = Extras::default();
    (extras.model, extras.map, extras.layers) =
        (args.model.clone(), args.map.clone(), args.layers.clone());
    internal::set_replay(&mut extras, if args.live { Replay::Live } else { args.replay.replay() });
    internal::set_python(&mut request, args.replay.python.python());
    let sides =
        Sides::open(&args.reference, &args.engine, &extras, console).inspect_err(|error| {
            if args.replay.replay() == Replay::Either && !args.live && may_open_for_torch(error) {
                console.say(format_args!(
                    "note: `--replay torch` may take a model that the built-in reader refuses"
                ));
            }
        })?;
    let models = internal::sides(&sides);
    models.iter().for_each(|&side| console.opened_side(side));

    if let Some(prompt) = args.input.prompt(&models)? {
        request.ids = Some(prompt.ids);
        internal::set_image(&mut request, prompt.image);
    }
    let report = sides.diff(&request, console)?;
    mapped::check_all()?;
    if let Some(path) = &args.html {
        OutputKind::Html.write(path, &report.to_html())?;
    }
    if let Some(path) = &args.junit {
        OutputKind::Junit.write(path, &report.to_junit())?;
    }
    if let Some(path) = &args.json_file {
        std::fs::write(path, serde_json::to_vec(&report)?)?;
    }
    console.result(&report, &report)?;
    Ok(if report.verdict == Verdict::Agree { Outcome::Passed } else { Outcome::Failed })
}
