//! The result of a search, as text or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::harness::{CaseRunner, Outcome, Proofs, Symptom, counted};
use super::search::{changed, with};
use super::trials::Trials;

const FORMAT: u32 = 1;
const ASSUMPTION: &str = "each setting's values are listed from fast to safe, so a combination that agrees also agrees with safer values";

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Bisection {
    pub format: u32,
    #[serde(rename = "verdict")]
    pub conclusion: Conclusion,
    /// The fix.
    pub changes: Vec<Change>,
    /// Other fixes, each of which avoids one of `changes`.
    pub alternatives: Vec<BTreeMap<String, String>>,
    /// If there is no fix, the findings that remain.
    pub remaining: Vec<Symptom>,
    pub proofs: Option<Proofs>,
    /// The original value of each setting.
    pub start: BTreeMap<String, String>,
    /// The combinations that were run.
    #[serde(rename = "arms")]
    pub tried: Vec<TrialReport>,
    /// The number of runs, repeats included, and how many of them came from a journal.
    pub runs: usize,
    pub resumed_runs: usize,
    /// The number of possible combinations.
    pub combinations: u64,
    pub assumes: &'static str,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Conclusion {
    /// The tensors agree with the original settings.
    Agree,
    Fixed,
    NoFix,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    pub decision: String,
    pub from: String,
    pub to: String,
    /// What `to` passes to the engine. A variable with no value is unset.
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, Option<String>>,
    /// The nearest less safe value with which the engine still diverges, and the findings there.
    pub nearest: Option<String>,
    pub findings: Vec<Symptom>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrialReport {
    /// The settings that differ from their original values.
    pub changes: BTreeMap<String, String>,
    pub outcome: &'static str,
    pub detail: String,
    pub runs: usize,
}

impl Bisection {
    /// Whether the engine is correct, either as it is or with `changes`: no proof failed.
    pub fn passed(&self) -> bool {
        let sound =
            |proofs: &Proofs| proofs.named().iter().all(|(_, proof)| !proof.status.is_bad());
        self.proofs.as_ref().is_some_and(sound)
    }

    pub(super) fn new(runner: &CaseRunner) -> Self {
        let settings = || runner.settings.iter();
        Self {
            format: FORMAT,
            conclusion: Conclusion::NoFix,
            changes: Vec::new(),
            alternatives: Vec::new(),
            remaining: Vec::new(),
            proofs: None,
            start: settings().map(|d| (d.name.clone(), d.values[0].label.clone())).collect(),
            tried: Vec::new(),
            runs: 0,
            resumed_runs: 0,
            combinations: settings().map(|d| d.values.len() as u64).fold(1, u64::saturating_mul),
            assumes: ASSUMPTION,
            notes: Vec::new(),
        }
    }

    /// Lists the combinations that were run, and adds a note for each result that casts doubt on
    /// `fix`.
    pub(super) fn add_trials(&mut self, trials: &Trials, fix: Option<&Vec<usize>>) {
        let all = trials.all();
        (self.runs, self.resumed_runs) = (trials.journal.runs().len(), trials.journal.resumed);
        self.tried.extend(all.iter().map(|(combination, outcome)| TrialReport {
            changes: trials.changes(combination).into_iter().collect(),
            outcome: outcome.id(),
            detail: outcome.to_string(),
            runs: trials.runs(combination).len(),
        }));

        let as_safe = |safer: &[usize], combination: &[usize]| {
            trials.start_at_level_of(safer) == trials.start_at_level_of(combination)
                && safer.iter().zip(combination).all(|(a, b)| a >= b)
        };
        let mut diverging =
            all.iter().filter(|(_, outcome)| matches!(outcome, Outcome::Diverges(..)));
        let disorder = diverging.find_map(|(safer, _)| {
            all.iter()
                .find(|(combination, outcome)| outcome.agrees() && as_safe(safer, combination))
                .map(|(combination, _)| (combination, safer))
        });
        self.notes.extend(disorder.map(|(combination, safer)| {
            let (combination, safer) = (trials.describe(combination), trials.describe(safer));
            format!("the values are not in order: the engine agrees with {combination}, but not with the safer {safer}")
        }));
        for (fix, setting) in
            fix.iter().flat_map(|fix| changed(fix).into_iter().map(move |d| (fix, d)))
        {
            let narrower = with(fix, setting, fix[setting] - 1);
            let mut outcomes = trials
                .dump_levels()
                .filter_map(|level| trials.known(&trials.at_dump_level(&narrower, level)));
            if outcomes.all(|outcome| !matches!(outcome, Outcome::Diverges(..))) {
                let narrower = trials.describe(&narrower);
                self.notes.push(format!(
                    "the fix may change more than is needed: {narrower} gave no verdict"
                ));
            }
        }
        if self
            .proofs
            .as_ref()
            .is_some_and(|proofs| proofs.tokens.status == super::ProofStatus::Failed)
        {
            self.notes.push(
                "the tensors agree but the tokens are wrong: either the dump hides or misses a fault, or sampling is not greedy".into(),
            );
        }
    }
}

/// Names a combination by the settings that it changes.
pub(super) fn describe(changes: &[(String, String)]) -> String {
    let settings: Vec<_> = changes.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if settings.is_empty() { "the original settings".into() } else { settings.join(" ") }
}

impl fmt::Display for Bisection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let listed =
            |changes: &BTreeMap<String, String>| describe(&Vec::from_iter(changes.clone()));
        let indented = |text: &dyn fmt::Display| text.to_string().replace('\n', "\n   ");
        let fix: Vec<_> = self.changes.iter().map(|c| (c.decision.clone(), c.to.clone())).collect();
        match (self.conclusion, self.passed()) {
            (Conclusion::Agree, true) => writeln!(f, "AGREE: there is nothing to fix")?,
            (Conclusion::Fixed, true) => writeln!(f, "FIXED by {}", describe(&fix))?,
            (Conclusion::NoFix, _) => {
                writeln!(f, "NO FIX: no change that was tried restores agreement")?
            }
            (_, false) => writeln!(
                f,
                "NOT PROVED: the search ended with {}, but a check below fails",
                describe(&fix)
            )?,
        }
        self.proofs.iter().try_for_each(|proofs| proofs.fmt(f))?;
        let runs = counted(self.runs, "run");
        writeln!(
            f,
            "  search   {} of {} combinations, in {runs}",
            self.tried.len(),
            self.combinations
        )?;

        for (index, change) in self.changes.iter().enumerate() {
            writeln!(
                f,
                "\n{}. {}: from {} to {}",
                index + 1,
                change.decision,
                change.from,
                change.to
            )?;
            for finding in &change.findings {
                let nearest = change.nearest.as_deref().unwrap_or(&change.from);
                writeln!(f, "   with {nearest}, {}", indented(finding))?;
            }
        }
        for (index, finding) in self.remaining.iter().enumerate() {
            writeln!(f, "\n{}. {}", index + 1, indented(finding))?;
        }

        if self.conclusion != Conclusion::Agree || !self.notes.is_empty() {
            writeln!(f)?;
        }
        for alternative in &self.alternatives {
            writeln!(f, "also a fix: {}", listed(alternative))?;
        }
        for combination in self
            .tried
            .iter()
            .filter(|combination| !["agree", "diverge"].contains(&combination.outcome))
        {
            writeln!(
                f,
                "no verdict: {}: {}",
                listed(&combination.changes),
                indented(&combination.detail)
            )?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))?;
        if self.conclusion != Conclusion::Agree {
            writeln!(f, "assumed: {}", self.assumes)?;
        }
        Ok(())
    }
}
