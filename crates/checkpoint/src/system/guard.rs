//! Runs libraries that trust their input, on files that cannot be trusted.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::time::Duration;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

static FILES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn files() -> MutexGuard<'static, Vec<PathBuf>> {
    FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The file that such a library is working on. If the process aborts, that is the likely cause.
pub fn suspect() -> Option<PathBuf> {
    files().last().cloned()
}

/// Runs `work` on the contents of `file`. A panic becomes an error, and prints nothing.
pub(crate) fn catching<T, E: ToString>(
    file: &Path,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, String> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !CATCHING.get() {
                usual(info);
            }
        }));
    });
    files().push(file.to_owned());
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    let mut files = files();
    files.iter().rposition(|own| own == file).map(|at| files.remove(at));
    match result {
        Ok(result) => result.map_err(|cause| cause.to_string()),
        Err(panic) => Err(panic
            .downcast_ref::<String>()
            .map_or("it contradicts itself".into(), String::clone)),
    }
}

/// The same on a thread with `stack` bytes, which is abandoned if it takes longer than `limit`.
pub(crate) fn in_time<T: Send + 'static, E: ToString>(
    file: &Path,
    (limit, stack): (Duration, usize),
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    let (file, (sender, receiver)) = (file.to_owned(), mpsc::channel());
    let thread = std::thread::Builder::new().stack_size(stack);
    thread
        .spawn(move || drop(sender.send(catching(&file, work))))
        .map_err(|cause| cause.to_string())?;
    receiver.recv_timeout(limit).map_err(|_| format!("it does not end within {limit:?}"))?
}
