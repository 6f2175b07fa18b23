//! The tokens at which a model's replies end.

use std::collections::BTreeSet;

use bloomery_checkpoint::Format;
use bloomery_checkpoint::internal::{Tokenizer, Weights};

use crate::Result;

pub const QUESTION: (&str, &str) = ("user", "Hello");

/// The ids at which a model's replies end.
pub struct Stops<'a> {
    /// The generation config's, which transformers uses, or else the config's.
    pub stated: BTreeSet<u32>,
    /// The tokenizer's EOS token, at which vLLM also stops and transformers does not.
    pub named: Option<u32>,
    pub gguf: bool,
    pub tokenizer: Option<&'a Tokenizer>,
}

impl<'a> Stops<'a> {
    pub fn of<'m>(model: impl Into<Weights<'m>>, tokenizer: Option<&'a Tokenizer>) -> Result<Self> {
        let model = model.into();
        let [config, generation] = model.stated_ids("eos_token_id")?;
        Ok(Self {
            stated: BTreeSet::from_iter(if generation.is_empty() { config } else { generation }),
            named: tokenizer.and_then(Tokenizer::eos_id),
            gguf: model.format == Format::Gguf,
            tokenizer,
        })
    }

    /// Whether at least some of the model's usual engines stop at `id`.
    pub fn ends_at(&self, id: u32) -> bool {
        let in_gguf = self.tokenizer.filter(|_| self.gguf);
        self.stated.contains(&id)
            || self.named == Some(id)
            || in_gguf.is_some_and(|tokenizer| tokenizer.ends_by_text().contains(&id))
    }
}

/// What the chat template puts after the assistant's reply.
pub fn after_reply(tokenizer: &Tokenizer) -> Option<String> {
    const REPLY: &str = "Quite so";
    let text = tokenizer.render_turns(&[QUESTION, ("assistant", REPLY)]).ok()??;
    Some(text.rsplit_once(REPLY)?.1.trim().into())
}

/// The special token that ends the assistant's turn in the chat template.
pub fn end_of_turn(tokenizer: &Tokenizer) -> Option<u32> {
    let added = tokenizer.added_ids();
    let ids = tokenizer.encode_bare(&after_reply(tokenizer)?).ok()?;
    ids.into_iter().find(|id| added.contains(id))
}
