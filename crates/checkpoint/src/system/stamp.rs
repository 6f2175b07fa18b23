//! Tells whether a file is still what it was when it was opened.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorExt, Result, file};

/// Which file it is, and which version of it. The time of a status change is left out, as a new
/// hard link or a `chmod` moves that too.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    id: (u64, u64),
    pub size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(found: &Metadata) -> Self {
        let modified = (found.mtime(), found.mtime_nsec());
        Self { id: (found.dev(), found.ino()), size: found.len(), modified }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }

    pub fn is_same_file(self, other: Self) -> bool {
        self.id == other.id
    }

    /// Fails unless `path` is `now` as it was.
    pub fn check(self, now: Option<Self>, path: &Path) -> Result<()> {
        let what = match now {
            Some(now) if now == self => return Ok(()),
            None => "removed",
            Some(now) if !now.is_same_file(self) => "replaced",
            Some(now) if now.size < self.size => "cut short",
            Some(_) => "changed",
        };
        let hint = "let whatever writes it finish, and run the command again";
        Err(Error::file(path, format!("was {what} while it was being read"), hint))
    }
}

/// The stamps of the files in a folder, and in one folder inside it.
#[derive(Clone, Default)]
pub struct Stamps(BTreeMap<PathBuf, Stamp>);

impl Stamps {
    /// A file has none.
    pub fn of_folder(folder: &Path, inner: &str) -> Self {
        let inside = |folder: &Path| -> Vec<_> {
            file::list(folder).iter().flatten().map(|name| folder.join(name)).collect()
        };
        let paths = inside(folder).into_iter().chain(inside(&folder.join(inner)));
        Self(paths.filter_map(|path| Stamp::at(&path).map(|stamp| (path, stamp))).collect())
    }

    /// Fails if `path` had a stamp, and now has another.
    pub fn check(&self, path: &Path) -> Result<()> {
        self.0.get(path).map_or(Ok(()), |stamp| stamp.check(Stamp::at(path), path))
    }
}
