//! `bloomery inspect`.

use std::path::PathBuf;

use anyhow::Result;
use bloomery_checkpoint::internal::mapped;
use bloomery_verify::internal::inspect::inspect;

use crate::common::Common;
use crate::console::Console;
use crate::{Outcome, Subcommand};

/// Check a model or a trace for faults, without a reference
///
/// Exits 0 if nothing was found or there are only warnings, 1 on a finding that would garble
/// output, and 2 if the input cannot be read.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery inspect out                    a checkpoint's tensor names, formats, weights and tokenizer
  bloomery inspect engine.safetensors     a trace's tensors, and how close they come to overflowing f16")]
pub struct Args {
    /// A model folder, a GGUF file, a hub id or a trace file
    #[arg(value_name = "MODEL|TRACE")]
    subject: PathBuf,

    #[command(flatten)]
    common: Common,
}

impl Subcommand for Args {
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, vec![&mut self.subject])
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let inspection = inspect(&args.subject, console)?;
    mapped::check_all()?;
    console.result(&inspection, &inspection)?;
    Ok(if inspection.passed() { Outcome::Passed } else { Outcome::Failed })
}
