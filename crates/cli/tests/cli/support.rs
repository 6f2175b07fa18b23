//! Runs the programs, and makes damaged copies of checkpoints without bloomery's own writer.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// `bloomery!("diff", path, "--ids=1")` runs the program with any mix of strings and paths.
macro_rules! bloomery {
    ($($argument:expr),* $(,)?) => {
        $crate::support::run(&mut $crate::support::command(&[$(std::convert::AsRef::as_ref(&$argument)),*]))
    };
}
pub(crate) use bloomery;

/// `tools/gpu-check` runs tests away from the checkout, in the folder that it staged.
fn staged(name: &str, in_checkout: &str) -> PathBuf {
    let staging = std::env::var_os("BLOOMERY_STAGING");
    staging.map_or(in_checkout.into(), |staging| Path::new(&staging).join(name))
}

pub fn command(arguments: &[&OsStr]) -> Command {
    let mut command = Command::new(staged("bloomery", env!("CARGO_BIN_EXE_bloomery")));
    // A test that wants a hub starts one of its own.
    command.args(arguments).env("HF_HUB_OFFLINE", "1");
    command
}

/// `command` under `ulimit LIMIT`.
pub fn limited(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]);
    shell.arg(command.get_program()).args(command.get_args()).env("HF_HUB_OFFLINE", "1");
    shell
}

pub fn run(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Run {
        status: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
        command: format!("{command:?}"),
    }
}

pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let shown: String = self.stdout.chars().take(3000).collect();
        assert_eq!(self.status, Some(status), "{}\n{shown}\n{}", self.command, self.stderr);
        self
    }

    /// It must exit 2, with each of `words` in its message.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        let run = self.exits(2);
        assert!(!run.stderr.contains("panicked"), "{}", run.stderr);
        for word in words {
            assert!(run.stderr.contains(word), "`{word}` is not in: {}", run.stderr);
        }
        run
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The first stage of each finding of a `diff --json`, which must have exited accordingly.
    #[track_caller]
    pub fn findings(&self) -> Vec<String> {
        assert!(matches!(self.status, Some(0 | 1)), "{}\n{}", self.command, self.stderr);
        let report = self.json();
        let findings = report["findings"].as_array().unwrap();
        assert_eq!(report["verdict"], if findings.is_empty() { "agree" } else { "diverge" });
        assert_eq!(self.status, Some((!findings.is_empty()).into()), "{}", self.command);
        findings.iter().map(|finding| finding["stage"].as_str().unwrap().to_owned()).collect()
    }
}

pub fn fixture(name: &str) -> PathBuf {
    staged("fixtures", concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures")).join(name)
}

/// The trace that transformers gave for a fixture.
pub fn trace_of(name: &str) -> PathBuf {
    fixture(&format!("{name}.expect/trace.safetensors"))
}

/// The folder that the environment variable `name` gives. A test that calls this must be marked
/// `#[ignore = "needs NAME"]`; `.ci/run` sets the variables and runs such tests.
#[track_caller]
pub fn folder_from(name: &str) -> PathBuf {
    let folder = PathBuf::from(std::env::var_os(name).unwrap_or_default());
    assert!(folder.is_dir(), "this test needs {name} to name a folder: see docs/architecture.md");
    folder
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// `--ids=1,2,3`.
pub fn ids_argument(ids: impl IntoIterator<Item = impl ToString>) -> String {
    format!("--ids={}", ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(","))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

impl Stored {
    pub fn floats(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => self.data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
            Dtype::F16 => {
                self.data.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).to_f32()).collect()
            }
            Dtype::BF16 => {
                self.data.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect()
            }
            other => panic!("{other} is no float type"),
        }
    }

    pub fn ids(&self) -> Vec<i64> {
        self.data.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id)).collect()
    }

    pub fn set_floats(&mut self, dtype: Dtype, values: &[f32]) {
        self.dtype = dtype;
        self.data = match dtype {
            Dtype::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
            Dtype::BF16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
            _ => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
        };
    }

    /// Replaces each value by `f(index, value)`.
    pub fn edit(&mut self, mut f: impl FnMut(usize, f32) -> f32) {
        let values: Vec<_> =
            self.floats().into_iter().enumerate().map(|(index, x)| f(index, x)).collect();
        self.set_floats(self.dtype, &values);
    }
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn read_tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let stored = |view: TensorView| Stored {
        dtype: view.dtype(),
        shape: view.shape().to_vec(),
        data: view.data().to_vec(),
    };
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors()
        .into_iter()
        .map(|(name, view)| (name, stored(view)))
        .collect()
}

pub fn read_metadata(path: &Path) -> HashMap<String, String> {
    SafeTensors::read_metadata(&fs::read(path).unwrap())
        .unwrap()
        .1
        .metadata()
        .clone()
        .unwrap_or_default()
}

/// Writes the safetensors file `from`, with its metadata, to `to` after an edit.
pub fn edit_tensors(from: &Path, to: &Path, edit: impl FnOnce(&mut Tensors)) {
    let (mut tensors, metadata) = (read_tensors(from), read_metadata(from));
    edit(&mut tensors);
    let views = tensors
        .iter()
        .map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.data).unwrap()));
    fs::write(to, safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
}

/// A folder that is removed after the test. It is the path of a model once `copy_of` has made it.
pub struct Scratch {
    root: TempDir,
    model: PathBuf,
}

impl Scratch {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { model: root.path().join("model"), root }
    }

    pub fn copy_of(name: &str) -> Self {
        let scratch = Self::new();
        fs::create_dir(&scratch.model).unwrap();
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::write(scratch.model.join(entry.file_name()), fs::read(entry.path()).unwrap())
                .unwrap();
        }
        scratch
    }

    /// A path beside the model.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// One of the model's files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.model.join(name)
    }

    /// The names of the model and of all that is beside it.
    pub fn entries(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn with_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut value = read_json(&self.file(file));
        edit(&mut value);
        fs::write(self.file(file), value.to_string()).unwrap();
        self
    }

    pub fn with_config(self, edit: impl FnOnce(&mut Value)) -> Self {
        self.with_json("config.json", edit)
    }

    pub fn with_weights(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        edit_tensors(&self.file("model.safetensors"), &self.file("model.safetensors"), edit);
        self
    }
}

impl AsRef<OsStr> for Scratch {
    fn as_ref(&self) -> &OsStr {
        self.model.as_ref()
    }
}
