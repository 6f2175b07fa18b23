//! Keeps the ids that tokenizer.json gives its added tokens. The tokenizers library numbers them
//! afresh, so a string that is listed twice would shift every later id.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::Tokenizer;

#[derive(Deserialize)]
struct File {
    added_tokens: Vec<Added>,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
}

/// An added token as tokenizer_config.json lists it.
#[derive(Clone, Default, Deserialize)]
pub struct Listed {
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
    /// By default, only a token that is not special is.
    pub normalized: Option<bool>,
}

/// `tokenizer`, which was parsed from `text`, with each added token under its stated id.
pub fn keep_ids(tokenizer: Tokenizer, text: &str) -> Tokenizer {
    let repaired = || {
        let File { added_tokens } = serde_json::from_str(text).ok()?;
        added_tokens
            .iter()
            .find(|token| tokenizer.token_to_id(&token.content) != Some(token.id))?;
        // The library does keep the id of a token that the model's own vocabulary has.
        let mut file: Value = serde_json::from_str(text).ok()?;
        let vocab = file.get_mut("model")?.get_mut("vocab")?.as_object_mut()?;
        for Added { id, content } in added_tokens {
            vocab.entry(content).or_insert(id.into());
        }
        file.to_string().parse().ok()
    };
    repaired().unwrap_or(tokenizer)
}
