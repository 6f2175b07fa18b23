//! `bloomery bench`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use bloomery_checkpoint::internal::{Class, Module, Moe};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::{OptionsExt, Session, instruction_set};
use bloomery_runtime::{Device, Options};
use serde::Serialize;

use crate::common::Common;
use crate::console::Console;
use crate::{Outcome, Subcommand};

/// The number of timed runs, after one warm-up run. The reported rates are their medians.
const REPETITIONS: usize = 3;

/// Measure prefill and decode speed, in tokens per second
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery bench out
  bloomery bench out --device cuda --set fuse.epilogues=1")]
pub struct Args {
    /// A model folder, a GGUF file or a hub id
    model: PathBuf,

    /// Number of prompt tokens
    #[arg(short = 'p', value_name = "TOKENS", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,

    /// Number of tokens to decode after the prompt
    #[arg(short = 'n', value_name = "TOKENS", default_value_t = 128)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    decode_tokens: u32,

    /// Activation dtype: f32, f16 or bf16 [default: f32, or the model's dtype on cuda]
    #[arg(long)]
    dtype: Option<FloatType>,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Timing {
    prompt_tokens: u32,
    decode_tokens: u32,
    #[serde(flatten)]
    options: Options,
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
    /// The slowest and the fastest run.
    prefill_range: [f64; 2],
    decode_range: [f64; 2],
    /// The stored size of the weights that a decode step reads.
    bytes_per_token: u64,
    /// The instruction set, where the cpu backend ran.
    simd: Option<&'static str>,
    threads: usize,
    /// The time of the prefill and all decode steps, at the median rates.
    latency_s: f64,
}

impl Subcommand for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, vec![&mut self.model])
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let Args { prompt_tokens, decode_tokens, .. } = *args;
    let (model, options) = args.common.open_to_run(&args.model, args.dtype, console)?;
    let mut session =
        Session::new(&model, &options, (prompt_tokens + decode_tokens) as usize, None, false)?;
    let vocab_size = model.settings.vocab_size;
    let prompt: Vec<u32> = (0..vocab_size as u32).cycle().take(prompt_tokens as usize).collect();

    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for _ in 0..=REPETITIONS {
        session.restart();
        let started = Instant::now();
        let mut next = session.feed(&prompt, vocab_size)?;
        prefill.push(f64::from(prompt_tokens) / started.elapsed().as_secs_f64());
        let started = Instant::now();
        for _ in 0..decode_tokens {
            next = session.feed(&[next], vocab_size)?;
        }
        decode.push(f64::from(decode_tokens) / started.elapsed().as_secs_f64());
    }
    let [(prefill, prefill_range), (decode, decode_range)] = [prefill, decode].map(|mut rates| {
        rates[1..].sort_by(f64::total_cmp);
        (rates[1 + REPETITIONS / 2], [rates[1], rates[REPETITIONS]])
    });

    let (bytes_per_token, threads) = (bytes_per_token(&model), rayon::current_num_threads());
    let simd = (options.device == Device::Cpu).then(instruction_set);
    let [prefills, decodes] =
        [prefill_range, decode_range].map(|[low, high]| format!("{low:.1} to {high:.1}"));
    let text = format!(
        "prefill  {prefill:9.1} tokens/s  ({prompt_tokens} tokens; {prefills})\n\
         decode   {decode:9.1} tokens/s  ({decode_tokens} tokens; {decodes}; {:.1} GB/s of weights)\n\
         on {}{} in {}, with {}\n",
        decode * bytes_per_token as f64 / 1e9,
        options.device,
        simd.map(|simd| format!(" ({simd}, {threads} threads)")).unwrap_or_default(),
        options.dtype_for(&model),
        options.decisions()
    );
    let timing = Timing {
        prompt_tokens,
        decode_tokens,
        options: session.options(),
        prefill_tokens_per_s: prefill,
        decode_tokens_per_s: decode,
        prefill_range,
        decode_range,
        bytes_per_token,
        simd,
        threads,
        latency_s: f64::from(prompt_tokens) / prefill + f64::from(decode_tokens) / decode,
    };
    console.result(text, &timing)?;
    Ok(Outcome::Passed)
}

/// A decode step reads one row of the embedding, and only the experts that the router chose.
fn bytes_per_token(model: &Model) -> u64 {
    let read = |Module { role, encoding, .. }: &Module| match model.settings.moe() {
        _ if role.class == Class::Embedding || role.place.in_tower => 0,
        Some(Moe { router, .. }) if role.place.expert.is_some() => {
            encoding.bytes(role.shape) * router.top_k / router.experts
        }
        _ => encoding.bytes(role.shape),
    };
    model.modules().iter().map(read).sum::<usize>() as u64
}
