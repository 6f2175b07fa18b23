//! Reads sampled tokens with their log-probabilities, as RL trainers save them.

use std::path::Path;

use bloomery_checkpoint as checkpoint;
use bloomery_checkpoint::internal::{ErrorExt, file, json};
use serde_json::Value;

use super::evidence::{Evidence, Observation, Sequence};
use super::probes::{Prompt, Purpose};
use super::reply::ids_in;
use super::transcript::has_key;
use crate::Result;
use crate::phrase::counted;

// In each list, bloomery's spelling is followed by TRL's, verl's and slime's.
const PROMPT: [&str; 3] = ["prompt_ids", "prompt_token_ids", "prompts"];
const OUTPUT: [&str; 5] =
    ["output_ids", "completion_ids", "response_ids", "responses", "token_ids"];
const LOGPROBS: [&str; 4] =
    ["logprobs", "sampling_per_token_logps", "response_logprobs", "rollout_log_probs"];
/// A 0 marks padding, or a token that a tool gave.
const MASKS: [&str; 5] = ["completion_mask", "tool_mask", "env_mask", "response_mask", "loss_mask"];
/// Whole rollouts are taken until they have this many sampled tokens. The mismatch is then known
/// to a few percent.
const ENOUGH_TOKENS: usize = 1024;
const ENOUGH_ROLLOUTS: usize = 4;
const LAYOUT: &str = r#"each line must be {"prompt_ids": [...], "output_ids": [...], "logprobs": [...]}; docs/rollouts.md lists other spellings"#;

pub fn are_rollouts(path: &Path) -> bool {
    let has_ending =
        |ending: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
    path.is_file() && (has_ending("jsonl") || has_ending("ndjson")) || has_key(path, &LOGPROBS)
}

pub fn read_rollouts(path: &Path) -> Result<Evidence> {
    let refuse = |problem: String| checkpoint::Error::file(path, problem, LAYOUT);
    let text = file::read_given_text(path, file::MAX_TEXT_BYTES)?;
    let mut all = Vec::new();
    for (line, record) in json::records(&text, path, LAYOUT)? {
        for row in rows(record) {
            let read =
                sequence(&row).map_err(|problem| refuse(format!("{problem} on line {line}")));
            all.extend(Some(read?).filter(|sequence| !sequence.observations.is_empty()));
        }
    }
    if all.is_empty() {
        return Err(refuse("holds no sampled token".into()).into());
    }
    let (count, name) = (all.len(), path.display().to_string());
    let sampled: usize = all.iter().map(|sequence| sequence.observations.len()).sum();
    let wanted = (count * ENOUGH_TOKENS).div_ceil(sampled).max(ENOUGH_ROLLOUTS).min(count);
    // Lengths that do not match show without a replay, so one such rollout is always taken.
    let odd = all.iter().position(|sequence| sequence.surplus != 0);
    let is_taken = |index: usize| index * wanted % count < wanted || Some(index) == odd;
    let sequences: Vec<_> = all
        .into_iter()
        .enumerate()
        .filter(|(index, _)| is_taken(*index))
        .map(|(_, own)| own)
        .collect();
    let note = format!(
        "{} of the {} were replayed, evenly spread",
        sequences.len(),
        counted(count, "rollout")
    );
    let notes = Vec::from_iter((sequences.len() < count).then_some(note));
    Ok(Evidence { name, server: None, sequences, notes })
}

fn field<'a>(record: &'a Value, keys: &[&str]) -> Option<&'a Vec<Value>> {
    keys.iter().find_map(|key| record[key].as_array())
}

/// The rollouts of a record, which may be a batch with a list for each key.
fn rows(record: Value) -> Vec<Value> {
    if let Some(samples) = record["samples"].as_array() {
        return samples.clone();
    }
    let batch = field(&record, &OUTPUT).filter(|rows| rows.first().is_some_and(Value::is_array));
    let (Some(count), Some(columns)) = (batch.map(Vec::len), record.as_object()) else {
        return vec![record];
    };
    let row = |index: usize| {
        let cell = |(key, column): (&String, &Value)| {
            // TRL gives one prompt for each group of completions.
            let column = column.as_array()?;
            Some((key.clone(), column.get(index * column.len() / count)?.clone()))
        };
        Value::Object(columns.iter().filter_map(cell).collect())
    };
    (0..count).map(row).collect()
}

fn sequence(record: &Value) -> Result<Sequence, String> {
    let ids = |keys: &[&str]| {
        let list = field(record, keys).ok_or_else(|| format!("has no `{}`", keys[0]))?;
        let read = ids_in(&Value::Array(list.clone())).or(list.is_empty().then(Vec::new));
        read.ok_or_else(|| format!("has something other than token ids in `{}`", keys[0]))
    };
    let (mut prompt_ids, mut output) = match record["response_length"].as_u64() {
        Some(length) if field(record, &OUTPUT).is_none() => {
            let mut all = ids(&["tokens"])?;
            let start = all.len().checked_sub(length as usize);
            let output = all.split_off(start.ok_or("has a `response_length` beyond its `tokens`")?);
            (all, output)
        }
        _ => (ids(&PROMPT)?, ids(&OUTPUT)?),
    };
    let values = field(record, &LOGPROBS).ok_or("has no `logprobs`")?;
    let is_set = |mask: &[Value], at: usize| {
        mask.get(at).is_none_or(|flag| flag.as_f64() != Some(0.0) && *flag != false)
    };
    let attended = field(record, &["attention_mask", "prompt_mask"]).map_or(&[][..], Vec::as_slice);
    let (width, surplus) = (prompt_ids.len(), values.len() as isize - output.len() as isize);
    prompt_ids = (0..width).filter(|&at| is_set(attended, at)).map(|at| prompt_ids[at]).collect();
    if prompt_ids.is_empty() {
        return Err("has an empty prompt".into());
    }

    let mut observations = Vec::new();
    for (at, (&id, value)) in output.iter().zip(values).enumerate() {
        let mut masks = MASKS.iter().filter_map(|key| record[key].as_array());
        if value.is_null() || !is_set(attended, width + at) || !masks.all(|mask| is_set(mask, at)) {
            continue;
        }
        let ids = ids_in(&record["logprob_token_ids"][at]).unwrap_or(vec![id]);
        let logprobs =
            scored(value, &ids).ok_or("has something other than numbers in `logprobs`")?;
        observations.push(Observation { at: at as isize, chosen: Some(id), logprobs });
    }
    output.truncate(observations.last().map_or(0, |last| last.at as usize + 1));
    Ok(Sequence {
        purpose: Purpose::Rollout,
        prompt: Prompt::Ids(prompt_ids.clone()),
        prompt_ids,
        stated_ids: None,
        stated_count: None,
        output,
        observations,
        is_greedy: false,
        has_stopped: false,
        surplus,
    })
}

/// One number, or TRL's list of them with one for each of `ids`.
fn scored(value: &Value, ids: &[u32]) -> Option<Vec<(u32, f32)>> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let number = |value: &Value| json::number(value).or(value.is_null().then_some(f64::NAN));
    let pairs = ids.iter().zip(values).map(|(&id, value)| Some((id, number(value)? as f32)));
    pairs.collect::<Option<Vec<_>>>().filter(|_| ids.len() == values.len())
}
