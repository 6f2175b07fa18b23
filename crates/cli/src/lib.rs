//! The command line: parses arguments, calls the libraries and prints.

#![doc(hidden)]

mod bench;
mod bisect;
mod check;
mod common;
mod completions;
mod console;
mod convert;
mod diff;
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
use clap::{Command, CommandFactory, FromArgMatches, Parser};

use crate::common::Common;
use crate::console::Console;

/// Convert, run and debug LLM checkpoints.
///
/// Exit status: 0 for success or agreement, 1 for a divergence or a failed proof, 2 for trouble.
#[derive(Parser)]
#[command(name = "bloomery")]
enum Verbs {
    Convert(convert::Args),
    Diff(diff::Args),
    Run(run::Args),
    Eval(eval::Args),
    Inspect(inspect::Args),
    Bisect(bisect::Args),
    Check(check::Args),
    Bench(bench::Args),
    Completions(completions::Args),
}

/// The arguments of a verb that works on models.
trait Verb: Sync {
    /// Whether it starts other programs, which an interrupt must end first.
    const HAS_ENGINES: bool = false;

    /// The shared arguments, and each name that may be a hub id.
    fn parts(&mut self) -> (&Common, Vec<&mut PathBuf>);
}

/// How a verb that gave a result ended.
#[derive(PartialEq)]
enum Outcome {
    Passed,
    Failed,
    /// A part of it could not run, which its result says.
    Unfinished,
}

const TROUBLE: u8 = 2;

pub fn main() -> ExitCode {
    let [program, ..] = programs();
    match parse(program) {
        Verbs::Convert(args) => execute(args, convert::run),
        Verbs::Diff(args) => execute(args, diff::run),
        Verbs::Run(args) => execute(args, run::run),
        Verbs::Eval(args) => execute(args, eval::run),
        Verbs::Inspect(args) => execute(args, inspect::run),
        Verbs::Bisect(args) => execute(args, bisect::run),
        Verbs::Check(args) => execute(args, check::run),
        Verbs::Bench(args) => execute(args, bench::run),
        Verbs::Completions(args) => {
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

/// `bloomery`, and the two programs that equal one of its verbs.
fn programs() -> [Command; 3] {
    [
        Verbs::command(),
        convert::Args::command().name("bloomery-convert"),
        diff::Args::command().name("bloomery-diff"),
    ]
}

fn parse<A: FromArgMatches>(program: Command) -> A {
    let matches = version::with_flags(program).get_matches();
    A::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn execute<V: Verb>(mut args: V, run: fn(&V, &Console) -> Result<Outcome>) -> ExitCode {
    heap::keep_freed_memory();
    let console = Console::new(args.parts().0.json);
    let work = || {
        let (common, names) = args.parts();
        common.pin_revision(names)?;
        signals::watch(V::HAS_ENGINES)?;
        common.start_threads()?;
        // On a thread of the pool, parallel work starts without waking another first.
        let args = &args;
        rayon::scope(|_| run(args, &console))
    };
    // Whatever goes wrong, the status must not be mistaken for a verdict.
    let bug =
        |_| Err(anyhow!("bloomery stopped on a bug of its own; please report the message above"));
    conclude(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug), &console)
}

fn conclude(outcome: Result<Outcome>, console: &Console) -> ExitCode {
    match outcome {
        Ok(Outcome::Passed) => ExitCode::SUCCESS,
        Ok(Outcome::Failed) => ExitCode::FAILURE,
        Ok(Outcome::Unfinished) => ExitCode::from(TROUBLE),
        Err(error) => {
            console.error(&error);
            ExitCode::from(TROUBLE)
        }
    }
}
