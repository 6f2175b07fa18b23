//! Chooses the modules to leave unquantized: those that remove the most KL within a size budget.

use std::fmt;

use bloomery_checkpoint::internal::StageKind;
use bloomery_checkpoint::internal::format::FusedModule;
use bytesize::ByteSize;
use serde::Serialize;

use super::Cost;

/// The knapsack divides the budget into this many units, and rounds each module's size up to whole
/// units.
const PARTS: u64 = 1 << 14;

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Suggestion {
    pub max_bytes: u64,
    /// The values for `--ignore`, besides those that the engine was made with.
    pub ignore: Vec<String>,
    /// The size of the weights with those modules unquantized.
    pub bytes: u64,
    /// Their share of the sum of all modules' KL.
    pub kl_share: f64,
}

impl Suggestion {
    /// `modules` are in the order of use, and the engine has `bytes` now.
    pub(super) fn new(modules: &[Cost], tied: bool, bytes: u64, max_bytes: u64) -> Self {
        // Engines fuse q, k and v, and gate and up, so each of those sets is chosen whole or not at
        // all.
        let set = |cost: &Cost| {
            let kind = match cost.place.kind {
                StageKind::Head if tied => StageKind::Embedding,
                kind => FusedModule::kinds(kind).first().copied().unwrap_or(kind),
            };
            cost.place.sibling(kind)
        };
        let mut sets: Vec<Vec<&Cost>> = Vec::new();
        for cost in modules {
            match sets.iter_mut().find(|known| set(known[0]) == set(cost)) {
                Some(known) => known.push(cost),
                None => sets.push(vec![cost]),
            }
        }
        let size = |set: &[&Cost]| set.iter().map(|cost| cost.extra_bytes).sum::<u64>();
        let kl = |set: &[&Cost]| set.iter().map(|cost| cost.kl).sum::<f64>();
        let room = max_bytes.saturating_sub(bytes);
        let items: Vec<_> = sets.iter().map(|set| (size(set), kl(set))).collect();
        let chosen: Vec<_> =
            knapsack(&items, room).into_iter().flat_map(|at| sets[at].clone()).collect();
        Self {
            max_bytes,
            ignore: chosen.iter().map(|cost| cost.target.clone()).collect(),
            bytes: bytes + size(&chosen),
            kl_share: kl(&chosen).abs()
                / modules.iter().map(|cost| cost.kl).sum::<f64>().max(f64::MIN_POSITIVE),
        }
    }
}

/// The indices, in order, of the `(size, value)` items with the most total value that fit in
/// `room`.
fn knapsack(items: &[(u64, f64)], room: u64) -> Vec<usize> {
    let part = room.div_ceil(PARTS).max(1);
    let (parts, mut left) =
        (|at: usize| items[at].0.div_ceil(part) as usize, (room / part) as usize);
    let (mut best, mut taken) = (vec![0.0; left + 1], vec![vec![false; left + 1]; items.len()]);
    for (at, (_, value)) in items.iter().enumerate() {
        for used in (parts(at)..=left).rev() {
            let with = best[used - parts(at)] + value;
            if with > best[used] {
                (best[used], taken[at][used]) = (with, true);
            }
        }
    }
    let mut chosen = Vec::new();
    for at in (0..items.len()).rev() {
        if taken[at][left] {
            chosen.insert(0, at);
            left -= parts(at);
        }
    }
    chosen
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [bytes, most] =
            [self.bytes, self.max_bytes].map(|bytes| ByteSize(bytes).display().si());
        if self.ignore.is_empty() {
            return writeln!(
                f,
                "the weights take {bytes}, so no module can be left unquantized within {most}; raise `--max-size`"
            );
        }
        let share = 100.0 * self.kl_share;
        writeln!(
            f,
            "leaving these unquantized removes {share:.0}% of the modules' KL, and gives {bytes} of weights (limit {most}):"
        )?;
        let flag = |target: &String| match target.starts_with("re:") {
            true => format!("--ignore '{target}'"),
            false => format!("--ignore {target}"),
        };
        writeln!(f, "  {}", self.ignore.iter().map(flag).collect::<Vec<_>>().join(" \\\n  "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_subset_that_fits_is_worth_more() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let items: Vec<_> = (0..9).map(|_| (rng.u64(..40), f64::from(rng.u8(..)))).collect();
            let room = rng.u64(..150);
            let sums = |chosen: Vec<usize>| {
                chosen
                    .iter()
                    .fold((0, 0.0), |sums, &at| (sums.0 + items[at].0, sums.1 + items[at].1))
            };
            let subsets =
                (0..1 << 9).map(|mask| sums((0..9).filter(|at| mask >> at & 1 == 1).collect()));
            let best = subsets.filter(|sums| sums.0 <= room).map(|sums| sums.1).fold(0.0, f64::max);
            let (size, value) = sums(knapsack(&items, room));
            assert!(size <= room && value == best);
        }
    }
}
