//! Finds the ids that the engine really ran for each prompt.
//!
//! Some servers state them, and most their number. Whatever fits those is tried by replay, and the
//! best takes the place of the model's own ids, so that the rest of the engine can still be judged.

use std::sync::LazyLock;

use bloomery_checkpoint::internal::Tokenizer;
use regex::Regex;

use super::edit::TRUNCATED_CONTEXT;
use super::templates::{DEFAULT_SYSTEM, TEMPLATES, Template};
use super::thresholds::{LEAST_SHARE, LONG_FROM};
use super::tokens::{Models, norm, tokens_of};
use crate::Result;
use crate::endpoint::{Message, Prompt, Purpose, Sequence};
use crate::schema::{Cause, Check, Finding};
use crate::trace::input;

/// A guess is tried on this many sequences.
const SAMPLED_SEQUENCES: usize = 3;
/// The tokens of a prompt's start that servers keep when they cut it: none, a BOS, or Ollama's
/// `num_keep` without and with one. The last keeps the start alone.
const KEPT_STARTS: [usize; 5] = [0, 1, 4, 5, usize::MAX];

/// The characters of a prompt that a message quotes.
const QUOTED: usize = 72;

/// Some templates hold the day on which they are rendered.
static DATE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2,8} \d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4}")
        .expect("valid pattern")
});

#[derive(Clone, Copy)]
enum Guess {
    Stated,
    AddedBos,
    LostBos,
    AddedEos,
    /// The model's template around a plain prompt.
    AsChat,
    /// Another template, or the model's, with a system message where the chat has none.
    Chat(Option<&'static Template>, Option<&'static str>),
}

/// A way in which the engine's prompts are not the model's.
pub struct Difference {
    pub finding: Finding,
    /// Whether it is in chats, or in plain prompts.
    pub in_chats: bool,
    /// Whether the server itself gave the ids.
    pub is_stated: bool,
}

pub struct Prompts<'a> {
    pub models: Models<'a>,
    pub tokenizer: Option<&'a Tokenizer>,
}

