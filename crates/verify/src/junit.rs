//! Results as JUnit XML.

use crate::Report;

impl Report {
    pub fn to_junit(&self) -> String {
        String::new()
    }
}
