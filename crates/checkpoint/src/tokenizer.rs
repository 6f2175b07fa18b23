//! Text to ids and back, from a folder's tokenizer.json.

use std::path::{Path, PathBuf};

use crate::chat::ChatTemplate;
use crate::{Error, Result, json};

pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    chat: ChatTemplate,
}

impl Tokenizer {
    pub(crate) fn open(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("tokenizer.json");
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let unreadable =
            |cause| Error::file(&path, format!("is not a tokenizer: {cause}"), "fetch it again");
        let mut inner: tokenizers::Tokenizer =
            json::read_text(&path)?.parse().map_err(unreadable)?;
        // Training settings are often saved along; they must never cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(unreadable)?;
        Ok(Some(Self { chat: ChatTemplate::open(folder)?, path, inner }))
    }

    /// The ids of a plain prompt, with the special tokens that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// `message` as a user's turn in the model's chat template, if it has one.
    pub fn render_chat(&self, message: &str) -> Result<Option<String>> {
        self.chat.render(message)
    }

    /// The ids of [`Self::render_chat`]. The template places the special tokens itself.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        let text = self.render_chat(message)?.ok_or_else(|| {
            let folder = self.path.parent().unwrap_or(&self.path);
            Error::file(
                folder,
                "has no chat template",
                "leave out `--chat`, or add chat_template.jinja",
            )
        })?;
        self.ids(&text, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode(text.trim_start_matches('\u{feff}'), add_special_tokens);
        Ok(encoding.map_err(|cause| self.failed(&cause))?.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|cause| self.failed(&cause))
    }

    /// One past the largest id. An embedding may have more rows, as padding.
    pub fn id_limit(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The id of the `eos_token` that tokenizer_config.json names.
    pub fn eos_id(&self) -> Option<u32> {
        self.inner.token_to_id(self.chat.special_token("eos_token")?)
    }

    fn failed(&self, cause: &tokenizers::Error) -> Error {
        Error::file(
            &self.path,
            format!("fails on this text: {cause}"),
            "pass token ids with `--ids`",
        )
    }
}
