//! Records the tensors of a program that knows nothing of bloomery. See docs/capture.md.
//!
//! The program is started with a preloaded library (`ggml.c`) and a `sitecustomize` (`python/`). Each
//! of its processes writes [`records`] into a temporary folder, and those become one trace.

mod collect;
mod hooks;
pub mod onnx_weights;
mod records;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bloomery_checkpoint::internal::ErrorExt;
use rustix::process::Signal;

pub use self::collect::Capture;
pub use self::hooks::{DEFAULT_MAX_BYTES, Hooks, Settings, onnx_command};
use crate::process::Group;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(10);

/// How a captured command ended.
pub enum Ending {
    Finished,
    /// By the user, as a server is.
    Stopped,
    Failed(ExitStatus),
}

impl Hooks {
    /// Runs `command` until it ends, or until `stop` is set. All that it prints goes to stderr.
    pub fn run(&self, command: &[OsString], stop: &AtomicBool) -> Result<Ending> {
        let program = Path::new(&command[0]);
        let mut process = Command::new(program);
        process.args(&command[1..]).envs(self.variables(std::env::var_os));
        // In a process group of its own, it would be stopped for reading the terminal.
        if io::stdin().is_terminal() {
            process.stdin(Stdio::null());
        }
        let stderr = io::stderr().as_fd().try_clone_to_owned();
        let started = stderr.and_then(|stderr| Group::spawn(process.stdout(stderr)));
        let mut group = started.map_err(|cause| Error::Incomparable {
            problem: format!("cannot start `{}`: {cause}", program.display()),
            hint: "after `--`, give a program and then its arguments",
        })?;
        let is_a_stop = |signal| [Signal::INT, Signal::TERM].map(Signal::as_raw).contains(&signal);
        while !stop.load(Ordering::Relaxed) {
            match group.try_wait().map_err(bloomery_checkpoint::Error::io("wait for", program))? {
                Some(status) if status.success() => return Ok(Ending::Finished),
                // A shell reports a signal as 128 more.
                Some(status)
                    if status
                        .signal()
                        .or(status.code().map(|code| code - 128))
                        .is_some_and(is_a_stop) =>
                {
                    break;
                }
                Some(status) => return Ok(Ending::Failed(status)),
                None => std::thread::sleep(POLL),
            }
        }
        Ok(Ending::Stopped)
    }
}
