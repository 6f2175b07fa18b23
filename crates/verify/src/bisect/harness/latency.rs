//! Compares the latency of two commands. They run alternately, so that a machine that warms up or
//! gets busy affects both alike.

use serde::Serialize;

use super::{Failure, Proof, ProofStatus, Result};

/// While the ratios fall on both sides of the limit, up to this many times the usual number of
/// pairs are run.
const MAX_REPEATS_FACTOR: usize = 3;

#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The median, over the pairs of runs, of the candidate's time over the baseline's.
    pub ratio: f64,
    /// The lowest and the highest ratio of a pair.
    pub spread: [f64; 2],
    pub pairs: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timed {
    Baseline,
    Candidate,
}

/// Times both sides, or says which could not be timed.
pub(crate) fn compare(
    repeats: usize,
    max_ratio: Option<f64>,
    mut time: impl FnMut(Timed) -> Result<Result<f64, Failure>>,
) -> Result<Result<Latency, (Timed, Failure)>> {
    let mut ratios = Vec::new();
    for pair in 0.. {
        let mut order = [Timed::Baseline, Timed::Candidate];
        order.rotate_left(pair % 2);
        let mut times = [0.0; 2];
        for side in order {
            match time(side)? {
                Ok(taken) => times[side as usize] = taken,
                Err(failure) => return Ok(Err((side, failure))),
            }
        }
        // The first pair warms the caches.
        if pair > 0 {
            ratios.push(times[Timed::Candidate as usize] / times[Timed::Baseline as usize]);
            ratios.sort_by(f64::total_cmp);
        }
        let in_doubt = |limit| (ratios[0]..ratios[pair - 1]).contains(&limit);
        if pair == MAX_REPEATS_FACTOR * repeats
            || (pair >= repeats && !max_ratio.is_some_and(in_doubt))
        {
            break;
        }
    }
    let pairs = ratios.len();
    let ratio = (ratios[(pairs - 1) / 2] * ratios[pairs / 2]).sqrt();
    Ok(Ok(Latency { ratio, spread: [ratios[0], ratios[pairs - 1]], pairs }))
}

impl Latency {
    /// `baseline` names the other side in the possessive ("the baseline's"), and `method` says what
    /// was timed.
    pub(crate) fn proof(self, max_ratio: Option<f64>, baseline: &str, method: &str) -> Proof {
        let Self { ratio, spread: [low, high], pairs } = self;
        let status = match max_ratio {
            Some(limit) if ratio <= limit => ProofStatus::Passed,
            Some(_) => ProofStatus::Failed,
            None => ProofStatus::Measured,
        };
        let limit = max_ratio.map(|limit| format!(", limit {limit}")).unwrap_or_default();
        let detail = format!(
            "{ratio:.2} of {baseline} time{limit}; {low:.2} to {high:.2} in {pairs} interleaved pairs, by {method}"
        );
        Proof { latency: Some(self), ..status.with(detail) }
    }
}
