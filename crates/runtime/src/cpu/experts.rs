//! A mixture of experts: each expert runs once, over the tokens that chose it.

use bloomery_checkpoint::internal::{Router, Scoring};
use rayon::prelude::*;

use super::{Kernel, pointwise};
use crate::{Experts, Matrix, expert_bias};

/// By expert, the tokens that take it, each with its weight.
type Chosen = Vec<Vec<(usize, f32)>>;

/// `parameters` are those of `shape`.
pub fn route(shape: &Experts, parameters: &[Vec<f32>], logits: &Matrix) -> Chosen {
    let Router { experts, top_k, normalize, scoring, groups, top_groups, scale } = shape.router;
    let bias = shape.choice_bias.as_ref().and(parameters.first());
    let factors = shape.weight_scales.as_ref().and(parameters.last());
    let mut chosen = vec![Vec::new(); experts];
    for (token, row) in logits.rows().enumerate() {
        let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut scores: Vec<_> = match scoring {
            Scoring::Softmax => row.iter().map(|x| (x - top).exp()).collect(),
            Scoring::Sigmoid => row.iter().map(|x| 1.0 / (1.0 + (-x).exp())).collect(),
        };
        if scoring == Scoring::Softmax {
            let total: f32 = scores.iter().sum();
            scores.iter_mut().for_each(|score| *score /= total);
        }
        let ranked = match (bias, scoring) {
            (Some(bias), _) => scores.iter().zip(bias).map(|(score, bias)| score + bias).collect(),
            (None, Scoring::Sigmoid) => scores.clone(),
            (None, Scoring::Softmax) => row.to_vec(),
        };
        let size = experts / groups;
        let mut open: Vec<_> = (0..experts).collect();
        if top_groups < groups {
            let best_two = |group: &[f32]| {
                best(group, (0..size).collect(), 2).iter().map(|&at| group[at]).sum()
            };
            let totals: Vec<f32> = ranked.chunks(size).map(best_two).collect();
            let kept = best(&totals, (0..groups).collect(), top_groups);
            open.retain(|expert| kept.contains(&(expert / size)));
        }
        let picks = best(&ranked, open, top_k);
        let mass =
            || picks.iter().map(|&expert| scores[expert]).sum::<f32>().max(f32::MIN_POSITIVE);
        let total = if normalize { mass() } else { 1.0 };
        for &expert in &picks {
            let factor = factors.map_or(scale, |factors| scale * factors[expert]);
            chosen[expert].push((token, scores[expert] / total * factor));
        }
    }
    chosen
}

/// The `count` of `indices` with the highest `values`, the first among equals, in no order.
fn best(values: &[f32], mut indices: Vec<usize>, count: usize) -> Vec<usize> {
    indices.select_nth_unstable_by(count - 1, |&a, &b| {
        values[b].total_cmp(&values[a]).then(a.cmp(&b))
    });
    indices.truncate(count);
    indices
}

pub fn mix(kernel: &Kernel, shape: &Experts, x: &Matrix, chosen: &Chosen) -> Matrix {
    let used: Vec<_> = chosen.iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()).collect();
    let mut y = Matrix::zeros(x.tokens(), x.width());
    // Small experts have too little work to share, so each thread takes its own.
    for batch in used.chunks(BATCH * rayon::current_num_threads()) {
        let outputs: Vec<_> = batch
            .par_iter()
            .map(|&(expert, tokens)| run(kernel, shape, expert, x, tokens))
            .collect();
        for (&(_, tokens), output) in batch.iter().zip(outputs) {
            for (&(token, weight), row) in tokens.iter().zip(output.rows()) {
                let sums = &mut y.values_mut()[token * x.width()..];
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }
    y
}

/// The experts whose outputs each thread holds at a time.
const BATCH: usize = 8;

/// One expert's output for its `tokens` of `x`.
fn run(
    kernel: &Kernel,
    shape: &Experts,
    expert: usize,
    x: &Matrix,
    tokens: &[(usize, f32)],
) -> Matrix {
    let project = |input: &Matrix, part: usize| {
        let index = 3 * expert + part;
        let y = kernel.product(index..index + 1, input);
        let inner = if part == 2 { input.width() } else { y.width() };
        match expert_bias(&kernel.bias, index, inner, x.width()) {
            [] => y,
            bias => pointwise::add_rows(y, bias),
        }
    };
    let own = Matrix::new(
        x.width(),
        tokens.iter().map(|&(token, _)| x.row(token)).collect::<Vec<_>>().concat(),
    );
    let (gate, up) = (project(&own, 0), project(&own, 1));
    let hidden = match shape.clamped {
        Some(clamped) => pointwise::clamped_swiglu(kernel.isa, clamped, &gate, up),
        None => pointwise::gated(kernel.isa, shape.activation, &gate, up),
    };
    project(&hidden, 2)
}
