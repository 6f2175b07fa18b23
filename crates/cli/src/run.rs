//! `bloomery run`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use bloomery_checkpoint::internal::{Tokenizer, mapped};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::Options;
use bloomery_runtime::internal::{Pass, Session};
use bloomery_verify::internal::{OutputKind, Side, Trace, check_outputs};
use serde::Serialize;

use crate::common::{Common, Input, Prompt};
use crate::console::Console;
use crate::{Outcome, Subcommand};

/// Generate text greedily, or record a trace
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery run out --prompt \"Monday, Tuesday, Wednesday,\"
  bloomery run out --chat --prompt \"What is a bloomery?\" -n 200
  bloomery run out --ids 1,2,3 -n 0 --trace ref.safetensors")]
pub struct Args {
    /// A model folder, a GGUF file or a hub id
    model: PathBuf,

    #[command(flatten)]
    input: Input,

    /// Maximum number of tokens to generate; 0 runs only the prompt
    #[arg(short = 'n', value_name = "TOKENS", default_value_t = 64)]
    tokens: u32,

    /// Write a trace to this file: every intermediate tensor, for every token
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Activation dtype: f32, f16 or bf16 [default: f32, or the model's dtype on cuda]
    #[arg(long)]
    dtype: Option<FloatType>,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Generation {
    prompt_ids: Vec<u32>,
    /// The generated ids, including the stop token.
    ids: Vec<u32>,
    text: Option<String>,
    stop: &'static str,
    #[serde(flatten)]
    options: Options,
    prefill_tokens_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
}

impl Subcommand for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, vec![&mut self.model])
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    check_outputs(
        &[(OutputKind::Trace, &args.trace)],
        &[Some(&args.model), args.input.image.as_ref()],
    )?;
    let (model, options) = args.common.open_to_run(&args.model, args.dtype, console)?;
    let Prompt { ids: prompt_ids, image } = args
        .input
        .prompt(&[Side::Model(&model)])?
        .context("there is nothing to run\n\nhint: pass `--prompt TEXT` or `--ids 1,2,3`")?;
    let mut generation = Generation {
        prompt_ids,
        ids: Vec::new(),
        text: None,
        stop: "length",
        options,
        prefill_tokens_per_s: None,
        decode_tokens_per_s: None,
    };

    let prompt = &generation.prompt_ids;
    let (trace, generated) = if args.tokens == 0 {
        let pass = Pass { image: image.as_ref(), ..Pass::together(prompt, 0) };
        match args.trace {
            Some(_) => (Some(Trace::record(&model, &options, pass)?), Ok(())),
            None => (
                None,
                Ok(Session::stream(&model, &options, pass)?
                    .try_for_each(|stage| stage.map(drop))?),
            ),
        }
    } else {
        let mut session = Session::new(
            &model,
            &options,
            prompt.len() + args.tokens as usize,
            image.as_ref(),
            args.trace.is_some(),
        )?;
        let generated =
            generate(&model, &mut session, args.tokens as usize, &mut generation, console);
        // A run that ends in NaN still writes its trace, which is needed to find the cause.
        let nan = |error: &anyhow::Error| {
            matches!(error.downcast_ref(), Some(bloomery_runtime::Error::NanLogits { .. }))
        };
        (
            session.finish()?.filter(|_| generated.as_ref().err().is_none_or(nan)).map(Trace::from),
            generated,
        )
    };
    mapped::check_all()?;
    if let (Some(path), Some(trace)) = (&args.trace, trace) {
        let [stages, tokens] = trace.size();
        OutputKind::Trace.check(path)?;
        trace.save(path)?;
        console.say(format_args!("wrote {stages} stages of {tokens} tokens to {}", path.display()));
    }
    generated?;
    console.result("", &generation)?;
    Ok(Outcome::Passed)
}

fn generate(
    model: &Model,
    session: &mut Session,
    count: usize,
    generation: &mut Generation,
    console: &Console,
) -> Result<()> {
    let tokenizer = model.tokenizer()?;
    let stops = model.stop_ids(tokenizer.as_ref())?;
    // Rows past the tokenizer's last id are padding.
    let limit = tokenizer.as_ref().map_or(usize::MAX, Tokenizer::id_limit);
    let prompt = generation.prompt_ids.clone();
    let mut stream = Stream::new(tokenizer.as_ref(), &prompt);
    let show = |text: &str| if console.json { Ok(true) } else { console.generated(text) };

    let started = Instant::now();
    let mut next = session.feed(&prompt, limit)?;
    generation.prefill_tokens_per_s = Some(prompt.len() as f64 / started.elapsed().as_secs_f64());
    let mut decoding = 0.0;
    loop {
        generation.ids.push(next);
        if stops.contains(&next) {
            generation.stop = "eos";
            break;
        }
        if !show(&stream.push(next)?)? || generation.ids.len() == count {
            break;
        }
        let started = Instant::now();
        next = session.feed(&[next], limit)?;
        decoding += started.elapsed().as_secs_f64();
        generation.decode_tokens_per_s = Some(generation.ids.len() as f64 / decoding);
    }
    show(&format!("{}\n", stream.rest()))?;
    generation.text = tokenizer.is_some().then(|| stream.text.clone());
    Ok(())
}

/// Turns ids into text as they come. Without a tokenizer, the text is the ids themselves.
struct Stream<'a> {
    tokenizer: Option<&'a Tokenizer>,
    prompt: &'a [u32],
    ids: Vec<u32>,
    text: String,
    shown: usize,
}

impl<'a> Stream<'a> {
    fn new(tokenizer: Option<&'a Tokenizer>, prompt: &'a [u32]) -> Self {
        Self { tokenizer, prompt, ids: Vec::new(), text: String::new(), shown: 0 }
    }

    /// The text that `id` completes. Half a character is held back.
    fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        match self.tokenizer {
            Some(tokenizer) => self.text = tokenizer.continuation(self.prompt, &self.ids)?,
            None if self.text.is_empty() => self.text = id.to_string(),
            None => self.text += &format!(",{id}"),
        }
        Ok(if self.text.ends_with(char::REPLACEMENT_CHARACTER) {
            String::new()
        } else {
            self.rest()
        })
    }

    fn rest(&mut self) -> String {
        let rest = self.text.get(self.shown..).unwrap_or_default().to_owned();
        self.shown = self.text.len();
        rest
    }
}
