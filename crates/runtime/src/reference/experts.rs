//! Routing, and the mixture of experts.

use bloomery_checkpoint::internal::{Activation, ClampedSwiglu, Router, Scoring};

use super::{activate, by_column, softmax};
use crate::{Experts, Matrix, Operands, expert_bias};

/// The indices from the highest value down.
pub fn rank(values: &[f32]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices
}

/// What one token's experts are ranked by, before any group is ruled out.
pub fn choice_scores(shape: &Experts, operands: &Operands, logits: &[f32]) -> Vec<f32> {
    if shape.choice_bias.is_none() && shape.router.scoring == Scoring::Softmax {
        // The same order, and no two are made equal by underflow.
        return logits.to_vec();
    }
    let bias = shape.choice_bias.as_ref().map_or(&[][..], |_| &operands.parameters[0]);
    let scores = Matrix::new(logits.len(), scores(shape.router, logits));
    by_column(scores, bias, |score, bias| score + bias).values().to_vec()
}

fn scores(router: Router, logits: &[f32]) -> Vec<f32> {
    let mut scores = logits.to_vec();
    match router.scoring {
        Scoring::Softmax => softmax(&mut scores, f32::NEG_INFINITY),
        Scoring::Sigmoid => scores.iter_mut().for_each(|x| *x = activate(Activation::Sigmoid, *x)),
    }
    scores
}

/// The experts that each token takes.
pub fn route(shape: &Experts, operands: &Operands, logits: &Matrix) -> Vec<Vec<usize>> {
    let Router { experts, top_k, groups, top_groups, .. } = shape.router;
    let of_token = |logits: &[f32]| {
        let (scores, size) = (choice_scores(shape, operands, logits), experts / groups);
        let best_two = |group: &[f32]| rank(group).iter().take(2).map(|&at| group[at]).sum();
        let open = &rank(&scores.chunks(size).map(best_two).collect::<Vec<_>>())[..top_groups];
        rank(&scores)
            .into_iter()
            .filter(|expert| open.contains(&(expert / size)))
            .take(top_k)
            .collect()
    };
    logits.rows().map(of_token).collect()
}

/// `[tokens, experts]`: the weight that each expert has for a token that takes `routes`.
pub fn weigh(
    shape: &Experts,
    operands: &Operands,
    logits: &Matrix,
    routes: &[Vec<usize>],
) -> Matrix {
    let (router, mut weights) = (shape.router, logits.clone());
    for (row, route) in weights.rows_mut().zip(routes) {
        row.copy_from_slice(&scores(router, row));
        let chosen = || route.iter().map(|&expert| row[expert]).sum::<f32>().max(f32::MIN_POSITIVE);
        let total = if router.normalize { chosen() } else { 1.0 };
        row.iter_mut().for_each(|weight| *weight = *weight / total * router.scale);
    }
    let scales = shape.weight_scales.as_ref().and(operands.parameters.last());
    by_column(weights, scales.map_or(&[], Vec::as_slice), |weight, scale| weight * scale)
}

/// What an expert makes of one output each of its gate and its up projection.
pub fn gate(shape: &Experts, gate: f32, up: f32) -> f32 {
    let Some(ClampedSwiglu { alpha, limit }) = shape.clamped else {
        return activate(shape.activation, gate) * up;
    };
    let (gate, up) = (gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit));
    gate * activate(Activation::Sigmoid, alpha * gate) * (up + 1.0)
}

/// Mixes the experts that `routes` names for each token. `inputs` are the tokens and their router
/// logits. `gate` is as [`gate`], and `project(index, x)` is the product with one of the stage's weights.
pub fn mix(
    shape: &Experts,
    operands: &Operands,
    inputs: &[&Matrix],
    routes: &[Vec<usize>],
    gate: impl Fn(f32, f32) -> f32,
    mut project: impl FnMut(usize, &Matrix) -> Matrix,
) -> Matrix {
    let (x, weights) = (inputs[0], weigh(shape, operands, inputs[1], routes));
    let mut y = Matrix::zeros(x.tokens(), x.width());
    let mut project = |index: usize, input: &Matrix| {
        let product = project(index, input);
        let inner = if index % 3 == 2 { input.width() } else { product.width() };
        by_column(product, expert_bias(&operands.bias, index, inner, x.width()), |y, bias| y + bias)
    };
    for expert in 0..weights.width() {
        let tokens: Vec<_> =
            (0..x.tokens()).filter(|&token| routes[token].contains(&expert)).collect();
        if tokens.is_empty() {
            continue;
        }
        let own = Matrix::new(
            x.width(),
            tokens.iter().map(|&token| x.row(token)).collect::<Vec<_>>().concat(),
        );
        let hidden = project(3 * expert, &own).zip(&project(3 * expert + 1, &own), &gate);
        for (&token, row) in tokens.iter().zip(project(3 * expert + 2, &hidden).rows()) {
            let weight = weights.row(token)[expert];
            y.values_mut()[token * x.width()..]
                .iter_mut()
                .zip(row)
                .for_each(|(y, value)| *y += weight * value);
        }
    }
    y
}
