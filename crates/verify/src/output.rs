//! Writes a file whole or not at all.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use bloomery_checkpoint::Error;
use tempfile::NamedTempFile;

use crate::Result;

/// Lets `write` fill a file beside `path`, and then puts that in its place.
pub(crate) fn replace(
    path: &Path,
    write: impl FnOnce(&mut NamedTempFile) -> Result<()>,
) -> Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    // tempfile's own files are readable by their owner alone.
    let partial =
        tempfile::Builder::new().prefix(".bloomery").make_in(folder, |path| File::create_new(path));
    let mut partial = partial.map_err(Error::io("write", path))?;
    write(&mut partial)?;
    partial.as_file().sync_all().map_err(Error::io("write", path))?;
    partial.persist(path).map_err(|failed| Error::io("write", path)(failed.error))?;
    Ok(())
}

/// Writes `text` to `path`, whole or not at all.
pub fn write_whole(path: &Path, text: &str) -> Result<()> {
    replace(path, |file| Ok(file.write_all(text.as_bytes()).map_err(Error::io("write", path))?))
}
