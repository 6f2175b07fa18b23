//! Opens files that may be anything, and reads no more of them than a stated limit.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};

use crate::{Error, ErrorExt, Result};

/// Far above the largest real index or tokenizer, which are tens of megabytes.
pub const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Opens a regular file. A pipe would wait for a writer, and a device may never end.
pub fn open(path: &Path) -> Result<File> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::file(path, "is not a regular file", "put the file itself there"));
    }
    File::open(path).map_err(Error::io("read", path))
}

/// Up to `count` bytes from the start of a regular file.
pub fn head(path: &Path, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(count).read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    Ok(bytes)
}

/// All of a regular file.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    drain(open(path)?, path, limit)
}

/// A regular UTF-8 file, without its byte-order mark.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    decode(&read(path, limit)?, path)
}

/// Like [`read_text`], for a file that the user named, which may be a pipe.
pub fn read_given_text(path: &Path, limit: u64) -> Result<String> {
    decode(&drain(File::open(path).map_err(Error::io("read", path))?, path, limit)?, path)
}

fn drain(file: File, path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes).map_err(Error::io("read", path))?;
    if bytes.len() as u64 > limit {
        let problem = format!("is over {} MiB", limit >> 20);
        return Err(Error::file(path, problem, "check that this is the right file"));
    }
    refuse_lfs_pointer(path, &bytes)?;
    Ok(bytes)
}

fn decode(bytes: &[u8], path: &Path) -> Result<String> {
    let text = io::read_to_string(bytes).map_err(Error::io("read", path))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Fails if a file that starts with `head` only stands for one that git has not fetched.
pub fn refuse_lfs_pointer(path: &Path, head: &[u8]) -> Result<()> {
    if head.starts_with(b"version https://git-lfs") {
        let hint = "run `git lfs pull` in its folder, or pass the model's hub id";
        return Err(Error::file(path, "is a Git LFS pointer, not the file itself", hint));
    }
    Ok(())
}

/// Whether `name`, joined to a folder, is something in it.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Whether `path` still leads to the open `file`.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    let id = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    id(file.metadata()) == id(path.metadata())
}

/// The names in `folder`, sorted.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let names = fs::read_dir(folder).and_then(|all| all.map(|entry| entry.map(name)).collect());
    let mut names: Vec<_> = names.map_err(Error::io("list", folder))?;
    names.sort_unstable();
    Ok(names)
}
