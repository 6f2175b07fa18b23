//! `bloomery eval`.

use std::path::PathBuf;

use anyhow::Result;
use bloomery_checkpoint::internal::mapped;
use bloomery_runtime::internal::OptionsExt;
use bloomery_verify::internal::eval::{Request, eval, eval_server};
use bloomery_verify::internal::{Subject, open_alike};
use bytesize::ByteSize;

use crate::common::{Common, ReplayArgs};
use crate::console::Console;
use crate::endpoint::ServerArgs;
use crate::{Outcome, Subcommand};

/// Measure what a quantized model lost: KL divergence, top-1 agreement and perplexity on a text
///
/// Activations are quantized as ENGINE's config specifies, unless `--set` says otherwise. Exits 1
/// if KL is above `--max-kl`, or is NaN.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery eval model out --text held-out.txt --max-kl 0.15
  bloomery eval model out --text held-out.txt --sensitivity --max-size 130MB
  bloomery eval model http://127.0.0.1:8080/v1 --text held-out.txt --max-kl 0.15")]
pub struct Args {
    /// The float model: a folder, a GGUF file or a hub id
    #[arg(value_name = "REF")]
    reference: PathBuf,

    /// The model to evaluate, usually a quantization of REF, or the URL of a server
    engine: PathBuf,

    /// Plain text, or JSON lines with `text` or `messages`. It should not be the calibration text
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// Number of tokens in each window of the text
    #[arg(long, value_name = "TOKENS", default_value_t = 256, value_parser = clap::value_parser!(u32).range(2..))]
    window: u32,

    /// Use only this many windows, spread evenly [default: the whole text, 2 for --sensitivity, and 16 for a server]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,

    /// Fail if the mean KL is above this
    #[arg(long, value_name = "KL", value_parser = limit)]
    max_kl: Option<f64>,

    /// Rank the modules by the KL that each one's quantization costs, and suggest an `--ignore` list
    #[arg(long)]
    sensitivity: bool,

    /// The largest size of the weights with the suggested `--ignore` list, such as 130MB [default:
    /// 10% more than ENGINE's]
    #[arg(long, value_name = "SIZE", requires = "sensitivity")]
    max_size: Option<ByteSize>,

    #[command(flatten)]
    server: ServerArgs,

    #[command(flatten)]
    replay: ReplayArgs,

    #[command(flatten)]
    common: Common,
}

fn limit(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|kl: &f64| kl.is_finite() && *kl >= 0.0)
        .ok_or("expected a number, 0 or more")
}

impl Subcommand for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, vec![&mut self.reference, &mut self.engine])
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let mut request = Request::default();
    let activations = request.options.decisions().quantize_activations;
    request.options = args
        .common
        .options_from(|options| options.decisions_mut().quantize_activations = activations)?;
    (request.window, request.samples) = (args.window as usize, args.samples.map(|n| n as usize));
    (request.max_kl, request.sensitivity) = (args.max_kl, args.sensitivity);
    request.max_size = args.max_size.map(|size| size.as_u64());
    request.python = args.replay.python.python();
    let open = |name| Subject::open_model(name, args.replay.replay(), console);
    let evaluation = if let Some(endpoint) = args.server.endpoint(&args.engine) {
        let reference = open(&args.reference)?;
        console.opened_side(reference.side());
        eval_server(reference.side(), &endpoint, &args.text, &request, console)?
    } else {
        args.server.refuse_if_given()?;
        let mut models = [open(&args.reference)?, open(&args.engine)?];
        open_alike(&mut models, console)?;
        let [reference, engine] = models.each_ref().map(Subject::side);
        console.opened_side(reference);
        console.opened_side(engine);
        eval(reference, engine, &args.text, &request, console)?
    };
    mapped::check_all()?;
    console.result(&evaluation, &evaluation)?;
    Ok(if evaluation.passed { Outcome::Passed } else { Outcome::Failed })
}
