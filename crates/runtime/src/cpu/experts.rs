//! A mixture of experts: each expert runs once, over the tokens that chose it.

use bloomery_checkpoint::internal::Router;

use super::{Kernel, pointwise};
use crate::{Experts, Matrix};

/// By expert, the tokens that take it, each with its weight.
type Chosen = Vec<Vec<(usize, f32)>>;

pub fn route(router: Router, logits: &Matrix) -> Chosen {
    let mut chosen = vec![Vec::new(); logits.width()];
    for (token, row) in logits.rows().enumerate() {
        let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut left: Vec<_> = (0..row.len()).collect();
        let mut pick = |_| {
            let best = (0..left.len())
                .fold(0, |best, at| if row[left[at]] > row[left[best]] { at } else { best });
            left.remove(best)
        };
        let picks: Vec<_> = (0..router.top_k).map(&mut pick).collect();
        let mass = |experts: &[usize]| {
            experts.iter().map(|&expert| (row[expert] - top).exp()).sum::<f32>()
        };
        let total = mass(&picks) + if router.normalize { 0.0 } else { mass(&left) };
        picks.iter().for_each(|&expert| chosen[expert].push((token, mass(&[expert]) / total)));
    }
    chosen
}

pub fn mix(kernel: &Kernel, shape: &Experts, x: &Matrix, chosen: &Chosen) -> Matrix {
    let mut y = Matrix::zeros(x.tokens(), x.width());
    for (expert, tokens) in chosen.iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()) {
        let project = |x: &Matrix, part: usize| {
            let index = 3 * expert + part;
            kernel.product(index..index + 1, x)
        };
        let own = Matrix::new(
            x.width(),
            tokens.iter().flat_map(|&(token, _)| x.row(token)).copied().collect(),
        );
        let output = project(
            &pointwise::gated(kernel.isa, shape.activation, &project(&own, 0), project(&own, 1)),
            2,
        );
        for (&(token, weight), row) in tokens.iter().zip(output.rows()) {
            let sums = &mut y.values_mut()[token * x.width()..];
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    y
}
