//! A model's prediction of one token, kept small, and what a sampler makes of it.

use super::edit::{Edit, Kind};

/// More than any top-k in use, so that the rest only add to the normalizer.
const KEPT: usize = 128;
const BIN_WIDTH: f32 = 0.25;
/// With these, the last bin starts where a token has under 10⁻⁸ of the likeliest's probability.
const BINS: usize = 80;
/// llama.cpp's and Ollama's `repeat_last_n`.
pub const RECENT_TOKENS: usize = 64;

#[derive(Clone, Default)]
pub struct Distribution {
    /// The likeliest ids and those that were asked for, with their logits.
    kept: Vec<(u32, f32)>,
    /// The others, as a logit and how many have about that one, the highest first.
    tail: Vec<(f32, f32)>,
}

/// Log-probabilities of the kept ids, the likeliest first.
pub struct Logprobs(pub Vec<(u32, f64)>);

impl Logprobs {
    pub fn of(&self, id: u32) -> f64 {
        self.0.iter().find(|(own, _)| *own == id).map_or(f64::NAN, |(_, logprob)| *logprob)
    }
}

impl Distribution {
    pub fn new(logits: &[f32], wanted: impl IntoIterator<Item = u32>) -> Self {
        let mut sorted = logits.to_vec();
        let rank = KEPT.min(logits.len()) - 1;
        let least = *sorted.select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1;
        let (mut kept, mut bins) = (Vec::new(), [(0f32, 0f32); BINS]);
        let bin = |logit: f32| (((least - logit) / BIN_WIDTH) as usize).min(BINS - 1);
        let mut wanted: Vec<_> = wanted.into_iter().collect();
        wanted.sort_unstable();
        let mut wanted = wanted.into_iter().peekable();
        for (id, &logit) in (0..).zip(logits) {
            let mut is_wanted = false;
            while wanted.next_if_eq(&id).is_some() {
                is_wanted = true;
            }
            // Many may tie, and NaN sorts above all numbers.
            let order = logit.total_cmp(&least);
            if is_wanted || order.is_gt() || order.is_eq() && kept.len() < 2 * KEPT {
                kept.push((id, logit));
            } else {
                let (mass, count) = &mut bins[bin(logit)];
                (*mass, *count) = (*mass + (logit - least).exp(), *count + 1.0);
            }
        }
        let filled = bins.into_iter().filter(|(mass, _)| *mass != 0.0);
        Self {
            kept,
            tail: filled.map(|(mass, count)| (least + (mass / count).ln(), count)).collect(),
        }
    }

    /// Under the sampler's `edits`, in vLLM's order. `generated` of the tokens of `context` were.
    ///
    /// A token that the sampler cuts off keeps its odds against the others, as noise may have moved
    /// it inside.
    pub fn logprobs(&self, edits: &[Edit], context: &[u32], generated: usize) -> Logprobs {
        let value = |kind| edits.iter().find(|edit| edit.kind == kind).map(|edit| edit.value);
        let temperature = value(Kind::Temperature).unwrap_or(1.0);
        let last = |count: usize| &context[context.len().saturating_sub(count)..];
        let penalized = |&(id, logit): &(u32, f32)| {
            let mut logit = f64::from(logit);
            let times = |count| last(count).iter().filter(|&&own| own == id).count() as f64;
            for edit in edits {
                let repeated = |count| times(count).min(1.0);
                logit = match edit.kind {
                    Kind::Repetition => {
                        logit / edit.value.powf(logit.signum() * repeated(usize::MAX))
                    }
                    Kind::RecentRepetition => {
                        logit / edit.value.powf(logit.signum() * repeated(RECENT_TOKENS))
                    }
                    Kind::Frequency => logit - edit.value * times(generated),
                    Kind::Presence => logit - edit.value * repeated(generated),
                    _ => logit,
                };
            }
            (id, logit / temperature)
        };
        let mut kept: Vec<_> = self.kept.iter().map(penalized).collect();
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));

        let top = kept[0].1;
        let tail = self.tail.iter().map(|&(logit, count)| (f64::from(logit) / temperature, count));
        let mut runs: Vec<_> = kept.iter().map(|&(_, logit)| (logit, 1.0)).chain(tail).collect();
        runs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut runs: Vec<_> = runs
            .into_iter()
            .map(|(logit, count)| ((logit - top).exp(), f64::from(count)))
            .collect();
        let total =
            |runs: &[(f64, f64)]| runs.iter().map(|(mass, count)| mass * count).sum::<f64>();
        if let Some(count) = value(Kind::TopK) {
            runs.truncate(count as usize);
        }
        if let Some(share) = value(Kind::TopP) {
            let mut left = share * total(&runs);
            for (mass, count) in &mut runs {
                *count = count.min((left / *mass).ceil().max(0.0));
                left -= *mass * *count;
            }
        }
        if let Some(share) = value(Kind::MinP) {
            runs.retain(|(mass, _)| *mass >= share);
        }
        let normalizer = top + total(&runs).ln();
        Logprobs(kept.into_iter().map(|(id, logit)| (id, logit - normalizer)).collect())
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    #[test]
    fn a_long_tail_keeps_its_mass_at_any_temperature() {
        let mut rng = fastrand::Rng::with_seed(1);
        let logits: Vec<_> = (0..20_000).map(|_| 12.0 * rng.f32()).collect();
        let distribution = Distribution::new(&logits, [7, 7, 19_999]);
        for (value, tolerance) in [(1.0, 1e-5), (0.6, 5e-3), (1.5, 5e-3)] {
            let total: f64 = logits.iter().map(|&logit| (f64::from(logit) / value).exp()).sum();
            let found = distribution.logprobs(&[Edit { kind: Kind::Temperature, value }], &[], 0);
            let expected = f64::from(logits[7]) / value - total.ln();
            assert_abs_diff_eq!(found.of(7), expected, epsilon = tolerance);
        }
    }

    #[test]
    fn top_p_keeps_the_token_that_crosses_it() {
        let logits = [0.5f32, 0.3, 0.15, 0.05].map(f32::ln);
        let edit = Edit { kind: Kind::TopP, value: 0.6 };
        let found = Distribution::new(&logits, []).logprobs(&[edit], &[], 0);
        assert_abs_diff_eq!(found.of(0).exp(), 0.5 / 0.8, epsilon = 1e-6);
    }
}
