//! `bloomery inspect`.

use std::path::PathBuf;

use anyhow::Result;
use bloomery_verify::internal::inspect::inspect;

use crate::common::Common;
use crate::console::Console;
use crate::{Outcome, Verb};

/// Find what is wrong with a model or a trace, with no reference
///
/// Exits 0 if nothing was found or there are only warnings, 1 on a finding that would garble
/// output, and 2 if the input cannot be read.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery inspect out                    a checkpoint's ledger, formats, weights and tokenizer
  bloomery inspect engine.safetensors     a trace's stages, and how near they come to f16's limit")]
pub struct Args {
    /// A model folder, a GGUF file, a hub id or a trace file
    #[arg(value_name = "MODEL|TRACE")]
    subject: PathBuf,

    #[command(flatten)]
    common: Common,
}

impl Verb for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, vec![&mut self.subject])
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let inspection = inspect(&args.subject, console)?;
    console.result(&inspection, &inspection)?;
    Ok(if inspection.passed() { Outcome::Passed } else { Outcome::Failed })
}
