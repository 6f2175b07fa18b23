//! Finds the smallest change of an engine's settings that makes it agree with the reference, while
//! the model, the weights and the input stay fixed. See docs/bisect.md.

mod explain;
pub(crate) mod harness;
mod journal;
mod report;
mod search;
mod trials;

use std::path::Path;

use harness::{Build, CaseRunner, Outcome, Timed, compare_latency, counted};
pub use harness::{
    Case, Draft, Error, Explanation, Host, Latency, Prints, Proof, ProofStatus, Proofs, Result,
    Symptom,
};
use journal::Journal;
pub use report::{Bisection, Change, Conclusion, TrialReport};
use search::{Answer, Combination, search};
use trials::Trials;

/// A combination counts as agreeing once this many runs have all agreed.
const CONFIRMATIONS: usize = 3;
/// The same, once any combination has been flaky. A fault that appears in half of the runs then
/// passes once in a thousand searches.
const CONFIRMATIONS_IF_FLAKY: usize = 10;

/// Searches the settings of `case`. Each run is recorded in the file `journal`, so that an
/// interrupted search can resume. A finished search removes that file.
pub fn bisect(case: &Case, journal: &Path, host: &Host) -> Result<Bisection> {
    let runner = CaseRunner::prepare(case, host)?;
    let trials = Trials::new(&runner, Journal::open(journal, &runner)?);
    let mut bisector = Bisector { trials, failing_levels: Vec::new() };
    let bisection = bisector.run();
    let unfinished = match bisection {
        Ok(_) => false,
        Err(Error::Interrupted) => true,
        // If the original settings failed to run, that run is forgotten, so that it is tried again.
        Err(_) => !bisector.failing_levels.is_empty(),
    };
    if !unfinished {
        bisector.trials.journal.close()?;
    }
    bisection
}

struct Bisector<'a> {
    trials: Trials<'a>,
    /// The dump levels at which a fault has appeared. A combination must agree at each of them.
    failing_levels: Vec<usize>,
}

