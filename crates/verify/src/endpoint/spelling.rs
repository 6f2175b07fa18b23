//! Finds the ids of tokens that a server gives as text.

use std::cell::OnceCell;
use std::collections::HashMap;

use bloomery_checkpoint::internal::Tokenizer;
use rayon::prelude::*;

use super::reply::Token;
use crate::Result;

pub struct Spellings<'a> {
    tokenizer: &'a Tokenizer,
    ids: OnceCell<HashMap<String, u32>>,
}

/// The text that `id` adds after other text. By itself, it may lose a space at its start.
pub fn spelling(tokenizer: &Tokenizer, anchor: &[u32], id: u32) -> Option<String> {
    let whole = tokenizer.spell(&[anchor, &[id]].concat()).ok()?;
    Some(whole.strip_prefix(&tokenizer.spell(anchor).ok()?)?.into())
}

/// The ids of `text` after other text. By itself, it may get a space at its start.
pub fn ids_after_text(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let (anchor, whole) =
        (tokenizer.encode_bare("\n")?, tokenizer.encode_bare(&format!("\n{text}"))?);
    Ok(whole
        .strip_prefix(&anchor[..])
        .map_or_else(|| tokenizer.encode_bare(text), |ids| Ok(ids.into()))?)
}

impl<'a> Spellings<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, ids: OnceCell::new() }
    }

    fn of_text(&self, text: &str) -> Option<u32> {
        let ids = self.ids.get_or_init(|| {
            let tokenizer = self.tokenizer;
            let anchor = tokenizer.encode_bare("a").unwrap_or_default();
            let spelled = |id| Some((spelling(tokenizer, &anchor, id)?, id));
            let all: Vec<_> =
                (0..tokenizer.id_limit() as u32).into_par_iter().filter_map(spelled).collect();
            // Of two with one text, the later is kept. The earlier is a fallback for its byte.
            all.into_iter().collect()
        });
        // A part of a character has no text of its own.
        let is_whole = !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER);
        ids.get(text).copied().or_else(|| self.tokenizer.token_id(text)).filter(|_| is_whole)
    }

    /// The part of a character whose bytes, read as Latin-1, are the text of `token`.
    pub fn fragment(&self, token: &Token) -> Option<u32> {
        let Token::Text(text) = token else { return None };
        // GPT-2's `bytes_to_unicode` moves the bytes that do not print to U+0100 and on.
        let piece = text.chars().map(|own| match u32::from(own) {
            byte @ ..=0x20 => char::from_u32(0x100 + byte),
            byte @ 0x7f..=0xa0 => char::from_u32(0x121 + byte - 0x7f),
            0xad => Some('\u{143}'),
            byte => (byte <= 0xff).then_some(own),
        });
        let id = self.tokenizer.token_id(&piece.collect::<Option<String>>()?)?;
        self.tokenizer.spell(&[id]).ok()?.contains(char::REPLACEMENT_CHARACTER).then_some(id)
    }

    /// The id, unless it is in doubt. With `lacks_spaces`, a text may have lost the one at its start.
    pub fn id(&self, token: &Token, lacks_spaces: bool) -> Option<u32> {
        match token {
            Token::Id(id) => Some(*id),
            Token::Text(text) if lacks_spaces => {
                self.of_text(text).xor(self.of_text(&format!(" {text}")))
            }
            Token::Text(text) => self.of_text(text),
        }
    }
}
