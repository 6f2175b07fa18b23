//! Holds graph, weights and input fixed, and finds the narrowest change of an engine's decisions
//! that restores agreement. See docs/bisect.md.

mod arms;
mod explain;
pub(crate) mod harness;
mod journal;
mod report;
mod search;

use std::path::Path;

use arms::Arms;
use harness::{Build, Outcome, Rig, Timed, compare_latency, counted};
pub use harness::{
    Case, Draft, Error, Explanation, Host, Latency, Prints, Proof, Proofs, Result, Standing,
    Symptom,
};
use journal::Journal;
pub use report::{ArmReport, Bisection, Change, Conclusion};
use search::{Answer, Arm, search};

/// An agreement counts once this many runs have all shown it.
const CONFIRMATIONS: usize = 3;
/// The same, once any arm has been flaky. A fault of every other run then passes once in a thousand.
const WARY_CONFIRMATIONS: usize = 10;

/// Searches the decisions of `case`. Each run is entered in the file `journal`, from which an
/// interrupted search goes on, and which a finished one removes.
pub fn bisect(case: &Case, journal: &Path, host: &Host) -> Result<Bisection> {
    let rig = Rig::prepare(case, host)?;
    let arms = Arms::new(&rig, Journal::open(journal, &rig)?);
    let mut inquiry = Inquiry { arms, watched: Vec::new() };
    let bisection = inquiry.conclude();
    let unfinished = match bisection {
        Ok(_) => false,
        Err(Error::Interrupted) => true,
        // A start that did not run is run again once it has been mended.
        Err(_) => !inquiry.watched.is_empty(),
    };
    if !unfinished {
        inquiry.arms.journal.close()?;
    }
    bisection
}

struct Inquiry<'a> {
    arms: Arms<'a>,
    /// The sets of taps that have shown a fault. An arm agrees if it does with each.
    watched: Vec<usize>,
}

