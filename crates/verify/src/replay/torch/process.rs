//! The Python process, and the connection to it.
//!
//! A message is a line of JSON, followed by the bytes of its tensors.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Python reports several times a second while it works, so only a hang is silent for this long.
const SILENCE_SECONDS: f64 = 120.0;
const SILENCE_VARIABLE: &str = "BLOOMERY_PYTHON_TIMEOUT";
/// Far above the description of any model.
const MAX_LINE_BYTES: u64 = 1 << 30;
/// How much of the end of Python's output is searched for its last words.
const QUOTED_BYTES: u64 = 2048;
const QUOTED_LINES: usize = 3;

const START: &str = crate::python_sources!("start")[0].1;
const PACKAGE: &[(&str, &str)] = &crate::python_sources!(
    "choices" "dataflow" "description" "edits" "inputs" "lazy" "loading" "noise" "operations"
    "proposals" "recording" "replay" "running" "samples" "scores" "server" "settings" "spill" "stages" "ties" "wire"
);

/// How to run a model's PyTorch code.
#[derive(Clone, Debug, Default)]
pub struct Python {
    /// The default is the `python3` on the path.
    pub program: Option<PathBuf>,
    /// Whether a checkpoint's own code may run.
    pub trust_remote_code: bool,
    /// Whether to use the Python that started bloomery, with a socket as its standard input.
    pub is_parent: bool,
}

impl Python {
    pub fn program(&self) -> PathBuf {
        self.program.clone().unwrap_or_else(|| "python3".into())
    }
}

pub struct Process {
    reader: BufReader<UnixStream>,
    /// With all that it has printed. `None` if it is Python that started bloomery.
    child: Option<(Child, File)>,
    program: String,
}

impl Process {
    pub fn start(python: &Python) -> Result<Self> {
        let program = python.program().display().to_string();
        let silence = silence()?;
        let spawn = || -> io::Result<_> {
            let ((ours, theirs), log) = (UnixStream::pair()?, tempfile::tempfile()?);
            ours.set_read_timeout(Some(silence))?;
            ours.set_write_timeout(Some(silence))?;
            let mut command = Command::new(python.program());
            command.args(["-c", START]).process_group(0);
            // Only a checkpoint's own code has a reason to fetch anything.
            command.envs((!python.trust_remote_code).then_some(("HF_HUB_OFFLINE", "1")));
            command.stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log.try_clone()?);
            Ok((ours, command.spawn()?, log))
        };
        let (stream, child, log) = spawn().map_err(|cause| Error::NoPython {
            problem: format!(
                "this model is replayed by PyTorch, and `{program}` does not start: {cause}"
            ),
            hint: "make an environment with `python3 -m venv env && env/bin/pip install torch \
                   transformers`, and pass `--python env/bin/python`"
                .into(),
        })?;
        running().push(Pid::from_child(&child));
        let mut process =
            Self { reader: BufReader::new(stream), child: Some((child, log)), program };
        let package: Map<_, _> =
            PACKAGE.iter().map(|&(name, code)| (name.into(), code.into())).collect();
        process.send(&package.into(), &[])?;
        Ok(process)
    }

    pub fn parent() -> Result<Self> {
        let stream = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
        let stream = stream.and_then(|stream| stream.local_addr().map(|_| stream));
        let stream = stream.map_err(|cause| Error::Python {
            problem: format!("no Python is connected: {cause}"),
            hint: "call `bloomery.diff` in Python".into(),
        })?;
        Ok(Self { reader: BufReader::new(stream), child: None, program: "python".into() })
    }

    pub fn send(&mut self, message: &Value, bytes: &[u8]) -> Result<()> {
        let mut stream = self.reader.get_ref();
        let sent = stream.write_all(format!("{message}\n").as_bytes());
        sent.and_then(|()| stream.write_all(bytes)).map_err(|cause| self.lost(&cause))
    }

    pub fn receive(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        let read = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.and_then(|_| Ok(serde_json::from_slice(&line)?)).map_err(|cause| self.lost(&cause))
    }

    pub fn receive_floats(&mut self, count: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; count];
        let read = self.reader.read_exact(bytemuck::cast_slice_mut(&mut values));
        read.map(|()| values).map_err(|cause| self.lost(&cause))
    }

    /// The error for `packages` that Python could not import.
    pub fn lacks(&self, packages: &str) -> Error {
        Error::NoPython {
            problem: format!(
                "this model is replayed by PyTorch, and `{}` cannot import {}",
                self.program,
                packages.replace(' ', " and ")
            ),
            hint: format!(
                "run `{} -m pip install {packages}`, or pass another `--python`",
                self.program
            ),
        }
    }

    /// Ends the process, and says what became of it.
    fn lost(&mut self, cause: &io::Error) -> Error {
        let hangs = matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
        let status = self.end();
        let said =
            self.child.as_mut().and_then(|(_, log)| last_words(log).ok()).unwrap_or_default();
        let (what, hint) = match status {
            _ if hangs => (
                "stopped answering, and was ended".into(),
                format!("if one step really takes so long, set {SILENCE_VARIABLE} to more seconds"),
            ),
            Some(status) => (
                format!("ended unexpectedly ({status})"),
                "check that it runs this model with transformers, and has the memory for one layer"
                    .into(),
            ),
            None => ("closed the connection".into(), "run it again".into()),
        };
        Error::Python { problem: format!("`{}` {what}{said}", self.program), hint }
    }

    fn end(&mut self) -> Option<std::process::ExitStatus> {
        let (child, _) = self.child.as_mut()?;
        running().extract_if(.., |pid| *pid == Pid::from_child(child)).for_each(kill);
        child.wait().ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

/// The process groups of the Pythons that were started, and not yet ended.
fn running() -> MutexGuard<'static, Vec<Pid>> {
    static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn kill(group: Pid) {
    // This fails only if the whole group has gone already.
    let _ = kill_process_group(group, Signal::KILL);
}

/// For a program that a signal ends, and that drops nothing. No Python starts while the result lives.
pub fn end_all() -> impl Sized {
    let mut groups = running();
    groups.drain(..).for_each(kill);
    groups
}

fn silence() -> Result<Duration> {
    let Ok(text) = std::env::var(SILENCE_VARIABLE) else {
        return Ok(Duration::from_secs_f64(SILENCE_SECONDS));
    };
    let stated = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    stated.filter(|stated| !stated.is_zero()).ok_or_else(|| Error::Python {
        problem: format!("{SILENCE_VARIABLE} is \"{text}\""),
        hint: "give a number of seconds above 0".into(),
    })
}

fn last_words(log: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(QUOTED_BYTES)))?;
    log.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" | ");
    Ok(if last.is_empty() { last } else { format!(": {last}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_package_is_embedded() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/replay/torch/python");
        for entry in std::fs::read_dir(folder).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let Some(name) = name.strip_suffix(".py") else { continue };
            let is_embedded = PACKAGE.iter().any(|(known, _)| *known == name);
            assert!(is_embedded || ["__init__", "start"].contains(&name), "{name}");
        }
    }
}
