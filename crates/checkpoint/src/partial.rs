//! The hidden folder in which an output is built, beside where it will be.
//!
//! Its name follows from the output's, and its owner holds a lock on it. A second writer is
//! therefore refused, and the next one finds what a killed one left.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

use crate::{Error, Result};

pub const PREFIX: &str = ".bloomery-partial-";

/// This process's own folders.
static OWNED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// It is removed when it is dropped, unless it is [kept](Self::keep).
pub struct Partial {
    path: PathBuf,
    _lock: File,
}

impl Partial {
    /// Where the folder for `output` is, when it is made in `parent`.
    pub fn place(parent: &Path, output: &Path) -> PathBuf {
        // The same disk may be mounted elsewhere next time.
        let name = output.strip_prefix(parent).unwrap_or(output).as_os_str();
        parent
            .join(format!("{PREFIX}{}", hex::encode(&Sha256::digest(name.as_encoded_bytes())[..6])))
    }

    /// Takes the folder for `output` in `parent`. If a killed process left it, `recover` sees it
    /// before it is emptied.
    pub fn claim(
        parent: &Path,
        output: &Path,
        recover: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let (path, mut owned) = (Self::place(parent, output), owned());
        let failed = || Error::io("write in", parent);
        let is_new = match fs::create_dir(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => false,
            made => made.map(|()| true).map_err(failed())?,
        };
        let lock = File::open(&path).map_err(failed())?;
        let is_free = match lock.try_lock() {
            // Its last owner may have removed it meanwhile. A link is never followed.
            Ok(()) => {
                let id = |found: fs::Metadata| (found.dev(), found.ino());
                lock.metadata().map(id).ok() == path.symlink_metadata().map(id).ok()
            }
            Err(TryLockError::WouldBlock) => false,
            // Some network filesystems have no locks.
            Err(TryLockError::Error(_)) => is_new,
        };
        if !is_free {
            let hint = format!("wait for it to end; if none is running, remove {}", path.display());
            return Err(Error::file(output, "is being written by another bloomery", hint));
        }
        recover(&path)?;
        for entry in fs::read_dir(&path).map_err(failed())? {
            let left = entry.map_err(failed())?.path();
            let removed =
                if left.is_dir() { fs::remove_dir_all(&left) } else { fs::remove_file(&left) };
            removed.map_err(Error::io("remove", &left))?;
        }
        owned.push(path.clone());
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Runs `work`, which [`abandon_all`] waits for.
    pub fn uninterrupted<T>(&self, work: impl FnOnce() -> T) -> T {
        let _owned = owned();
        work()
    }

    /// Leaves the folder for the next claim to recover.
    pub fn keep(self) {
        owned().retain(|path| *path != self.path);
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let mut owned = owned();
        owned.extract_if(.., |path| *path == self.path).for_each(|path| remove(&path));
    }
}

/// Removes every unfinished output, for a process that is about to end. From then on, a thread
/// that would start or finish one waits for ever.
pub fn abandon_all() {
    let owned = owned();
    owned.iter().for_each(|path| remove(path));
    std::mem::forget(owned);
}

fn remove(folder: &Path) {
    // Another thread may still be adding a file. What stays is cleared by the next claim.
    (0..10).any(|_| fs::remove_dir_all(folder).is_ok());
}

fn owned() -> MutexGuard<'static, Vec<PathBuf>> {
    OWNED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails if `path` lies in such a folder, whose contents have not been proved.
pub(crate) fn refuse_unfinished(path: &Path) -> Result<()> {
    let real = path.canonicalize().unwrap_or_default();
    match real.iter().any(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
        true => Err(Error::file(path, "is part of an unfinished output", "run its command again")),
        false => Ok(()),
    }
}
