//! The result of a search, as text or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::arms::Arms;
use super::harness::{Outcome, Proofs, Rig, Symptom, counted};
use super::search::{changed, with};

const FORMAT: u32 = 1;
const ASSUMPTION: &str = "each decision's values run from fast to safe, so that an arm which agrees still does with safer ones";

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Bisection {
    pub format: u32,
    #[serde(rename = "verdict")]
    pub conclusion: Conclusion,
    /// The fix.
    pub changes: Vec<Change>,
    /// Other fixes, each of which does without one of `changes`.
    pub alternatives: Vec<BTreeMap<String, String>>,
    /// Where there is no fix, what diverges still.
    pub remaining: Vec<Symptom>,
    pub proofs: Option<Proofs>,
    /// The value that each decision started with.
    pub start: BTreeMap<String, String>,
    pub arms: Vec<ArmReport>,
    /// The runs of all arms, repeats included, and those of them that came from a journal.
    pub runs: usize,
    pub resumed_runs: usize,
    /// The arms that there are.
    pub combinations: u64,
    pub assumes: &'static str,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Conclusion {
    /// The start's tensors agree.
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
    /// The nearest value before `to` with which the fix diverges, and how it does.
    pub nearest: Option<String>,
    pub findings: Vec<Symptom>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArmReport {
    /// How it differs from the start.
    pub changes: BTreeMap<String, String>,
    pub outcome: &'static str,
    pub detail: String,
    pub runs: usize,
}

impl Bisection {
    /// Whether the engine is right as it starts or with `changes`, as far as the proofs could tell.
    pub fn passed(&self) -> bool {
        let sound =
            |proofs: &Proofs| proofs.named().iter().all(|(_, proof)| !proof.status.is_bad());
        self.proofs.as_ref().is_some_and(sound)
    }

    pub(super) fn new(rig: &Rig) -> Self {
        let decisions = || rig.decisions.iter();
        Self {
            format: FORMAT,
            conclusion: Conclusion::NoFix,
            changes: Vec::new(),
            alternatives: Vec::new(),
            remaining: Vec::new(),
            proofs: None,
            start: decisions().map(|d| (d.name.clone(), d.values[0].label.clone())).collect(),
            arms: Vec::new(),
            runs: 0,
            resumed_runs: 0,
            combinations: decisions().map(|d| d.values.len() as u64).fold(1, u64::saturating_mul),
            assumes: ASSUMPTION,
            notes: Vec::new(),
        }
    }

    /// Enters the arms, and what they show of how far `fix` can be trusted.
    pub(super) fn add_arms(&mut self, arms: &Arms, fix: Option<&Vec<usize>>) {
        let all = arms.all();
        (self.runs, self.resumed_runs) = (arms.journal.runs().len(), arms.journal.resumed);
        self.arms.extend(all.iter().map(|(arm, outcome)| ArmReport {
            changes: arms.changes(arm).into_iter().collect(),
            outcome: outcome.id(),
            detail: outcome.to_string(),
            runs: arms.runs(arm).len(),
        }));

        let as_safe = |safer: &[usize], arm: &[usize]| {
            arms.start_beside(safer) == arms.start_beside(arm)
                && safer.iter().zip(arm).all(|(a, b)| a >= b)
        };
        let mut diverging =
            all.iter().filter(|(_, outcome)| matches!(outcome, Outcome::Diverges(..)));
        let disorder = diverging.find_map(|(safer, _)| {
            all.iter()
                .find(|(arm, outcome)| outcome.agrees() && as_safe(safer, arm))
                .map(|(arm, _)| (arm, safer))
        });
        self.notes.extend(disorder.map(|(arm, safer)| {
            let (arm, safer) = (arms.describe(arm), arms.describe(safer));
            format!("the values are not in order: {arm} agrees, and {safer} does not")
        }));
        for (fix, decision) in
            fix.iter().flat_map(|fix| changed(fix).into_iter().map(move |d| (fix, d)))
        {
            let narrower = with(fix, decision, fix[decision] - 1);
            let mut outcomes =
                arms.tap_sets().filter_map(|set| arms.known(&arms.tapped(&narrower, set)));
            if outcomes.all(|outcome| !matches!(outcome, Outcome::Diverges(..))) {
                let narrower = arms.describe(&narrower);
                self.notes.push(format!(
                    "the fix may be wider than it need be: {narrower} gave no verdict"
                ));
            }
        }
        if self
            .proofs
            .as_ref()
            .is_some_and(|proofs| proofs.tokens.status == super::Standing::Failed)
        {
            self.notes.push(
                "right tensors and wrong tokens mean a fault that the dump hides or misses, or sampling that is not greedy".into(),
            );
        }
    }
}

/// An arm, by the names and values of the decisions that it changes.
pub(super) fn describe(changes: &[(String, String)]) -> String {
    let settings: Vec<_> = changes.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if settings.is_empty() { "the start".into() } else { settings.join(" ") }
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
            (_, false) => {
                writeln!(f, "NOT PROVED: the search ends at {}, and a proof fails", describe(&fix))?
            }
        }
        self.proofs.iter().try_for_each(|proofs| proofs.fmt(f))?;
        let runs = counted(self.runs, "run");
        writeln!(
            f,
            "  search   {} of {} combinations, in {runs}",
            self.arms.len(),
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
        for arm in self.arms.iter().filter(|arm| !["agree", "diverge"].contains(&arm.outcome)) {
            writeln!(f, "no verdict: {}: {}", listed(&arm.changes), indented(&arm.detail))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))?;
        if self.conclusion != Conclusion::Agree {
            writeln!(f, "assumed: {}", self.assumes)?;
        }
        Ok(())
    }
}
