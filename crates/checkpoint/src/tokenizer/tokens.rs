//! What a tokenizer says about single tokens.

use std::collections::{BTreeSet, HashMap};

use super::Tokenizer;
use crate::Result;

impl Tokenizer {
    /// A token as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Every token, with its id.
    pub fn tokens(&self) -> HashMap<String, u32> {
        self.inner.get_vocab(true)
    }

    /// The ids of the tokens that are matched whole in the text, such as a chat template's.
    pub fn added_ids(&self) -> BTreeSet<u32> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().keys().copied().collect()
    }

    pub fn bos_id(&self) -> Option<u32> {
        self.token_id(self.chat.special_token("bos_token")?)
    }

    /// The ids that [`Self::encode`] puts before a prompt, and after it.
    pub fn around_prompt(&self) -> Result<[Vec<u32>; 2]> {
        // Post-processors come in many spellings, so ask this one what it puts around a word.
        let word = self.attempt(|inner| inner.encode("a", true))?;
        let (ids, marks) = (word.get_ids(), word.get_special_tokens_mask());
        let before = marks.iter().take_while(|&&mark| mark == 1).count();
        let after = marks[before..].iter().rev().take_while(|&&mark| mark == 1).count();
        Ok([ids[..before].to_vec(), ids[ids.len() - after..].to_vec()])
    }

    /// The text of `ids`, with their special tokens.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        self.attempt(|inner| inner.decode(ids, false))
    }
}
