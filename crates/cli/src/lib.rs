//! The command line: parses arguments, calls the libraries and prints.

mod bench;
mod bisect;
mod check;
mod common;
mod console;
mod convert;
mod diff;
mod eval;
mod hosting;
mod inspect;
mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;

use crate::console::Console;

/// Convert, run and debug LLM checkpoints.
///
/// Exit status: 0 for success or agreement, 1 for a divergence or a failed proof, 2 for trouble.
#[derive(Parser)]
#[command(name = "bloomery", version)]
enum Verb {
    Convert(convert::Args),
    Diff(diff::Args),
    Run(run::Args),
    Eval(eval::Args),
    Inspect(inspect::Args),
    Bisect(bisect::Args),
    Check(check::Args),
    Bench(bench::Args),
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
    execute(&Verb::parse())
}

pub fn main_convert() -> ExitCode {
    execute(&Verb::Convert(parse_alone("bloomery-convert")))
}

pub fn main_diff() -> ExitCode {
    execute(&Verb::Diff(parse_alone("bloomery-diff")))
}

/// Parses one verb's arguments for the program that equals it.
fn parse_alone<A: Parser>(name: &'static str) -> A {
    let matches = A::command().name(name).version(env!("CARGO_PKG_VERSION")).get_matches();
    A::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn execute(verb: &Verb) -> ExitCode {
    let common = match verb {
        Verb::Convert(args) => &args.common,
        Verb::Diff(args) => &args.common,
        Verb::Run(args) => &args.common,
        Verb::Eval(args) => &args.common,
        Verb::Inspect(args) => &args.common,
        Verb::Bisect(args) => &args.common,
        Verb::Check(args) => &args.common,
        Verb::Bench(args) => &args.common,
    };
    let console = Console::new(common.json);
    let work = || {
        common.start_threads()?;
        // On a thread of the pool, parallel work starts without waking another first.
        rayon::scope(|_| match verb {
            Verb::Convert(args) => convert::run(args, &console),
            Verb::Diff(args) => diff::run(args, &console),
            Verb::Run(args) => run::run(args, &console),
            Verb::Eval(args) => eval::run(args, &console),
            Verb::Inspect(args) => inspect::run(args, &console),
            Verb::Bisect(args) => bisect::run(args, &console),
            Verb::Check(args) => check::run(args, &console),
            Verb::Bench(args) => bench::run(args, &console),
        })
    };
    // Whatever goes wrong, the status must not be mistaken for a verdict.
    let bug = |_| {
        Err(anyhow::anyhow!(
            "bloomery stopped on a bug of its own; please report the message above"
        ))
    };
    match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug) {
        Ok(Outcome::Passed) => ExitCode::SUCCESS,
        Ok(Outcome::Failed) => ExitCode::FAILURE,
        Ok(Outcome::Unfinished) => ExitCode::from(TROUBLE),
        Err(error) => {
            console.error(&error);
            ExitCode::from(TROUBLE)
        }
    }
}
