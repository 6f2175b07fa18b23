//! Writes a file whole or not at all.

use std::fs::{self, File};
use std::path::Path;

use bloomery_checkpoint::Error;
use bloomery_checkpoint::internal::ErrorExt;
use bloomery_checkpoint::internal::partial::Partial;

use crate::Result;

/// Lets `write` make a file near `path`, and then puts that in its place.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let own = |error| match error {
        Error::Io { cause, .. } => Error::io("write", path)(cause),
        other => other,
    };
    let partial = Partial::claim(path.parent().unwrap_or(path), path, |_| Ok(())).map_err(own)?;
    let new = partial.path().join("new");
    write(&new)?;
    File::open(&new).and_then(|file| file.sync_all()).map_err(Error::io("write", path))?;
    Ok(partial.finish(|_| fs::rename(&new, path), |_| false).map_err(Error::io("write", path))?)
}

/// Writes `text` to `path`, whole or not at all unless that is a link, a pipe or a device.
pub fn write_whole(path: &Path, text: &str) -> Result<()> {
    let write = |to: &Path| Ok(fs::write(to, text).map_err(Error::io("write", path))?);
    // A rename would put a file in the place of `/dev/stdout`.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return write(path);
    }
    replace(path, write)
}
