//! Writes a file whole or not at all, and never over one that holds something else.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::Error;
use bloomery_checkpoint::internal::partial::Partial;
use bloomery_checkpoint::internal::stamp::Stamp;
use bloomery_checkpoint::internal::{ErrorExt, file};

use crate::Result;
use crate::trace::Trace;

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// What an output flag writes. It replaces only an earlier file of the same kind.
#[derive(Clone, Copy)]
pub enum OutputKind {
    Html,
    Junit,
    Markdown,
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
            Self::Trace => Trace::open(path).is_ok_and(|old| !old.ids.is_empty()),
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

/// Where the link `path` leads, whether or not anything is there.
fn follow(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(path.with_file_name("").join(path.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next);
    chain.take(MAX_LINKS).last().expect("it starts with the path")
}

/// This process's stdout or stderr, if `path` leads there. Opening it again by name would empty a
/// log that it is redirected to.
fn own_stream(path: &Path) -> Option<File> {
    let named = Stamp::at(path)?;
    let streams =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    let is_named =
        |file: &File| file.metadata().is_ok_and(|own| Stamp::of(&own).is_same_file(named));
    streams.into_iter().flatten().map(File::from).find(is_named)
}

/// The pipe or device that `path` leads to. A rename would put a file in its place.
fn stream(path: &Path) -> io::Result<Option<File>> {
    match own_stream(path) {
        None if path.exists() && !path.is_file() => {
            File::options().write(true).open(path).map(Some)
        }
        own => Ok(own),
    }
}

/// Lets `write` make a file, and then puts that where `path` leads.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = || Error::io("write", path);
    let own = |error| match error {
        Error::Io { cause, .. } => failed()(cause),
        other => other,
    };
    let stream = stream(path).map_err(failed())?;
    let target = match stream {
        Some(_) => std::env::temp_dir().join(std::process::id().to_string()),
        None => follow(path),
    };
    let partial =
        Partial::claim(target.parent().unwrap_or(&target), &target, |_| Ok(())).map_err(own)?;
    let new = partial.path().join("new");
    write(&new)?;
    let mut written = File::open(&new).map_err(failed())?;
    let done = match stream {
        Some(mut stream) => io::copy(&mut written, &mut stream).map(drop),
        None => written
            .sync_all()
            .and_then(|()| partial.finish(|_| fs::rename(&new, &target), |_| false)),
    };
    Ok(done.map_err(failed())?)
}

/// Writes `text` to `path`, whole or not at all unless that is a link, a pipe or a device.
pub fn write_whole(path: &Path, text: &str) -> Result<()> {
    let failed = || Error::io("write", path);
    let write = |to: &Path| Ok(fs::write(to, text).map_err(failed())?);
    match stream(path).map_err(failed())? {
        Some(mut stream) => Ok(stream.write_all(text.as_bytes()).map_err(failed())?),
        // A link such as `/dev/fd/3` may lead to a file that has no name.
        None if path.is_symlink() => write(path),
        None => replace(path, write),
    }
}
