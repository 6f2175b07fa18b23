//! Ends the program without leaving half an output, on Ctrl-C and when memory runs out.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bloomery_checkpoint::internal::{guard, partial};
use signal_hook::consts::{SIGABRT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use crate::EXIT_ERROR;

/// How long to wait before exiting: longer than it takes to end an engine, or to remove an output.
const GRACE: Duration = Duration::from_secs(10);

/// An engine runs in a process group of its own, which Ctrl-C does not reach, so this flag tells
/// the code that started it to end it.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// With `starts_engines`, an interrupted subcommand gets time to stop by itself.
pub fn watch(starts_engines: bool) -> Result<()> {
    // Under `nohup`, a hang-up must stay ignored.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let watched = [SIGINT, SIGTERM, SIGQUIT, SIGABRT, SIGXFSZ].into_iter().chain(hang_up);
    let mut signals = Signals::new(watched).context("cannot watch for Ctrl-C")?;
    // Rust aborts when an allocation fails or a stack overflows. That would end the process as
    // soon as its handlers return, so the last of them waits for the thread below.
    let wait = || {
        std::thread::sleep(GRACE);
        low_level::exit(EXIT_ERROR.into())
    };
    // SAFETY: `nanosleep` and `_exit` take no lock and allocate nothing.
    unsafe { low_level::register(SIGABRT, wait) }.context("cannot watch for Ctrl-C")?;
    let end = move || {
        // Once SIGXFSZ is caught, the write that caused it fails with an error.
        let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) else { return };
        if signal == SIGABRT {
            explain_abort();
        } else if starts_engines {
            INTERRUPTED.store(true, Ordering::Relaxed);
            std::thread::sleep(GRACE);
        }
        partial::abandon_all();
        // A shell ends its loop only if the program died of the signal.
        if signal != SIGABRT && !starts_engines {
            let _ = low_level::emulate_default_handler(signal);
        }
        low_level::exit(EXIT_ERROR.into())
    };
    std::thread::Builder::new().spawn(end).map(drop).context("cannot start threads")
}

fn explain_abort() {
    let (place, hint) = match guard::suspect() {
        Some(file) => (format!(" on {}", file.display()), "that file is damaged; fetch it again"),
        None => (String::new(), "use fewer tokens or threads, or raise the limit on memory"),
    };
    let _ = writeln!(std::io::stderr(), "error: bloomery ran out of memory{place}\n\nhint: {hint}");
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
