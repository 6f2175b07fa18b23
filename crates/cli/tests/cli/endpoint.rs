//! `diff`, `eval`, `check` and `bisect` on a server, and on rollouts. The numbers are transformers',
//! from the fixtures' traces. `tools/endpoints` runs real servers.

mod cases;
mod eval;
mod replies;
mod rollouts;
mod server;
mod trouble;

use serde_json::Value;

use crate::support::{read_tensors, trace_of};

/// A fixture's tokens, and transformers' logits after each.
struct Recorded {
    ids: Vec<u32>,
    logits: Vec<Vec<f64>>,
}

impl Recorded {
    fn of(name: &str) -> Self {
        let tensors = read_tensors(&trace_of(name));
        let ids: Vec<_> = tensors["input_ids"].ids().into_iter().map(|id| id as u32).collect();
        let all: Vec<_> = tensors["lm_head"].floats().into_iter().map(f64::from).collect();
        Self { logits: all.chunks(all.len() / ids.len()).map(Vec::from).collect(), ids }
    }

    /// The log-probabilities of the token at `position`.
    fn logprobs(&self, position: usize, temperature: f64) -> Vec<f64> {
        let logits = self.logits[position - 1].iter().map(|logit| logit / temperature);
        let total = logits.clone().map(f64::exp).sum::<f64>().ln();
        logits.map(|logit| logit - total).collect()
    }

    /// The five likeliest ids at `position`, with their log-probabilities.
    fn top(&self, position: usize) -> Vec<(usize, f64)> {
        let mut all: Vec<_> = self.logprobs(position, 1.0).into_iter().enumerate().collect();
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        all[..5].into()
    }
}

/// The id and the detail of the cause of a report's only finding.
#[track_caller]
fn only_cause(report: &Value) -> (&str, &str) {
    assert_eq!(report["findings"].as_array().unwrap().len(), 1, "{report}");
    let cause = &report["findings"][0]["cause"];
    (cause["id"].as_str().unwrap_or_default(), cause["detail"].as_str().unwrap_or_default())
}
