//! `bloomery check`.

use std::path::PathBuf;

use anyhow::Result;
use bloomery_verify::internal::bisect::{Draft, Prints};
use bloomery_verify::internal::check::{CaseReport, Grade, check, record};
use bloomery_verify::internal::{OutputKind, check_outputs};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::common::Common;
use crate::console::Console;
use crate::hosting::CaseInput;
use crate::{Outcome, Subcommand};

/// Run a folder of regression cases, or record one
///
/// Exits 0 if every case passes, 1 on a regression, and 2 if there is no case or one could not run.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  bloomery check cases --junit junit.xml --markdown summary.md
  bloomery check cases --record int4 --model source --convert \"--quantize W4A16\"
  bloomery check cases --record live --model source --url http://127.0.0.1:8080/v1
  bloomery check cases --record mine --model source -- ./engine {model} --ids {ids} --dump {dump}")]
pub struct Args {
    /// A folder to search recursively for NAME.case.toml files, or one case file
    dir: PathBuf,

    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Also write the results as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,

    #[command(flatten)]
    recording: Recording,

    #[command(flatten)]
    input: CaseInput,

    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Recording")]
struct Recording {
    /// Run a new case and, if it passes, write it as DIR/NAME.case.toml
    #[arg(long, value_name = "NAME", requires = "model")]
    record: Option<String>,

    /// The model that the engine loads: a folder, a GGUF file or a hub id
    #[arg(long, requires = "record")]
    model: Option<PathBuf>,

    /// A trace or a model that is known to be correct [default: a new trace of MODEL, written
    /// beside the case]
    #[arg(long, value_name = "REF", requires = "record")]
    reference: Option<PathBuf>,

    /// Convert MODEL first, with these options of `bloomery convert`, split at spaces. Repeat it for more steps
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, requires = "record")]
    convert: Vec<String>,

    /// How COMMAND prints the tokens that it generates [default: they are not checked]
    #[arg(long, requires = "command", value_parser = PossibleValuesParser::new(["ids", "text"]).map(|form| if form == "ids" { Prints::Ids } else { Prints::Text }))]
    prints: Option<Prints>,

    /// The URL of a server to check. If COMMAND starts it, both may hold {port}
    #[arg(long, requires = "record", conflicts_with = "prints")]
    url: Option<String>,

    /// The name that the server has for the model [default: its only one, or the one named like REF]
    #[arg(long, value_name = "NAME", requires = "url")]
    served_model: Option<String>,

    /// Overwrite an existing case with the same name
    #[arg(long, requires = "record")]
    force: bool,

    /// The engine's command [default: bloomery runs MODEL]
    #[arg(last = true, requires = "record")]
    command: Vec<String>,
}

impl Args {
    fn draft(&self) -> Draft {
        let (recording, mut draft) = (&self.recording, self.input.draft());
        let split = |options: &String| options.split_whitespace().map(String::from).collect();
        (draft.reference, draft.model) = (recording.reference.clone(), recording.model.clone());
        draft.convert = recording.convert.iter().map(split).collect();
        (draft.command, draft.prints) = (recording.command.clone(), recording.prints);
        (draft.url, draft.served_model) = (recording.url.clone(), recording.served_model.clone());
        draft
    }
}

impl Subcommand for Args {
    const STARTS_ENGINES: bool = true;

    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>) {
        (
            &self.common,
            self.recording.model.iter_mut().chain(&mut self.recording.reference).collect(),
        )
    }
}

pub fn run(args: &Args, console: &Console) -> Result<Outcome> {
    check_outputs(
        &[(OutputKind::Junit, &args.junit), (OutputKind::Markdown, &args.markdown)],
        &[Some(&args.dir), args.recording.model.as_ref(), args.recording.reference.as_ref()],
    )?;
    let show = |case: &CaseReport| {
        if !console.json {
            // If stdout is broken, the error is reported when the totals are printed.
            let _ = console.print(&case.to_string());
            case.more().for_each(|line| console.say(format_args!("       {line}")));
        }
    };
    let summary =
        args.input.host(&args.common, console, |host| match &args.recording.record {
            Some(name) => record(&args.dir, name, &args.draft(), args.recording.force, host)
                .inspect(|summary| summary.cases.iter().for_each(show)),
            None => check(&args.dir, host, show),
        })??;
    if args.recording.record.is_some() && summary.status != Grade::Passed {
        console.say("nothing was recorded, as the case does not pass");
    }
    if let Some(path) = &args.junit {
        OutputKind::Junit.write(path, &summary.to_junit())?;
    }
    if let Some(path) = &args.markdown {
        OutputKind::Markdown.write(path, &summary.to_markdown())?;
    }
    console.result(&summary, &summary)?;
    Ok(match summary.status {
        Grade::Passed => Outcome::Passed,
        Grade::Failed => Outcome::Failed,
        Grade::Error => Outcome::Unfinished,
    })
}
