//! Sends the probes to a server, and keeps its replies.

use std::time::Instant;

use bloomery_checkpoint::internal::Tokenizer;
use bloomery_checkpoint::{Progress, Unit};
use serde_json::Value;

use super::about::{About, Software};
use super::client::{Client, Endpoint, Trouble};
use super::dialect::Dialect;
use super::probes::{Offer, Plan, Probe, Prompt, Purpose};
use super::reply::Reply;
use super::transcript::{Exchange, FORMAT, Transcript};
use crate::{Error, Result};

/// A server that is busy may get each request this often, on average.
const SENDINGS: usize = 3;
const TIMED_TOKENS: usize = 32;

/// The routes that the server has, each with its dialect.
struct Routes {
    text: Option<Dialect>,
    chat: Option<Dialect>,
}

impl Routes {
    fn find(
        client: &Client,
        about: &About,
        has_template: bool,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let find = |is_chat| Dialect::find(client, &about.served_model, is_chat);
        // Ollama puts a completion's prompt into the chat template too.
        let is_raw = about.software != Software::Ollama || !has_template;
        let text = is_raw.then(|| find(false)).transpose()?;
        let chat = has_template.then(|| find(true)).transpose()?;
        let outcomes = [("completions", &text), ("chat/completions", &chat)];
        let refusals = outcomes.into_iter().filter_map(|(route, found)| {
            Some(format!("on /{route} it {}", found.as_ref()?.as_ref().err()?))
        });
        let refusals = refusals.collect::<Vec<_>>().join(", and ");
        let (text, chat) = (text.and_then(Result::ok), chat.and_then(Result::ok));
        if text.is_none() && chat.is_none() {
            let hint = "check the URL, which usually ends in /v1, and `--served-model`";
            return Err(client.error(format!("completes no prompt: {refusals}"), hint));
        }
        notes.extend((!refusals.is_empty()).then(|| format!("one route was not used: {refusals}")));
        let is_chat_better = |text: &Dialect| {
            !text.offer.has_logprobs && chat.as_ref().is_some_and(|chat| chat.offer.has_logprobs)
        };
        Ok(Self { text: text.filter(|text| !is_chat_better(text)), chat })
    }

    /// `probe` as it can be sent.
    fn fit(&self, probe: Probe) -> Option<(Probe, &Dialect)> {
        let prompt = if self.text.is_some() { probe.prompt } else { probe.prompt.as_chat() };
        let dialect = if prompt.is_chat() { &self.chat } else { &self.text };
        Some((Probe { prompt, ..probe }, dialect.as_ref()?))
    }
}

