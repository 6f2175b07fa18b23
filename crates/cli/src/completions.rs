//! `bloomery completions`.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::Outcome;
use crate::console::Console;

/// Print a shell completion script
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  source <(bloomery completions bash)    in ~/.bashrc
  source <(bloomery completions zsh)     in ~/.zshrc, after compinit
  bloomery completions fish | source     in ~/.config/fish/config.fish")]
pub struct Args {
    /// The shell to write it for
    shell: Shell,
}

pub fn run(args: &Args, programs: [Command; 3], console: &Console) -> Result<Outcome> {
    let mut script = Vec::new();
    for mut program in programs {
        let name = program.get_name().to_owned();
        clap_complete::generate(args.shell, &mut program, name, &mut script);
    }
    console.print(&String::from_utf8(script)?)?;
    Ok(Outcome::Passed)
}
