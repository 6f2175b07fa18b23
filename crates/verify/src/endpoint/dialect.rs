//! The ways to ask for log-probabilities. Servers refuse or ignore each other's fields, so those are
//! tried in turn, the most telling first.

use serde_json::{Value, json};

use super::client::{Client, Trouble};
use super::probes::{Offer, Probe, Prompt, Purpose};
use super::reply::Reply;
use crate::Result;

const TRIAL_PROMPT: &str = "One cold morning";
const TRIAL_TOKENS: usize = 3;

fn fields_to_try(is_chat: bool) -> Vec<Value> {
    // mlx-lm takes only this spelling, on either route, and at most 11.
    let plain = json!({"logprobs": true, "top_logprobs": 5});
    if is_chat {
        let ids = json!({"logprobs": true, "top_logprobs": 20, "return_tokens_as_token_ids": true, "return_token_ids": true});
        return vec![ids, json!({"logprobs": true, "top_logprobs": 20}), plain, json!({})];
    }
    vec![
        json!({"logprobs": 20, "echo": true, "return_tokens_as_token_ids": true}),
        json!({"logprobs": 5, "echo": true}),
        json!({"logprobs": 5}),
        plain,
        json!({}),
    ]
}

/// How one route is asked.
#[derive(Clone)]
pub struct Dialect {
    fields: Value,
    pub is_greedy: bool,
    pub offer: Offer,
}

impl Dialect {
    /// The most requests that finding those of both routes takes.
    pub fn most_trials() -> usize {
        [false, true].into_iter().map(|is_chat| fields_to_try(is_chat).len() + 1).sum()
    }

    /// The best that the route takes, or else its last refusal.
    pub fn find(client: &Client, model: &str, is_chat: bool) -> Result<Result<Self, String>> {
        let text = Prompt::Text(TRIAL_PROMPT.into());
        let prompt = if is_chat { text.as_chat() } else { text };
        let probe = Probe { purpose: Purpose::Short, prompt, max_tokens: TRIAL_TOKENS };
        let mut found = Err(String::new());
        for fields in fields_to_try(is_chat) {
            let mut dialect = Self {
                fields,
                is_greedy: true,
                offer: Offer { has_logprobs: false, scores_prompts: false },
            };
            let mut reply = dialect.ask(client, model, &probe, TRIAL_TOKENS);
            // Log-probabilities that follow the sampler say nothing at a temperature of 0.
            if reply.as_ref().is_ok_and(|(_, reply)| reply.is_certain_of_all()) {
                dialect.is_greedy = false;
                reply = dialect.ask(client, model, &probe, TRIAL_TOKENS);
            }
            match reply {
                Ok((_, reply)) if !reply.entries.is_empty() && !reply.is_certain_of_all() => {
                    let offer = Offer { has_logprobs: true, scores_prompts: reply.echoed > 0 };
                    return Ok(Ok(Self { offer, ..dialect }));
                }
                Ok(_) => found = Ok(Self { fields: json!({}), is_greedy: true, ..dialect }),
                Err(Trouble::Fatal(error)) => return Err(error),
                Err(Trouble::Refused { status: Some(404 | 405 | 501), said }) => {
                    return Ok(found.or(Err(said)));
                }
                Err(Trouble::Refused { said, .. }) => found = found.or(Err(said)),
            }
        }
        Ok(found)
    }

    /// Sends `probe`, whose prompt has about `tokens`. It gives the reply as it came, and as read.
    pub fn ask(
        &self,
        client: &Client,
        model: &str,
        probe: &Probe,
        tokens: usize,
    ) -> Result<(Value, Reply), Trouble> {
        let mut request = self.fields.clone();
        // vLLM does not use its cache for a prompt that it scores.
        if !self.offer.scores_prompts && self.offer.has_logprobs || probe.purpose == Purpose::Cached
        {
            request.as_object_mut().map(|fields| fields.remove("echo"));
        }
        let (route, key, prompt) = match &probe.prompt {
            Prompt::Text(text) => ("completions", "prompt", json!(text)),
            Prompt::Ids(ids) => ("completions", "prompt", json!(ids)),
            Prompt::Chat(messages) => ("chat/completions", "messages", json!(messages)),
        };
        (request["model"], request[key]) = (model.into(), prompt);
        (request["max_tokens"], request["stream"]) = (probe.max_tokens.into(), false.into());
        request["temperature"] = u8::from(!self.is_greedy).into();
        if !self.is_greedy {
            (request["top_p"], request["seed"]) = (1.into(), 0.into());
        }
        let sent = client.send(&client.api(route), Some(&request), tokens + probe.max_tokens)?;
        let kept = json!({"choices": [sent["choices"][0]], "usage": sent["usage"], "prompt_token_ids": sent["prompt_token_ids"]});
        match Reply::read(&kept) {
            Ok(reply) => Ok((kept, reply)),
            Err(problem) => Err(Trouble::Refused {
                status: None,
                said: format!("answers with a malformed completion: {problem}"),
            }),
        }
    }
}
