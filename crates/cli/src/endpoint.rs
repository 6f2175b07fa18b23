//! The arguments for a server that is given by its URL.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use bloomery_verify::internal::endpoint::{Endpoint, is_url};

#[derive(clap::Args)]
#[command(next_help_heading = "Asking a server (its key is read from OPENAI_API_KEY)")]
pub struct ServerArgs {
    /// The name that the server has for the model [default: its only one, or the one named like REF]
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,

    /// The seconds to wait for each reply [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
}

impl ServerArgs {
    pub fn is_given(&self) -> bool {
        self.served_model.is_some() || self.timeout.is_some()
    }

    pub fn refuse_if_given(&self) -> Result<()> {
        ensure!(
            !self.is_given(),
            "`--served-model` and `--timeout` are for a server\n\nhint: give its URL as ENGINE, with its http://"
        );
        Ok(())
    }

    /// The server that `name` is the URL of, if it is one.
    pub fn endpoint(&self, name: &Path) -> Option<Endpoint> {
        let stated = self.timeout.map(|seconds| Duration::from_secs(seconds.into()));
        Some(Endpoint {
            url: name.to_str().filter(|name| is_url(name))?.into(),
            served_model: self.served_model.clone(),
            timeout: stated.unwrap_or(Endpoint::DEFAULT_TIMEOUT),
        })
    }
}
