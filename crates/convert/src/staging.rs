//! Makes the output appear whole or not at all.

use std::fs;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::{self as checkpoint, Model, gguf, room};
use tempfile::TempDir;

use crate::record::RECORD;
use crate::side_files::list;
use crate::{Error, Result};

const PREFIX: &str = ".bloomery-partial-";

/// A hidden folder on the output's filesystem, removed unless it is committed.
pub struct Staging {
    scratch: TempDir,
    new: PathBuf,
    /// The folder that receives what `new` holds.
    out: PathBuf,
    /// The name of the model's file, if it is one file.
    file: Option<String>,
    /// What is to be replaced in `out`, or `None` if that does not exist.
    old: Option<Vec<String>>,
}

impl Staging {
    pub fn new(source: &Path, out: &Path, force: bool) -> Result<Self> {
        let out = resolve(out)?;
        let source = resolve(source)?;
        let refuse =
            |problem: &str, hint| Error::refused(format!("{} {problem}", out.display()), hint);
        if out.starts_with(&source) || source.starts_with(&out) {
            return Err(refuse("overlaps the source folder", "write to a folder of its own"));
        }
        if out.exists() && !out.is_dir() {
            return Err(refuse("is a file", "the output is a folder; choose another path"));
        }
        let mut old = out.exists().then(|| list(&out)).transpose()?;
        old.iter_mut().for_each(|names| {
            names.retain(|name| !name.starts_with(PREFIX) && name != "lost+found")
        });
        if let Some(names) = old.as_ref().filter(|names| !names.is_empty()) {
            let has_weights = names.iter().any(|name| checkpoint::container::is_weights_file(name));
            if !(has_weights && out.join("config.json").exists()) {
                return Err(refuse(
                    "is not empty, and holds no model",
                    "choose a new or empty folder; even `--force` replaces only a model",
                ));
            }
            if !force {
                return Err(refuse(
                    "already holds a model",
                    "choose another folder, or replace it with `--force`",
                ));
            }
        }
        Self::create(out, None, old)
    }

    /// For a GGUF file and its record. Whatever else is in their folder stays.
    pub fn for_file(source: &Model, out: &Path, force: bool) -> Result<Self> {
        let refuse =
            |problem: &str, hint| Error::refused(format!("{} {problem}", out.display()), hint);
        let name = out.file_name().and_then(|name| name.to_str()).filter(|_| !out.is_dir());
        let name = name.ok_or_else(|| {
            refuse("is not a file's name", "GGUF is one file; name it, such as model.gguf")
        })?;
        let resolved = resolve(out)?;
        if source.weight_files.iter().any(|file| resolve(file).is_ok_and(|file| file == resolved)) {
            return Err(refuse("is the source", "write to a file of its own"));
        }
        if out.exists() && !gguf::is_gguf(out) {
            return Err(refuse(
                "exists, and is not a GGUF file",
                "choose another name; even `--force` replaces only a model",
            ));
        }
        if out.exists() && !force {
            return Err(refuse(
                "already holds a model",
                "choose another name, or replace it with `--force`",
            ));
        }
        // The name itself is not resolved, so that a link into a cache is replaced and not followed.
        let folder = resolve(&out.with_file_name("."))?;
        let present = [name.to_owned(), format!("{name}.{RECORD}")]
            .into_iter()
            .filter(|name| folder.join(name).is_file());
        let old = folder.exists().then(|| present.collect());
        Self::create(folder, Some(name.into()), old)
    }

    fn create(out: PathBuf, file: Option<String>, old: Option<Vec<String>>) -> Result<Self> {
        // An existing folder may be a mount point, which cannot be renamed over, so work inside it.
        let beside = out.ancestors().find(|folder| folder.exists()).unwrap_or(&out);
        let scratch = tempfile::Builder::new().prefix(PREFIX).tempdir_in(beside);
        let scratch = scratch.map_err(checkpoint::Error::io("write in", beside))?;
        let new = scratch.path().join("new");
        fs::create_dir(&new).map_err(checkpoint::Error::io("write in", beside))?;
        Ok(Self { scratch, new, out, file, old })
    }

    /// Where to write the model: a folder that exists, or a file that does not.
    pub fn model(&self) -> PathBuf {
        self.file.as_ref().map_or_else(|| self.new.clone(), |name| self.new.join(name))
    }

    /// Where to write its record.
    pub fn record(&self) -> PathBuf {
        self.new.join(self.file.as_ref().map_or(RECORD.into(), |name| format!("{name}.{RECORD}")))
    }

    /// Every file that has been written.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let (mut files, mut pending) = (Vec::new(), vec![self.new.clone()]);
        while let Some(path) = pending.pop() {
            match path.is_dir() {
                true => pending.extend(list(&path)?.iter().map(|name| path.join(name))),
                false => files.push(path),
            }
        }
        Ok(files)
    }

    /// Waits until they are all on the disk.
    pub fn sync(&self) -> Result<()> {
        let sync = |path: &PathBuf| fs::File::options().append(true).open(path)?.sync_all();
        Ok(self
            .files()?
            .iter()
            .try_for_each(sync)
            .map_err(checkpoint::Error::io("write", &self.out))?)
    }

    pub fn check_room(&self, bytes: usize) -> Result<()> {
        let folder = self.scratch.path().parent().unwrap_or(&self.out);
        Ok(room::check_disk(folder, bytes as u64, "free some space, or write to another disk")?)
    }

    pub fn commit(self) -> Result<()> {
        self.sync()?;
        let failed = || checkpoint::Error::io("write", &self.out);
        let mut names = list(&self.new)?;
        let Some(mut old) = self.old.clone() else {
            let parent = self.out.parent().unwrap_or(&self.out);
            return Ok(fs::create_dir_all(parent)
                .and_then(|()| fs::rename(&self.new, &self.out))
                .map_err(failed())?);
        };
        // A folder is a model only with its config.json, so that goes first and comes last. A
        // repository's history is not part of the model.
        old.retain(|name| !name.starts_with(".git"));
        old.sort_by_key(|name| name != "config.json");
        names.sort_by_key(|name| name == self.file.as_deref().unwrap_or("config.json"));
        let aside = self.scratch.path().join("old");
        fs::create_dir(&aside).map_err(failed())?;
        let leaving = old.iter().map(|name| (self.out.join(name), aside.join(name)));
        let moves: Vec<_> = leaving
            .chain(names.iter().map(|name| (self.new.join(name), self.out.join(name))))
            .collect();
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(cause) = fs::rename(from, to) {
                moves[..done].iter().rev().for_each(|(from, to)| drop(fs::rename(to, from)));
                return Err(failed()(cause).into());
            }
        }
        Ok(())
    }
}

/// The absolute path with links resolved, as far as it exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).map_err(checkpoint::Error::io("find", path))?;
    let existing = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(&absolute);
    let resolved = existing.canonicalize().map_err(checkpoint::Error::io("find", path))?;
    Ok(resolved
        .components()
        .chain(absolute.components().skip(existing.components().count()))
        .collect())
}
