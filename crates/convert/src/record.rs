//! bloomery.json: where an output came from, and what was done to it. See docs/convert.md.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::format::Format;
use bloomery_checkpoint::gguf::Type;
use bloomery_checkpoint::{self as checkpoint, Encoding, Model, Progress, Unit};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::side_files::{SideFiles, list};
use crate::write::Written;
use crate::{Action, Options, Plan, Proof, Result, Step};

pub(crate) const RECORD: &str = "bloomery.json";
const FORMAT: u32 = 1;

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Record {
    pub format: u32,
    pub bloomery: &'static str,
    pub source: Source,
    pub output: Checkpoint,
    pub options: Options,
    /// Whether every weight decodes to the source's value, and nothing was dropped.
    pub exact: bool,
    pub losses: Vec<String>,
    pub warnings: Vec<String>,
    /// `None` if the proof was skipped.
    pub proof: Option<Proof>,
    pub modules: Vec<ModuleRecord>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    pub family: &'static str,
    pub format: Format,
    /// The SHA-256 of each file.
    pub files: BTreeMap<String, String>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Source {
    pub name: String,
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    pub quantization_config: Option<Value>,
    /// Tensors that were not carried, each with the rule that allows it.
    pub ignored_tensors: BTreeMap<String, &'static str>,
    pub unknown_keys: Vec<String>,
    /// Files that were neither read nor carried.
    pub left_files: Vec<String>,
    #[serde(skip)]
    carried: Vec<String>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleRecord {
    pub name: String,
    /// Its name in the source.
    pub source: String,
    pub from: String,
    pub to: String,
    pub action: Action,
    pub bytes: usize,
    pub exact: bool,
    /// The relative L2 error of its weights, once they have been written.
    pub error: Option<f64>,
}

impl ModuleRecord {
    /// What `step` is to do, on the way between these two formats.
    pub fn new(step: &Step, from: Format, to: Format) -> Self {
        let name = |encoding: Encoding, format| match Type::of(encoding) {
            Some(kind) if format == Format::Gguf => kind.to_string(),
            _ => encoding.to_string(),
        };
        Self {
            name: step.target.role.name.clone(),
            source: step.source.stored_as.clone(),
            from: name(step.source.encoding, from),
            to: name(step.target.encoding, to),
            action: step.action,
            bytes: step.bytes,
            exact: step.action.is_exact(),
            error: None,
        }
    }
}

impl Record {
    pub(crate) fn new(
        source: &Model,
        options: &Options,
        plan: &Plan,
        written: &[Written],
        files: SideFiles,
    ) -> Self {
        let module = |(step, written): (&Step, &Written)| ModuleRecord {
            exact: written.changed == 0,
            error: Some(written.error),
            ..ModuleRecord::new(step, source.format, plan.format)
        };
        let modules: Vec<_> = plan.steps.iter().zip(written).map(module).collect();
        Self {
            format: FORMAT,
            bloomery: env!("CARGO_PKG_VERSION"),
            source: Source {
                name: source.name.clone(),
                checkpoint: Checkpoint {
                    family: source.naming.model_type(),
                    format: source.format,
                    files: BTreeMap::new(),
                },
                quantization_config: source.config.get("quantization_config").cloned(),
                ignored_tensors: source.ledger.ignored.clone(),
                unknown_keys: source.ledger.unknown_keys.clone(),
                left_files: files.left,
                carried: files.carried,
            },
            output: Checkpoint {
                family: plan.naming.model_type(),
                format: plan.format,
                files: BTreeMap::new(),
            },
            options: options.clone(),
            exact: plan.losses.is_empty() && modules.iter().all(|module| module.exact),
            losses: plan.losses.clone(),
            warnings: [plan.warnings.clone(), files.warnings].concat(),
            proof: None,
            modules,
        }
    }

    /// Hashes the files of both sides, and writes the record at `path`, beside the output's.
    pub(crate) fn write(
        &mut self,
        source: &Model,
        path: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        let source_folder = source
            .folder
            .parent()
            .filter(|_| source.format == Format::Gguf)
            .unwrap_or(&source.folder);
        let small = self.source.carried.iter().map(String::as_str).chain(["config.json"]);
        let sources: Vec<_> = small
            .map(|name| source.folder.join(name))
            .filter(|path| path.is_file())
            .chain(source.weight_files.clone())
            .collect();
        let names = list(folder)?.into_iter().chain(self.source.carried.clone());
        let mut outputs: Vec<_> =
            names.map(|name| folder.join(name)).filter(|path| path.is_file()).collect();
        outputs.sort();
        outputs.dedup();
        let sizes =
            sources.iter().chain(&outputs).filter_map(|path| Some(path.metadata().ok()?.len()));
        progress.start("hashing", sizes.sum(), Unit::Bytes);
        let (sources, outputs) = rayon::join(
            || hash_all(source_folder, &sources, progress),
            || hash_all(folder, &outputs, progress),
        );
        (self.source.checkpoint.files, self.output.files) = (sources?, outputs?);

        let text = serde_json::to_string_pretty(self).expect("a record always serializes") + "\n";
        Ok(fs::write(path, text).map_err(checkpoint::Error::io("write in", folder))?)
    }
}

fn hash_all(
    folder: &Path,
    paths: &[PathBuf],
    progress: &dyn Progress,
) -> Result<BTreeMap<String, String>> {
    let hash = |path: &Path| {
        let (mut file, mut hash, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 1 << 20]);
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
            progress.advance(count as u64);
        }
        Ok(hex::encode(hash.finalize()))
    };
    let entry = |path: &PathBuf| {
        let name = path.strip_prefix(folder).unwrap_or(path).to_string_lossy().into_owned();
        Ok((name, hash(path).map_err(checkpoint::Error::io("read", path))?))
    };
    paths.par_iter().map(entry).collect()
}
