//! Which tokens of which passes make up each sequence.

use std::ops::Range;

use super::{Pass, is_real};

/// Consecutive tokens of one sequence, within one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub pass: usize,
    /// Indices into the pass's ids.
    pub tokens: Range<usize>,
    /// Its place among the pass's runs, and their number.
    pub slot: (usize, usize),
}

#[derive(Default)]
pub struct Joined {
    pub sequences: Vec<Vec<Run>>,
    /// The pass and the first position of each run that continues no one known sequence.
    pub strays: Vec<(usize, usize)>,
}

struct Joiner<'a> {
    passes: &'a [Pass],
    joined: Joined,
    /// The sequences that ended before this pass cannot be continued.
    earliest: usize,
}

pub fn join(passes: &[Pass]) -> Joined {
    let mut joiner = Joiner { passes, joined: Joined::default(), earliest: 0 };
    for (index, pass) in passes.iter().enumerate() {
        joiner.earliest = if pass.follows_gap { index } else { joiner.earliest };
        let pieces = joiner.split(index);
        for (slot, tokens) in pieces.iter().cloned().enumerate() {
            joiner.add(Run { pass: index, tokens, slot: (slot, pieces.len()) });
        }
    }
    joiner.joined
}

fn length(runs: &[Run]) -> usize {
    runs.iter().map(|run| run.tokens.len()).sum()
}

fn last(runs: &[Run]) -> &Run {
    &runs[runs.len() - 1]
}

impl Joiner<'_> {
    /// The sequences that pass `index` may continue.
    fn open(&self, index: usize) -> impl Iterator<Item = (usize, &Vec<Run>)> {
        self.joined.sequences.iter().enumerate().filter(move |(_, runs)| {
            let pass = last(runs).pass;
            (self.earliest..index).contains(&pass)
                && self.passes[pass].model == self.passes[index].model
        })
    }

    /// Those of them that ran most recently.
    fn recent(&self, index: usize) -> Vec<(usize, &Vec<Run>)> {
        let before =
            self.passes[..index].iter().rposition(|own| own.model == self.passes[index].model);
        self.open(index).filter(|(_, runs)| Some(last(runs).pass) == before).collect()
    }

    fn split(&self, index: usize) -> Vec<Range<usize>> {
        let pass = &self.passes[index];
        if let Some(lengths) = &pass.lengths {
            let next = |end: &mut usize, &length: &usize| {
                *end += length;
                Some(*end - length..*end)
            };
            return lengths.iter().scan(0, next).collect();
        }
        let width = pass.ids.len() / pass.batch;
        let rows = (0..pass.batch).map(|row| row * width..(row + 1) * width);
        let Some(positions) = &pass.positions else { return rows.collect() };
        let ends: Vec<_> = self.recent(index).iter().map(|(_, runs)| length(runs) as i64).collect();
        let mut pieces = Vec::new();
        for row in rows {
            let tokens: Vec<_> = row.filter(|&at| positions[at] >= 0).collect();
            let follows = |a: &usize, b: &usize| a + 1 == *b && positions[*a] + 1 == positions[*b];
            let mut runs: Vec<_> = tokens.chunk_by(follows).collect();
            // In a padded batch, whatever comes before a row's own tokens is padding.
            if pass.batch > 1 {
                runs.drain(..runs.len().saturating_sub(1));
            }
            for run in runs {
                // Packed sequences may decode at consecutive positions.
                let decodes =
                    pass.batch == 1 && run.iter().all(|&at| ends.contains(&positions[at]));
                let size = if decodes { 1 } else { run.len() };
                pieces.extend(run.chunks(size).map(|run| run[0]..run[0] + run.len()));
            }
        }
        pieces
    }

    fn add(&mut self, run: Run) {
        let recent = self.recent(run.pass);
        let in_slot = recent.into_iter().find(|(_, runs)| last(runs).slot == run.slot);
        let stated = self.passes[run.pass].positions.as_ref();
        let start = match stated.and_then(|positions| positions.get(run.tokens.start)) {
            Some(&position) => position as usize,
            // A step has one token, and a chunk that more follow has no logits.
            None => {
                let is_chunk = |runs: &[Run]| {
                    self.passes[last(runs).pass].logit_rows.as_ref().is_some_and(Vec::is_empty)
                };
                let goes_on = in_slot.filter(|(_, runs)| run.tokens.len() == 1 || is_chunk(runs));
                goes_on.map_or(0, |(_, runs)| length(runs))
            }
        };
        if start == 0 {
            return self.joined.sequences.push(vec![run]);
        }
        let in_slot = in_slot.filter(|(_, runs)| length(runs) == start).map(|(id, _)| id);
        match in_slot.or_else(|| self.holder_of(&run, start)) {
            Some(id) if length(&self.joined.sequences[id]) == start => {
                self.joined.sequences[id].push(run);
            }
            Some(id) => {
                let prefix = prefix(&self.joined.sequences[id], start);
                self.joined.sequences.push([prefix, vec![run]].concat());
            }
            None => self.joined.strays.push((run.pass, start)),
        }
    }

    /// The sequence that holds the `start` tokens before `run`, unless several with other tokens do.
    fn holder_of(&self, run: &Run, start: usize) -> Option<usize> {
        let mut found: Vec<_> =
            self.open(run.pass).filter(|(_, runs)| length(runs) >= start).collect();
        type Preference<'a> = &'a dyn Fn(&[Run]) -> bool;
        let preferences: [Preference; 2] =
            [&|runs| is_real(self.passes, runs), &|runs| length(runs) == start];
        for prefers in preferences {
            if found.iter().any(|(_, runs)| prefers(runs)) {
                found.retain(|(_, runs)| prefers(runs));
            }
        }
        let ids = |runs: &[Run]| -> Vec<u32> {
            let all = runs.iter().flat_map(|run| &self.passes[run.pass].ids[run.tokens.clone()]);
            all.take(start).copied().collect()
        };
        let &(id, runs) = found.last()?;
        found.iter().all(|(_, other)| ids(other) == ids(runs)).then_some(id)
    }
}

/// The runs of the first `tokens` tokens.
fn prefix(runs: &[Run], mut tokens: usize) -> Vec<Run> {
    let cut = |run: &Run| {
        let kept = tokens.min(run.tokens.len());
        tokens -= kept;
        (kept > 0).then(|| Run { tokens: run.tokens.start..run.tokens.start + kept, ..run.clone() })
    };
    runs.iter().map_while(cut).collect()
}
