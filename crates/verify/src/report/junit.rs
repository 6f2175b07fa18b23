//! Results as JUnit XML.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use crate::{Report, Status, Verdict};

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Passed,
    Skipped,
    Failed,
    Error,
}

/// One suite of tests.
pub(crate) struct Junit(TestSuite);

impl Junit {
    pub fn new(suite: &str) -> Self {
        Self(TestSuite::new(suite))
    }

    /// Adds a test. The first line of `details` is its message.
    pub fn add(&mut self, name: &str, ending: Ending, details: &str, time: Option<Duration>) {
        // quick-junit drops the other characters that XML cannot hold.
        let legal = |text: &str| text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        let details = legal(details);
        let mut status = match ending {
            Ending::Passed => TestCaseStatus::success(),
            Ending::Skipped => TestCaseStatus::skipped(),
            Ending::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Ending::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        status.set_message(details.lines().next().unwrap_or_default()).set_description(&details);
        let mut test = TestCase::new(legal(name), status);
        test.set_classname(self.0.name.clone());
        test.time = time;
        if matches!(ending, Ending::Passed) && !details.is_empty() {
            test.set_system_out(details);
        }
        self.0.add_test_case(test);
    }

    pub fn finish(self) -> String {
        let mut report = quick_junit::Report::new("bloomery");
        report.add_test_suite(self.0);
        report.to_string().expect("writing to memory cannot fail")
    }
}

impl Report {
    /// The report as JUnit XML: a test for the verdict, one for each finding, and one for each
    /// stage that is not part of a finding. An unchecked stage is skipped.
    pub fn to_junit(&self) -> String {
        let mut junit = Junit::new("bloomery.diff");
        let ending = if self.verdict == Verdict::Agree { Ending::Passed } else { Ending::Failed };
        junit.add("verdict", ending, &self.to_string(), None);
        for (index, finding) in self.for_text().findings.iter().enumerate() {
            // Readers merge tests of one name.
            let again = self.findings[..index].iter().any(|other| other.stage == finding.stage);
            let number = if again { format!(" (finding {})", index + 1) } else { String::new() };
            junit.add(
                &format!("{}{number}", finding.stage),
                Ending::Failed,
                &finding.text(self.engine_is_checkpoint()),
                None,
            );
        }
        for stage in &self.stages {
            let name = &stage.name;
            let found = self.findings.iter().any(|f| f.stage == *name || f.also.contains(name));
            match stage.status {
                _ if found => {}
                Status::Ok => junit.add(name, Ending::Passed, "", None),
                Status::Diverged => junit.add(name, Ending::Failed, "diverged", None),
                Status::Unchecked => junit.add(name, Ending::Skipped, "unchecked", None),
            }
        }
        junit.finish()
    }
}
