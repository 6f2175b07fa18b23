//! Which experts a correct engine may choose. Where two logits lie within the router's own error
//! of each other, either expert is right, for that token alone.

use bloomery_checkpoint::internal::Experts;
use bloomery_runtime::internal::{Matrix, reference};

use crate::tolerance::thresholds::{MAX_EXPERT_SWAPS, ROUTER_DEVIATIONS};

/// By token, the experts that it takes.
pub type Routes = Vec<Vec<usize>>;

/// The reference's routes, then routes in which each near-tied token has one expert swapped.
/// `variance` is that of each logit.
pub fn candidates(shape: &Experts, logits: &Matrix, variance: &Matrix) -> Vec<Routes> {
    let of_token = |(logits, variance): (&[f32], &[f32])| {
        let ranked = reference::rank(logits);
        let (taken, left) = ranked.split_at(shape.router.top_k);
        let pairs = taken
            .iter()
            .flat_map(|&out| left.iter().map(move |&into| (logits[out] - logits[into], out, into)));
        let mut near: Vec<_> = pairs
            .filter(|&(gap, a, b)| gap <= ROUTER_DEVIATIONS * (variance[a] + variance[b]).sqrt())
            .collect();
        near.sort_by(|a, b| a.0.total_cmp(&b.0));
        let swap = |&(_, out, into): &(f32, usize, usize)| {
            taken.iter().map(|&e| if e == out { into } else { e }).collect()
        };
        [taken.to_vec()].into_iter().chain(near.iter().take(MAX_EXPERT_SWAPS).map(swap)).collect()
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
