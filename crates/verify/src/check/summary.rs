//! The results of a folder of cases, as lines, JSON, JUnit XML and Markdown.

use std::fmt;
use std::time::Duration;

use bloomery_checkpoint::internal::one_line;
use serde::Serialize;

use crate::bisect::harness::counted;
use crate::bisect::{Error, ProofStatus, Proofs, Result};
use crate::report::junit::{Ending, Junit};

const FORMAT: u32 = 1;

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Passed,
    /// A regression.
    Failed,
    /// The case could not be run.
    Error,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseReport {
    pub name: String,
    pub status: Grade,
    /// What was checked, or what went wrong. Its first line is a complete summary.
    pub detail: String,
    /// `None` if the engine was never run.
    pub proofs: Option<Proofs>,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    pub format: u32,
    /// The status of the worst case.
    pub status: Grade,
    pub cases: Vec<CaseReport>,
}

impl CaseReport {
    pub(super) fn new(name: &str, proofs: Result<Proofs>, time: Duration) -> Self {
        let (status, detail) = match &proofs {
            Ok(proofs) => grade(proofs),
            Err(error @ Error::Conversion { .. }) => (Grade::Failed, error.to_string()),
            Err(error) => (Grade::Error, error.to_string().replace("\n\n", "\n")),
        };
        Self { name: name.into(), status, detail, proofs: proofs.ok(), seconds: time.as_secs_f64() }
    }

    fn headline(&self) -> String {
        one_line(self.detail.lines().next().unwrap_or_default())
    }

    /// The lines of `detail` after the first.
    pub fn more(&self) -> impl Iterator<Item = String> {
        self.detail.lines().skip(1).map(one_line)
    }
}

fn grade(proofs: &Proofs) -> (Grade, String) {
    if let Some((name, proof)) = proofs.named().into_iter().find(|(_, proof)| proof.status.is_bad())
    {
        let grade = if proof.status == ProofStatus::Failed { Grade::Failed } else { Grade::Error };
        return (grade, format!("{name}: {}", proof.detail));
    }
    let Proofs { tensors, tokens, latency } = proofs;
    let tokens =
        if tokens.status == ProofStatus::NotMade { "tokens not checked" } else { &tokens.detail };
    let timed = latency.latency.map(|_| format!("; latency {}", latency.detail));
    (Grade::Passed, format!("{}; {tokens}{}", tensors.detail, timed.unwrap_or_default()))
}

impl Summary {
    pub(super) fn new(cases: Vec<CaseReport>) -> Self {
        let status = cases.iter().map(|case| case.status).max().unwrap_or(Grade::Error);
        Self { format: FORMAT, status, cases }
    }

    pub fn to_junit(&self) -> String {
        let mut junit = Junit::new("bloomery.check");
        for case in &self.cases {
            let ending = match case.status {
                Grade::Passed => Ending::Passed,
                Grade::Failed => Ending::Failed,
                Grade::Error => Ending::Error,
            };
            junit.add(
                &case.name,
                ending,
                &case.detail,
                Duration::try_from_secs_f64(case.seconds).ok(),
            );
        }
        junit.finish()
    }

    /// Text from a case or its engine is set as code, so that it is never read as markup. The cases
    /// are a list and not a table, as renderers disagree on a `|` in a table's code.
    pub fn to_markdown(&self) -> String {
        let mut page = format!("## bloomery check\n\n{self}\n");
        for case in &self.cases {
            let (name, headline) = (code(&one_line(&case.name)), code(&case.headline()));
            page += &format!("- **{}** {name}: {headline}\n", case.status);
            let more: String = case.more().map(|line| format!("  {line}\n")).collect();
            if !more.is_empty() {
                let fence = fence(&more, 3);
                page += &format!("  {fence}\n{more}  {fence}\n");
            }
        }
        page
    }
}

/// More backticks than any run of them in `text`.
fn fence(text: &str, at_least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(at_least.max(longest + 1))
}

fn code(text: &str) -> String {
    let (fence, space) = (fence(text, 1), if text.contains('`') { " " } else { "" });
    format!("{fence}{space}{text}{space}{fence}")
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "ok",
            Self::Failed => "FAIL",
            Self::Error => "ERROR",
        })
    }
}

/// One line.
impl fmt::Display for CaseReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:5}  {}: {}", self.status, one_line(&self.name), self.headline())
    }
}

/// The totals.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [passed, failed, errors] = [Grade::Passed, Grade::Failed, Grade::Error]
            .map(|grade| self.cases.iter().filter(|case| case.status == grade).count());
        let cases = counted(self.cases.len(), "case");
        writeln!(f, "{cases}: {passed} passed, {failed} failed, {errors} could not run")
    }
}
