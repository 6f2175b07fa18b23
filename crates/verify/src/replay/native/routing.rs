//! Which experts a correct engine may choose. Where the scores of two experts, or of two groups, lie
//! within the router's own error of each other, either is right, for that token alone.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Experts, FloatTypeExt, Router, Scoring};
use bloomery_runtime::internal::{Matrix, reference};

use super::step::Step;
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::{MAX_EXPERT_SWAPS, ROUTER_DEVIATIONS};

/// By token, the experts that it takes.
pub type Routes = Vec<Vec<usize>>;

/// What one token's experts, or their groups, are ranked by.
struct Scores {
    values: Vec<f32>,
    variance: Vec<f32>,
}

impl Scores {
    /// `variance` is that of each logit.
    fn of_experts(
        step: &Step,
        shape: &Experts,
        logits: &[f32],
        variance: &[f32],
        dtype: FloatType,
    ) -> Self {
        let values = reference::choice_scores(shape, &step.operands, logits);
        if ranks_by_logits(shape) {
            // Some engines rank the softmax. Its relative rounding is an absolute error in a logit.
            let rounding = roundoff(dtype).powi(2) / 3.0;
            return Self { values, variance: variance.iter().map(|own| own + rounding).collect() };
        }
        // The bias is added in f32. Its values may be far larger than the gaps that decide.
        let of_expert = |(expert, &value): (usize, &f32)| {
            let bias = bias(step, shape, expert);
            let score = value - bias;
            let errors =
                [roundoff(dtype) * score, step.parameter_roundoff * bias, f32::EPSILON * value];
            (score * (1.0 - score)).powi(2) * variance[expert]
                + errors.iter().map(|x| x * x / 3.0).sum::<f32>()
        };
        Self { variance: values.iter().enumerate().map(of_expert).collect(), values }
    }

    /// Each group has the sum of its two best.
    fn of_groups(&self, size: usize) -> Self {
        let of_group = |(values, variance): (&[f32], &[f32])| {
            let best = reference::rank(values).into_iter().take(2);
            best.fold((0.0, 0.0), |sums, at| (sums.0 + values[at], sums.1 + variance[at]))
        };
        let (values, variance) =
            self.values.chunks(size).zip(self.variance.chunks(size)).map(of_group).unzip();
        Self { values, variance }
    }

    /// The first `count` of `ranked`, with one exchanged for a later one that is nearly as good. Each
    /// such choice comes with the gap between those two.
    fn near_choices(&self, ranked: &[usize], count: usize) -> Vec<(f32, Vec<usize>)> {
        let (taken, left) = ranked.split_at(count.min(ranked.len()));
        let pairs = taken.iter().flat_map(|&out| left.iter().map(move |&into| (out, into)));
        let exchange = |(out, into): (usize, usize)| {
            let gap = self.values[out] - self.values[into];
            (gap <= ROUTER_DEVIATIONS * (self.variance[out] + self.variance[into]).sqrt()).then(
                || (gap, taken.iter().map(|&own| if own == out { into } else { own }).collect()),
            )
        };
        pairs.filter_map(exchange).collect()
    }

    /// The best choice of experts, and then those that are nearly as good, nearest first.
    fn choices(
        &self,
        Router { experts, top_k, groups, top_groups, .. }: Router,
    ) -> Vec<Vec<usize>> {
        let size = experts / groups;
        let of_groups = self.of_groups(size);
        let (ranked, ranked_groups) =
            (reference::rank(&self.values), reference::rank(&of_groups.values));
        let within = |open: &[usize]| -> Vec<usize> {
            ranked.iter().copied().filter(|expert| open.contains(&(expert / size))).collect()
        };
        let best = |open: &[usize]| Vec::from_iter(within(open).into_iter().take(top_k));
        let open = &ranked_groups[..top_groups];
        let mut near = self.near_choices(&within(open), top_k);
        let other_groups = of_groups.near_choices(&ranked_groups, top_groups).into_iter();
        let other_groups = other_groups.map(|(gap, other)| (gap, best(&other)));
        near.extend(other_groups.filter(|(_, choice)| *choice != best(open)));
        near.sort_by(|a, b| a.0.total_cmp(&b.0));
        let near = near.into_iter().take(MAX_EXPERT_SWAPS).map(|(_, choice)| choice);
        [best(open)].into_iter().chain(near).collect()
    }
}

