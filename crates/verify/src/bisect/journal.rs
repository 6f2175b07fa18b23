//! The runs of an unfinished search, kept in a file so that it can resume.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::ErrorExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::harness::{CaseRunner, Outcome, Result, counted, locate};
use super::search::Combination;
use crate::output::write_whole;

const FORMAT: u64 = 1;

pub struct Journal {
    path: PathBuf,
    contents: Contents,
    /// The number of runs that came from an earlier, interrupted search.
    pub resumed: usize,
}

#[derive(Deserialize, Serialize)]
struct Contents {
    /// The format's version, under a key that no other file has.
    bisect_journal: u64,
    /// A digest of all that the outcomes depend on.
    search: String,
    runs: Vec<(Combination, Outcome)>,
}

impl Journal {
    pub fn open(path: &Path, runner: &CaseRunner) -> Result<Self> {
        let mut contents =
            Contents { bisect_journal: FORMAT, search: digest(runner)?, runs: Vec::new() };
        let fits = |combination: &Combination| {
            combination.len() == runner.settings.len()
                && combination
                    .iter()
                    .zip(&runner.settings)
                    .all(|(&value, d)| value < d.values.len())
        };
        match read(path)? {
            Some(old)
                if old.search == contents.search
                    && old.runs.iter().all(|(combination, _)| fits(combination)) =>
            {
                let runs = counted(old.runs.len(), "run");
                (runner.host.say)(&format!("resuming after {runs} in {}", path.display()));
                contents = old;
            }
            Some(_) => (runner.host.say)(&format!(
                "starting again, as the case or its files have changed since {} was written",
                path.display()
            )),
            None => {}
        }
        let journal = Self { path: path.into(), resumed: contents.runs.len(), contents };
        // Fail now if the folder is not writable, and not after the first build.
        journal.save()?;
        Ok(journal)
    }

    pub fn runs(&self) -> &[(Combination, Outcome)] {
        &self.contents.runs
    }

    pub fn add(&mut self, combination: &[usize], outcome: Outcome) -> Result<()> {
        self.contents.runs.push((combination.into(), outcome));
        self.save()
    }

    fn save(&self) -> Result<()> {
        Ok(write_whole(&self.path, &json!(self.contents).to_string())?)
    }

    /// Removes the file. The engine is about to be changed in ways that the digest would miss.
    pub fn close(&self) -> Result<()> {
        // A link stays, and so does a device such as `/dev/null`.
        let file =
            self.path.canonicalize().ok().filter(|file| read(file).is_ok_and(|own| own.is_some()));
        let removed = file.map_or(Ok(()), fs::remove_file);
        Ok(removed.map_err(checkpoint::Error::io("remove", &self.path))?)
    }
}

fn read(path: &Path) -> Result<Option<Contents>> {
    let is_blank = |found: fs::Metadata| {
        found.file_type().is_char_device() || (found.is_file() && found.len() == 0)
    };
    if path.metadata().ok().is_none_or(is_blank) {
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
/// engine itself. Files are identified by their size and modification time, as weights are too
/// large to read.
fn digest(runner: &CaseRunner) -> Result<String> {
    let (case, inputs) = (runner.case, &runner.inputs);
    let source = case.spec.model.as_ref().map(|model| locate(model, &case.folder, runner.host));
    let mut files = Vec::new();
    for path in
        [inputs.reference.clone()].into_iter().chain(source.transpose()?).chain(inputs.map.clone())
    {
        let entries = fs::read_dir(&path).into_iter().flatten().flatten();
        files.extend(entries.map(|entry| entry.path()).chain([path]));
    }
    // The journal may lie in the model's folder.
    files.retain(|file| !file.to_string_lossy().ends_with(".journal.json"));
    let command = &runner.engine.command;
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    files.extend(std::env::split_paths(&search_path).map(|folder| folder.join(&command[0])));
    files.extend(command.iter().map(|word| runner.folder.join(word)));
    files.extend(std::env::current_exe());
    files.sort();

    let stamp = |path: &PathBuf| {
        let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(format!("{:?} {} {:?}", path.canonicalize().ok(), file.len(), file.modified().ok()))
    };
    let stamps: Vec<_> = files.iter().filter_map(stamp).collect();
    let spec = toml::to_string(&case.spec).unwrap_or_else(|_| case.name.clone());
    let search = json!([spec, runner.settings, runner.options, command, inputs.ids, stamps]);
    Ok(hex::encode(Sha256::digest(search.to_string())))
}
