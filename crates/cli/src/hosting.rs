//! What `bisect` and `check` share: the input of a case, and the `Host` that runs it.

use anyhow::{Context, Result};
use bloomery_checkpoint::FloatType;
use bloomery_verify::internal::bisect::{Draft, Host};

use crate::common::{Common, ReplayArgs};
use crate::console::Console;
use crate::signals::INTERRUPTED;

#[derive(clap::Args)]
pub struct CaseInput {
    /// The text to run [default: the reference's input, or a built-in prompt]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "model")]
    prompt: Option<String>,

    /// The token ids to run, such as 1,2,3
    #[arg(long, value_delimiter = ',', conflicts_with = "prompt", requires = "model", value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Option<Vec<u32>>,

    /// Number of generated tokens to check [default: 16]
    #[arg(short = 'n', value_name = "TOKENS", requires = "model")]
    tokens: Option<usize>,

    /// Activation dtype, if bloomery is the engine: f32, f16 or bf16
    #[arg(long)]
    dtype: Option<FloatType>,

    #[command(flatten)]
    replay: ReplayArgs,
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
        let say = |line: &str| console.say_lines(line);
        let mut host = Host::new(program, common.options(self.dtype)?, console, &say, &INTERRUPTED);
        (host.python, host.replay) = (self.replay.python.python(), self.replay.replay());
        Ok(work(&host))
    }
}
