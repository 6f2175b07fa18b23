//! Reads a completion, in the layouts of OpenAI's two routes and their dialects.

use bloomery_checkpoint::internal::json;
use serde_json::Value;

/// vLLM and OpenAI write −9999 for −∞, and llama.cpp the least float.
const LEAST_LOGPROB: f32 = -9000.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Id(u32),
    Text(String),
}

/// One token of a reply, or of its echoed prompt.
#[derive(Clone, Debug)]
pub struct Entry {
    pub token: Token,
    /// What the reply shows for it.
    pub text: String,
    /// Those of this token and of the likeliest ones. NaN stands for a null.
    pub logprobs: Vec<(Token, f32)>,
}

#[derive(Debug)]
pub struct Reply {
    pub text: String,
    /// Whether the server has taken a part of the text out, such as its reasoning.
    pub is_text_parsed: bool,
    pub entries: Vec<Entry>,
    /// Whether they came as columns, where SGLang writes the bytes of a part of a character as Latin-1.
    pub is_in_columns: bool,
    /// How many of them are the prompt's.
    pub echoed: usize,
    pub prompt_ids: Option<Vec<u32>>,
    pub output_ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<usize>,
    pub output_tokens: Option<usize>,
    /// Whether it ended before `max_tokens`.
    pub has_stopped: bool,
}

pub fn ids_in(list: &Value) -> Option<Vec<u32>> {
    let ids = list.as_array().filter(|ids| !ids.is_empty())?;
    // A table with gaps saves its whole numbers as floats.
    let id = |id: &Value| id.as_f64().filter(|&id| f64::from(id as u32) == id).map(|id| id as u32);
    ids.iter().map(id).collect()
}

fn token(text: &str) -> Token {
    let id = text.strip_prefix("token_id:").and_then(|id| id.parse().ok());
    id.map_or_else(|| Token::Text(text.into()), Token::Id)
}

fn logprob(value: &Value) -> Result<f32, String> {
    match json::number(value) {
        _ if value.is_null() => Ok(f32::NAN),
        Some(number) => Ok(number as f32),
        None => Err("a log-probability is not a number".into()),
    }
}

impl Entry {
    fn new(token: Token, text: &str, own: f32, mut logprobs: Vec<(Token, f32)>) -> Self {
        // A null beside candidates that have numbers is one that the server left out.
        if logprobs.iter().all(|(other, _)| *other != token)
            && (!own.is_nan() || logprobs.is_empty())
        {
            logprobs.push((token.clone(), own));
        }
        logprobs.retain(|(_, logprob)| logprob.is_nan() || *logprob > LEAST_LOGPROB);
        Self { token, text: text.into(), logprobs }
    }

    /// `{"token", "logprob", "top_logprobs": [...]}`, to which llama.cpp and mlx-lm add an `id`.
    fn of_object(object: &Value) -> Result<Self, String> {
        let scored = |object: &Value| -> Result<_, String> {
            let id = object["id"].as_u64().and_then(|id| id.try_into().ok()).map(Token::Id);
            let token =
                id.or(object["token"].as_str().map(token)).ok_or("an entry has no token")?;
            Ok((token, logprob(object.get("logprob").ok_or("an entry has no `logprob`")?)?))
        };
        let top = object["top_logprobs"].as_array().into_iter().flatten().map(scored);
        let ((token, own), text) = (scored(object)?, object["token"].as_str());
        Ok(Self::new(token, text.unwrap_or_default(), own, top.collect::<Result<_, _>>()?))
    }

    /// `{"tokens": [...], "token_logprobs": [...], "top_logprobs": [{token: logprob}]}`.
    fn of_columns(columns: &Value, tokens: &[Value]) -> Result<Vec<Self>, String> {
        let own = columns["token_logprobs"].as_array().filter(|own| own.len() == tokens.len());
        let own = own.ok_or("`tokens` and `token_logprobs` differ in length")?;
        let entry = |at: usize| {
            let text = tokens[at].as_str().ok_or("a token is not a string")?;
            let top = columns["top_logprobs"][at].as_object().into_iter().flatten();
            let top = top.map(|(text, value)| Ok((token(text), logprob(value)?)));
            let (mut top, chosen) = (top.collect::<Result<Vec<_>, String>>()?, token(text));
            let own = logprob(&own[at])?;
            // Two tokens with one text share a key, so its value may be the other's.
            top.retain(|(other, _)| {
                *other != chosen || matches!(chosen, Token::Id(_)) || own.is_nan()
            });
            Ok(Self::new(chosen, text, own, top))
        };
        (0..tokens.len()).map(entry).collect()
    }
}

impl Reply {
    pub fn read(reply: &Value) -> Result<Self, String> {
        let (choice, usage) = (&reply["choices"][0], &reply["usage"]);
        let (message, logprobs) = (&choice["message"], &choice["logprobs"]);
        if !choice["text"].is_string() && !message.is_object() {
            return Err("it has no choice with a `text` or a `message`".into());
        }
        let count = |key: &str| usage[key].as_u64().filter(|&n| n > 0).map(|n| n as usize);
        let (prompt_tokens, output_tokens) = (count("prompt_tokens"), count("completion_tokens"));
        let (entries, is_in_columns) = match (logprobs["content"].as_array(), &logprobs["tokens"]) {
            (Some(objects), _) => {
                (objects.iter().map(Entry::of_object).collect::<Result<_, _>>()?, false)
            }
            (None, Value::Array(tokens)) => (Entry::of_columns(logprobs, tokens)?, true),
            _ => (Vec::new(), false),
        };
        // Nothing predicts the first token of a prompt.
        let echoed = match (output_tokens, prompt_tokens) {
            _ if !is_in_columns || !logprobs["token_logprobs"][0].is_null() => 0,
            (Some(output), _) => entries.len().saturating_sub(output),
            (None, prompt) => prompt.unwrap_or(0).min(entries.len()),
        };
        let is_given = |key: &&str| match &message[*key] {
            Value::String(text) => !text.is_empty(),
            Value::Array(calls) => !calls.is_empty(),
            _ => false,
        };
        Ok(Self {
            text: choice["text"].as_str().or(message["content"].as_str()).unwrap_or("").into(),
            is_text_parsed: ["reasoning", "reasoning_content", "tool_calls"].iter().any(is_given),
            entries,
            is_in_columns,
            echoed,
            prompt_ids: ids_in(&reply["prompt_token_ids"]).or(ids_in(&choice["prompt_token_ids"])),
            output_ids: ids_in(&choice["token_ids"]).or(ids_in(&choice["response_token_ids"])),
            prompt_tokens,
            output_tokens,
            has_stopped: choice["finish_reason"] == "stop",
        })
    }

    /// Whether it gives each token that it generated a probability of exactly 1.
    pub fn is_certain_of_all(&self) -> bool {
        let is_certain = |entry: &Entry| entry.logprobs.iter().any(|(_, logprob)| *logprob == 0.0);
        self.entries.len() > self.echoed && self.entries[self.echoed..].iter().all(is_certain)
    }
}
