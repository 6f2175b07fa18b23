//! The requests that are sent. Each kind differs from the short ones in one way, so that a fault
//! which only that kind shows can be placed.

use bloomery_checkpoint::internal::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The first two are sent again, and so are longer than two of vLLM's cache blocks.
const SHORT: [&str; 6] = [
    "The harbour froze in 1709, and for eleven weeks no ship could leave. Merchants kept ledgers \
     of what spoiled first, and when the ice broke they found that",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    \
     if len(ordered) % 2 == 1:\n        return",
    "Bread rises because yeast",
    "Tide table, 14 March: high 06:12, low 12:25, high 18:40.\nTide table, 15 March:",
    "Two objections are often made to this plan. The first is",
    "A glacier differs from a river in three ways:\n1.",
];
const REPEATED: usize = 2;
/// How many of them go with the user's own prompt, to measure the server's noise.
const SHORT_BESIDE_OWN: usize = 4;
/// They differ in length, so that a batch of them is padded or packed.
const CONCURRENT: [&str; 4] = [
    "Copper conducts heat so well that",
    "The night train had left the coast behind, and by morning the windows showed nothing but",
    "SELECT name, total FROM orders WHERE",
    "To prune an old apple tree, wait until",
];
const QUESTION: &str = "Why does the sea freeze later than a lake?";
/// Its reply should be one word, and then a stop token.
const BRIEF_CHAT: [(&str, &str); 4] = [
    ("system", "Reply with one word."),
    ("user", "What colour is coal?"),
    ("assistant", "Black."),
    ("user", "What colour is snow?"),
];

const NEW_TOKENS: usize = 12;
/// A token of text alone says far less than its log-probabilities.
const NEW_TOKENS_OF_TEXT: usize = 64;
const NEW_TOKENS_AT_ONCE: usize = 8;
const NEW_TOKENS_OF_OWN: usize = 32;
/// The long prompt is also sent cut at each of these shares, which shows where a fault begins.
const CUTS: [f64; 4] = [0.125, 0.25, 0.5, 0.75];
/// Room for a chat template around a prompt that must fit a context.
const TEMPLATE_TOKENS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Short,
    Chat,
    Long,
    /// Its prompt is the start of an earlier one, or all of it.
    Cached,
    Concurrent,
    /// The user's own prompt.
    Own,
    Rollout,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>),
}

impl Prompt {
    pub fn chat(turns: &[(&str, &str)]) -> Self {
        let message = |&(role, content): &(&str, &str)| Message {
            role: role.into(),
            content: content.into(),
        };
        Self::Chat(turns.iter().map(message).collect())
    }

    pub fn is_chat(&self) -> bool {
        matches!(self, Self::Chat(_))
    }

    /// The same as a user's message.
    pub fn as_chat(&self) -> Self {
        match self {
            Self::Text(text) => Self::chat(&[("user", text)]),
            other => other.clone(),
        }
    }

