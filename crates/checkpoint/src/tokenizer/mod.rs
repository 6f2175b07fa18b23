//! Text to ids and back, from a tokenizer.json, a SentencePiece model, a vocab.json with its
//! merges, or a GGUF vocabulary.

mod added_tokens;
pub(crate) mod chat;
mod ends;
mod from_json;
mod jinja;
mod python_text;
mod sentencepiece;
pub(crate) mod splitter;
mod to_json;
mod tokens;
mod vocab_files;
pub(crate) mod vocabulary;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

pub use self::from_json::Gaps;
use self::vocabulary::{MAX_TOKENS, Vocabulary};
use crate::ErrorExt;
use crate::guard::catching;
use crate::system::pattern;
use crate::tokenizer::chat::ChatTemplate;
use crate::{Error, Result, json};

const FILE: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";

/// Finds each regex of a tokenizer.json, at whatever depth its steps are nested.
static REGEX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""Regex"\s*:\s*("(?:[^"\\]|\\.)*")"#).expect("valid pattern"));

pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    chat: ChatTemplate,
    /// What `inner` was built from, where that was not a tokenizer.json.
    vocabulary: Option<Vocabulary>,
}

impl Tokenizer {
    /// `model_type` is the decoder's, which has a tokenizer class for where the files name none.
    pub(crate) fn open(folder: &Path, model_type: &str) -> Result<Option<Self>> {
        let Some(path) = main_file(folder) else { return Ok(None) };
        let chat = ChatTemplate::open(folder)?;
        if path.ends_with(vocab_files::FILE) {
            let vocabulary = vocab_files::read(folder, model_type)?;
            return vocabulary.map(|vocabulary| Self::of(vocabulary, chat, &path)).transpose();
        }
        if !path.ends_with(FILE) {
            return Self::of(sentencepiece::read(folder, &chat)?, chat, &path).map(Some);
        }
        let inner = parse(&json::read_text(&path)?, &path)?;
        Ok(Some(Self { path, inner, chat, vocabulary: None }))
    }

    /// Why the tokenizer files in `folder` are passed over, if they are.
    pub(crate) fn warning(folder: &Path, model_type: &str) -> Option<String> {
        main_file(folder).filter(|path| path.ends_with(vocab_files::FILE))?;
        // A damaged file is reported when the tokenizer is opened.
        let why = vocab_files::class(folder, model_type).ok()?.err()?;
        Some(format!("vocab.json is not read, so only token ids work: {why}"))
    }

    pub(crate) fn of(vocabulary: Vocabulary, mut chat: ChatTemplate, path: &Path) -> Result<Self> {
        chat.add_special_tokens(vocabulary.special_tokens());
        let inner = parse(&vocabulary.to_json().to_string(), path)?;
        Ok(Self { path: path.to_owned(), inner, chat, vocabulary: Some(vocabulary) })
    }

    /// This tokenizer as a vocabulary, or why it cannot be one.
    pub(crate) fn vocabulary(&self, gaps: &mut Gaps) -> Result<Vocabulary, String> {
        if let Some(vocabulary) = &self.vocabulary {
            return Ok(vocabulary.clone());
        }
        let file = serde_json::to_value(&self.inner).map_err(|cause| cause.to_string())?;
        let mut vocabulary = Vocabulary::from_json(&file, gaps)?;
        vocabulary.name_special_tokens(&self.chat);
        let [before, after] = self.stated_around_prompt().map_err(|cause| cause.to_string())?;
        gaps.disputes = self.disputes().map_err(|cause| cause.to_string())?;
        (vocabulary.add_bos, vocabulary.add_eos) = (!before.is_empty(), !after.is_empty());
        for (name, ids) in [("bos", before), ("eos", after)] {
            vocabulary.special.extend(ids.first().map(|&id| (name, id as usize)));
            if ids.len() > 1 {
                gaps.losses.push(format!("llama.cpp adds one {name} token, not {}", ids.len()));
            }
        }
        Ok(vocabulary)
    }

