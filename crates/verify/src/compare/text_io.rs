//! Compares how two models tokenize text and which tokens end their replies. Neither shows in any
//! tensor.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Generic, Tokenizer};
use regex::Regex;

use crate::Result;
use crate::compare::stops::{QUESTION, Stops, end_of_turn};
use crate::schema::{Cause, Check, Finding, SettingChange};
use crate::trace::input::{show_ids, token_ids};

/// Everyday text on which pre-tokenizers differ: digits, contractions, code and other scripts.
const USUAL: &str = "It's 1709, and THEY'LL owe $1234567.89 by 3:45pm (don't ask)!\n\n\
    def f(x):\n    return x**2  # camelCase_name\nNaïve café, Привет, 你好 🙂";
/// Text on which even correct conversions may differ: combining accents, and spaces at the edges.
const UNUSUAL: &str = "  cafe\u{301} \u{fb01}n\t\r\n ";

/// Templates print today's date, or the day on which they were written.
static DATE: LazyLock<Regex> = LazyLock::new(|| {
    let month = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*";
    let forms = format!(
        r"(\d\d? {month},?|{month} \d\d?,?) \d{{4}}|\d+[-/]\d+[-/]\d+|\d\d:\d\d(:\d\d(\.\d+)?)?"
    );
    Regex::new(&forms).expect("valid pattern")
});

/// Each difference in behaviour, and a finding for those that would garble replies or keep them
/// from stopping.
pub fn compare(reference: &Model, engine: &Model) -> Result<(Vec<SettingChange>, Vec<Finding>)> {
    let models = [reference, engine];
    compare_with(models.map(|model| model.tokenizer()), |side, tokenizer| {
        Stops::of(models[side], tokenizer)
    })
}

/// The same for two checkpoints of any family.
pub fn compare_generic(
    reference: &Generic,
    engine: &Generic,
) -> Result<(Vec<SettingChange>, Vec<Finding>)> {
    let models = [reference, engine];
    compare_with(models.map(Generic::tokenizer), |side, tokenizer| {
        Stops::of_generic(models[side], tokenizer)
    })
}

/// Tensors can be compared without a tokenizer, so one that cannot be read is only listed.
fn compare_with(
    tokenizers: [bloomery_checkpoint::Result<Option<Tokenizer>>; 2],
    stops: impl Fn(usize, Option<&Tokenizer>) -> Result<Stops>,
) -> Result<(Vec<SettingChange>, Vec<Finding>)> {
    let mut found = Comparison::default();
    let states = tokenizers.each_ref().map(|tokenizer| match tokenizer {
        Ok(Some(_)) => "present".into(),
        Ok(None) => "none".into(),
        Err(error) => format!("not read ({})", first_line(error)),
    });
    found.list("tokenizer", states);
    let [ours, theirs] = tokenizers.map(|tokenizer| tokenizer.ok().flatten());
    if let (Some(ours), Some(theirs)) = (&ours, &theirs) {
        found.prompts([ours, theirs]);
        found.vocabularies([ours, theirs]);
        found.templates([ours, theirs]);
    }
    found.stops([&stops(0, ours.as_ref())?, &stops(1, theirs.as_ref())?]);
    Ok((found.changes, found.ids.into_iter().chain(found.stop).collect()))
}

