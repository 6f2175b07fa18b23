//! The runs of an unfinished search, kept in a file so that it can go on.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::ErrorExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::harness::{Outcome, Result, Rig, counted, locate};
use super::search::Arm;
use crate::output::write_whole;

const FORMAT: u64 = 1;

pub struct Journal {
    path: PathBuf,
    contents: Contents,
    /// The runs that an earlier search had made.
    pub resumed: usize,
}

#[derive(Deserialize, Serialize)]
struct Contents {
    /// The format's version, under a key that no other file has.
    bisect_journal: u64,
    /// A digest of all that the outcomes depend on.
    search: String,
    runs: Vec<(Arm, Outcome)>,
}

impl Journal {
    pub fn open(path: &Path, rig: &Rig) -> Result<Self> {
        let mut contents =
            Contents { bisect_journal: FORMAT, search: digest(rig)?, runs: Vec::new() };
        let fits = |arm: &Arm| {
            arm.len() == rig.decisions.len()
                && arm.iter().zip(&rig.decisions).all(|(&value, d)| value < d.values.len())
        };
        match read(path)? {
            Some(old)
                if old.search == contents.search && old.runs.iter().all(|(arm, _)| fits(arm)) =>
            {
                let runs = counted(old.runs.len(), "run");
                (rig.host.say)(&format!("resuming after {runs} in {}", path.display()));
                contents = old;
            }
            Some(_) => (rig.host.say)(&format!(
                "starting again, as the case or its files have changed since {} was written",
                path.display()
            )),
            None => {}
        }
        let journal = Self { path: path.into(), resumed: contents.runs.len(), contents };
        // A folder that cannot be written shows now, and not after the first build.
        journal.save()?;
        Ok(journal)
    }

    pub fn runs(&self) -> &[(Arm, Outcome)] {
        &self.contents.runs
    }

    pub fn add(&mut self, arm: &[usize], outcome: Outcome) -> Result<()> {
        self.contents.runs.push((arm.into(), outcome));
        self.save()
    }

    fn save(&self) -> Result<()> {
        Ok(write_whole(&self.path, &json!(self.contents).to_string())?)
    }

    /// Removes the file. The engine is about to be changed in ways that no digest sees.
    pub fn close(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => Ok(removed.map_err(checkpoint::Error::io("remove", &self.path))?),
        }
    }
}

fn read(path: &Path) -> Result<Option<Contents>> {
    if !path.exists() {
        return Ok(None);
    }
    let file = std::io::BufReader::new(checkpoint::internal::file::open(path)?);
    let value: Value = serde_json::from_reader(file).unwrap_or_default();
    let (problem, hint) = match value["bisect_journal"].as_u64() {
        Some(version) if version > FORMAT => (
            format!("has journal format {version}, newer than {FORMAT}"),
            "upgrade bloomery, or remove it",
        ),
        _ => match serde_json::from_value(value) {
            Ok(contents) => return Ok(Some(contents)),
            Err(_) => (
                "is not a journal of `bisect`".into(),
                "remove it, or name another with `--journal`",
            ),
        },
    };
    Err(checkpoint::Error::file(path, problem, hint).into())
}

/// Covers the case, the reference and the model, and each file that the command names, such as the
/// engine itself. Files are known by their size and time, as weights are too large to read.
fn digest(rig: &Rig) -> Result<String> {
    let (case, given) = (rig.case, &rig.given);
    let source = case.spec.model.as_ref().map(|model| locate(model, &case.folder, rig.host));
    let mut files = Vec::new();
    for path in
        [given.reference.clone()].into_iter().chain(source.transpose()?).chain(given.map.clone())
    {
        let entries = fs::read_dir(&path).into_iter().flatten().flatten();
        files.extend(entries.map(|entry| entry.path()).chain([path]));
    }
    // The journal may lie in the model's folder.
    files.retain(|file| !file.to_string_lossy().ends_with(".journal.json"));
    let command = &rig.engine.command;
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    files.extend(std::env::split_paths(&search_path).map(|folder| folder.join(&command[0])));
    files.extend(command.iter().map(|word| rig.folder.join(word)));
    files.extend(std::env::current_exe());
    files.sort();

    let stamp = |path: &PathBuf| {
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(format!("{:?} {} {:?}", path.canonicalize().ok(), file.len(), file.modified().ok()))
    };
    let stamps: Vec<_> = files.iter().filter_map(stamp).collect();
    let spec = toml::to_string(&case.spec).unwrap_or_else(|_| case.name.clone());
    let search = json!([spec, rig.decisions, rig.options, command, given.ids, stamps]);
    Ok(hex::encode(Sha256::digest(search.to_string())))
}
