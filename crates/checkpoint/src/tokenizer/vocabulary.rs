//! A tokenizer as SentencePiece and GGUF state one: a list of tokens and a few switches.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::splitter::Splitter;
use crate::tokenizer::chat::ChatTemplate;

/// Four times the largest real vocabulary.
pub const MAX_TOKENS: usize = 1 << 20;
/// The special tokens that have a role, by the names in tokenizer_config.json less `_token`.
pub const SPECIAL: [&str; 4] = ["bos", "eos", "unk", "pad"];

#[derive(Clone)]
pub struct Vocabulary {
    pub algorithm: Algorithm,
    pub tokens: Vec<Token>,
    /// For [`Algorithm::Scores`], the merges that the scores were made from, each as `left right`.
    pub ranked_merges: Option<Vec<String>>,
    /// The ids of the [`SPECIAL`] tokens that it has.
    pub special: BTreeMap<&'static str, usize>,
    pub add_bos: bool,
    pub add_eos: bool,
    /// Whether a space is put before the text, and after each added token.
    pub space_prefix: bool,
    /// Steps, in tokenizer.json's terms, that come before spaces are marked.
    pub normalizers: Vec<Value>,
    /// Whether it was read from a GGUF file.
    pub is_gguf: bool,
}

#[derive(Clone)]
pub enum Algorithm {
    /// BPE on characters: the pair that makes the token with the best score is merged first.
    Scores,
    Unigram,
    /// BPE on bytes, with each merge as `left right`.
    Merges(&'static Splitter, Vec<String>),
}

#[derive(Clone)]
pub struct Token {
    pub text: String,
    pub kind: Kind,
    pub score: f32,
    /// Whether an added token swallows the whitespace to its left, and to its right.
    pub strip: [bool; 2],
    /// Whether an added token is matched only as a whole word.
    pub single_word: bool,
    /// Whether an added token is looked for after the normalizers have run.
    pub normalized: bool,
}

/// SentencePiece and GGUF number the first six alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown,
    /// A special token: matched in the raw text, and left out of decoded text.
    Control,
    /// Matched in the raw text.
    Added,
    Unused,
    Byte,
    /// SentencePiece's user-defined symbol: matched whole, once spaces are marked.
    Symbol,
}

impl Kind {
    pub fn from_code(code: u64) -> Option<Self> {
        use Kind::*;
        [Normal, Unknown, Control, Added, Unused, Byte].into_iter().find(|&k| k as u64 == code)
    }

    pub fn is_added(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::Added)
    }
}

impl Token {
    pub fn new(text: impl Into<String>, kind: Kind) -> Self {
        Self {
            text: text.into(),
            kind,
            score: 0.0,
            strip: [false; 2],
            single_word: false,
            normalized: false,
        }
    }

    /// What stands at an id that no text has.
    pub fn filler(id: usize) -> Self {
        Self { score: f32::MIN, ..Self::new(format!("[PAD{id}]"), Kind::Unused) }
    }
}

impl Vocabulary {
    pub fn new(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            tokens: Vec::new(),
            ranked_merges: None,
            special: BTreeMap::new(),
            add_bos: false,
            add_eos: false,
            space_prefix: false,
            normalizers: Vec::new(),
            is_gguf: false,
        }
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.tokens.iter().position(|token| token.text == text)
    }

    pub fn special_text(&self, name: &str) -> Option<&str> {
        Some(&self.tokens.get(*self.special.get(name)?)?.text)
    }

    /// The special tokens under their keys in tokenizer_config.json.
    pub fn special_tokens(&self) -> impl Iterator<Item = (String, String)> {
        let entry = |name| Some((format!("{name}_token"), self.special_text(name)?.to_owned()));
        SPECIAL.into_iter().filter_map(entry)
    }

    pub fn pad_to(&mut self, length: usize) {
        self.tokens.extend((self.tokens.len()..length).map(Token::filler));
    }

    /// Puts `token` at `id`, in place of what was there.
    pub fn place(&mut self, id: usize, mut token: Token) -> Result<(), String> {
        if id >= MAX_TOKENS {
            return Err(format!("has the id {id}, expected less than {MAX_TOKENS}"));
        }
        self.pad_to(id + 1);
        if self.tokens[id].kind == Kind::Unknown {
            token.kind = Kind::Unknown;
        }
        self.tokens[id] = token;
        Ok(())
    }

    /// Leaves each text under one id, as loaders insist: an added token's, or else the last.
    pub fn hide_duplicates(&mut self) {
        let mut seen = HashSet::new();
        for added in [true, false] {
            let tokens = self.tokens.iter_mut().enumerate().rev();
            for (id, token) in tokens.filter(|(_, token)| token.kind.is_added() == added) {
                if token.text.is_empty() || !seen.insert(token.text.clone()) {
                    *token = Token::filler(id);
                }
            }
        }
    }

    /// Takes the special tokens that the side files name.
    pub fn name_special_tokens(&mut self, chat: &ChatTemplate) {
        for name in SPECIAL {
            let id = chat.special_token(&format!("{name}_token")).and_then(|text| self.id(text));
            self.special.extend(id.map(|id| (name, id)));
        }
    }
}
