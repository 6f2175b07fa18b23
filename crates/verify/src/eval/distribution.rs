//! Compares two models' distributions over the next token.

use bloomery_runtime::internal::Matrix;
use rayon::prelude::*;

/// One position.
#[derive(Clone, Copy)]
pub struct Token {
    pub kl: f64,
    pub same_top: bool,
    /// The negative log-probability of the real next token, in the reference and in the engine.
    pub losses: [f64; 2],
}

/// The reference's distributions for some tokens.
pub struct Distributions {
    logits: Matrix,
    /// By token: its likeliest id, the log of its partition sum, and its probabilities.
    rows: Vec<(usize, f64, Vec<f32>)>,
}

impl Distributions {
    /// Over the first `width` ids, since one model may be padded further than the other.
    pub fn new(logits: Matrix, width: usize) -> Self {
        let row = |token| {
            let row = &logits.row(token)[..width];
            let (best, total) = partition(row);
            (best, total, row.iter().map(|&x| ((f64::from(x) - total) as f32).exp()).collect())
        };
        Self { rows: (0..logits.tokens()).into_par_iter().map(row).collect(), logits }
    }

    /// Compares each token that has a real `next` one.
    pub fn compare(&self, logits: &Matrix, next: &[u32]) -> Vec<Token> {
        let token = |(token, (best, total, probabilities)): (usize, &(usize, f64, Vec<f32>))| {
            let (ours, theirs) =
                (self.logits.row(token), &logits.row(token)[..probabilities.len()]);
            let (their_best, their_total) = partition(theirs);
            let shift = their_total - total;
            let terms = probabilities.iter().zip(ours.iter().zip(theirs));
            let kl: f64 = terms.map(|(&p, (a, b))| f64::from(p) * (f64::from(a - b) + shift)).sum();
            let next = next[token] as usize;
            Token {
                // Rounding can leave it slightly below zero.
                kl: if kl < 0.0 { 0.0 } else { kl },
                same_top: *best == their_best && !kl.is_nan(),
                losses: [total - f64::from(ours[next]), their_total - f64::from(theirs[next])],
            }
        };
        self.rows.par_iter().take(next.len()).enumerate().map(token).collect()
    }
}

/// The first of the likeliest ids, and `ln Σ eˣ`.
fn partition(logits: &[f32]) -> (usize, f64) {
    let higher = |best: (usize, f32), (id, &x)| if x > best.1 { (id, x) } else { best };
    let (best, top) = logits.iter().enumerate().fold((0, f32::NEG_INFINITY), higher);
    (best, f64::from(top) + logits.iter().map(|x| f64::from((x - top).exp())).sum::<f64>().ln())
}
