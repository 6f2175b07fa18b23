//! The path at which a run must write its dump. It is empty before each run, so whatever is found
//! there afterwards comes from that run, unless it was copied or linked from an older one.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::ErrorExt;

use super::{Error, Failure, Result};

/// A file system that keeps no fractions of a second may round a time down by this much.
const COARSE_CLOCK: Duration = Duration::from_secs(2);

/// A path that did not exist, or was an empty folder. Dropping this restores that state.
pub struct Slot {
    pub path: PathBuf,
    was_folder: bool,
    opened: SystemTime,
}

impl Slot {
    pub fn open(path: PathBuf) -> Result<Self> {
        let was_folder = fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none());
        // Once `new` is made, `new/../old` names something that was there all along.
        let hidden = path.ancestors().any(|folder| folder.ends_with("..") && !folder.exists());
        if hidden || (path.symlink_metadata().is_ok() && !was_folder) {
            return Err(Error::refused(
                format!("the dump {} exists before the engine has run", path.display()),
                "move it away, as it could be mistaken for the engine's; or dump to a name inside `{out}`",
            ));
        }
        // Files are stamped by a clock that lags the system's.
        let opened = tempfile::tempfile().and_then(|file| file.metadata()?.modified());
        let opened = opened.map_err(checkpoint::Error::io("write in", &std::env::temp_dir()))?;
        Ok(Self { path, was_folder, opened })
    }

    fn files(&self) -> Vec<PathBuf> {
        match fs::read_dir(&self.path) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![self.path.clone()],
        }
    }

    /// Whether there is a dump, all of it written since the slot was opened.
    pub fn filled(&self) -> Result<(), Failure> {
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        let files = self.files();
        let times: Vec<_> = files
            .iter()
            .filter_map(|file| Some((file, file.metadata().ok()?.modified().ok()?)))
            .collect();
        if times.is_empty() {
            return Err(Failure::NoDump(format!(
                "the command exited 0, and wrote no `{}`",
                name(&self.path)
            )));
        }
        let old = |time: SystemTime| {
            let whole =
                time.duration_since(UNIX_EPOCH).is_ok_and(|since| since.subsec_nanos() == 0);
            let slack = if whole { COARSE_CLOCK } else { Duration::ZERO };
            self.opened.duration_since(time).is_ok_and(|age| age > slack)
        };
        match times.into_iter().find(|(_, time)| old(*time)) {
            Some((file, _)) => {
                Err(Failure::StaleDump(format!("`{}` is older than the run", name(file))))
            }
            None => Ok(()),
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let written = if self.was_folder { self.files() } else { vec![self.path.clone()] };
        for path in written {
            // If it stays, the next run refuses to start.
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
    }
}