    /// Adds what transformers needs to load this tokenizer from `folder`, which holds copies of its
    /// files: a tokenizer.json that needs no remote code, and a chat template that it can find.
    pub fn complete(&self, folder: &Path) -> Result<()> {
        if let Some(template) = self.chat.source().filter(|_| self.is_template_hidden()) {
            let path = folder.join(chat::FILE);
            fs::write(&path, template).map_err(Error::io("write", &path))?;
        }
        let Some(vocabulary) = &self.vocabulary else { return Ok(()) };
        let path = folder.join(FILE);
        fs::write(&path, vocabulary.to_json().to_string()).map_err(Error::io("write", &path))?;

        let mut config = json::read_if_present(&folder.join(CONFIG))?.unwrap_or_default();
        config.shift_remove("auto_map");
        // The classes that read a vocab.json are transformers' own, and build the same steps.
        if !self.path.ends_with(vocab_files::FILE) {
            // These would make transformers rebuild steps that tokenizer.json already states.
            let rebuilt = ["add_prefix_space", "legacy", "sp_model_kwargs"];
            config.retain(|key, _| !rebuilt.contains(&key.as_str()));
            config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        }
        config.insert("add_bos_token".into(), vocabulary.add_bos.into());
        config.insert("add_eos_token".into(), vocabulary.add_eos.into());
        config.entry("clean_up_tokenization_spaces").or_insert(false.into());
        for (key, text) in vocabulary.special_tokens() {
            // An object also says which spaces the token takes with it.
            if config.get(&key).is_none_or(|stated| stated["content"] != text) {
                config.insert(key, text.into());
            }
        }
        if let (Some(templates), false) = (self.chat.to_json(), folder.join(chat::FILE).exists()) {
            config.entry("chat_template").or_insert(templates);
        }
        json::write(&folder.join(CONFIG), &config)
    }

    pub fn chat_template(&self) -> Option<&str> {
        self.chat.source()
    }

    /// The chat templates other than the default, such as `tool_use`, by name.
    pub fn named_templates(&self) -> &BTreeMap<String, String> {
        self.chat.named()
    }

    /// Whether the chat template lies in a file that only a multimodal processor reads.
    pub fn is_template_hidden(&self) -> bool {
        self.chat.is_the_processors()
    }

    /// The ids of a plain prompt, with the special tokens that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// `message` as a user's turn in the model's chat template, if it has one.
    pub fn render_chat(&self, message: &str) -> Result<Option<String>> {
        self.chat.render(message)
    }

    /// `turns` of a role and its text in the chat template, if there is one. Unless the last is the
    /// assistant's, the start of a reply follows.
    pub fn render_turns(&self, turns: &[(&str, &str)]) -> Result<Option<String>> {
        self.chat.render_turns(turns)
    }

    /// The ids of `text` alone, with nothing added.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    /// The ids of [`Self::render_chat`]. The template places the special tokens itself.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        let text = self.render_chat(message)?.ok_or_else(|| {
            Error::file(
                self.chat.holder(),
                "has no chat template",
                "leave out `--chat`, or add chat_template.jinja",
            )
        })?;
        self.ids(&text, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let text = text.trim_start_matches('\u{feff}');
        Ok(self.attempt(|inner| inner.encode(text, add_special_tokens))?.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.attempt(|inner| inner.decode(ids, true))
    }

    /// The text that `ids` add to `prompt`.
    pub fn continuation(&self, prompt: &[u32], ids: &[u32]) -> Result<String> {
        /// Whether a token begins with a space depends on the few before it.
        const CONTEXT: usize = 4;
        let context = &prompt[prompt.len().saturating_sub(CONTEXT)..];
        let (before, all) = (self.decode(context)?, self.decode(&[context, ids].concat())?);
        let shared = all.chars().zip(before.chars()).take_while(|(a, b)| a == b).count();
        Ok(all.chars().skip(shared).collect())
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
        match &self.vocabulary {
            Some(vocabulary) => vocabulary.special.get("eos").map(|&id| id as u32),
            None => self.token_id(self.chat.special_token("eos_token")?),
        }
    }

    fn attempt<T>(
        &self,
        work: impl FnOnce(&tokenizers::Tokenizer) -> tokenizers::Result<T>,
    ) -> Result<T> {
        catching(&self.path, || work(&self.inner)).map_err(|cause| {
            Error::file(
                &self.path,
                format!("fails on this text: {cause}"),
                "pass token ids with `--ids`",
            )
        })
    }
}

/// The file that the tokenizer of `folder` is read from.
fn main_file(folder: &Path) -> Option<PathBuf> {
    let files = [FILE, sentencepiece::FILE, vocab_files::FILE].map(|name| folder.join(name));
    files.into_iter().find(|path| path.symlink_metadata().is_ok())
}

fn parse(text: &str, path: &Path) -> Result<tokenizers::Tokenizer> {
    let read = || -> tokenizers::Result<_> {
        for found in REGEX.captures_iter(text) {
            pattern::check_repeats(&serde_json::from_str::<String>(&found[1])?)?;
        }
        let mut inner = crate::tokenizer::added_tokens::keep_ids(text.parse()?, text);
        // Training settings are often saved along; they must never cut or pad a prompt.
        inner.with_padding(None).with_truncation(None)?;
        match inner.get_vocab(true).into_values().max() {
            Some(id) if id as usize >= MAX_TOKENS => {
                Err(format!("it has the id {id}, expected less than {MAX_TOKENS}").into())
            }
            _ => Ok(inner),
        }
    };
    catching(path, read).map_err(|cause| {
        Error::file(path, format!("is not a tokenizer: {cause}"), "fetch it again")
    })
}
