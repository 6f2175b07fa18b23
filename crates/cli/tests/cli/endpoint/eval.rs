//! `eval` on a server.

use std::fs;

use approx::assert_relative_eq;
use serde_json::{Value, json};

use super::Recorded;
use super::server::{PROMPT, Server, continuation, echo, send};
use crate::support::{Run, Scratch, bloomery, fixture};

/// The text of the fixture's trace, and of its prompt.
const WHOLE: &str = "The café in 東京 serves tea, 5€";
const START: &str = "The café in";
/// Logits agree with transformers' within 1e-4, and the figures are sums of twenty of them.
const SAME_FIGURE: f64 = 1e-3;

/// Evaluates `text` on a server that gives `reply` to everything.
fn eval(text: &str, reply: Value, option: &str) -> Run {
    let server = Server::start(move |_, _, stream| send(stream, "200 OK", &reply));
    let scratch = Scratch::new();
    let file = scratch.path("text.txt");
    fs::write(&file, text).unwrap();
    bloomery!("eval", fixture("llama"), server.url, "--text", file, "--window=128", option)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_server_that_scores_the_prompt_has_transformers_perplexity() {
    let recorded = Recorded::of("llama");
    let loss = |at: usize| -recorded.logprobs(at, 1.0)[recorded.ids[at] as usize];
    let tokens = recorded.ids.len() - 1;
    let expected = ((1..=tokens).map(loss).sum::<f64>() / tokens as f64).exp();

    let found = eval(WHOLE, echo(recorded.ids.len()), "--json").exits(0).json();
    assert_eq!((&found["tokens"], number(&found["top1"])), (&json!(tokens), 1.0));
    for key in ["perplexity", "reference_perplexity"] {
        assert_relative_eq!(number(&found[key]), expected, max_relative = SAME_FIGURE);
    }
}

#[test]
fn any_other_server_is_gated_on_the_kl_of_its_continuations() {
    let (recorded, error) = (Recorded::of("llama"), 0.5);
    let positions = PROMPT..recorded.ids.len();
    // Only the likeliest token differs, and the unlisted ones get what it has lost.
    let kl = |at: usize| {
        let (top, chosen) = (recorded.top(at), recorded.ids[at] as usize);
        let mut listed: f64 = top.iter().map(|(_, logprob)| logprob.exp()).sum();
        if top.iter().all(|(id, _)| *id != chosen) {
            listed += recorded.logprobs(at, 1.0)[chosen].exp();
        }
        let (likeliest, rest) = (top[0].1.exp(), 1.0 - listed);
        likeliest * error + rest * (rest / (rest - likeliest * (-error).exp_m1())).ln()
    };
    let expected = positions.clone().map(kl).sum::<f64>() / positions.len() as f64;
    let run = |option: &str| eval(START, continuation(positions.clone(), error), option);

    let found = run("--json").exits(0).json();
    assert_relative_eq!(number(&found["kl"]), expected, max_relative = SAME_FIGURE);
    assert!(found["perplexity"].is_null(), "{found}");
    for (factor, status, word) in [(1.01, 0, "PASS"), (0.99, 1, "FAIL")] {
        let said = run(&format!("--max-kl={}", factor * expected)).exits(status).stdout;
        assert!(said.contains(word) && !said.contains("NaN"), "{said}");
    }
}

#[test]
fn text_alone_or_a_ranking_of_modules_is_refused() {
    let reply = json!({"choices": [{"text": " tea"}]});
    eval(START, reply.clone(), "--samples=1").refuses(&["gives no log-probabilities"]);
    eval(START, reply, "--sensitivity").refuses(&["needs the engine's weights"]);
}