pub(crate) fn first_line(error: &impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

#[derive(Default)]
struct Comparison {
    changes: Vec<SettingChange>,
    /// The first reason why the token ids differ. Later ones mostly follow from it.
    ids: Option<Finding>,
    stop: Option<Finding>,
}

impl Comparison {
    fn list(&mut self, name: &'static str, [reference, engine]: [String; 2]) {
        if reference != engine {
            self.changes.push(SettingChange { name, reference, engine });
        }
    }

    /// Lists the part in which two sequences differ.
    fn list_ids(&mut self, name: &'static str, ids: &[Vec<u32>; 2], sides: [&Tokenizer; 2]) {
        if ids[0] != ids[1] {
            let parts = differing(&ids[0], &ids[1], 0);
            let show = |side: usize| {
                let first = &parts[side][..parts[side].len().min(4)];
                let more = if first.len() < parts[side].len() { ", …" } else { "" };
                format!("[{}{more}] of {} ids", show_ids(first, Some(sides[side])), ids[side].len())
            };
            self.list(name, [0, 1].map(show));
        }
    }

    fn blame(&mut self, input: &str, [ours, theirs]: &[Vec<u32>; 2], tokenizer: &Tokenizer) {
        if self.ids.is_none()
            && let Some(finding) = token_ids(ours, theirs, Some(tokenizer))
        {
            let evidence = format!("for {input}, {}", finding.evidence);
            self.ids = Some(Finding { check: Check::Settings, evidence, ..finding });
        }
    }

    fn prompts(&mut self, sides: [&Tokenizer; 2]) {
        let around = sides.map(|side| side.around_prompt().unwrap_or_default());
        for (end, name) in ["BOS before a prompt", "EOS after a prompt"].into_iter().enumerate() {
            self.list(name, around.each_ref().map(|ids| show_ids(&ids[end], None)));
        }
        for (name, text) in [("token ids", USUAL), ("token ids of unusual text", UNUSUAL)] {
            let ids = sides.map(|side| side.encode_bare(text).unwrap_or_default());
            self.list_ids(name, &ids, sides);
        }
        // A GGUF file may follow either of a folder's two files, where they disagree about BOS.
        let stated = sides.map(|side| side.encode_as_stated(USUAL).ok());
        if !(sides.iter().any(|side| side.is_gguf()) && stated[0] == stated[1]) {
            let ids = sides.map(|side| side.encode(USUAL).unwrap_or_default());
            self.blame("a plain prompt", &ids, sides[0]);
        }
    }

    /// Finds tokens whose id differs, which a sample text would rarely contain.
    fn vocabularies(&mut self, [ours, theirs]: [&Tokenizer; 2]) {
        let moved = |(token, id): (String, u32)| {
            let other = theirs.token_id(&token).filter(|&other| other != id)?;
            // A vocabulary may list the same text under two ids.
            let listed = |side: &Tokenizer, id| side.token(id).as_ref() == Some(&token);
            (!listed(theirs, id) && !listed(ours, other)).then_some((id, other, token))
        };
        let moved: BTreeSet<_> = ours.tokens().into_iter().filter_map(moved).collect();
        let Some((id, other, token)) = moved.first() else { return };
        self.list("vocabulary", [id, other].map(|id| format!("{token:?} is {id}")));
        let evidence = format!("{token:?} is {id} in the reference and {other} in the engine");
        let detail =
            format!("{} tokens have different ids in the engine's vocabulary", moved.len());
        let fix = "give the engine the reference's tokenizer files";
        self.ids = Some(finding("input_ids", "token-ids", evidence, detail, fix.into()));
    }

    fn templates(&mut self, sides: [&Tokenizer; 2]) {
        let render = |turns: &[(&str, &str)]| {
            sides.map(|side| {
                let text = side.render_turns(turns);
                text.map(|text| text.map(|text| DATE.replace_all(&text, "(date)").into_owned()))
            })
        };
        let encode = |texts: [&String; 2]| {
            [0, 1].map(|side| sides[side].encode_bare(texts[side]).unwrap_or_default())
        };
        let rendered = render(&[QUESTION]);
        let [Ok(Some(ours)), Ok(Some(theirs))] = &rendered else {
            let state = |text: &bloomery_checkpoint::Result<Option<String>>| match text {
                Ok(Some(_)) => "present".into(),
                Ok(None) => "none".into(),
                Err(_) => "one that bloomery cannot render".into(),
            };
            return self.list("chat template", rendered.each_ref().map(state));
        };
        if ours == theirs {
            let ids = encode([ours, theirs]);
            self.list_ids("token ids of the chat template", &ids, sides);
            // Correct tokenizers may differ over the space after a special token, but not over the
            // special tokens themselves.
            if ids[0].iter().any(|id| !ids[1].contains(id) && sides[0].added_ids().contains(id)) {
                self.blame("a chat prompt", &ids, sides[0]);
            }
            return;
        }
        self.list("chat template", excerpts([ours, theirs]));
        if self.ids.is_none() {
            self.blame("a chat prompt", &encode([ours, theirs]), sides[0]);
            if let Some(cause) = self.ids.as_mut().and_then(|finding| finding.cause.as_mut()) {
                cause.detail = format!("the chat templates differ: {}", cause.detail);
                cause.fix = "give the engine the reference's chat template".into();
            }
        }
    }

    fn stops(&mut self, [ours, theirs]: [&Stops; 2]) {
        let tokenizer = ours.tokenizer.or(theirs.tokenizer);
        let show = |ids: &BTreeSet<u32>| show_ids(&Vec::from_iter(ids.iter().copied()), tokenizer);
        self.list("end-of-sequence ids", [ours, theirs].map(|side| show(&side.stated)));
        if ours.tokenizer.is_some() && theirs.tokenizer.is_some() {
            let named = |side: &Stops| show(&side.named.into_iter().collect());
            self.list("the tokenizer's EOS", [ours, theirs].map(named));
        }

        let mut lost = &ours.stated - &theirs.stated;
        if ours.gguf || theirs.gguf {
            // A GGUF file does not say whether an id came from a config or from the tokenizer.
            lost.retain(|&id| !theirs.ends_at(id));
        }
        lost.extend(ours.named.filter(|&id| theirs.named.is_some() && !theirs.ends_at(id)));
        let end_of_turn = ours.tokenizer.and_then(end_of_turn);
        // llama.cpp's converter keeps one id, which is enough if it ends the template's turns.
        let enough = end_of_turn.is_some_and(|id| theirs.ends_at(id));
        if lost.is_empty() || (theirs.gguf && (enough || theirs.tokenizer.is_none())) {
            return;
        }
        let evidence = format!(
            "the reference ends a reply at {}; the engine at {}",
            show(&(&ours.stated | &lost)),
            show(&theirs.stated)
        );
        let detail = format!("the engine does not stop at {}, so its replies run on", show(&lost));
        let fix = match theirs.gguf {
            true => "set `tokenizer.ggml.eos_token_id` or `eot_token_id` to it",
            false => "add it to `eos_token_id` in generation_config.json and config.json",
        };
        self.stop = Some(finding("eos_token_id", "stop-token", evidence, detail, fix.into()));
    }
}

fn finding(
    stage: &str,
    id: &'static str,
    evidence: String,
    detail: String,
    fix: String,
) -> Finding {
    let cause = Cause { id, confirmed: true, detail, fix, alternatives: Vec::new() };
    Finding { cause: Some(cause), ..Finding::bare(stage, Check::Settings, evidence) }
}

/// What is left of two sequences without their common start and end, keeping `context` items of
/// each.
fn differing<'a, T: PartialEq>(a: &'a [T], b: &'a [T], context: usize) -> [&'a [T]; 2] {
    let start = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let ends = a[start..].iter().rev().zip(b[start..].iter().rev());
    let end = ends.take_while(|(a, b)| a == b).count().saturating_sub(context);
    [a, b].map(|side| &side[start.saturating_sub(context)..side.len() - end])
}

/// The place where two texts differ, quoted.
fn excerpts(texts: [&String; 2]) -> [String; 2] {
    const CONTEXT: usize = 12;
    const MAX_CHARS: usize = 72;
    let [ours, theirs] = texts.map(|text| text.chars().collect::<Vec<_>>());
    differing(&ours, &theirs, CONTEXT).map(|part| {
        let more = if part.len() > MAX_CHARS { "…" } else { "" };
        format!("{:?}{more}", part.iter().take(MAX_CHARS).collect::<String>())
    })
}
