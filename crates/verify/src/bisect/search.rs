//! Finds the combination that agrees with the fewest and smallest changes.
//!
//! A combination holds the index of each setting's value: 0 is the original and higher is safer.
//! The search assumes that a combination that agrees also agrees with any value made safer.
//!
//! Raise the settings in order, one step at a time, from the original values to the safest. Along
//! that chain, a binary search finds the first combination that agrees, and the step that led to it
//! is needed. Keep that step, and search the chain of the settings before it. With `k` changes
//! needed among `s` steps, that takes about `k·log₂ s` combinations, however the faults interact.

/// What running a combination showed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Agrees,
    /// It diverges at the same stages as the original settings.
    Unchanged,
    /// It diverges elsewhere.
    Diverges,
    /// It crashed, hung or was flaky, which says nothing of other combinations.
    Unknown,
}

pub type Combination = Vec<usize>;

/// Searches settings whose safest values are `safest`, given that the original values do not agree.
/// `probe` is asked about a combination more than once, and must remember its answer.
///
/// Returns combinations that agree, but not with any one value moved a step back. The first leaves
/// later settings unchanged wherever it can. Each of the others avoids one change of the first.
/// There are no others exactly if every fix needs all of those changes.
pub fn search<E>(
    safest: &[usize],
    probe: impl FnMut(&[usize]) -> Result<Answer, E>,
) -> Result<Vec<Combination>, E> {
    let mut search = Search(probe);
    let Some(ceiling) = search.ceiling(safest)? else { return Ok(Vec::new()) };
    let first = search.below(&ceiling)?;
    let mut fixes = vec![first.clone()];
    for setting in changed(&first) {
        let without = with(&ceiling, setting, first[setting] - 1);
        let known = fixes.iter().any(|fix| fix.iter().zip(&without).all(|(a, b)| a <= b));
        if !known && search.agrees(&without)? {
            fixes.push(search.below(&without)?);
        }
    }
    Ok(fixes)
}

/// The settings that `combination` changes.
pub fn changed(combination: &[usize]) -> Vec<usize> {
    (0..combination.len()).filter(|&setting| combination[setting] > 0).collect()
}

pub fn with(combination: &[usize], setting: usize, value: usize) -> Combination {
    let mut combination = combination.to_vec();
    combination[setting] = value;
    combination
}

/// Each setting and value that `ceiling` reaches, in order.
fn steps(ceiling: &[usize]) -> Vec<(usize, usize)> {
    let ladder = |(setting, &top)| (1..=top).map(move |value| (setting, value));
    ceiling.iter().enumerate().flat_map(ladder).collect()
}

struct Search<P>(P);

impl<E, P: FnMut(&[usize]) -> Result<Answer, E>> Search<P> {
    fn agrees(&mut self, combination: &[usize]) -> Result<bool, E> {
        Ok((self.0)(combination)? == Answer::Agrees)
    }

    /// A combination that agrees, as the upper bound of the search. If the safest one fails in a
    /// new way, one of its values is harmful, and this looks for it.
    fn ceiling(&mut self, safest: &[usize]) -> Result<Option<Combination>, E> {
        match (self.0)(safest)? {
            Answer::Agrees => return Ok(Some(safest.into())),
            Answer::Unchanged => return Ok(None),
            Answer::Diverges | Answer::Unknown => {}
        }
        let start = vec![0; safest.len()];
        let mut harmless = start.clone();
        for (setting, value) in steps(safest) {
            let alone = with(&start, setting, value);
            match (self.0)(&alone)? {
                Answer::Agrees => return Ok(Some(alone)),
                Answer::Unknown => {}
                Answer::Unchanged | Answer::Diverges => harmless[setting] = value,
            }
        }
        let back = steps(&harmless).into_iter().rev();
        let all_but_one = back.map(|(setting, value)| with(&harmless, setting, value - 1));
        for combination in [harmless.clone()].into_iter().chain(all_but_one) {
            if self.agrees(&combination)? {
                return Ok(Some(combination));
            }
        }
        Ok(None)
    }

    /// The smallest fix with no value safer than in `ceiling`, which agrees.
    fn below(&mut self, ceiling: &[usize]) -> Result<Combination, E> {
        let (mut fix, mut open) = (vec![0; ceiling.len()], steps(ceiling));
        while !open.is_empty() && !self.agrees(&fix)? {
            let (mut too_few, mut enough) = (0, open.len());
            while enough - too_few > 1 {
                let count = too_few.midpoint(enough);
                let mut combination = fix.clone();
                open[..count].iter().for_each(|&(setting, value)| combination[setting] = value);
                *if self.agrees(&combination)? { &mut enough } else { &mut too_few } = count;
            }
            let (needed, value) = open[enough - 1];
            fix[needed] = value;
            open.retain(|&(setting, _)| setting < needed);
        }
        while let Some(narrower) = self.step_back(&fix)? {
            fix = narrower;
        }
        Ok(fix)
    }

