//! Sequences of token ids, with what the engine said of each next token.

use bloomery_checkpoint::internal::Tokenizer;

use super::about::{About, Stated};
use super::mending::mend;
use super::probes::{Plan, Prompt, Purpose};
use super::reply::{Entry, Reply, Token};
use super::spelling::{Spellings, ids_after_text, spelling};
use super::transcript::{Exchange, Transcript};
use crate::phrase::counted;
use crate::{Error, Result};

/// Of a longer prompt that the server scores, this many tokens are taken, evenly spread.
const MAX_PROMPT_OBSERVATIONS: usize = 256;

pub const UNREAD_PROMPT: &str =
    "gives no token that can be replayed in its reply to the given prompt";

#[derive(Clone)]
pub struct Evidence {
    pub name: String,
    /// `None` for rollouts.
    pub server: Option<About>,
    pub sequences: Vec<Sequence>,
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Sequence {
    pub purpose: Purpose,
    pub prompt: Prompt,
    /// At first those that the model's tokenizer gives.
    pub prompt_ids: Vec<u32>,
    /// What the server says that it ran, and their number.
    pub stated_ids: Option<Vec<u32>>,
    pub stated_count: Option<usize>,
    pub output: Vec<u32>,
    pub observations: Vec<Observation>,
    pub is_greedy: bool,
    /// Whether the server ended it before `max_tokens`.
    pub has_stopped: bool,
    /// In a rollout, how many more log-probabilities there are than tokens.
    pub surplus: isize,
}

#[derive(Clone, Debug)]
pub struct Observation {
    /// The token's index in the output. Those of the prompt are negative.
    pub at: isize,
    pub chosen: Option<u32>,
    /// Empty where the engine gave only its greedy choice.
    pub logprobs: Vec<(u32, f32)>,
}

impl Sequence {
    pub fn ids(&self) -> Vec<u32> {
        [&self.prompt_ids[..], &self.output].concat()
    }

    /// The position of the token that `observation` is of.
    pub fn position(&self, observation: &Observation) -> usize {
        self.prompt_ids.len().saturating_add_signed(observation.at).max(1)
    }

    /// The text that `id` would add as the output's token `at`.
    pub fn spelling(&self, tokenizer: &Tokenizer, at: usize, id: u32) -> Option<String> {
        let before = at.checked_sub(1).map_or(self.prompt_ids.last(), |at| self.output.get(at));
        spelling(tokenizer, &[*before?], id)
    }
}

impl Evidence {
    pub fn of(transcript: &Transcript, tokenizer: &Tokenizer) -> Result<Self> {
        let (spellings, mut sequences) = (Spellings::new(tokenizer), Vec::new());
        let refuse = |problem, hint| Error::Trace { trace: transcript.url.clone(), problem, hint };
        for exchange in &transcript.exchanges {
            let mut reply = Reply::read(&exchange.reply).map_err(|problem| {
                refuse(format!("has a malformed reply: {problem}"), "save the replies again")
            })?;
            if reply.entries.len().max(reply.text.len()) > 32 * Plan::MAX_PROMPT_TOKENS {
                return Err(refuse(
                    "has an endless reply".into(),
                    "check that it heeds `max_tokens`",
                ));
            }
            mend(&mut reply, tokenizer, exchange.is_greedy)?;
            sequences.push(Reader { exchange, reply, tokenizer, spellings: &spellings }.read()?);
        }
        let (count, mut notes) = (sequences.len(), transcript.notes.clone());
        let has_own = |all: &[Sequence]| all.iter().any(|own| own.purpose == Purpose::Own);
        let was_given = has_own(&sequences);
        sequences.retain(|sequence| !sequence.observations.is_empty());
        if was_given && !has_own(&sequences) && !sequences.is_empty() {
            return Err(refuse(
                UNREAD_PROMPT.into(),
                "end the prompt elsewhere, or capture the server",
            ));
        }
        if sequences.is_empty() {
            return Err(refuse(
                "gives no token that can be replayed: its replies are empty, or hide their reasoning".into(),
                "have the server return log-probabilities, or its reasoning as plain text",
            ));
        }
        if sequences.len() < count {
            let left = counted(count - sequences.len(), "request");
            notes.push(format!("{left} got no token that can be replayed"));
        }
        let name = format!("{} ({})", transcript.url, transcript.server.served_model);
        Ok(Self { name, server: Some(transcript.server.clone()), sequences, notes })
    }

    pub fn observations(&self) -> impl Iterator<Item = &Observation> {
        self.sequences.iter().flat_map(|sequence| &sequence.observations)
    }

    /// What kind of evidence it is, in words.
    pub fn kind(&self) -> String {
        let most = self.observations().map(|own| own.logprobs.len()).max().unwrap_or(0);
        let whose = match self.observations().any(|own| own.at < 0) {
            true => "prompts and replies",
            false => "generated tokens",
        };
        match most {
            0 => "greedy text alone".into(),
            1 => format!("log-probabilities of {whose}"),
            _ => format!("top log-probabilities of {whose}"),
        }
    }
}

struct Reader<'a> {
    exchange: &'a Exchange,
    reply: Reply,
    tokenizer: &'a Tokenizer,
    spellings: &'a Spellings<'a>,
}