impl Bisector<'_> {
    fn run(&mut self) -> Result<Bisection> {
        let (runner, start) = (self.trials.runner, self.trials.runner.start());
        self.run_start()?;
        let fixes =
            if self.failing_levels.is_empty() { vec![start.clone()] } else { self.find_fixes()? };
        let mut report = Bisection::new(runner);
        let Some((fix, others)) = fixes.split_first() else {
            let safest = self.safest();
            report.remaining = explain::remaining(&mut self.trials, &safest, &self.failing_levels)?;
            report.add_trials(&self.trials, None);
            return Ok(report);
        };
        report.conclusion = if *fix == start { Conclusion::Agree } else { Conclusion::Fixed };
        report.alternatives = others
            .iter()
            .map(|combination| self.trials.changes(combination).into_iter().collect())
            .collect();
        let build = self.trials.take_build(fix)?;
        report.changes = explain::changes(&mut self.trials, fix, &self.failing_levels)?;
        report.proofs = Some(self.prove(&build)?);
        report.add_trials(&self.trials, Some(fix));
        Ok(report)
    }

    /// Runs the original settings at each dump level, and notes the first level that shows a fault.
    fn run_start(&mut self) -> Result<()> {
        let runner = self.trials.runner;
        let starts: Vec<_> = self
            .trials
            .dump_levels()
            .map(|level| self.trials.at_dump_level(&runner.start(), level))
            .collect();
        for start in &starts {
            self.trials.repeat(start, 1)?;
            if let Outcome::NoVerdict(failure) = self.trials.runs(start)[0] {
                return Err(Error::refused(
                    format!("no verdict with {}: {failure}", self.trials.describe(start)),
                    "the engine must run with its original settings, and dump something to compare",
                ));
            }
        }
        for (level, start) in starts.iter().enumerate() {
            // A second run shows whether a divergence comes every time.
            let count = if self.trials.repeat(start, 1)?.agrees() { CONFIRMATIONS } else { 2 };
            if !self.trials.repeat(start, count)?.agrees() {
                self.failing_levels.push(level);
                break;
            }
        }
        Ok(())
    }

    /// The safest value of every setting, except the dump level, which is never a fix.
    fn safest(&self) -> Combination {
        let last = self.trials.runner.settings.iter().map(|setting| setting.values.len() - 1);
        self.trials.at_dump_level(&last.collect::<Combination>(), 0)
    }

    /// Searches until the fixes found hold up when they are repeated, and at every dump level.
    fn find_fixes(&mut self) -> Result<Vec<Combination>> {
        'search: loop {
            let fixes = search(&self.safest(), |combination| self.answer(combination))?;
            // The first fix comes last, so that its build is at hand for the proofs.
            for fix in fixes.iter().rev() {
                for level in self.trials.dump_levels().rev() {
                    let combination = self.trials.at_dump_level(fix, level);
                    let has_failed = self.failing_levels.contains(&level);
                    let count =
                        match self.trials.all().iter().any(|(_, outcome)| outcome.is_flaky()) {
                            _ if !has_failed => 1,
                            true => CONFIRMATIONS_IF_FLAKY,
                            false => CONFIRMATIONS,
                        };
                    if !self.trials.repeat(&combination, count)?.agrees() {
                        self.failing_levels.extend((!has_failed).then_some(level));
                        continue 'search;
                    }
                }
            }
            return Ok(fixes);
        }
    }

    fn answer(&mut self, combination: &[usize]) -> Result<Answer> {
        for &level in &self.failing_levels {
            let combination = self.trials.at_dump_level(combination, level);
            let Some(outcome) =
                Some(self.trials.repeat(&combination, 1)?).filter(|outcome| !outcome.agrees())
            else {
                continue;
            };
            let stages = |outcome: &Outcome| -> Vec<_> {
                outcome.symptoms().iter().map(|symptom| symptom.stage.clone()).collect()
            };
            let start = self.trials.known(&self.trials.start_at_level_of(&combination));
            return Ok(match outcome {
                Outcome::NoVerdict(_) => Answer::Unknown,
                _ if start.is_some_and(|start| stages(&start) == stages(&outcome)) => {
                    Answer::Unchanged
                }
                _ => Answer::Diverges,
            });
        }
        Ok(Answer::Agrees)
    }

    fn prove(&mut self, fix: &Build) -> Result<Proofs> {
        let runner = self.trials.runner;
        (runner.host.say)("checking the generated tokens");
        let tokens = runner.prove_tokens(fix)?;
        let latency = match fix.combination == runner.start() {
            true => ProofStatus::NotMade.with("nothing was changed"),
            false => self.prove_latency(fix)?,
        };
        Ok(Proofs { tensors: self.prove_tensors(&fix.combination), tokens, latency })
    }

    fn prove_tensors(&self, fix: &[usize]) -> Proof {
        let all: Vec<_> =
            self.trials.dump_levels().map(|level| self.trials.at_dump_level(fix, level)).collect();
        let mut outcomes = all.iter().filter_map(|combination| self.trials.known(combination));
        if let Some(outcome) = outcomes.find(|outcome| !outcome.agrees()) {
            return ProofStatus::Failed.with(outcome);
        }
        let compared =
            self.trials.first_compared(&all[0]).expect("a combination that agrees was compared");
        let runs =
            counted(all.iter().map(|combination| self.trials.runs(combination).len()).sum(), "run");
        let levels = if all.len() > 1 { ", with every set of dumped tensors" } else { "" };
        ProofStatus::Passed.with(format_args!("{compared}; they agree in all {runs}{levels}"))
    }

    fn prove_latency(&mut self, fix: &Build) -> Result<Proof> {
        let (runner, spec) = (self.trials.runner, &self.trials.runner.case.spec);
        let start = self.trials.take_build(&runner.start())?;
        // If the case has its own baseline, `max_ratio` is relative to that and not to the original
        // settings.
        let max_ratio = spec.max_ratio().filter(|_| spec.baseline().is_none());
        (runner.host.say)("timing the original settings and the fix alternately");
        let time = |side| runner.time(if side == Timed::Baseline { &start } else { fix });
        Ok(match compare_latency(spec.repeats(), max_ratio, time)? {
            Ok(latency) => {
                latency.proof(max_ratio, "the original settings'", runner.timing_method())
            }
            Err((Timed::Candidate, failure)) => ProofStatus::Error.with(failure),
            Err((Timed::Baseline, failure)) => ProofStatus::NotMade
                .with(format_args!("the original settings cannot be timed: {failure}")),
        })
    }
}