    /// Its ids, as transformers would make them.
    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(match self {
            Self::Text(text) => tokenizer.encode(text)?,
            Self::Ids(ids) => ids.clone(),
            Self::Chat(messages) => {
                let turns: Vec<_> = messages.iter().map(|m| (&*m.role, &*m.content)).collect();
                let text = tokenizer.render_turns(&turns)?.ok_or(Error::Incomparable {
                    problem: "the model has no chat template, so a chat cannot be replayed".into(),
                    hint: "add its chat_template.jinja, or use a server that takes plain completions",
                })?;
                tokenizer.encode_bare(&text)?
            }
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Probe {
    pub purpose: Purpose,
    pub prompt: Prompt,
    pub max_tokens: usize,
}

/// What a server gives.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Offer {
    pub has_logprobs: bool,
    pub scores_prompts: bool,
}

/// What to send.
#[derive(Clone, Debug)]
pub enum Plan {
    /// Every kind of probe, with a long prompt of about this many tokens.
    Standard(usize),
    Own(Prompt),
    /// Texts that are to be scored. Where the server scores no prompt, it continues each by this
    /// many tokens.
    Texts(Vec<String>, usize),
}

impl Plan {
    /// Past the 512 of many sliding windows and prefill chunks, and still quick on a CPU.
    pub const DEFAULT_CONTEXT: usize = 600;
    pub const MAX_PROMPT_TOKENS: usize = 1 << 17;

    /// `context` is the most tokens that the server and the model take.
    pub(super) fn probes(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
        Offer { has_logprobs, scores_prompts }: Offer,
    ) -> Result<Vec<Probe>> {
        let probe = |purpose, prompt, max_tokens| Probe { purpose, prompt, max_tokens };
        let text = |purpose, text: &str, count| probe(purpose, Prompt::Text(text.into()), count);
        let count = if has_logprobs { NEW_TOKENS } else { NEW_TOKENS_OF_TEXT };
        let short = SHORT.iter().map(|prompt| text(Purpose::Short, prompt, count));
        let length = match self {
            Self::Standard(length) => *length,
            Self::Own(prompt) => {
                let own = probe(Purpose::Own, prompt.clone(), NEW_TOKENS_OF_OWN);
                return Ok([own].into_iter().chain(short.take(SHORT_BESIDE_OWN)).collect());
            }
            Self::Texts(texts, count) => {
                let count = if scores_prompts { 1 } else { *count };
                return Ok(texts.iter().map(|own| text(Purpose::Own, own, count)).collect());
            }
        };
        let mut probes: Vec<_> = short.collect();
        probes.extend(SHORT[..REPEATED].iter().map(|own| text(Purpose::Cached, own, NEW_TOKENS)));
        // Some templates refuse a system message.
        let briefs = [&BRIEF_CHAT[..], &BRIEF_CHAT[1..]].map(Prompt::chat);
        let brief = briefs.into_iter().find(|chat| chat.ids(tokenizer).is_ok());
        let question = Some(Prompt::chat(&[("user", QUESTION)]));
        let chats = question.filter(|chat| chat.ids(tokenizer).is_ok()).into_iter().chain(brief);
        probes.extend(chats.map(|chat| probe(Purpose::Chat, chat, NEW_TOKENS)));
        let at_once = |own| text(Purpose::Concurrent, own, NEW_TOKENS_AT_ONCE);
        probes.extend(CONCURRENT.map(at_once));

        let room = context.saturating_sub(NEW_TOKENS + TEMPLATE_TOKENS);
        let lines = ledger(tokenizer, length.min(room))?;
        if !lines.is_empty() {
            let whole = format!("{}To sum up, the first entry says that", lines.concat());
            probes.push(text(Purpose::Long, &whole, NEW_TOKENS));
            let cuts = CUTS.map(|share| (share * lines.len() as f64) as usize);
            for count in cuts.into_iter().filter(|&count| count > 0) {
                probes.push(text(
                    Purpose::Cached,
                    lines[..count].concat().trim_end_matches(".\n"),
                    1,
                ));
            }
        }
        Ok(probes)
    }
}

/// Seeded lines of a harbour's ledger, with at most `tokens` in all.
fn ledger(tokenizer: &Tokenizer, tokens: usize) -> Result<Vec<String>> {
    const SHIPS: [&str; 6] = ["barge", "ferry", "trawler", "schooner", "tug", "steamer"];
    const GOODS: [&str; 8] = ["salt", "wool", "tar", "rye", "glass", "copper", "rope", "apples"];
    const EVENTS: [&str; 5] = ["unloaded", "took on", "lost", "sold", "was fined for"];
    const WEATHER: [&str; 5] = ["in fog", "before dawn", "in a gale", "at noon", "in the rain"];
    let (mut rng, mut lines, mut count) = (fastrand::Rng::with_seed(0), Vec::new(), 0);
    loop {
        let [ship, event, goods, weather] =
            [&SHIPS[..], &EVENTS, &GOODS, &WEATHER].map(|words| words[rng.usize(..words.len())]);
        let (day, crates) = (lines.len() + 1, rng.u32(2..90));
        let line =
            format!("On day {day} the {ship} {event} {crates} crates of {goods} {weather}.\n");
        count += tokenizer.encode_bare(&line)?.len().max(1);
        if count > tokens {
            return Ok(lines);
        }
        lines.push(line);
    }
}
