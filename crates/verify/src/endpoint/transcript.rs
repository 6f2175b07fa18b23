//! The file of a server's replies, which `--save` writes. See docs/endpoints.md.

use std::path::Path;

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::{ErrorExt, file, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::about::{About, Stated};
use super::probes::Probe;
use crate::Result;

pub(super) const FORMAT: u64 = 1;
const FORMAT_KEY: &str = "bloomery_replies";
/// Enough to hold all the keys of a file of replies, or of a first rollout.
const HEAD_BYTES: u64 = 16 << 20;

/// Whether `path` is a JSON file that has one of `keys` near its start.
pub(super) fn has_key(path: &Path, keys: &[&str]) -> bool {
    let head =
        path.is_file().then(|| file::head(path, HEAD_BYTES).ok()).flatten().unwrap_or_default();
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).trim_ascii_start();
    let has = |key: &&str| String::from_utf8_lossy(text).contains(&format!("\"{key}\""));
    // A safetensors file starts with a length, whose first byte may be a bracket.
    matches!(text, [b'{' | b'[', ..])
        && !text.iter().take(8).any(|&byte| byte == 0)
        && keys.iter().any(has)
}

#[derive(Deserialize, Serialize)]
pub struct Transcript {
    /// The format's version, under a key that no other file has.
    pub(super) bloomery_replies: u64,
    pub(super) url: String,
    pub(super) server: About,
    pub(super) notes: Vec<String>,
    pub(super) exchanges: Vec<Exchange>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Exchange {
    #[serde(flatten)]
    pub probe: Probe,
    pub is_greedy: bool,
    pub stated: Option<Stated>,
    pub reply: Value,
}

impl Transcript {
    pub fn is_file(path: &Path) -> bool {
        has_key(path, &[FORMAT_KEY])
    }

    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |problem: String, hint| checkpoint::Error::file(path, problem, hint).into();
        let object = json::read(path)?;
        if let Some(version) = object.get(FORMAT_KEY).and_then(Value::as_u64)
            && version > FORMAT
        {
            let problem = format!("has replies in format {version}, newer than {FORMAT}");
            return Err(refuse(problem, "upgrade bloomery"));
        }
        serde_json::from_value(Value::Object(object)).map_err(|cause| {
            refuse(format!("is not a file of replies: {cause}"), "save it again, with `--save`")
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only strings as keys") + "\n"
    }
}
