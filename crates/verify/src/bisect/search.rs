//! Finds the narrowest arm that agrees.
//!
//! An arm holds, for each decision, the index of its value: 0 is the start and higher is safer. The
//! search assumes that an arm which agrees still does with any value made safer.
//!
//! Raise the decisions in order, one step at a time, from the start to the safest arm. On that chain
//! a binary search finds the first arm that agrees, and the step that led to it is needed. Keep it,
//! and search the chain of the decisions before it. With `k` changes needed among `s` steps, that
//! takes about `k·log₂ s` arms, however the faults interact.

/// What running an arm showed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Agrees,
    /// It diverges where the start does.
    Unchanged,
    /// It diverges elsewhere.
    Diverges,
    /// It crashed, hung or was flaky, which says nothing of other arms.
    Unknown,
}

pub type Arm = Vec<usize>;

/// Searches decisions whose safest values are `safest`, given that the start does not agree.
/// `probe` is asked about an arm more than once, and must remember its answer.
///
/// Returns arms that agree, and no longer do with any one value a step back. The first leaves the
/// later decisions as they are for as long as it can. Each other one does without a change of the
/// first, and there is none exactly if every fix needs them all.
pub fn search<E>(
    safest: &[usize],
    probe: impl FnMut(&[usize]) -> Result<Answer, E>,
) -> Result<Vec<Arm>, E> {
    let mut search = Search(probe);
    let Some(ceiling) = search.ceiling(safest)? else { return Ok(Vec::new()) };
    let first = search.below(&ceiling)?;
    let mut fixes = vec![first.clone()];
    for decision in changed(&first) {
        let without = with(&ceiling, decision, first[decision] - 1);
        let known = fixes.iter().any(|fix| fix.iter().zip(&without).all(|(a, b)| a <= b));
        if !known && search.agrees(&without)? {
            fixes.push(search.below(&without)?);
        }
    }
    Ok(fixes)
}

/// The decisions that `arm` changes.
pub fn changed(arm: &[usize]) -> Vec<usize> {
    (0..arm.len()).filter(|&decision| arm[decision] > 0).collect()
}

pub fn with(arm: &[usize], decision: usize, value: usize) -> Arm {
    let mut arm = arm.to_vec();
    arm[decision] = value;
    arm
}

/// Each decision and value that `ceiling` reaches, in order.
fn steps(ceiling: &[usize]) -> Vec<(usize, usize)> {
    let ladder = |(decision, &top)| (1..=top).map(move |value| (decision, value));
    ceiling.iter().enumerate().flat_map(ladder).collect()
}

struct Search<P>(P);

impl<E, P: FnMut(&[usize]) -> Result<Answer, E>> Search<P> {
    fn agrees(&mut self, arm: &[usize]) -> Result<bool, E> {
        Ok((self.0)(arm)? == Answer::Agrees)
    }

    /// A safe arm that agrees. Where the safest fails in a new way, one of its values is harmful,
    /// and is looked for.
    fn ceiling(&mut self, safest: &[usize]) -> Result<Option<Arm>, E> {
        match (self.0)(safest)? {
            Answer::Agrees => return Ok(Some(safest.into())),
            Answer::Unchanged => return Ok(None),
            Answer::Diverges | Answer::Unknown => {}
        }
        let start = vec![0; safest.len()];
        let mut harmless = start.clone();
        for (decision, value) in steps(safest) {
            let alone = with(&start, decision, value);
            match (self.0)(&alone)? {
                Answer::Agrees => return Ok(Some(alone)),
                Answer::Unknown => {}
                Answer::Unchanged | Answer::Diverges => harmless[decision] = value,
            }
        }
        let back = steps(&harmless).into_iter().rev();
        let all_but_one = back.map(|(decision, value)| with(&harmless, decision, value - 1));
        for arm in [harmless.clone()].into_iter().chain(all_but_one) {
            if self.agrees(&arm)? {
                return Ok(Some(arm));
            }
        }
        Ok(None)
    }