fn ranks_by_logits(shape: &Experts) -> bool {
    shape.choice_bias.is_none() && shape.router.scoring == Scoring::Softmax
}

fn bias(step: &Step, shape: &Experts, expert: usize) -> f32 {
    shape.choice_bias.as_ref().map_or(0.0, |_| step.operands.parameters[0][expert])
}

/// The reference's routes, then routes in which each near-tied token has one expert or one group
/// swapped. `variance` is that of each logit, and `dtype` the engine's type.
pub fn candidates(
    step: &Step,
    shape: &Experts,
    logits: &Matrix,
    variance: &Matrix,
    dtype: FloatType,
) -> Vec<Routes> {
    let of_token = |(logits, variance): (&[f32], &[f32])| {
        let mut scores = Scores::of_experts(step, shape, logits, variance, dtype);
        let mut choices = scores.choices(shape.router);
        // Scores that are rounded to 16 bits may swap several experts at once.
        if choices.len() > 1 && !ranks_by_logits(shape) {
            for (expert, value) in scores.values.iter_mut().enumerate() {
                let bias = bias(step, shape, expert);
                *value = dtype.round(*value - bias) + bias;
            }
            let rounded = scores.choices(shape.router).swap_remove(0);
            let is_new = choices.iter().all(|known| rounded.iter().any(|own| !known.contains(own)));
            choices.extend(is_new.then_some(rounded));
        }
        choices
    };
    let by_token: Vec<Vec<Vec<usize>>> = logits.rows().zip(variance.rows()).map(of_token).collect();
    let count = by_token.iter().map(Vec::len).max().unwrap_or(1);
    (0..count)
        .map(|n| {
            by_token.iter().map(|routes| routes.get(n).unwrap_or(&routes[0]).clone()).collect()
        })
        .collect()
}

/// The routes that `recorded` shows, and then those that are still in doubt. Unless the logits are
/// `exact`, a token with several near ties may have swapped more than one expert.
pub fn resolve(
    candidates: &[Routes],
    recorded: &Matrix,
    replay: impl Fn(&Routes) -> Matrix,
    exact: bool,
) -> Vec<Routes> {
    let shown = nearest(candidates, recorded, replay);
    let in_doubt = |token: usize| candidates[2][token] != candidates[0][token];
    let other = |routes: &Routes| {
        let of_token = |token| if in_doubt(token) { &routes[token] } else { &shown[token] };
        (0..shown.len()).map(of_token).cloned().collect()
    };
    let others = candidates.iter().filter(|_| !exact && candidates.len() > 2).map(other);
    [shown.clone()].into_iter().chain(others).collect()
}

/// For each token, the candidate whose output is nearest to the `recorded` one.
fn nearest(candidates: &[Routes], recorded: &Matrix, replay: impl Fn(&Routes) -> Matrix) -> Routes {
    let outputs: Vec<_> = candidates.iter().map(replay).collect();
    let pick = |token: usize| {
        let error = |&n: &usize| {
            outputs[n]
                .row(token)
                .iter()
                .zip(recorded.row(token))
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f32>()
        };
        let best = (0..outputs.len()).min_by(|a, b| error(a).total_cmp(&error(b)));
        candidates[best.unwrap_or(0)][token].clone()
    };
    (0..recorded.tokens()).map(pick).collect()
}

#[cfg(test)]
mod tests {
    use bloomery_checkpoint::internal::{Activation, Op, Stage};

    use super::*;

    #[test]
    fn logits_near_zero_tie_where_their_probabilities_round_alike() {
        let shape = Experts::new(Router::softmax(3, 1, true), Vec::new(), Activation::Silu);
        let step = Step::new(0, Stage::alone(Op::Experts(shape.clone()), 1), Default::default());
        let (logits, exact) = (Matrix::new(3, vec![-0.0013, 0.0003, -1.0]), Matrix::zeros(1, 3));
        let routes = |dtype| candidates(&step, &shape, &logits, &exact, dtype).concat().concat();
        assert_eq!((routes(FloatType::Bf16), routes(FloatType::F32)), (vec![1, 0], vec![1]));
    }
}
