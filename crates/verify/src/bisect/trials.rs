//! Runs each combination only as often as needed, and sums up the outcomes of its runs.

use super::harness::{Build, CaseRunner, Compared, Failure, Kind, Outcome, Result, counted};
use super::journal::Journal;
use super::search::{Combination, with};

pub struct Trials<'a> {
    pub runner: &'a CaseRunner<'a>,
    pub journal: Journal,
    /// The index of the setting that chooses which tensors are dumped (`kind = "taps"`). Its values
    /// are called dump levels here.
    pub dump_setting: Option<usize>,
    /// The build of the original settings and the latest build, if the proofs need builds.
    builds: Vec<Build>,
}

impl<'a> Trials<'a> {
    pub fn new(runner: &'a CaseRunner<'a>, journal: Journal) -> Self {
        let dump_setting =
            runner.settings.iter().position(|setting| setting.kind == Some(Kind::Taps));
        Self { runner, journal, dump_setting, builds: Vec::new() }
    }

    /// Every dump level, from the fewest tensors to the most. With no such setting there is only
    /// level 0.
    pub fn dump_levels(&self) -> std::ops::Range<usize> {
        0..self.dump_setting.map_or(1, |at| self.runner.settings[at].values.len())
    }

    pub fn at_dump_level(&self, combination: &[usize], level: usize) -> Combination {
        self.dump_setting.map_or(combination.into(), |at| with(combination, at, level))
    }

    /// The original settings, at the dump level of `combination`.
    pub fn start_at_level_of(&self, combination: &[usize]) -> Combination {
        self.at_dump_level(&self.runner.start(), self.dump_setting.map_or(0, |at| combination[at]))
    }

    pub fn runs(&self, combination: &[usize]) -> Vec<&Outcome> {
        let matching = self.journal.runs().iter().filter(|(other, _)| other == combination);
        matching.map(|(_, outcome)| outcome).collect()
    }

    /// What the dump of the first run of `combination` contained.
    pub fn first_compared(&self, combination: &[usize]) -> Option<&Compared> {
        self.runs(combination).first()?.compared()
    }

    /// The outcome of the runs of `combination` so far, which is flaky if they differ.
    pub fn known(&self, combination: &[usize]) -> Option<Outcome> {
        let runs = self.runs(combination);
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
        Some(Outcome::NoVerdict(Failure::Flaky(detail)))
    }

    /// Every combination that was run, in the order of their first runs.
    pub fn all(&self) -> Vec<(Combination, Outcome)> {
        let mut trials: Vec<(Combination, Outcome)> = Vec::new();
        for (combination, _) in self.journal.runs() {
            if trials.iter().all(|(listed, _)| listed != combination) {
                trials
                    .extend(self.known(combination).map(|outcome| (combination.clone(), outcome)));
            }
        }
        trials
    }

    /// Runs `combination` until it has run `count` times, or has turned out to be flaky.
    pub fn repeat(&mut self, combination: &[usize], count: usize) -> Result<Outcome> {
        loop {
            match self.known(combination) {
                Some(outcome) if outcome.is_flaky() || self.runs(combination).len() >= count => {
                    return Ok(outcome);
                }
                _ => self.run(combination)?,
            }
        }
    }

    fn run(&mut self, combination: &[usize]) -> Result<()> {
        let (runner, start) = (self.runner, self.runner.start());
        self.builds.retain(|build| build.combination == start && combination != start);
        let build = Build::empty(combination)?;
        let least = runner.case.spec.at_least.unwrap_or_default();
        let original = self.first_compared(&self.start_at_level_of(combination));
        let outcome = runner
            .examine(&build)?
            .unless(|compared| compared.lack(least).or_else(|| compared.missing_from(original?)));
        let summary = outcome.to_string();
        let (number, summary) =
            (self.journal.runs().len() + 1, summary.lines().next().unwrap_or_default());
        (runner.host.say)(&format!("run {number}: {}: {summary}", self.describe(combination)));
        self.builds.extend(runner.needs_build().then_some(build));
        self.journal.add(combination, outcome)
    }

    /// The build that the proofs of `combination` use. If it has been removed, it is built again.
    pub fn take_build(&mut self, combination: &[usize]) -> Result<Build> {
        if !self.runner.needs_build() {
            return Build::empty(combination);
        }
        loop {
            match self.builds.iter().position(|build| build.combination == combination) {
                Some(at) => return Ok(self.builds.remove(at)),
                None => self.run(combination)?,
            }
        }
    }

    /// The name and value of each setting that `combination` changes.
    pub fn changes(&self, combination: &[usize]) -> Vec<(String, String)> {
        let changed = self.runner.settings.iter().zip(combination).filter(|(_, value)| **value > 0);
        changed
            .map(|(setting, &value)| (setting.name.clone(), setting.values[value].label.clone()))
            .collect()
    }

    pub fn describe(&self, combination: &[usize]) -> String {
        super::report::describe(&self.changes(combination))
    }
}