    /// The narrowest fix that goes no further than `ceiling`, which agrees.
    fn below(&mut self, ceiling: &[usize]) -> Result<Arm, E> {
        let (mut fix, mut open) = (vec![0; ceiling.len()], steps(ceiling));
        while !open.is_empty() && !self.agrees(&fix)? {
            let (mut too_few, mut enough) = (0, open.len());
            while enough - too_few > 1 {
                let count = too_few.midpoint(enough);
                let mut arm = fix.clone();
                open[..count].iter().for_each(|&(decision, value)| arm[decision] = value);
                *if self.agrees(&arm)? { &mut enough } else { &mut too_few } = count;
            }
            let (needed, value) = open[enough - 1];
            fix[needed] = value;
            open.retain(|&(decision, _)| decision < needed);
        }
        while let Some(narrower) = self.step_back(&fix)? {
            fix = narrower;
        }
        Ok(fix)
    }

    /// Shows by running it that each change is needed, which does not rest on the assumption, or
    /// finds one that is not.
    fn step_back(&mut self, fix: &[usize]) -> Result<Option<Arm>, E> {
        for decision in changed(fix) {
            for arm in (0..fix[decision]).rev().map(|value| with(fix, decision, value)) {
                match (self.0)(&arm)? {
                    Answer::Agrees => return Ok(Some(arm)),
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

    /// Faults, each with its remedies, each of which is some decisions at or past a value.
    struct Engine {
        safest: Arm,
        faults: Vec<Vec<Vec<(usize, usize)>>>,
    }

    impl Engine {
        fn random(rng: &mut Rng) -> Self {
            let safest: Arm = (0..rng.usize(1..=7)).map(|_| rng.usize(1..=3)).collect();
            let all = steps(&safest);
            let remedy = |rng: &mut Rng| {
                (0..rng.usize(1..=2)).map(|_| all[rng.usize(..all.len())]).collect()
            };
            let fault = |rng: &mut Rng| (0..rng.usize(1..=2)).map(|_| remedy(rng)).collect();
            let faults = (0..rng.usize(1..=3)).map(|_| fault(rng)).collect();
            Self { safest, faults }
        }

        fn agrees(&self, arm: &[usize]) -> bool {
            let applied = |remedy: &Vec<(usize, usize)>| remedy.iter().all(|&(d, v)| arm[d] >= v);
            self.faults.iter().all(|remedies| remedies.iter().any(applied))
        }

        /// By brute force, every arm that agrees and has no such arm below it.
        fn minimal_fixes(&self) -> Vec<Arm> {
            let mut arms = vec![vec![0; self.safest.len()]];
            for (decision, &top) in self.safest.iter().enumerate() {
                let raised =
                    |arm: &Arm| (0..=top).map(|v| with(arm, decision, v)).collect::<Vec<_>>();
                arms = arms.iter().flat_map(raised).collect();
            }
            let needed =
                |arm: &Arm| changed(arm).iter().all(|&d| !self.agrees(&with(arm, d, arm[d] - 1)));
            arms.into_iter().filter(|arm| self.agrees(arm) && needed(arm)).collect()
        }

        /// The fixes found, and the arms that it took. Arms that are `broken` give no answer.
        fn search(&self, broken: impl Fn(&[usize]) -> bool) -> (Vec<Arm>, usize) {
            let mut tried = HashSet::new();
            let Ok(fixes) = search(&self.safest, |arm| {
                tried.insert(arm.to_vec());
                Ok::<_, Infallible>(match self.agrees(arm) {
                    _ if broken(arm) => Answer::Unknown,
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
    fn arms_grow_with_the_logarithm_of_the_steps() {
        for seed in 0..1000 {
            let mut rng = Rng::with_seed(seed);
            // Over four billion combinations, in 48 steps.
            let safest = vec![3; 16];
            let needs = rng.choose_multiple(0..16, 1 + seed as usize % 3);
            let faults = needs.iter().map(|&d| vec![vec![(d, rng.usize(1..=3))]]).collect();
            let (found, arms) = Engine { safest, faults }.search(|_| false);
            assert_eq!(changed(&found[0]).len(), needs.len());
            assert!(arms <= 2 + 9 * needs.len(), "seed {seed}: {arms} arms");
        }
    }

    #[test]
    fn a_value_that_always_crashes_does_not_hide_the_fix() {
        let mut solved = 0;
        for seed in 0..3000 {
            let mut rng = Rng::with_seed(seed);
            let engine = Engine::random(&mut rng);
            let (decision, value) = rng.choice(steps(&engine.safest)).unwrap();
            let broken = |arm: &[usize]| arm[decision] == value;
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
