//! `bloomery bisect`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bloomery_verify::internal::bisect::{Case, Error, bisect};

use crate::common::Common;
use crate::console::Console;
use crate::hosting::CaseInput;
use crate::{Outcome, Verb};

/// Find the narrowest change of an engine's build decisions that restores agreement
///
/// Exits 0 if it finds a fix or there is nothing to fix, 1 if there is no fix or a proof of it
/// fails, and 2 on trouble. An interrupted search goes on when it is run again.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery bisect llama-cpp.toml                       any engine, as a case file describes it
  bloomery bisect ref.safetensors out --device cuda    bloomery's own decisions")]
pub struct Args {
    /// A case file; or, before MODEL, what is right: a trace or a model
    #[arg(value_name = "CASE|REF")]
    first: PathBuf,

    /// The model for bloomery itself to run
    model: Option<PathBuf>,

    #[command(flatten)]
    input: CaseInput,

    /// Where to keep the runs until the search ends [default: beside CASE, or bisect.journal.json]
    #[arg(long, value_name = "FILE")]
    journal: Option<PathBuf>,

    #[command(flatten)]
    common: Common,
}

impl Verb for Args {
    const HAS_ENGINES: bool = true;

    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, self.model.iter_mut().chain([&mut self.first]).collect())
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    let (case, journal) = if args.model.is_some() {
        let mut draft = args.input.draft();
        (draft.reference, draft.model) = (Some(args.first.clone()), args.model.clone());
        (Case::from_draft(&draft)?, "bisect.journal.json".into())
    } else {
        ensure!(
            args.first.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")),
            "{} is not a case file\n\nhint: pass a .toml file, or REF and MODEL",
            args.first.display()
        );
        (Case::open(&args.first)?, args.first.with_extension("journal.json"))
    };
    let journal = args.journal.as_ref().unwrap_or(&journal);
    let found = match args.input.host(&args.common, console, |host| bisect(&case, journal, host))? {
        Err(Error::Interrupted) => bail!("interrupted\n\nhint: the same command goes on from here"),
        found => found?,
    };
    console.result(&found, &found)?;
    Ok(if found.passed() { Outcome::Passed } else { Outcome::Failed })
}
