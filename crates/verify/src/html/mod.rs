//! The report as one self-contained page.

use crate::Report;

impl Report {
    pub fn to_html(&self) -> String {
        String::new()
    }
}
