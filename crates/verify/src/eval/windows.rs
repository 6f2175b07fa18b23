//! A text file as windows of tokens, to calibrate or evaluate on.

use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::{ErrorExt, Tokenizer, file, json};
use bloomery_checkpoint::{self as checkpoint, Model};
use bloomery_runtime::internal::check_ids;
use rayon::prelude::*;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{Error, Result};

/// Plain text is tokenized in pieces of about this many bytes, as a tokenizer needs a hundred times
/// its input in memory.
const PIECE: usize = 1 << 20;
const RECORDS: &str =
    r#"each line must be {"text": "…"} or {"messages": [{"role": "user", "content": "…"}]}"#;

pub struct Windows {
    path: PathBuf,
    ids: Vec<Vec<u32>>,
}

impl Windows {
    /// With `samples`, up to that many whole windows, spread evenly from the text's start to its
    /// end. Without it, consecutive windows over all of the text, and the last window may be short.
    /// Each starts with whatever the tokenizer puts before a prompt.
    pub fn read(
        path: &Path,
        tokenizer: &Tokenizer,
        length: usize,
        samples: Option<usize>,
    ) -> Result<Self> {
        let (all, [opening, _]) = (tokens(path, tokenizer)?, tokenizer.around_prompt()?);
        if all.len() < 2 {
            return Err(refuse(path, "holds too little text".into(), "a few pages are enough"));
        }
        let room = length.saturating_sub(opening.len()).clamp(1, all.len());
        let starts: Vec<_> = match samples.map(|samples| samples.clamp(1, all.len() / room)) {
            Some(count) => {
                (0..count).map(|n| n * (all.len() - room) / (count - 1).max(1)).collect()
            }
            None => (0..all.len()).step_by(room).collect(),
        };
        let window = |start: usize| {
            let own = all[start..]
                .strip_prefix(&opening[..])
                .filter(|rest| rest.len() >= room)
                .unwrap_or(&all[start..]);
            opening.iter().chain(own.iter().take(room)).copied().collect::<Vec<_>>()
        };
        let ids = starts.into_iter().map(window).filter(|ids| ids.len() > 1).collect();
        Ok(Self { path: path.to_owned(), ids })
    }

    /// The ids, if `model` can run each window.
    pub fn for_model(self, model: &Model) -> Result<Vec<Vec<u32>>> {
        let windows = self.for_vocabulary(&model.name, model.settings.vocab_size)?;
        windows.iter().try_for_each(|ids| check_ids(ids, &model.settings))?;
        Ok(windows)
    }

    /// The ids, if the model `name` has a vocabulary of `limit` for them.
    pub fn for_vocabulary(self, name: &str, limit: usize) -> Result<Vec<Vec<u32>>> {
        match self.ids.iter().flatten().find(|&&id| id as usize >= limit) {
            None if !self.ids.is_empty() => Ok(self.ids),
            None => Err(refuse(
                &self.path,
                "makes no window of two tokens".into(),
                "use a longer `--window`",
            )),
            Some(id) => {
                let problem = format!("has token {id}, and {name} has only {limit}");
                Err(refuse(&self.path, problem, "check that the tokenizer is this model's"))
            }
        }
    }
}

fn refuse(path: &Path, problem: String, hint: &str) -> Error {
    checkpoint::Error::file(path, problem, hint).into()
}

fn tokens(path: &Path, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let text = file::read_given_text(path, file::MAX_TEXT_BYTES)?.replace("\r\n", "\n");
    if !is_records(path, &text) {
        return encode_long(&text, tokenizer);
    }
    let each = json::records(&text, path, RECORDS)?
        .into_par_iter()
        .map(|(line, record)| encode(path, line, &record, tokenizer));
    // In two steps, so that the error is that of the first bad line.
    Ok(each.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>>>()?.concat())
}

fn is_records(path: &Path, text: &str) -> bool {
    let named = |ending: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
    let is_object =
        |line: &str| line.starts_with('{') && serde_json::from_str::<IgnoredAny>(line).is_ok();
    ["json", "jsonl", "ndjson"].into_iter().any(named)
        || text.trim_start().lines().next().is_some_and(is_object)
}

fn encode(path: &Path, line: usize, record: &Value, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    if let (Some(text), true) = (record["text"].as_str(), record["messages"].is_null()) {
        let [before, after] = tokenizer.around_prompt()?;
        return Ok([before, encode_long(&format!("{text}\n"), tokenizer)?, after].concat());
    }
    let turn = |message: &Value| {
        let content = match &message["content"] {
            Value::String(text) => text.clone(),
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            // A turn that only calls a tool.
            Value::Null if message.get("tool_calls").is_some() => String::new(),
            _ => return None,
        };
        Some((message["role"].as_str()?.to_owned(), content))
    };
    let turns: Option<Vec<_>> =
        record["messages"].as_array().and_then(|all| all.iter().map(turn).collect());
    let turns = turns.ok_or_else(|| {
        refuse(path, format!("has neither `text` nor `messages` on line {line}"), RECORDS)
    })?;
    let turns: Vec<_> =
        turns.iter().map(|(role, content)| (role.as_str(), content.as_str())).collect();
    let missing = || {
        refuse(
            path,
            "has `messages`, and the model has no chat template".into(),
            "give each record as `text`",
        )
    };
    encode_long(&tokenizer.render_turns(&turns)?.ok_or_else(missing)?, tokenizer)
}

fn encode_long(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let ids = pieces(text).into_par_iter().map(|piece| tokenizer.encode_bare(piece));
    Ok(ids.collect::<checkpoint::Result<Vec<_>>>()?.concat())
}

fn pieces(mut text: &str) -> Vec<&str> {
    let mut all = Vec::new();
    while !text.is_empty() {
        let cut = text
            .char_indices()
            .find(|&(at, c)| at >= PIECE && (c.is_whitespace() || at >= 2 * PIECE));
        let (piece, rest) = text.split_at(cut.map_or(text.len(), |(at, _)| at));
        all.push(piece);
        text = rest;
    }
    all
}
