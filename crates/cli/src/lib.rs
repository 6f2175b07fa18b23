//! The command line: parses arguments, calls the libraries and prints.

#![doc(hidden)]

mod bench;
mod bisect;
mod capture;
mod check;
mod common;
mod completions;
mod console;
mod convert;
mod diff;
mod endpoint;
mod eval;
mod heap;
mod hosting;
mod inspect;
mod run;
mod signals;
mod version;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use bloomery_checkpoint::internal::mapped;
use clap::{Command, CommandFactory, FromArgMatches, Parser};

use crate::common::Common;
use crate::console::Console;

/// Convert, run and debug LLM checkpoints.
///
/// Exit status: 0 for success or agreement, 1 for a divergence or a failed check, 2 for any other
/// error.
#[derive(Parser)]
#[command(name = "bloomery")]
enum Subcommands {
    Convert(convert::Args),
    Diff(diff::Args),
    Capture(capture::Args),
    Run(run::Args),
    Eval(eval::Args),
    Inspect(inspect::Args),
    Bisect(bisect::Args),
    Check(check::Args),
    Bench(bench::Args),
    Completions(completions::Args),
}

/// The arguments of a subcommand that works on models.
trait Subcommand: Sync {
    /// Whether it starts other programs, which an interrupt must end first.
    const STARTS_ENGINES: bool = false;

    /// The shared arguments, and each name that may be a hub id.
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>);
}

/// How a subcommand that printed a result ended.
#[derive(PartialEq)]
enum Outcome {
    Passed,
    Failed,
    /// Part of the work could not run. The printed result says which.
    Unfinished,
}

const EXIT_ERROR: u8 = 2;

pub fn main() -> ExitCode {
    let [program, ..] = programs();
    match parse(program) {
        Subcommands::Convert(args) => execute(args, convert::run),
        Subcommands::Diff(args) => execute(args, diff::run),
        Subcommands::Capture(args) => {
            let console = Console::new(args.json);
            conclude(guarded(|| capture::run(&args, &console)), &console)
        }
        Subcommands::Run(args) => execute(args, run::run),
        Subcommands::Eval(args) => execute(args, eval::run),
        Subcommands::Inspect(args) => execute(args, inspect::run),
        Subcommands::Bisect(args) => execute(args, bisect::run),
        Subcommands::Check(args) => execute(args, check::run),
        Subcommands::Bench(args) => execute(args, bench::run),
        Subcommands::Completions(args) => {
            let console = Console::new(false);
            conclude(completions::run(&args, programs(), &console), &console)
        }
    }
}

pub fn main_convert() -> ExitCode {
    let [_, program, _] = programs();
    execute(parse(program), convert::run)
}

pub fn main_diff() -> ExitCode {
    let [.., program] = programs();
    execute(parse(program), diff::run)
}

/// `bloomery`, and the two programs that are the same as one of its subcommands.
fn programs() -> [Command; 3] {
    [
        Subcommands::command(),
        convert::Args::command().name("bloomery-convert"),
        diff::Args::command().name("bloomery-diff"),
    ]
}

fn parse<A: FromArgMatches>(program: Command) -> A {
    let matches = version::with_flags(program).get_matches();
    A::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn execute<V: Subcommand>(mut args: V, run: fn(&V, &Console) -> Result<Outcome>) -> ExitCode {
    heap::keep_freed_memory();
    let console = Console::new(args.parts().0.json);
    let work = || {
        let (common, names) = args.parts();
        common.pin_revision(names)?;
        signals::watch(V::STARTS_ENGINES)?;
        common.start_threads()?;
        // On a thread of the pool, parallel work starts without waking another first.
        let args = &args;
        rayon::scope(|_| run(args, &console))
    };
    let outcome = guarded(work);
    // A file that changed under us explains whatever failed next. Engines rightly rewrite theirs.
    let explain = |error| match mapped::check_all() {
        Err(changed) if !V::STARTS_ENGINES => changed.into(),
        _ => error,
    };
    conclude(outcome.map_err(explain), &console)
}

/// Whatever goes wrong, the status must not be mistaken for a verdict.
fn guarded(work: impl FnOnce() -> Result<Outcome>) -> Result<Outcome> {
    let bug = |_| Err(anyhow!("bloomery hit an internal error; please report the message above"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug)
}

fn conclude(outcome: Result<Outcome>, console: &Console) -> ExitCode {
    match outcome {
        Ok(Outcome::Passed) => ExitCode::SUCCESS,
        Ok(Outcome::Failed) => ExitCode::FAILURE,
        Ok(Outcome::Unfinished) => ExitCode::from(EXIT_ERROR),
        Err(error) => {
            console.error(&error);
            ExitCode::from(EXIT_ERROR)
        }
    }
}
