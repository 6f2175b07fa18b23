//! The outcome of one run of an engine.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Minimum, counted};
use crate::phrase::coverage;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Outcome {
    Agrees(Compared),
    Diverges(Compared, Vec<Symptom>),
    #[serde(rename = "trouble")]
    NoVerdict(Failure),
}

/// Why a run gave no verdict. The first line of each says what happened, and the rest quote the
/// engine.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Failure {
    Crashed(String),
    Hung(String),
    NoDump(String),
    StaleDump(String),
    /// Nothing in the dump diverges, but it contains too little for that to count.
    ThinDump(String),
    Unreadable(String),
    Flaky(String),
}

/// How much of the model and the input a dump let `diff` compare.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Compared {
    pub coverage: f64,
    pub tokens: usize,
    /// The stages that were recorded.
    pub stages: BTreeSet<String>,
    /// What the input could not show, in words.
    #[serde(default)]
    pub untested: Vec<String>,
    /// Whether the engine decides how many tokens there are, as a server does.
    #[serde(default)]
    pub has_any_length: bool,
}

/// A finding of `diff`, in short.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Symptom {
    pub stage: String,
    pub evidence: String,
    pub cause: Option<Explanation>,
}

/// A [`crate::Cause`] that can be read back from another process, or from a journal.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    pub id: String,
    pub confirmed: bool,
    pub detail: String,
    pub fix: String,
    pub alternatives: Vec<String>,
}

impl Outcome {
    /// Reads the JSON report of `diff`.
    pub fn of_report(report: serde_json::Result<Value>) -> Self {
        #[derive(Deserialize)]
        struct Report {
            verdict: String,
            coverage: f64,
            tokens: usize,
            stages: Vec<Stage>,
            findings: Vec<Symptom>,
            untested: Vec<Untested>,
        }
        #[derive(Deserialize)]
        struct Untested {
            detail: String,
        }
        #[derive(Deserialize)]
        struct Stage {
            name: String,
            status: String,
            drift: Option<f64>,
        }

        let Report { verdict, coverage, tokens, stages, findings, untested } =
            match report.and_then(serde_json::from_value) {
                Ok(report) => report,
                Err(error) => return Self::NoVerdict(Failure::Unreadable(error.to_string())),
            };
        // A recorded stage that an earlier fault leaves unchecked still has its drift.
        let recorded = |stage: &Stage| stage.status != "unchecked" || stage.drift.is_some();
        let stages = stages.into_iter().filter(recorded).map(|stage| stage.name).collect();
        let untested = untested.into_iter().map(|gap| gap.detail).collect();
        let compared = Compared { coverage, tokens, stages, untested, has_any_length: false };
        if verdict == "agree" { Self::Agrees(compared) } else { Self::Diverges(compared, findings) }
    }

    pub fn of_any_length(mut self) -> Self {
        if let Self::Agrees(compared) | Self::Diverges(compared, _) = &mut self {
            compared.has_any_length = true;
        }
        self
    }

    pub fn agrees(&self) -> bool {
        matches!(self, Self::Agrees(_))
    }

    pub fn is_flaky(&self) -> bool {
        matches!(self, Self::NoVerdict(Failure::Flaky(_)))
    }

    pub fn compared(&self) -> Option<&Compared> {
        match self {
            Self::Agrees(compared) | Self::Diverges(compared, _) => Some(compared),
            Self::NoVerdict(_) => None,
        }
    }

    pub fn symptoms(&self) -> &[Symptom] {
        if let Self::Diverges(_, symptoms) = self { symptoms } else { &[] }
    }

    /// Turns an agreement into a `ThinDump` failure if `lack` names something that the dump is
    /// missing.
    pub fn unless(self, lack: impl FnOnce(&Compared) -> Option<String>) -> Self {
        let Self::Agrees(compared) = &self else { return self };
        lack(compared).map_or(self, |lack| Self::NoVerdict(Failure::ThinDump(lack)))
    }

    /// Its id in JSON reports.
    pub fn id(&self) -> &'static str {
        match self {
            Self::Agrees(_) => "agree",
            Self::Diverges(..) => "diverge",
            Self::NoVerdict(failure) => failure.parts().0,
        }
    }
}

impl Failure {
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Crashed(detail) => ("crashed", detail),
            Self::Hung(detail) => ("hung", detail),
            Self::NoDump(detail) => ("no-dump", detail),
            Self::StaleDump(detail) => ("stale-dump", detail),
            Self::ThinDump(detail) => ("thin-dump", detail),
            Self::Unreadable(detail) => ("unreadable", detail),
            Self::Flaky(detail) => ("flaky", detail),
        }
    }
}

impl Compared {
    /// The tokens that every run must have.
    pub fn fixed_tokens(&self) -> Option<usize> {
        (!self.has_any_length).then_some(self.tokens)
    }

    /// Something that `other` contains and this does not.
    pub fn missing_from(&self, other: &Self) -> Option<String> {
        let least =
            Minimum { coverage: Some(other.coverage), stages: None, tokens: other.fixed_tokens() };
        let missing = other.stages.difference(&self.stages).next();
        missing.map(|stage| format!("it lacks {stage}")).or_else(|| self.lack(least))
    }

    pub fn lack(&self, least: Minimum) -> Option<String> {
        let (stages, tokens) = (self.stages.len(), self.tokens);
        let short = |found, least: Option<usize>, noun| {
            let least = least.filter(|&least| found < least)?;
            Some(format!("it has {}, not {least}", counted(found, noun)))
        };
        let uncovered = least.coverage.filter(|&least| self.coverage < least);
        uncovered
            .map(|least| {
                format!(
                    "it covers {} of the model, not {}",
                    coverage(self.coverage),
                    coverage(least)
                )
            })
            .or_else(|| short(stages, least.stages, "stage"))
            .or_else(|| short(tokens, least.tokens, "token"))
    }
}

impl fmt::Display for Compared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (stages, tokens) = (counted(self.stages.len(), "stage"), counted(self.tokens, "token"));
        write!(f, "{stages} of {tokens}, coverage {}", coverage(self.coverage))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (id, detail) = self.parts();
        write!(f, "{}: {detail}", id.replace('-', " "))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Agrees(_) => f.write_str("agrees"),
            Self::Diverges(_, symptoms) => {
                let stages: Vec<_> = symptoms.iter().map(|symptom| &symptom.stage).collect();
                write!(f, "diverges at {}", bloomery_checkpoint::internal::some_of(&stages, 2))
            }
            Self::NoVerdict(failure) => failure.fmt(f),
        }
    }
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.stage, self.evidence)?;
        self.cause.iter().try_for_each(|cause| write!(f, "\n{cause}"))
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let certainty = if self.confirmed { "cause" } else { "suspected cause" };
        write!(f, "{certainty} ({}): {}", self.id, self.detail)
    }
}
