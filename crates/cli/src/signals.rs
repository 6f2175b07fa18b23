//! Ends the program without leaving half an output, on Ctrl-C, when memory runs out, and when a
//! mapped file is cut short.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bloomery_checkpoint::internal::{guard, mapped, one_line, partial};
use bloomery_verify::internal::torch;
use signal_hook::consts::{SIGABRT, SIGBUS, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use crate::EXIT_ERROR;

/// How long to wait before exiting: longer than it takes to end an engine, or to remove an output.
const GRACE: Duration = Duration::from_secs(10);

const FAULTS: [i32; 2] = [SIGABRT, SIGBUS];

/// An engine runs in a process group of its own, which Ctrl-C does not reach, so this flag tells
/// the code that started it to end it.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Set while a captured command runs.
static CAPTURING: AtomicBool = AtomicBool::new(false);
static STOP_CAPTURING: AtomicBool = AtomicBool::new(false);

/// While `work` runs, the first Ctrl-C or TERM only sets its flag. That is how a server is stopped.
pub fn while_capturing<T>(work: impl FnOnce(&AtomicBool) -> T) -> T {
    STOP_CAPTURING.store(false, Ordering::SeqCst);
    CAPTURING.store(true, Ordering::SeqCst);
    let done = work(&STOP_CAPTURING);
    CAPTURING.store(false, Ordering::SeqCst);
    done
}

/// With `starts_engines`, an interrupted subcommand gets time to stop by itself.
pub fn watch(starts_engines: bool) -> Result<()> {
    // Under `nohup`, a hang-up must stay ignored.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    // Rust's own handler would run first, and let the next SIGBUS kill the process.
    // SAFETY: it only restores the default action, and no other thread has started.
    unsafe { libc::signal(SIGBUS, libc::SIG_DFL) };
    let watched = [SIGINT, SIGTERM, SIGQUIT, SIGABRT, SIGBUS, SIGXFSZ].into_iter().chain(hang_up);
    let mut signals = Signals::new(watched).context("cannot watch for Ctrl-C")?;
    // Rust aborts when an allocation fails or a stack overflows, and reading a map past the end of
    // its file raises SIGBUS. Neither thread can go on, so its last handler waits for the one below.
    let wait = || {
        std::thread::sleep(GRACE);
        low_level::exit(EXIT_ERROR.into())
    };
    for signal in FAULTS {
        // SAFETY: `nanosleep` and `_exit` take no lock and allocate nothing.
        unsafe { low_level::register(signal, wait) }.context("cannot watch for Ctrl-C")?;
    }
    let end = move || {
        // Once SIGXFSZ is caught, the write that caused it fails with an error.
        let ends_program = |&signal: &i32| {
            let stops_capture = signal != SIGXFSZ && !STOP_CAPTURING.swap(true, Ordering::SeqCst);
            let only_that = stops_capture
                && [SIGINT, SIGTERM].contains(&signal)
                && CAPTURING.load(Ordering::SeqCst);
            signal != SIGXFSZ && !only_that
        };
        let Some(signal) = signals.forever().find(ends_program) else { return };
        while CAPTURING.load(Ordering::SeqCst) && !FAULTS.contains(&signal) {
            // The command is being ended.
            std::thread::sleep(Duration::from_millis(10));
        }
        if signal == SIGABRT {
            explain_abort();
        } else if signal == SIGBUS {
            explain_bus_error();
        } else if starts_engines {
            INTERRUPTED.store(true, Ordering::Relaxed);
            std::thread::sleep(GRACE);
        }
        let _ended = torch::end_all();
        partial::abandon_all();
        // A shell ends its loop only if the program died of the signal.
        if !FAULTS.contains(&signal) && !starts_engines {
            let _ = low_level::emulate_default_handler(signal);
        }
        low_level::exit(EXIT_ERROR.into())
    };
    std::thread::Builder::new().spawn(end).map(drop).context("cannot start threads")
}

fn explain_abort() {
    let (place, hint) = match guard::suspect() {
        Some(file) => {
            (format!(" on {}", one_line(file.display())), "that file is damaged; fetch it again")
        }
        None => (String::new(), "use fewer tokens or threads, or raise the limit on memory"),
    };
    let _ = writeln!(std::io::stderr(), "error: bloomery ran out of memory{place}\n\nhint: {hint}");
}

fn explain_bus_error() {
    let unknown = "a file was cut short, or its disk failed, while it was being read\n\n\
        hint: check the files, and run the command again";
    let message = mapped::check_all().err().map_or(unknown.into(), |error| error.to_string());
    let _ = writeln!(std::io::stderr(), "error: {message}");
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
