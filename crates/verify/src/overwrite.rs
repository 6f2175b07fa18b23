//! Keeps an output flag from replacing an input, or a file that holds something else.

use std::path::{Path, PathBuf};

use bloomery_checkpoint::Error;
use bloomery_checkpoint::internal::stamp::Stamp;
use bloomery_checkpoint::internal::{ErrorExt, file};

use crate::Result;
use crate::endpoint::Transcript;
use crate::output::{follow, own_stream, write_whole};
use crate::trace::Trace;

/// What an output flag writes. It replaces only an earlier file of the same kind.
#[derive(Clone, Copy)]
pub enum OutputKind {
    Html,
    Junit,
    Markdown,
    Replies,
    Trace,
}

impl OutputKind {
    /// Fails if writing to `path` would lose what it holds.
    pub fn check(self, path: &Path) -> Result<()> {
        let Ok(found) = path.metadata() else { return Ok(()) };
        let holds_data = found.is_file() && found.len() > 0 && own_stream(path).is_none();
        if found.is_dir() || (holds_data && !self.is_held_by(path)) {
            let kind = match self {
                Self::Html => "an HTML report of bloomery's",
                Self::Junit => "a JUnit report of bloomery's",
                Self::Markdown => "a Markdown summary of bloomery's",
                Self::Replies => "a file of a server's replies",
                Self::Trace => "a trace",
            };
            let problem = format!("exists and is not {kind}");
            return Err(Error::file(path, problem, "choose another path, or remove it").into());
        }
        Ok(())
    }

    /// Writes a report.
    pub fn write(self, path: &Path, text: &str) -> Result<()> {
        self.check(path).and_then(|()| write_whole(path, text))
    }

    fn is_held_by(self, path: &Path) -> bool {
        // The start is looked at first, as the file may be gigabytes of weights.
        let text_from = |start: &str| {
            file::head(path, start.len() as u64).ok().filter(|head| head == start.as_bytes())?;
            file::read_text(path, file::MAX_TEXT_BYTES).ok()
        };
        let is_of_summary =
            |line: &str| line.is_empty() || line.starts_with("- **") || line.starts_with("  ");
        match self {
            Self::Html => {
                text_from("<!doctype html>").is_some_and(|page| page.contains("<footer>bloomery "))
            }
            Self::Junit => {
                text_from("<?xml").is_some_and(|xml| xml.contains("<testsuites name=\"bloomery\""))
            }
            // The title, an empty line and the totals come before the cases.
            Self::Markdown => text_from("## bloomery check\n")
                .is_some_and(|page| page.lines().skip(3).all(is_of_summary)),
            Self::Replies => Transcript::is_file(path) && Transcript::open(path).is_ok(),
            Self::Trace => {
                Trace::open(path).is_ok_and(|old| !old.ids.is_empty() || old.origin.is_capture())
            }
        }
    }
}

/// Checks each of `outputs` before any work is done. None may be one of `inputs`, or another's file.
pub fn check_outputs(
    outputs: &[(OutputKind, &Option<PathBuf>)],
    inputs: &[Option<&PathBuf>],
) -> Result<()> {
    let mut taken: Vec<(&Path, _)> =
        inputs.iter().flatten().map(|input| (input.as_path(), "is an input too")).collect();
    for (kind, path) in outputs {
        let Some(path) = path else { continue };
        if let Some((_, problem)) = taken.iter().find(|(other, _)| is_same_file(path, other)) {
            return Err(Error::file(path, *problem, "choose another path for the output").into());
        }
        kind.check(path)?;
        if own_stream(path).is_none() {
            taken.push((path, "is named for two outputs"));
        }
    }
    Ok(())
}

/// Whether two paths lead to one regular file, or will.
fn is_same_file(a: &Path, b: &Path) -> bool {
    let place = |path: &Path| {
        let path = follow(path);
        Some(path.with_file_name(".").canonicalize().ok()?.join(path.file_name()?))
    };
    match (Stamp::at(a), Stamp::at(b)) {
        (Some(first), Some(second)) => a.is_file() && first.is_same_file(second),
        (None, None) => place(a).is_some() && place(a) == place(b),
        _ => false,
    }
}