impl Reader<'_> {
    fn read(self) -> Result<Sequence> {
        let Exchange { probe, is_greedy, stated, .. } = self.exchange;
        let mut sequence = Sequence {
            purpose: probe.purpose,
            prompt: probe.prompt.clone(),
            prompt_ids: probe.prompt.ids(self.tokenizer)?,
            stated_ids: self.reply.prompt_ids.clone(),
            stated_count: self.reply.prompt_tokens,
            output: Vec::new(),
            observations: Vec::new(),
            is_greedy: *is_greedy,
            has_stopped: self.reply.has_stopped,
            surplus: 0,
        };
        if let Some(stated) = stated {
            sequence.stated_ids = Some(self.ids_of(stated)?);
        }
        if self.reply.entries.is_empty() {
            self.read_text(&mut sequence)?;
        } else {
            self.read_entries(&mut sequence);
        }
        // A server may go on past `max_tokens`.
        sequence.observations.retain(|own| own.at < probe.max_tokens as isize);
        sequence.output.truncate(probe.max_tokens);
        Ok(sequence)
    }

    fn ids_of(&self, stated: &Stated) -> Result<Vec<u32>> {
        let text = match stated {
            Stated::Ids(ids) => return Ok(ids.clone()),
            Stated::Text(text) => text,
        };
        // The count shows whether the server's tokenizer put a BOS before it.
        let (bare, whole) = (self.tokenizer.encode_bare(text)?, self.tokenizer.encode(text)?);
        Ok(if self.reply.prompt_tokens == Some(bare.len()) { bare } else { whole })
    }

    fn read_text(&self, sequence: &mut Sequence) -> Result<()> {
        let text = self.reply.text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        if self.reply.is_text_parsed || !sequence.is_greedy {
            return Ok(());
        }
        let stated = self.reply.output_ids.clone();
        sequence.output = stated.map_or_else(|| ids_after_text(self.tokenizer, text), Ok)?;
        let choice = |(at, &id)| Observation { at, chosen: Some(id), logprobs: Vec::new() };
        sequence.observations = (0..).zip(&sequence.output).map(choice).collect();
        Ok(())
    }

    /// The id of `token`. If its text fits both a character and a part of one, only `expected` settles
    /// which.
    fn id(&self, token: &Token, lacks_spaces: bool, expected: Option<u32>) -> Option<u32> {
        let fragment = self.reply.is_in_columns.then(|| self.spellings.fragment(token)).flatten();
        match (self.spellings.id(token, lacks_spaces), fragment) {
            (Some(whole), Some(part)) if whole != part => {
                expected.filter(|id| [whole, part].contains(id))
            }
            (whole, part) => whole.or(part),
        }
    }

    fn read_entries(&self, sequence: &mut Sequence) {
        let Reply { entries, echoed, text, .. } = &self.reply;
        // SentencePiece drops the space of a token that is decoded by itself.
        let lacks_spaces =
            text.contains(' ') && entries.iter().all(|entry| !entry.text.contains([' ', '▁', 'Ġ']));
        let (mut rest, mut chosen) = (text.as_str(), Vec::new());
        for entry in entries {
            let spaced = format!(" {}", entry.text);
            let has_space = lacks_spaces && rest.starts_with(&spaced);
            let whole = if has_space { spaced } else { entry.text.clone() };
            rest = rest.strip_prefix(&whole).unwrap_or(rest);
            let token = if matches!(entry.token, Token::Id(_)) {
                &entry.token
            } else {
                &Token::Text(whole)
            };
            let sent = sequence.prompt_ids.get(chosen.len()).filter(|_| chosen.len() < *echoed);
            chosen.push(self.id(token, false, sent.copied()));
        }
        if let Some(ids) =
            self.reply.output_ids.as_ref().filter(|ids| ids.len() == entries.len() - echoed)
        {
            chosen.splice(echoed.., ids.iter().copied().map(Some));
        }
        let observe = |index: usize| {
            let Entry { token, logprobs, .. } = &entries[index];
            let mut found: Vec<(u32, f32)> = Vec::new();
            for (other, logprob) in logprobs {
                let own = chosen[index].filter(|_| other == token);
                let id = own.or_else(|| self.id(other, lacks_spaces, None));
                let is_new = |id: &u32| found.iter().all(|(known, _)| known != id);
                found.extend(id.filter(is_new).map(|id| (id, *logprob)));
            }
            let at = index as isize - *echoed as isize;
            (!found.is_empty()).then_some(Observation {
                at,
                chosen: chosen[index],
                logprobs: found,
            })
        };

        let prompt: Option<Vec<_>> = chosen[..*echoed].iter().copied().collect();
        if let Some(ids) = prompt.filter(|ids| !ids.is_empty()) {
            let step = ids.len().div_ceil(MAX_PROMPT_OBSERVATIONS);
            sequence.observations.extend((1..ids.len()).step_by(step).filter_map(observe));
            if sequence.stated_count.is_none_or(|count| count == ids.len()) {
                sequence.stated_ids = Some(ids);
            }
        }
        for (index, id) in
            chosen.iter().enumerate().take(echoed + self.sound_entries()).skip(*echoed)
        {
            sequence.observations.extend(observe(index));
            let Some(id) = id else { break };
            sequence.output.push(*id);
        }
    }

    /// How many of the generated entries follow each other with no token left out between them.
    fn sound_entries(&self) -> usize {
        let entries = &self.reply.entries[self.reply.echoed..];
        let missing = self.reply.output_tokens.unwrap_or(0).saturating_sub(entries.len());
        // The tokens of one character may have one entry.
        match entries.iter().position(|entry| !entry.text.is_ascii()) {
            Some(first) if missing > 0 => first,
            // A stop token may have no entry.
            _ if missing <= usize::from(self.reply.has_stopped) => entries.len(),
            _ => 0,
        }
    }
}
