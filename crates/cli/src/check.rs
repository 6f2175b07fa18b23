//! `bloomery check`.

use anyhow::Result;

use crate::Outcome;
use crate::common::Common;
use crate::console::Console;

#[derive(clap::Parser)]
pub struct Args {
    #[command(flatten)]
    pub common: Common,
}

pub fn run(_args: &Args, _console: &Console) -> Result<Outcome> {
    anyhow::bail!("`check` is not implemented")
}
