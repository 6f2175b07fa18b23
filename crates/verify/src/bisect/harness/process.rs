//! Runs one command to its end, and leaves none of its processes behind.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::ErrorExt;

use super::{Error, Failure, Host, Result};
use crate::endpoint::redacted;
use crate::process::Group;

/// Only this much of the end of each output stream is read.
const KEPT_BYTES: u64 = 16 << 20;
/// The lines of stderr that are quoted after a crash, and the characters of each.
const QUOTED: (usize, usize) = (6, 300);

pub struct Invocation<'a> {
    /// The program, and then its arguments.
    pub words: Vec<OsString>,
    pub variables: Vec<(&'a str, Option<OsString>)>,
    pub folder: &'a Path,
    pub timeout: Duration,
}

pub struct Finished {
    /// `None` if it ran out of time.
    status: Option<ExitStatus>,
    pub elapsed: Duration,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// Itself, if it exited with 0.
    pub fn succeeded(self) -> Result<Self, Failure> {
        if self.code() == Some(0) { Ok(self) } else { Err(self.failure()) }
    }

    pub fn failure(&self) -> Failure {
        let lines = self.stderr.lines().filter(|line| !line.trim().is_empty());
        let mut last: Vec<_> = lines.rev().take(QUOTED.0).collect();
        last.reverse();
        let quote = |line: &&str| format!("\n{}", line.chars().take(QUOTED.1).collect::<String>());
        let quoted: String = last.iter().map(quote).collect();
        match self.status {
            Some(status) => Failure::Crashed(format!("{status}{quoted}")),
            None => {
                Failure::Hung(format!("stopped after {:.1} s{quoted}", self.elapsed.as_secs_f64()))
            }
        }
    }
}

impl Invocation<'_> {
    pub fn run(&self, host: &Host) -> Result<Finished> {
        let ended = self.start(host)?.wait_until(host, || Ok(false))?;
        Ok(ended.err().expect("it is never ready"))
    }

    pub fn start(&self, host: &Host) -> Result<Running> {
        host.check_interrupt()?;
        let program = Path::new(self.words.first().map_or("".as_ref(), OsString::as_os_str));
        // Whether a relative program is found from the old folder or the new differs by system.
        let searched = program.parent().is_none_or(|parent| parent.as_os_str().is_empty());
        let mut command =
            Command::new(if searched { program.into() } else { self.folder.join(program) });
        command.args(self.words.iter().skip(1)).current_dir(self.folder).stdin(Stdio::null());
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // Output goes to files, because a pipe can fill, or be held open by a process that outlives
        // the command.
        let failed = || checkpoint::Error::io("record the output of", program);
        let log = || tempfile::tempfile().and_then(|file| Ok((file.try_clone()?, file)));
        let ((stdout, out), (stderr, err)) = (log().map_err(failed())?, log().map_err(failed())?);
        command.stdout(out).stderr(err);

        let started = Instant::now();
        let group = Group::spawn(&mut command).map_err(|cause| {
            Error::refused(
                format!(
                    "cannot start `{}` in {}: {cause}",
                    program.display(),
                    self.folder.display()
                ),
                "a command is a list: a program on PATH or a path to one, then one item for each argument",
            )
        })?;
        Ok(Running {
            group,
            program: program.into(),
            started,
            timeout: self.timeout,
            logs: [stdout, stderr],
        })
    }
}

/// Dropping it ends the command.
pub struct Running {
    group: Group,
    program: PathBuf,
    started: Instant,
    timeout: Duration,
    logs: [File; 2],
}

impl Running {
    /// Itself once it `is_ready`, unless it has ended or run out of time before.
    pub fn wait_until(
        mut self,
        host: &Host,
        is_ready: impl Fn() -> Result<bool>,
    ) -> Result<Result<Self, Finished>> {
        loop {
            let (status, elapsed) = (self.status()?, self.started.elapsed());
            host.check_interrupt()?;
            if status.is_some() || elapsed >= self.timeout {
                return self.finish(status, elapsed).map(Err);
            } else if is_ready()? {
                return Ok(Ok(self));
            }
            // The end is seen within 0.2% of the time taken.
            sleep((elapsed / 500).clamp(Duration::from_micros(200), Duration::from_millis(50)));
        }
    }

    /// How it failed, if it has ended by itself.
    pub fn crash(mut self) -> Result<Option<Failure>> {
        let (status, elapsed) = (self.status()?, self.started.elapsed());
        Ok(status.and(Some(self.finish(status, elapsed)?.failure())))
    }

    fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.group.try_wait().map_err(checkpoint::Error::io("wait for", &self.program))?)
    }

    fn finish(self, status: Option<ExitStatus>, elapsed: Duration) -> Result<Finished> {
        drop(self.group);
        let read =
            |log| tail(log).map_err(checkpoint::Error::io("record the output of", &self.program));
        let [stdout, stderr] = self.logs.map(read);
        Ok(Finished { status, elapsed, stdout: stdout?, stderr: redacted(&stderr?) })
    }
}

fn tail(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(KEPT_BYTES)))?;
    file.take(KEPT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
