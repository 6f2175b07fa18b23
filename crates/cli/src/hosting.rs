//! What `bisect` and `check` share: the input of a case, and ending its engine on Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use bloomery_checkpoint::FloatType;
use bloomery_verify::bisect::{Draft, Host};

use crate::common::Common;
use crate::console::Console;

#[derive(clap::Args)]
pub struct CaseInput {
    /// The text to run [default: the reference's own, or a built-in probe]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "model")]
    prompt: Option<String>,

    /// The token ids to run, such as 1,2,3
    #[arg(long, value_delimiter = ',', conflicts_with = "prompt", requires = "model", value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Option<Vec<u32>>,

    /// The generated tokens to check [default: 16]
    #[arg(short = 'n', value_name = "TOKENS", requires = "model")]
    tokens: Option<usize>,

    /// The activations' type where bloomery runs the model: f32, f16 or bf16
    #[arg(long)]
    dtype: Option<FloatType>,
}

impl CaseInput {
    pub fn draft(&self) -> Draft {
        let mut draft = Draft::default();
        (draft.prompt, draft.ids) = (self.prompt.clone(), self.ids.clone());
        draft.max_new_tokens = self.tokens;
        draft
    }

    /// Gives `work` what it needs to run cases.
    pub fn host<T>(
        &self,
        common: &Common,
        console: &Console,
        work: impl FnOnce(&Host) -> T,
    ) -> Result<T> {
        let program = std::env::current_exe().context("cannot find bloomery's own program")?;
        let (interrupted, say) = (watch_signals()?, |line: &str| console.say(line));
        Ok(work(&Host::new(program, common.options(self.dtype)?, console, &say, &interrupted)))
    }
}

/// An engine runs in a process group of its own, which Ctrl-C does not reach, so it is ended
/// through the flag that this returns.
#[cfg(unix)]
fn watch_signals() -> Result<Arc<AtomicBool>> {
    use std::io::IsTerminal;
    use std::sync::atomic::Ordering;
    use std::time::Duration;

    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    /// Longer than it takes to end an engine. Only a long diff is cut short by it.
    const GRACE: Duration = Duration::from_secs(10);

    // Under `nohup`, which takes stderr off the terminal, a hang-up must stay ignored.
    let hang_up = std::io::stderr().is_terminal().then_some(SIGHUP);
    let watched = [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hang_up);
    let mut signals =
        signal_hook::iterator::Signals::new(watched).context("cannot watch for Ctrl-C")?;
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = interrupted.clone();
    std::thread::spawn(move || {
        signals.forever().next();
        flag.store(true, Ordering::Relaxed);
        std::thread::sleep(GRACE);
        std::process::exit(crate::TROUBLE.into());
    });
    Ok(interrupted)
}

/// The engine shares the console, and gets Ctrl-C itself.
#[cfg(not(unix))]
fn watch_signals() -> Result<Arc<AtomicBool>> {
    Ok(Arc::default())
}