impl Prompts<'_> {
    /// Corrects the prompts of `sequences`, and says how.
    pub fn settle(&self, sequences: &mut [Sequence]) -> Result<Vec<Difference>> {
        let mut differences: Vec<Difference> = Vec::new();
        for in_chats in [false, true] {
            let mut own: Vec<_> =
                sequences.iter_mut().filter(|own| own.prompt.is_chat() == in_chats).collect();
            let found = [self.settle_kind(&mut own)?, self.settle_cuts(&mut own)?];
            for (finding, is_stated) in found.into_iter().flatten() {
                // A BOS is added to a plain prompt by the same fault that doubles a chat's.
                let sign = |finding: &Finding| {
                    let cause = finding.cause.as_ref()?;
                    Some(if cause.detail.ends_with("BOS)") {
                        "BOS".into()
                    } else {
                        cause.detail.clone()
                    })
                };
                if differences.iter().all(|known| sign(&known.finding) != sign(&finding)) {
                    differences.push(Difference { finding, in_chats, is_stated });
                }
            }
        }
        Ok(differences)
    }

    fn settle_kind(&self, sequences: &mut [&mut Sequence]) -> Result<Option<(Finding, bool)>> {
        let mut guesses = vec![Guess::Stated];
        if sequences.iter().all(|own| own.stated_ids.is_none()) {
            guesses = vec![Guess::AddedBos, Guess::LostBos, Guess::AddedEos, Guess::AsChat];
            let templates = [None].into_iter().chain(TEMPLATES.iter().map(Some));
            let systems = [None, Some(DEFAULT_SYSTEM), Some("")];
            guesses
                .extend(templates.flat_map(|own| systems.map(|system| Guess::Chat(own, system))));
        }
        // A long prompt may have been cut, and a cached one counted in part.
        let is_plain =
            |own: &Sequence| own.prompt_ids.len() < LONG_FROM && own.purpose != Purpose::Cached;
        let miscounted = |own: &Sequence, ids: &[u32]| {
            is_plain(own) && own.stated_count.is_some_and(|count| count != ids.len())
        };
        let is_miscounted = sequences.iter().any(|own| miscounted(own, &own.prompt_ids));
        if !is_miscounted && sequences.iter().any(|own| is_plain(own) && own.stated_count.is_some())
        {
            guesses.retain(|guess| matches!(guess, Guess::Stated));
        }
        let mut best: Option<(f64, Guess, Vec<Vec<u32>>)> = None;
        for guess in guesses {
            let is_stated = matches!(guess, Guess::Stated);
            let Some(all) =
                sequences.iter().map(|own| self.ids(guess, own)).collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            let pairs = || sequences.iter().map(|own| &**own).zip(&all);
            let mut changed: Vec<_> =
                pairs().filter(|(own, ids)| own.prompt_ids != **ids).collect();
            if changed.is_empty() || !is_stated && pairs().any(|(own, ids)| miscounted(own, ids)) {
                continue;
            }
            changed
                .sort_by_key(|(own, ids)| (ids.len() >= LONG_FROM, own.purpose == Purpose::Cached));
            changed.truncate(SAMPLED_SEQUENCES);
            let share = self.share_left(&changed)?;
            // The more the server says for a guess, the less the replay need show.
            let most = match (is_stated, is_miscounted) {
                (true, _) => 1.0 + LEAST_SHARE,
                (false, true) => 1.0,
                (false, false) => 1.0 - 2.0 * LEAST_SHARE,
            };
            if share < most && best.as_ref().is_none_or(|(least, ..)| share < *least) {
                best = Some((share, guess, all));
            }
        }
        let Some((_, guess, all)) = best else { return Ok(None) };
        let mut finding = None;
        for (own, ids) in sequences.iter_mut().zip(all) {
            finding = finding.or_else(|| self.finding(guess, own, &ids));
            own.prompt_ids = ids;
        }
        Ok(finding.map(|finding| (finding, matches!(guess, Guess::Stated))))
    }

    fn ids(&self, guess: Guess, sequence: &Sequence) -> Option<Vec<u32>> {
        let ids = &sequence.prompt_ids;
        let found = match (guess, &sequence.prompt) {
            (Guess::Stated, _) => sequence.stated_ids.clone().unwrap_or_else(|| ids.clone()),
            (Guess::AddedBos, _) => [&[self.tokenizer?.bos_id()?], &ids[..]].concat(),
            (Guess::LostBos, _) => ids.strip_prefix(&[self.tokenizer?.bos_id()?])?.into(),
            (Guess::AddedEos, _) => [&ids[..], &[self.tokenizer?.eos_id()?]].concat(),
            (Guess::AsChat, Prompt::Text(_)) => {
                sequence.prompt.as_chat().ids(self.tokenizer?).ok()?
            }
            (Guess::Chat(template, system), Prompt::Chat(messages)) => {
                let system =
                    system.filter(|_| messages.first().is_some_and(|first| first.role != "system"));
                let added =
                    system.map(|text| Message { role: "system".into(), content: text.into() });
                let messages: Vec<_> = added.into_iter().chain(messages.iter().cloned()).collect();
                match template {
                    Some(template) => self.tokenizer?.encode(&template.render(&messages)).ok()?,
                    None => Prompt::Chat(messages).ids(self.tokenizer?).ok()?,
                }
            }
            _ => return None,
        };
        let limit = self.models.reference.settings().positions.unwrap_or(usize::MAX);
        (!found.is_empty() && found.len() + sequence.output.len() <= limit).then_some(found)
    }

    fn finding(&self, guess: Guess, sequence: &Sequence, theirs: &[u32]) -> Option<Finding> {
        let (ours, text) = (&sequence.prompt_ids[..], |ids| self.tokenizer?.spell(ids).ok());
        let texts = text(ours).zip(text(theirs)).filter(|(a, b)| a != b);
        if texts.as_ref().is_some_and(|(a, b)| DATE.replace_all(a, "") == DATE.replace_all(b, "")) {
            return None;
        }
        let is_bos = ours[1..] == *theirs || theirs[1..] == *ours;
        let mut finding = input::token_ids(ours, theirs, self.tokenizer)?;
        let cause = finding.cause.as_mut()?;
        let start = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let is_cut =
            ours.len() >= LONG_FROM.max(theirs.len() + 2) && ours.ends_with(&theirs[start..]);
        let told = match guess {
            _ if is_cut => return Some(cut_finding(ours.len(), theirs.len())),
            Guess::AsChat => "the server puts a plain prompt into the chat template".into(),
            Guess::Chat(template, system) => {
                let template =
                    template.map(|own| format!("the server's chat template is {}", own.name));
                let system =
                    system.map(|text| format!("the server adds the system prompt {text:?}"));
                Vec::from_iter(template.into_iter().chain(system)).join(", and ")
            }
            Guess::Stated if sequence.prompt.is_chat() && !is_bos && texts.is_some() => {
                let (ours, theirs) = texts?;
                let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
                let [ours, theirs] = [ours, theirs].map(|text| -> String {
                    text.chars().skip(same.saturating_sub(QUOTED / 4)).take(QUOTED).collect()
                });
                format!(
                    "the server's chat template or system prompt differs: it has {theirs:?} where the model's has {ours:?}"
                )
            }
            _ => return Some(finding),
        };
        cause.detail = told;
        cause.fix =
            "have the server use the model's own chat template, and no system prompt of its own"
                .into();
        Some(finding)
    }

    /// Where the server ran fewer tokens of a long prompt than it was sent, finds which.
    fn settle_cuts(&self, sequences: &mut [&mut Sequence]) -> Result<Option<(Finding, bool)>> {
        let count = |own: &Sequence| own.stated_count.filter(|&count| count < own.prompt_ids.len());
        let shortest = sequences.iter().min_by_key(|own| own.prompt_ids.len());
        if sequences.len() > 1 && shortest.is_some_and(|own| count(own).is_some()) {
            return Ok(None);
        }
        let cut = |own: &Sequence, start: usize| {
            let (ids, count) = (&own.prompt_ids, count(own)?);
            let start = start.min(count);
            Some([&ids[..start], &ids[ids.len() - (count - start)..]].concat())
        };
        // Once its context is full, a server may shift it in ways of its own.
        let first_only = |own: &Sequence| {
            let observations =
                own.observations.iter().filter(|seen| seen.at == 0).cloned().collect();
            Sequence { observations, ..own.clone() }
        };
        let shortened: Vec<_> = sequences
            .iter()
            .filter(|own| count(own).is_some())
            .map(|own| first_only(own))
            .collect();
        let Some(longest) = shortened.iter().max_by_key(|own| own.prompt_ids.len()) else {
            return Ok(None);
        };
        let mut best = (1.0, None);
        for start in KEPT_STARTS {
            let ids = cut(longest, start).expect("it was cut");
            let share = self.share_left(&[(longest, &ids)])?;
            if share < best.0 {
                best = (share, Some(start));
            }
        }
        let Some(start) = best.1 else { return Ok(None) };
        for own in sequences {
            if let Some(ids) = cut(own, start) {
                **own = Sequence { prompt_ids: ids, ..first_only(own) };
            }
        }
        Ok(count(longest).map(|count| (cut_finding(longest.prompt_ids.len(), count), true)))
    }

    /// The share of the generated tokens' error that is left if each sequence has the other prompt.
    fn share_left(&self, changed: &[(&Sequence, &Vec<u32>)]) -> Result<f64> {
        let error = |is_changed: bool| -> Result<f64> {
            let variant = |&(own, ids): &(&Sequence, &Vec<u32>)| {
                let prompt_ids = if is_changed { ids } else { &own.prompt_ids }.clone();
                let generated = own.observations.iter().filter(|seen| seen.at >= 0).take(LONG_FROM);
                Sequence { prompt_ids, observations: generated.cloned().collect(), ..own.clone() }
            };
            let sequences: Vec<_> = changed.iter().map(variant).collect();
            let tokens = tokens_of(&sequences);
            let pairs = tokens.iter().zip(self.models.predict(&tokens, &[], None)?);
            Ok(pairs.map(|(token, own)| norm(&token.residual(&token.logprobs(&own, &[])))).sum())
        };
        let (before, after) = (error(false)?, error(true)?);
        // Greedy choices may be right under both.
        Ok(if before == after { 1.0 } else { after / before })
    }
}

fn cut_finding(sent: usize, run: usize) -> Finding {
    let (id, fix) = TRUNCATED_CONTEXT;
    let detail = format!("the server silently cuts a prompt of {sent} tokens to {run}");
    let cause = Cause { id, confirmed: true, detail, fix: fix.into(), alternatives: Vec::new() };
    let evidence = "it counts fewer tokens than it was sent, and gives no error".into();
    Finding { cause: Some(cause), ..Finding::bare("input_ids", Check::Input, evidence) }
}
