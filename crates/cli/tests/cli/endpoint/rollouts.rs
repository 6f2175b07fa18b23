//! Sampled tokens with their log-probabilities, in each trainer's spelling.

use serde_json::{Value, json};

use super::{Recorded, only_cause};
use crate::support::{Run, Scratch, bloomery, fixture};

const PROMPT: usize = 2;

/// The prompt, the output and its log-probabilities.
fn rollout(temperature: f64) -> (Vec<u32>, Vec<u32>, Vec<f64>) {
    let recorded = Recorded::of("llama");
    let own = |at: usize| recorded.logprobs(at, temperature)[recorded.ids[at] as usize];
    let (prompt, output) = recorded.ids.split_at(PROMPT);
    (prompt.into(), output.into(), (PROMPT..recorded.ids.len()).map(own).collect())
}

fn diff(text: impl ToString) -> Run {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("rollouts.jsonl"), text.to_string()).unwrap();
    bloomery!("diff", fixture("llama"), scratch.path("rollouts.jsonl"), "--json")
}

fn plain(prompt: &[u32], output: &[u32], logprobs: &[f64]) -> Value {
    json!({"prompt_ids": prompt, "output_ids": output, "logprobs": logprobs})
}

#[test]
fn every_spelling_gives_the_same_tokens() {
    let (prompt, output, logprobs) = rollout(1.0);
    let (count, all) = (output.len(), [&prompt[..], &output].concat());
    let nested: Vec<_> = logprobs.iter().map(|own| [own]).collect();
    let padded = |before: usize, ids: &[u32], after: usize| {
        [&vec![0; before], ids, &vec![0; after]].concat()
    };
    let (attended, sampled) = (padded(3, &vec![1; all.len()], 2), padded(0, &vec![1; count], 2));
    let zeros = [&logprobs[..], &[0.0; 2]].concat();
    for record in [
        plain(&prompt, &output, &logprobs),
        json!({"prompt_ids": [prompt], "completion_ids": [output], "logprobs": [nested]}),
        json!({"prompt_ids": prompt, "response_ids": output, "response_logprobs": logprobs}),
        json!({"prompts": [padded(3, &prompt, 0)], "responses": [padded(0, &output, 2)], "rollout_log_probs": [zeros], "attention_mask": [attended], "response_mask": [sampled]}),
        json!({"samples": [{"tokens": all, "response_length": count, "rollout_log_probs": logprobs, "loss_mask": null}]}),
    ] {
        let report = diff(format!("\u{feff}{record}\r\n\r\n")).exits(0).json();
        assert_eq!(report["tokens"], count, "{record}");
    }
}

#[test]
fn a_tools_tokens_are_context_and_are_not_judged() {
    let (prompt, output, mut logprobs) = rollout(1.0);
    logprobs[4..7].fill(0.0);
    let mut record = plain(&prompt, &output, &logprobs);
    diff(&record).exits(1);
    record["loss_mask"] = (0..output.len()).map(|at| u8::from(!(4..7).contains(&at))).collect();
    assert_eq!(diff(&record).exits(0).json()["tokens"], output.len() - 3);
}

#[test]
fn a_temperature_and_a_shift_are_named() {
    let (prompt, output, logprobs) = rollout(0.7);
    let report = diff(plain(&prompt, &output, &logprobs)).exits(1).json();
    let (id, detail) = only_cause(&report);
    assert!(id == "sampler" && detail.contains("a temperature of 0.7,"), "{detail}");

    let late = [&[0.0], &rollout(1.0).2[..output.len() - 1]].concat();
    let report = diff(plain(&prompt, &output, &late)).exits(1).json();
    assert_eq!(
        only_cause(&report),
        ("logprob-shift", "each token's log-probability is that of the token before it")
    );
}

#[test]
fn a_nan_diverges_and_bad_records_are_refused_by_line() {
    let (prompt, output, mut logprobs) = rollout(1.0);
    let good = plain(&prompt, &output, &logprobs);
    logprobs[3] = 12345.0;
    diff(plain(&prompt, &output, &logprobs).to_string().replace("12345.0", "NaN")).exits(1);
    diff(format!("{good}\n{}", json!({"prompt_ids": [1], "logprobs": [0]})))
        .refuses(&["`output_ids` on line 2"]);
    diff(format!("{good}\n{{\"prompt_ids\": [1")).refuses(&["not JSON lines"]);
    diff(plain(&[], &[1], &[0.0])).refuses(&["empty prompt"]);
    diff(plain(&[1], &[283], &[0.0])).refuses(&["283"]);
    diff("").refuses(&["no sampled token"]);
}
