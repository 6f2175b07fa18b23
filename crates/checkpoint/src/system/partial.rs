//! The hidden folder in which an output is built, beside where it will be.
//!
//! Its name follows from the output's, and its owner holds a lock on it. A second writer is
//! therefore refused, and the next one finds what a killed one left.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

use crate::{Error, ErrorExt, Result, file};

pub const PREFIX: &str = ".bloomery-partial-";

/// A file, as NFS locks a folder on one machine only.
const LOCK: &str = "lock";

/// This process's own folders, each with its lock.
static OWNED: Mutex<Vec<(PathBuf, File)>> = Mutex::new(Vec::new());

/// It is removed when it is dropped.
pub struct Partial(PathBuf);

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
        if let Err(cause) = fs::create_dir(&path)
            && !path.symlink_metadata().is_ok_and(|found| found.is_dir())
        {
            return Err(failed()(cause));
        }
        let lock = path.join(LOCK);
        let (file, is_new) = match File::create_new(&lock) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                (File::options().write(true).open(&lock).map_err(failed())?, false)
            }
            made => (made.map_err(failed())?, true),
        };
        let is_free = match file.try_lock() {
            // Its last owner may have removed it meanwhile.
            Ok(()) => file::is_at(&file, &lock),
            Err(TryLockError::WouldBlock) => false,
            // Some network filesystems have no locks.
            Err(TryLockError::Error(_)) => is_new,
        };
        if !is_free {
            let hint = format!(
                "wait for it to end; if none is running, remove the file {}",
                lock.display()
            );
            return Err(Error::file(output, "is being written by another bloomery", hint));
        }
        recover(&path)?;
        empty(&path).map_err(Error::io("empty", &path))?;
        owned.push((path.clone(), file));
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lets `work` move the output out, which [`abandon_all`] waits for. If it fails and the folder
    /// `is_precious`, that stays for the next claim to recover.
    pub fn finish(
        self,
        work: impl FnOnce(&Path) -> io::Result<()>,
        is_precious: fn(&Path) -> bool,
    ) -> io::Result<()> {
        let mut owned = owned();
        match work(&self.0) {
            Err(cause) if is_precious(&self.0) => {
                owned.retain(|(path, _)| *path != self.0);
                Err(io::Error::other(format!(
                    "{cause}; the next run recovers what is in {}",
                    self.0.display()
                )))
            }
            done => done,
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        owned().extract_if(.., |(path, _)| *path == self.0).for_each(remove);
    }
}

/// Removes every unfinished output, for a process that is about to end. From then on, a thread
/// that would start or finish one waits for ever.
pub fn abandon_all() {
    let mut owned = owned();
    owned.drain(..).for_each(remove);
    std::mem::forget(owned);
}

/// Whatever this fails to remove is cleared by the next claim.
fn remove((folder, lock): (PathBuf, File)) {
    // Another thread may still be adding a file.
    if (0..10).any(|_| empty(&folder).is_ok()) {
        let _ = fs::remove_file(folder.join(LOCK));
        // NFS keeps an open file under another name.
        drop(lock);
        let _ = fs::remove_dir(folder);
    }
}

fn empty(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| match entry?.path() {
        path if path.ends_with(LOCK) => Ok(()),
        path if path.is_dir() => fs::remove_dir_all(path),
        path => fs::remove_file(path),
    })
}

fn owned() -> MutexGuard<'static, Vec<(PathBuf, File)>> {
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
