//! The variables that huggingface_hub reads. Where one has had two names, the newer wins.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

/// The seconds without a byte after which a connection counts as broken.
const PATIENCE: u64 = 60;

/// The folder that holds every repository's cache.
pub fn cache() -> Option<PathBuf> {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))
}

pub fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
    endpoint.trim_end_matches('/').into()
}

pub fn token() -> Option<String> {
    let stored = || {
        let file = path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?;
        fs::read_to_string(file).ok()
    };
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored)?;
    let token = token.trim_start_matches('\u{feff}').trim();
    (!token.is_empty() && !withholds_token()).then(|| token.into())
}

pub fn withholds_token() -> bool {
    is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
}

/// The variable that forbids the use of the network, if one does.
pub fn offline() -> Option<&'static str> {
    let names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
    names.into_iter().find(|name| variable(&[name]).is_some()).filter(|name| is_on(&[name]))
}

pub fn patience() -> Duration {
    let stated = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(stated.unwrap_or(PATIENCE))
}

fn home() -> Option<PathBuf> {
    let user_cache = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(user_cache()?.join("huggingface")))
}

/// No shell has expanded the `~` and `$NAME` of a value from a Dockerfile or an `.env` file.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let value = variable(names)?;
    let expanded =
        shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok());
    Some(expanded.as_ref().into())
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}