    /// Runs the fix with each change moved back, and returns a smaller fix if one agrees. This
    /// shows that each change is needed without relying on the assumption.
    fn step_back(&mut self, fix: &[usize]) -> Result<Option<Combination>, E> {
        for setting in changed(fix) {
            for combination in (0..fix[setting]).rev().map(|value| with(fix, setting, value)) {
                match (self.0)(&combination)? {
                    Answer::Agrees => return Ok(Some(combination)),
                    Answer::Unknown => {}
                    Answer::Unchanged | Answer::Diverges => break,
                }
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::convert::Infallible;

    use fastrand::Rng;

    use super::*;

    /// A simulated engine. Each fault has one or more remedies, and a remedy requires some settings
    /// to be at or past a value.
    struct Engine {
        safest: Combination,
        faults: Vec<Vec<Vec<(usize, usize)>>>,
    }

    impl Engine {
        fn random(rng: &mut Rng) -> Self {
            let safest: Combination = (0..rng.usize(1..=7)).map(|_| rng.usize(1..=3)).collect();
            let all = steps(&safest);
            let remedy = |rng: &mut Rng| {
                (0..rng.usize(1..=2)).map(|_| all[rng.usize(..all.len())]).collect()
            };
            let fault = |rng: &mut Rng| (0..rng.usize(1..=2)).map(|_| remedy(rng)).collect();
            let faults = (0..rng.usize(1..=3)).map(|_| fault(rng)).collect();
            Self { safest, faults }
        }

        fn agrees(&self, combination: &[usize]) -> bool {
            let applied =
                |remedy: &Vec<(usize, usize)>| remedy.iter().all(|&(d, v)| combination[d] >= v);
            self.faults.iter().all(|remedies| remedies.iter().any(applied))
        }

        /// By brute force, every combination that agrees and has no such combination below it.
        fn minimal_fixes(&self) -> Vec<Combination> {
            let mut combinations = vec![vec![0; self.safest.len()]];
            for (setting, &top) in self.safest.iter().enumerate() {
                let raised = |combination: &Combination| {
                    (0..=top).map(|v| with(combination, setting, v)).collect::<Vec<_>>()
                };
                combinations = combinations.iter().flat_map(raised).collect();
            }
            let needed = |combination: &Combination| {
                changed(combination)
                    .iter()
                    .all(|&d| !self.agrees(&with(combination, d, combination[d] - 1)))
            };
            combinations
                .into_iter()
                .filter(|combination| self.agrees(combination) && needed(combination))
                .collect()
        }

        /// The fixes found, and the number of combinations tried. Those that are `broken` give no
        /// answer.
        fn search(&self, broken: impl Fn(&[usize]) -> bool) -> (Vec<Combination>, usize) {
            let mut tried = HashSet::new();
            let Ok(fixes) = search(&self.safest, |combination| {
                tried.insert(combination.to_vec());
                Ok::<_, Infallible>(match self.agrees(combination) {
                    _ if broken(combination) => Answer::Unknown,
                    true => Answer::Agrees,
                    false => Answer::Unchanged,
                })
            });
            (fixes, tried.len())
        }
    }

    #[test]
    fn it_finds_what_brute_force_finds() {
        for seed in 0..3000 {
            let engine = Engine::random(&mut Rng::with_seed(seed));
            let (minimal, (found, _)) = (engine.minimal_fixes(), engine.search(|_| false));
            let preferred = minimal.iter().min_by(|a, b| a.iter().rev().cmp(b.iter().rev()));
            assert_eq!(found.first(), preferred, "seed {seed}");
            assert!(found.iter().all(|fix| minimal.contains(fix)), "seed {seed}");
            assert_eq!(found.len() == 1, minimal.len() == 1, "seed {seed}");
            assert_eq!(found.iter().collect::<HashSet<_>>().len(), found.len(), "seed {seed}");
        }
    }

    #[test]
    fn combinations_grow_with_the_logarithm_of_the_steps() {
        for seed in 0..1000 {
            let mut rng = Rng::with_seed(seed);
            // Over four billion combinations, in 48 steps.
            let safest = vec![3; 16];
            let needs = rng.choose_multiple(0..16, 1 + seed as usize % 3);
            let faults = needs.iter().map(|&d| vec![vec![(d, rng.usize(1..=3))]]).collect();
            let (found, combinations) = Engine { safest, faults }.search(|_| false);
            assert_eq!(changed(&found[0]).len(), needs.len());
            assert!(
                combinations <= 2 + 9 * needs.len(),
                "seed {seed}: {combinations} combinations"
            );
        }
    }

    #[test]
    fn a_value_that_always_crashes_does_not_hide_the_fix() {
        let mut solved = 0;
        for seed in 0..3000 {
            let mut rng = Rng::with_seed(seed);
            let engine = Engine::random(&mut rng);
            let (setting, value) = rng.choice(steps(&engine.safest)).unwrap();
            let broken = |combination: &[usize]| combination[setting] == value;
            let (minimal, (found, _)) = (engine.minimal_fixes(), engine.search(broken));
            assert!(found.iter().all(|fix| engine.agrees(fix) && !broken(fix)), "seed {seed}");
            if minimal.iter().all(|fix| !broken(fix)) {
                assert!(minimal.contains(&found[0]), "seed {seed}");
                solved += 1;
            }
        }
        assert!(solved > 1000);
    }

    #[test]
    fn nothing_is_found_where_nothing_helps() {
        let engine = Engine { safest: vec![1, 3, 2], faults: vec![Vec::new()] };
        assert_eq!(engine.search(|_| false), (Vec::new(), 1));
    }
}
