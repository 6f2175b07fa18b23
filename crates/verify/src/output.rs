//! Writes a file whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::Error;
use bloomery_checkpoint::internal::ErrorExt;
use bloomery_checkpoint::internal::partial::Partial;
use bloomery_checkpoint::internal::stamp::Stamp;

use crate::Result;

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// Where the link `path` leads, whether or not anything is there.
pub(crate) fn follow(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(path.with_file_name("").join(path.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next);
    chain.take(MAX_LINKS).last().expect("it starts with the path")
}

/// This process's stdout or stderr, if `path` leads there. Opening it again by name would empty a
/// log that it is redirected to.
pub(crate) fn own_stream(path: &Path) -> Option<File> {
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
