//! Arguments that several verbs share.

use anyhow::{Context, Result, anyhow};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::{Decisions, Device, Options};

#[derive(clap::Args)]
#[command(next_help_heading = "Running")]
pub struct Common {
    /// Where to run the model: cpu, cuda or reference
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// Threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    #[arg(long = "set", value_name = "KEY=VALUE", help = format!("Change one build decision:\n{}", Decisions::HELP))]
    settings: Vec<String>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Common {
    pub fn start_threads(&self) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        pool.build_global().context("cannot start threads")
    }

    pub fn options(&self, dtype: Option<FloatType>) -> Result<Options> {
        let mut options = Options::new(self.device);
        options.dtype = dtype;
        self.settings.iter().try_for_each(|setting| options.set(setting))?;
        Ok(options)
    }
}

#[derive(clap::Args)]
pub struct Input {
    /// The text to run
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Put the prompt in the model's chat template, as a user's turn
    #[arg(long, requires = "prompt", conflicts_with = "ids")]
    chat: bool,

    /// The token ids to run, such as 1,2,3
    #[arg(long, value_delimiter = ',', conflicts_with = "prompt", value_parser = |id: &str| id.trim().parse::<u32>())]
    ids: Vec<u32>,
}

impl Input {
    /// The ids that were asked for, if any. A prompt takes the first tokenizer among `models`.
    pub fn ids<'a>(&self, models: impl IntoIterator<Item = &'a Model>) -> Result<Option<Vec<u32>>> {
        let Some(prompt) = &self.prompt else {
            return Ok(Some(self.ids.clone()).filter(|ids| !ids.is_empty()));
        };
        let tokenizer = models.into_iter().find_map(|model| model.tokenizer().transpose());
        let missing = || {
            anyhow!(
                "`--prompt` needs a model with a tokenizer\n\nhint: pass token ids with `--ids`"
            )
        };
        let tokenizer = tokenizer.ok_or_else(missing)??;
        Ok(Some(if self.chat {
            tokenizer.encode_chat(prompt)?
        } else {
            tokenizer.encode(prompt)?
        }))
    }
}
