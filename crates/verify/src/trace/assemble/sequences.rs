//! Which tokens of which passes make up each sequence.

use std::ops::Range;

use super::{Pass, is_real, rows};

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
    /// The pass, the stream and the end of each stray run. What continues one is a stray too.
    stray_ends: Vec<(usize, Option<i64>, usize)>,
}

pub fn join(passes: &[Pass]) -> Joined {
    let mut joiner =
        Joiner { passes, joined: Joined::default(), earliest: 0, stray_ends: Vec::new() };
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
            let stream = |at: usize| pass.streams.as_ref().map(|streams| streams[at]);
            let follows = |&a: &usize, &b: &usize| {
                a + 1 == b && positions[a] + 1 == positions[b] && stream(a) == stream(b)
            };
            let mut runs: Vec<_> = tokens.chunk_by(follows).collect();
            // In a padded batch, whatever comes before a row's own tokens is padding.
            if pass.batch > 1 {
                runs.drain(..runs.len().saturating_sub(1));
            }
            for run in runs {
                // Packed sequences may decode at consecutive positions.
                let decodes = pass.batch == 1
                    && pass.streams.is_none()
                    && run.iter().all(|&at| ends.contains(&positions[at]));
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
        let generating = self.generating(&run, start);
        if start == 0 && generating.is_none() {
            return self.joined.sequences.push(vec![run]);
        }
        let in_slot = in_slot.filter(|(_, runs)| length(runs) == start).map(|(id, _)| id);
        let stream = self.stream(&run);
        let follows_stray = self.stray_ends.contains(&(run.pass.wrapping_sub(1), stream, start));
        let holder = || self.holder_of(&run, start, in_slot).filter(|_| !follows_stray);
        let Some(id) = generating.or_else(holder) else {
            self.stray_ends.push((run.pass, stream, start + run.tokens.len()));
            return self.joined.strays.push((run.pass, start));
        };
        let runs = &mut self.joined.sequences[id];
        // Speculative decoding takes back the drafted tokens that were wrong.
        let takes_back = runs.len() > 1 && start > length(runs) - last(runs).tokens.len();
        if generating.is_some() {
            runs.push(run);
        } else if takes_back || length(runs) == start {
            *runs = [prefix(runs, start), vec![run]].concat();
        } else {
            let fork = [prefix(runs, start), vec![run]].concat();
            self.joined.sequences.push(fork);
        }
    }

    fn stream(&self, run: &Run) -> Option<i64> {
        Some(self.passes[run.pass].streams.as_ref()?[run.tokens.start])
    }

    fn ids<'r>(&'r self, runs: &'r [Run]) -> impl Iterator<Item = u32> + 'r {
        runs.iter().flat_map(|run| &self.passes[run.pass].ids[run.tokens.clone()]).copied()
    }

    /// The one running sequence, if `run` is its greedy next token at a wrong position. The fault
    /// would otherwise pass for a new request, or for a step back.
    fn generating(&self, run: &Run, start: usize) -> Option<usize> {
        let pass = &self.passes[run.pass];
        let [(id, runs)] = self.recent(run.pass)[..] else { return None };
        let (before, count) = (last(runs), length(runs));
        let is_misplaced = start == 0 || start + 1 == count || start > count;
        let is_alone = pass.ids.len() == 1 && pass.marks[0].is_none() && pass.streams.is_none();
        let follows_step = runs.len() == 1 || before.tokens.len() == 1;
        if !(is_misplaced && is_alone && follows_step && is_real(self.passes, runs)) {
            return None;
        }
        let (tokens, logits) = rows::logits(&self.passes[before.pass], before)?;
        let row = tokens.iter().position(|&token| token + 1 == before.tokens.len())?;
        let logits = rows::along(&logits, 0, row..row + 1).to_f32()?;
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        // A server runs the last token of a cached prompt again.
        let is_repeat = runs.len() == 1 && self.ids(runs).nth(start) == Some(pass.ids[0]);
        (logits.get(pass.ids[0] as usize) == Some(&best) && !is_repeat).then_some(id)
    }

    /// The sequence that holds the `start` tokens before `run`, unless several with other tokens may.
    fn holder_of(&self, run: &Run, start: usize, in_slot: Option<usize>) -> Option<usize> {
        let mut found: Vec<_> =
            self.open(run.pass).filter(|(_, runs)| length(runs) >= start).collect();
        let mut prefer = |prefers: &dyn Fn(usize, &[Run]) -> bool| {
            if found.iter().any(|(id, runs)| prefers(*id, runs)) {
                found.retain(|(id, runs)| prefers(*id, runs));
            }
        };
        let mark = self.passes[run.pass].marks[0];
        let stream = |run| self.stream(run);
        let is_step = |run: &Run| {
            run.tokens.len() == 1 && rows::logits(&self.passes[run.pass], run).is_some()
        };
        // A prompt after a decode step is a new request, which may have any cached prefix.
        let goes_on = |runs: &[Run]| {
            length(runs) == start && (mark.is_some() || is_step(run) || !is_step(last(runs)))
        };
        let in_stream = self.open(run.pass).filter(|(_, runs)| stream(last(runs)) == stream(run));
        let in_stream = in_stream.max_by_key(|(_, runs)| last(runs).pass).map(|(id, _)| id);
        let expected = if stream(run).is_some() { in_stream } else { in_slot };
        prefer(&|_, runs| {
            mark.is_some() && runs.iter().any(|own| self.passes[own.pass].marks[1] == mark)
        });
        prefer(&|id, runs| Some(id) == expected && goes_on(runs));
        prefer(&|_, runs| is_real(self.passes, runs));
        prefer(&|_, runs| goes_on(runs));
        let &(id, runs) = found.last()?;
        let is_alike = |other| self.ids(other).take(start).eq(self.ids(runs).take(start));
        found.iter().all(|(_, other)| is_alike(other)).then_some(id)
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