/// `reference` is the model's name, `context` the length that it was made for, and `positions` the
/// most tokens that it can run at all.
pub fn survey(
    endpoint: &Endpoint,
    plan: &Plan,
    (reference, tokenizer, [context, positions]): (&str, &Tokenizer, [usize; 2]),
    progress: &dyn Progress,
) -> Result<Transcript> {
    let client = Client::new(endpoint, progress)?;
    let mut about = About::ask(&client, endpoint.served_model.as_deref(), reference)?;
    let probes = |offer| -> Result<Vec<_>> {
        let context = about.context.unwrap_or(usize::MAX).min(context);
        let mut counted = Vec::new();
        for probe in plan.probes(tokenizer, context, offer)? {
            let tokens = probe.prompt.ids(tokenizer)?.len();
            let room = positions.min(Plan::MAX_PROMPT_TOKENS).saturating_sub(probe.max_tokens);
            if (1..=room).contains(&tokens) {
                counted.push((probe, tokens));
            } else if probe.purpose == Purpose::Own {
                let problem = format!("the prompt has {tokens} tokens, and 1 to {room} can be run");
                return Err(Error::Incomparable { problem, hint: "give another prompt" });
            }
        }
        Ok(counted)
    };
    announce(&client, &probes(Offer { has_logprobs: true, scores_prompts: false })?, progress);

    let mut notes = Vec::new();
    let routes = Routes::find(&client, &about, tokenizer.chat_template().is_some(), &mut notes)?;
    let offer = routes.text.as_ref().or(routes.chat.as_ref()).expect("there is a route").offer;
    let (probes, mut fitted) = (probes(offer)?, Vec::new());
    if !offer.has_logprobs {
        progress.announce(
            "the server gives no log-probabilities, so its text is judged, which shows far less",
        );
        announce(&client, &probes, progress);
    }
    for (probe, tokens) in probes {
        let is_own = probe.purpose == Purpose::Own;
        match routes.fit(probe) {
            Some((probe, dialect)) => fitted.push((probe, dialect, tokens)),
            None if is_own => {
                let hint = "give a text with `--prompt`, and no `--chat`";
                return Err(client.error("has no route for a prompt of this kind", hint));
            }
            None => {}
        }
    }

    progress.start("asking the server", fitted.len() as u64, Unit::Steps);
    let mut exchanges = Vec::new();
    for batch in fitted.chunk_by(|a, b| [a, b].iter().all(|x| x.0.purpose == Purpose::Concurrent)) {
        for ((probe, dialect, tokens), reply) in batch.iter().zip(at_once(&client, &about, batch)) {
            let (sent, reply) = match reply {
                Ok(reply) => reply,
                Err(Trouble::Fatal(error)) => return Err(error),
                // To refuse a prompt that does not fit is right.
                Err(Trouble::Refused { status: Some(400 | 413 | 422), said })
                    if matches!(probe.purpose, Purpose::Long | Purpose::Cached) =>
                {
                    notes.push(format!("to a prompt of {tokens} tokens the server {said}"));
                    continue;
                }
                Err(Trouble::Refused { said, .. }) => {
                    return Err(client.error(said, "its own log should say why"));
                }
            };
            let is_counted_alike = reply.prompt_tokens == Some(probe.prompt.ids(tokenizer)?.len());
            let is_known = reply.prompt_ids.is_some() || reply.echoed > 0;
            let is_in_doubt = probe.prompt.is_chat() || probe.purpose == Purpose::Own;
            let asks = !is_known && (is_in_doubt || !is_counted_alike);
            let stated = asks.then(|| about.stated(&client, &probe.prompt)).transpose()?.flatten();
            let (probe, is_greedy) = (probe.clone(), dialect.is_greedy);
            exchanges.push(Exchange { probe, is_greedy, stated, reply: sent });
        }
        progress.advance(batch.len() as u64);
    }
    about.complete(&client)?;
    Ok(Transcript { bloomery_replies: FORMAT, url: client.base, server: about, notes, exchanges })
}

/// Says what will be sent, and holds the client to it.
fn announce(client: &Client, probes: &[(Probe, usize)], progress: &dyn Progress) {
    let prompts: usize = probes.iter().map(|(_, tokens)| tokens).sum();
    let generated: usize = probes.iter().map(|(probe, _)| probe.max_tokens).sum();
    let (count, trials) = (probes.len(), Dialect::most_trials());
    let most = SENDINGS * count + trials;
    client.cap(most);
    progress.announce(&format!(
        "sending {} {count} requests, with about {prompts} prompt tokens and at most {generated} to generate; with short trials and retries, at most {most} requests",
        client.base
    ));
}

fn at_once(
    client: &Client,
    about: &About,
    batch: &[(Probe, &Dialect, usize)],
) -> Vec<Result<(Value, Reply), Trouble>> {
    std::thread::scope(|scope| {
        let model = &about.served_model;
        let send = |index: usize| {
            let (probe, dialect, tokens) = &batch[index];
            scope.spawn(move || dialect.ask(client, model, probe, *tokens))
        };
        let threads: Vec<_> = (0..batch.len()).map(send).collect();
        threads.into_iter().map(|thread| thread.join().expect("a request does not panic")).collect()
    })
}

/// The seconds that the server takes for each token of one reply. The trials before it warm it up.
pub fn time_one(
    endpoint: &Endpoint,
    reference: &str,
    has_template: bool,
    progress: &dyn Progress,
) -> Result<f64> {
    let client = Client::new(endpoint, progress)?;
    let about = About::ask(&client, endpoint.served_model.as_deref(), reference)?;
    let routes = Routes::find(&client, &about, has_template, &mut Vec::new())?;
    let prompt = Prompt::Text("Count on from here: 1, 2, 3, 4,".into());
    let probe = Probe { purpose: Purpose::Short, prompt, max_tokens: TIMED_TOKENS };
    let (probe, dialect) = routes.fit(probe).expect("one of the routes takes a text");
    let started = Instant::now();
    match dialect.ask(&client, &about.served_model, &probe, TIMED_TOKENS) {
        Ok((_, reply)) => {
            Ok(started.elapsed().as_secs_f64() / reply.output_tokens.unwrap_or(TIMED_TOKENS) as f64)
        }
        Err(Trouble::Fatal(error)) => Err(error),
        Err(Trouble::Refused { said, .. }) => Err(client.error(said, "its own log should say why")),
    }
}
