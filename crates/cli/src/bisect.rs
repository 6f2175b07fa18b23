//! `bloomery bisect`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bloomery_verify::internal::bisect::{Case, Error, bisect};
use bloomery_verify::internal::endpoint::is_url;

use crate::common::Common;
use crate::console::Console;
use crate::hosting::CaseInput;
use crate::{Outcome, Subcommand};

/// Find the engine flags that cause a fault, and the smallest change that fixes it
///
/// Exits 0 if it finds a fix or there is nothing to fix, 1 if there is no fix or the fix fails its
/// final checks, and 2 on any other error. Run the same command again to resume an interrupted
/// search.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery bisect llama-cpp.toml                       any engine, as a case file describes it
  bloomery bisect ref.safetensors out --device cuda    bloomery's own fusions and dtype")]
pub struct Args {
    /// A case file that describes the engine (see docs/bisect.md); or, if MODEL follows, a trace or
    /// a model that is known to be correct
    #[arg(value_name = "CASE|REF")]
    first: PathBuf,

    /// The model to run, with bloomery itself as the engine
    model: Option<PathBuf>,

    #[command(flatten)]
    input: CaseInput,

    /// The file that records finished runs, so that a search can resume [default: beside CASE, or
    /// bisect.journal.json]
    #[arg(long, value_name = "FILE")]
    journal: Option<PathBuf>,

    #[command(flatten)]
    common: Common,
}

impl Subcommand for Args {
    const STARTS_ENGINES: bool = true;

    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (&self.common, self.model.iter_mut().chain([&mut self.first]).collect())
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    ensure!(
        !args.model.as_deref().and_then(Path::to_str).is_some_and(is_url),
        "a server that runs already has no flags to search\n\nhint: write a case with its `url`, and the `command` that starts it; see docs/bisect.md"
    );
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
        Err(Error::Interrupted) => {
            bail!("interrupted\n\nhint: run the same command again to resume")
        }
        found => found?,
    };
    console.result(&found, &found)?;
    Ok(if found.passed() { Outcome::Passed } else { Outcome::Failed })
}