impl Inquiry<'_> {
    fn conclude(&mut self) -> Result<Bisection> {
        let (rig, start) = (self.arms.rig, self.arms.rig.start());
        self.run_start()?;
        let fixes = if self.watched.is_empty() { vec![start.clone()] } else { self.find_fixes()? };
        let mut report = Bisection::new(rig);
        let Some((fix, others)) = fixes.split_first() else {
            let safest = self.safest();
            report.remaining = explain::remaining(&mut self.arms, &safest, &self.watched)?;
            report.add_arms(&self.arms, None);
            return Ok(report);
        };
        report.conclusion = if *fix == start { Conclusion::Agree } else { Conclusion::Fixed };
        report.alternatives =
            others.iter().map(|arm| self.arms.changes(arm).into_iter().collect()).collect();
        let build = self.arms.take_build(fix)?;
        report.changes = explain::changes(&mut self.arms, fix, &self.watched)?;
        report.proofs = Some(self.prove(&build)?);
        report.add_arms(&self.arms, Some(fix));
        Ok(report)
    }

    /// Runs the start with each set of taps, and watches the first that shows a fault.
    fn run_start(&mut self) -> Result<()> {
        let rig = self.arms.rig;
        let starts: Vec<_> =
            self.arms.tap_sets().map(|set| self.arms.tapped(&rig.start(), set)).collect();
        for start in &starts {
            self.arms.repeat(start, 1)?;
            if let Outcome::Trouble(trouble) = self.arms.runs(start)[0] {
                return Err(Error::refused(
                    format!("{} gives no verdict: {trouble}", self.arms.describe(start)),
                    "a search needs a first build that runs, and dumps something to compare",
                ));
            }
        }
        for (set, start) in starts.iter().enumerate() {
            // A second run shows whether a divergence comes every time.
            let count = if self.arms.repeat(start, 1)?.agrees() { CONFIRMATIONS } else { 2 };
            if !self.arms.repeat(start, count)?.agrees() {
                self.watched.push(set);
                break;
            }
        }
        Ok(())
    }

    /// Taps are no remedy, so they stay as they start.
    fn safest(&self) -> Arm {
        let last = self.arms.rig.decisions.iter().map(|decision| decision.values.len() - 1);
        self.arms.tapped(&last.collect::<Arm>(), 0)
    }

    /// Searches until the fixes found hold up when they are repeated, and with every set of taps.
    fn find_fixes(&mut self) -> Result<Vec<Arm>> {
        'search: loop {
            let fixes = search(&self.safest(), |arm| self.answer(arm))?;
            // The first fix comes last, so that its build is at hand for the proofs.
            for fix in fixes.iter().rev() {
                for set in self.arms.tap_sets().rev() {
                    let (arm, watched) = (self.arms.tapped(fix, set), self.watched.contains(&set));
                    let count = match self.arms.all().iter().any(|(_, outcome)| outcome.is_flaky())
                    {
                        _ if !watched => 1,
                        true => WARY_CONFIRMATIONS,
                        false => CONFIRMATIONS,
                    };
                    if !self.arms.repeat(&arm, count)?.agrees() {
                        self.watched.extend((!watched).then_some(set));
                        continue 'search;
                    }
                }
            }
            return Ok(fixes);
        }
    }

    fn answer(&mut self, arm: &[usize]) -> Result<Answer> {
        for &set in &self.watched {
            let arm = self.arms.tapped(arm, set);
            let Some(outcome) =
                Some(self.arms.repeat(&arm, 1)?).filter(|outcome| !outcome.agrees())
            else {
                continue;
            };
            let stages = |outcome: &Outcome| -> Vec<_> {
                outcome.symptoms().iter().map(|symptom| symptom.stage.clone()).collect()
            };
            let start = self.arms.known(&self.arms.start_beside(&arm));
            return Ok(match outcome {
                Outcome::Trouble(_) => Answer::Unknown,
                _ if start.is_some_and(|start| stages(&start) == stages(&outcome)) => {
                    Answer::Unchanged
                }
                _ => Answer::Diverges,
            });
        }
        Ok(Answer::Agrees)
    }

    fn prove(&mut self, fix: &Build) -> Result<Proofs> {
        let rig = self.arms.rig;
        (rig.host.say)("proving the tokens");
        let tokens = rig.prove_tokens(fix)?;
        let latency = match fix.arm == rig.start() {
            true => Standing::NotMade.with("nothing was changed"),
            false => self.prove_latency(fix)?,
        };
        Ok(Proofs { tensors: self.prove_tensors(&fix.arm), tokens, latency })
    }

    fn prove_tensors(&self, fix: &[usize]) -> Proof {
        let arms: Vec<_> = self.arms.tap_sets().map(|set| self.arms.tapped(fix, set)).collect();
        let mut outcomes = arms.iter().filter_map(|arm| self.arms.known(arm));
        if let Some(outcome) = outcomes.find(|outcome| !outcome.agrees()) {
            return Standing::Failed.with(outcome);
        }
        let view = self.arms.first_view(&arms[0]).expect("an arm that agrees has a view");
        let runs = counted(arms.iter().map(|arm| self.arms.runs(arm).len()).sum(), "run");
        let taps = if arms.len() > 1 { ", with every set of taps" } else { "" };
        Standing::Passed.with(format_args!("{view}; they agree in all {runs}{taps}"))
    }

    fn prove_latency(&mut self, fix: &Build) -> Result<Proof> {
        let (rig, spec) = (self.arms.rig, &self.arms.rig.case.spec);
        let start = self.arms.take_build(&rig.start())?;
        // A case's own baseline is another arm than the start, and its limit is for that one.
        let max_ratio = spec.max_ratio().filter(|_| spec.baseline().is_none());
        (rig.host.say)("timing the start and the fix in turns");
        let time = |side| rig.time(if side == Timed::Baseline { &start } else { fix });
        Ok(match compare_latency(spec.repeats(), max_ratio, time)? {
            Ok(latency) => latency.proof(max_ratio, "the start", rig.timing_method()),
            Err((Timed::Arm, trouble)) => Standing::Error.with(trouble),
            Err((Timed::Baseline, trouble)) => {
                Standing::NotMade.with(format_args!("the start cannot be timed: {trouble}"))
            }
        })
    }
}
