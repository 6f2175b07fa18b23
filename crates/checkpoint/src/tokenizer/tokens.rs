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

    /// The same once `add_bos_token` and `add_eos_token` in tokenizer_config.json have overruled
    /// tokenizer.json. llama.cpp's converter lets them, and transformers 5 does not.
    pub fn stated_around_prompt(&self) -> Result<[Vec<u32>; 2]> {
        let mut around = self.around_prompt()?;
        let ids = [self.bos_id(), self.eos_id()];
        for ((own, stated), id) in around.iter_mut().zip(self.chat.adds()).zip(ids) {
            match stated {
                Some(false) => own.clear(),
                Some(true) if own.is_empty() => own.extend(id),
                _ => {}
            }
        }
        Ok(around)
    }

    /// The ids of a plain prompt, between those of [`Self::stated_around_prompt`].
    pub fn encode_as_stated(&self, text: &str) -> Result<Vec<u32>> {
        let [before, after] = self.stated_around_prompt()?;
        Ok([before, self.encode_bare(text)?, after].concat())
    }

    /// A warning for each end of a prompt at which the two files disagree.
    pub(super) fn disputes(&self) -> Result<Vec<String>> {
        let ends = self.stated_around_prompt()?.into_iter().zip(self.around_prompt()?);
        let disputed = ends.zip(["bos", "eos"]).filter(|((stated, own), _)| stated != own);
        let warn = |((stated, _), name): ((Vec<u32>, _), &str)| {
            let (adds, token) = (!stated.is_empty(), name.to_uppercase());
            let (ours, theirs) = if adds { ("adds", "do not") } else { ("adds no", "do") };
            format!(
                "`add_{name}_token` is {adds} in tokenizer_config.json, and tokenizer.json says \
                 otherwise: the file {ours} {token} to a plain prompt, as one from llama.cpp's \
                 converter would, while transformers 5 and the engines that use its tokenizers {theirs}"
            )
        };
        Ok(disputed.map(warn).collect())
    }

    /// The text of `ids`, with their special tokens.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        self.attempt(|inner| inner.decode(ids, false))
    }
}
