//! Runs arms no more often than needed, and says what each has come to over all its runs.

use super::harness::{Build, Kind, Outcome, Result, Rig, Trouble, View, counted};
use super::journal::Journal;
use super::search::{Arm, with};

pub struct Arms<'a> {
    pub rig: &'a Rig<'a>,
    pub journal: Journal,
    /// The decision that chooses the taps.
    pub taps: Option<usize>,
    /// The start's build and the latest one, where the proofs need builds.
    builds: Vec<Build>,
}

impl<'a> Arms<'a> {
    pub fn new(rig: &'a Rig<'a>, journal: Journal) -> Self {
        let taps = rig.decisions.iter().position(|decision| decision.kind == Some(Kind::Taps));
        Self { rig, journal, taps, builds: Vec::new() }
    }

    /// The values of the taps decision, or a lone 0 if there is none.
    pub fn tap_sets(&self) -> std::ops::Range<usize> {
        0..self.taps.map_or(1, |taps| self.rig.decisions[taps].values.len())
    }

    pub fn tapped(&self, arm: &[usize], set: usize) -> Arm {
        self.taps.map_or(arm.into(), |taps| with(arm, taps, set))
    }

    /// The start, with the taps that `arm` has.
    pub fn start_beside(&self, arm: &[usize]) -> Arm {
        self.tapped(&self.rig.start(), self.taps.map_or(0, |taps| arm[taps]))
    }

    pub fn runs(&self, arm: &[usize]) -> Vec<&Outcome> {
        let of_arm = self.journal.runs().iter().filter(|(other, _)| other == arm);
        of_arm.map(|(_, outcome)| outcome).collect()
    }

    /// What the first run of `arm` showed.
    pub fn first_view(&self, arm: &[usize]) -> Option<&View> {
        self.runs(arm).first()?.view()
    }

    /// What the runs so far have come to.
    pub fn known(&self, arm: &[usize]) -> Option<Outcome> {
        let runs = self.runs(arm);
        let first = *runs.first()?;
        let Some(other) = runs.iter().find(|run| run.id() != first.id()) else {
            return Some(first.clone());
        };
        let detail = format!(
            "`{}` and then `{}`, in {}",
            first.id(),
            other.id(),
            counted(runs.len(), "run")
        );
        Some(Outcome::Trouble(Trouble::Flaky(detail)))
    }

    /// Every arm that was run, in the order of their first runs.
    pub fn all(&self) -> Vec<(Arm, Outcome)> {
        let mut arms: Vec<(Arm, Outcome)> = Vec::new();
        for (arm, _) in self.journal.runs() {
            if arms.iter().all(|(listed, _)| listed != arm) {
                arms.extend(self.known(arm).map(|outcome| (arm.clone(), outcome)));
            }
        }
        arms
    }

    /// Runs `arm` until it has run `count` times, or shown itself flaky.
    pub fn repeat(&mut self, arm: &[usize], count: usize) -> Result<Outcome> {
        loop {
            match self.known(arm) {
                Some(outcome) if outcome.is_flaky() || self.runs(arm).len() >= count => {
                    return Ok(outcome);
                }
                _ => self.run(arm)?,
            }
        }
    }

    fn run(&mut self, arm: &[usize]) -> Result<()> {
        let (rig, start) = (self.rig, self.rig.start());
        self.builds.retain(|build| build.arm == start && arm != start);
        let build = Build::empty(arm)?;
        let least = rig.case.spec.at_least.unwrap_or_default();
        let beside = self.first_view(&self.start_beside(arm));
        let outcome = rig
            .examine(&build)?
            .unless(|view| view.lack(least).or_else(|| view.lack_beside(beside?)));
        let summary = outcome.to_string();
        let (number, summary) =
            (self.journal.runs().len() + 1, summary.lines().next().unwrap_or_default());
        (rig.host.say)(&format!("run {number}: {}: {summary}", self.describe(arm)));
        self.builds.extend(rig.needs_build().then_some(build));
        self.journal.add(arm, outcome)
    }

    /// What the proofs of `arm` run on. Where that is gone, the arm is run again.
    pub fn take_build(&mut self, arm: &[usize]) -> Result<Build> {
        if !self.rig.needs_build() {
            return Build::empty(arm);
        }
        loop {
            match self.builds.iter().position(|build| build.arm == arm) {
                Some(at) => return Ok(self.builds.remove(at)),
                None => self.run(arm)?,
            }
        }
    }

    /// The name and value of each decision that `arm` changes.
    pub fn changes(&self, arm: &[usize]) -> Vec<(String, String)> {
        let changed = self.rig.decisions.iter().zip(arm).filter(|(_, value)| **value > 0);
        changed
            .map(|(decision, &value)| (decision.name.clone(), decision.values[value].label.clone()))
            .collect()
    }

    pub fn describe(&self, arm: &[usize]) -> String {
        super::report::describe(&self.changes(arm))
    }
}
