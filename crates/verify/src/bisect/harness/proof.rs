//! The three checks of an engine, which reports call proofs: its tensors, its generated tokens, and
//! its latency.

use std::fmt;

use serde::Serialize;

use super::Latency;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ProofStatus {
    Passed,
    Failed,
    /// It was measured, but the case sets no limit.
    Measured,
    /// It was skipped, as the case lacks something that it needs.
    NotMade,
    /// The engine crashed or hung, or its output could not be used.
    Error,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Proof {
    pub status: ProofStatus,
    /// Its first line is a complete summary.
    pub detail: String,
    #[serde(flatten)]
    pub latency: Option<Latency>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Proofs {
    pub tensors: Proof,
    pub tokens: Proof,
    pub latency: Proof,
}

impl ProofStatus {
    pub(crate) fn with(self, detail: impl fmt::Display) -> Proof {
        Proof { status: self, detail: detail.to_string(), latency: None }
    }

    pub(crate) fn is_bad(self) -> bool {
        matches!(self, Self::Failed | Self::Error)
    }
}

impl Proofs {
    pub(crate) fn named(&self) -> [(&'static str, &Proof); 3] {
        [("tensors", &self.tensors), ("tokens", &self.tokens), ("latency", &self.latency)]
    }
}

impl fmt::Display for ProofStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Failed => "FAILED",
            Self::Measured => "measured",
            Self::NotMade => "skipped",
            Self::Error => "ERROR",
        })
    }
}

impl fmt::Display for Proofs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, Proof { status, detail, .. }) in self.named() {
            writeln!(f, "  {name:7}  {status:8}  {}", detail.replace('\n', "\n    "))?;
        }
        Ok(())
    }
}
