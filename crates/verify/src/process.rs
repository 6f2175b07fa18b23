//! A command and all that it starts.

use std::io;
use std::process::{Child, Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Dropping it ends them, and waits until they are gone.
pub struct Group(Child);

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        std::os::unix::process::CommandExt::process_group(command, 0);
        command.spawn().map(Self)
    }

    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }

    /// TERM comes first, so that a wrapper such as `docker run` can stop what it started.
    fn end(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

        let group = Pid::from_child(&self.0);
        for (signal, seconds) in [(Signal::TERM, 2), (Signal::KILL, 5)] {
            let deadline = Instant::now() + Duration::from_secs(seconds);
            let mut alive = kill_process_group(group, signal).is_ok();
            while alive && Instant::now() < deadline {
                sleep(Duration::from_millis(5));
                // Until it is reaped, the leader counts as a member.
                let _ = self.0.try_wait();
                alive = test_kill_process_group(group).is_ok();
            }
            if !alive {
                break;
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end();
        // These fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.try_wait();
    }
}
