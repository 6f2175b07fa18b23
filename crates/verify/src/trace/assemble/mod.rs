//! Turns an engine's forward passes into one trace for each sequence. It splits padded and packed
//! batches, joins chunks and decode steps, and lays the ranks of a tensor-parallel run side by side.
//!
//! Whether ranks hold shards, partial sums or copies depends on the model, so [`super::matching`]
//! joins them.

mod batch;
pub mod rows;
mod sequences;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bloomery_checkpoint::internal::{Role, Tensor, some_of};

pub use self::batch::{Batch, padded};
use self::sequences::{Joined, Run};
use super::Trace;
use crate::Result;

/// A warm-up or a health check repeats one or two ids.
const MIN_DISTINCT_IDS: usize = 3;

/// One call of a model, on `batch` rows of tokens.
#[derive(Clone, Default)]
pub struct Pass {
    /// Which of a process's models ran.
    pub model: String,
    pub batch: usize,
    /// Row after row.
    pub ids: Vec<u32>,
    /// Of each id, if known. Padding has a negative one.
    pub positions: Option<Vec<i64>>,
    /// The length of each sequence that is packed into the one row, if known.
    pub lengths: Option<Vec<usize>>,
    /// For each row of the logits, the index of its id. Otherwise they are for the last ones.
    pub logit_rows: Option<Vec<usize>>,
    /// For each id, the part of the cache that it goes to, if each sequence has its own.
    pub streams: Option<Vec<i64>>,
    /// What tells the cache as the pass found it, and as it left it, where the cache could be marked.
    pub marks: [Option<i64>; 2],
    /// In the order in which they were made. The logits are [`Role::HEAD`].
    pub tensors: Vec<(String, Tensor)>,
    /// Whether the cache has changed since the last pass in a way that no pass shows.
    pub follows_gap: bool,
}

/// One sequence's tensors, most of them `[tokens, width]`.
#[derive(Clone, Default)]
pub struct Sequence {
    pub ids: Vec<u32>,
    pub prefill: usize,
    /// The token of each row of the logits.
    pub logit_rows: Vec<usize>,
    pub tensors: Vec<(String, Tensor)>,
}

#[derive(Default)]
pub struct Request {
    /// The sequences that ran together. There may be none.
    pub sequences: Vec<Sequence>,
    /// Whether it is more than a warm-up.
    pub is_real: bool,
    /// The index of its first pass.
    pub first_pass: usize,
    /// Where the first pass after the request starts that continues no known sequence.
    pub stray: Option<usize>,
    pub notes: Vec<String>,
}

/// The last request among the passes of each rank, leaving warm-ups and health checks out.
pub fn last_request(ranks: &[Vec<Pass>]) -> Request {
    let mut requests = ranks.iter().map(|passes| of_one_rank(passes));
    let Some(mut request) = requests.next() else { return Request::default() };
    let mut by_rank: Vec<_> = request.sequences.drain(..).map(|own| vec![own]).collect();
    for (rank, other) in requests.enumerate() {
        for sequence in other.sequences {
            // Data-parallel ranks run sequences of their own.
            let is_same = |parts: &&mut Vec<Sequence>| {
                parts.len() == rank + 1 && parts[0].ids == sequence.ids
            };
            match by_rank.iter_mut().find(is_same) {
                Some(parts) => parts.push(sequence),
                None => by_rank.push(vec![sequence]),
            }
        }
    }
    Request { sequences: by_rank.into_iter().map(side_by_side).collect(), ..request }
}

fn of_one_rank(passes: &[Pass]) -> Request {
    let Joined { mut sequences, mut strays } = sequences::join(passes);
    let is_real = |runs: &[Run]| is_real(passes, runs);
    // Single tokens at position 0 may be decode steps that lost their place. A health check repeats.
    let start =
        sequences.iter().rposition(|runs| is_real(runs)).map_or(sequences.len(), |at| at + 1);
    let lone =
        sequences[start..].iter().filter(|runs| runs.len() == 1 && runs[0].tokens.len() == 1);
    let lone: BTreeMap<_, _> =
        lone.map(|runs| (passes[runs[0].pass].ids[runs[0].tokens.start], runs[0].pass)).collect();
    strays.extend(lone.values().min().filter(|_| lone.len() > 1).map(|&pass| (pass, 0)));
    if sequences.iter().any(|runs| is_real(runs)) {
        sequences.retain(|runs| is_real(runs));
    }
    // A draft model has fewer tensors than the one that it serves.
    let size = |runs: &[Run]| passes[runs[0].pass].tensors.len();
    let last_pass = |runs: &[Run]| runs[runs.len() - 1].pass;
    let largest = sequences.iter().map(|runs| size(runs)).max().unwrap_or(0);
    let last = sequences.iter().filter(|runs| 2 * size(runs) > largest);
    let last = last.max_by_key(|runs| last_pass(runs));
    let stray = |after: Option<usize>| {
        strays.iter().find(|(pass, _)| Some(*pass) > after).map(|(_, position)| *position)
    };
    let Some(last) = last else { return Request { stray: stray(None), ..Request::default() } };

    // A request that starts from another's cached prefix shares that one's runs.
    let runs_beside = |other: &&Vec<Run>| {
        let beside =
            |run: &Run| last.iter().any(|own| own.pass == run.pass && own.slot != run.slot);
        *other == last || other.iter().any(beside)
    };
    let chosen: Vec<_> = sequences.iter().filter(runs_beside).collect();
    let mut request = Request {
        is_real: is_real(last) || passes[last[0].pass].ids.is_empty(),
        first_pass: chosen.iter().map(|runs| runs[0].pass).min().unwrap_or(0),
        stray: stray(Some(last_pass(last))),
        ..Request::default()
    };
    let mut dropped = BTreeSet::new();
    request.sequences = chosen.into_iter().map(|runs| gather(passes, runs, &mut dropped)).collect();
    dropped.retain(|name| super::dump::is_stage(name));
    if !dropped.is_empty() {
        let names = some_of(&Vec::from_iter(dropped), 3);
        request
            .notes
            .push(format!("not compared, as some pass lacks a row for each token: {names}"));
    }
    request
}

fn is_real(passes: &[Pass], runs: &[Run]) -> bool {
    let ids = runs.iter().flat_map(|run| &passes[run.pass].ids[run.tokens.clone()]);
    BTreeSet::from_iter(ids).len() >= MIN_DISTINCT_IDS
}

/// Joins the rows of `runs`. The tensors that lack some go to `dropped`.
fn gather(passes: &[Pass], runs: &[Run], dropped: &mut BTreeSet<String>) -> Sequence {
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    for run in runs {
        let (pass, start) = (&passes[run.pass], sequence.ids.len());
        sequence.ids.extend(&pass.ids[run.tokens.clone()]);
        if run.tokens.len() > 1 || start == 0 {
            sequence.prefill = sequence.ids.len();
        }
        if let Some((tokens, rows)) = rows::logits(pass, run) {
            sequence.logit_rows.extend(tokens.iter().map(|token| start + token));
            logits.push(rows);
        }
    }
    let by_name = |run: &Run| -> BTreeMap<_, _> {
        passes[run.pass].tensors.iter().map(|(name, tensor)| (name, tensor)).collect()
    };
    let tables: Vec<_> = runs.iter().map(by_name).collect();
    for (name, _) in &passes[runs[0].pass].tensors {
        let parts = runs.iter().zip(&tables).filter_map(|(run, table)| {
            Some(rows::Part { pass: &passes[run.pass], run, tensor: table.get(name)? })
        });
        let joined = match name == Role::HEAD {
            true => continue,
            false => rows::join(&parts.collect::<Vec<_>>(), runs.len()),
        };
        match joined {
            Some(tensor) => sequence.tensors.push((name.clone(), tensor)),
            None => drop(dropped.insert(name.clone())),
        }
    }
    sequence.tensors.extend(rows::stack(&logits).map(|logits| (Role::HEAD.into(), logits)));
    sequence
}

/// The name under which a trace keeps one rank's part of `name`.
pub fn of_rank(name: &str, rank: usize) -> String {
    format!("rank{rank}/{name}")
}

/// The rank that `stored` is a part of, if any, and its name there.
pub fn rank_of(stored: &str) -> (Option<usize>, &str) {
    let parts = stored.strip_prefix("rank").and_then(|rest| rest.split_once('/'));
    let parsed = parts.and_then(|(rank, name)| Some((Some(rank.parse().ok()?), name)));
    parsed.unwrap_or((None, stored))
}

/// Keeps one copy of what all ranks have alike, or only some have, and each rank's part of the rest.
pub fn side_by_side(mut ranks: Vec<Sequence>) -> Sequence {
    let mut first = ranks.remove(0);
    let others: Vec<BTreeMap<_, _>> =
        ranks.into_iter().map(|rank| rank.tensors.into_iter().collect()).collect();
    for (name, tensor) in std::mem::take(&mut first.tensors) {
        let parts: Option<Vec<_>> = others.iter().map(|rank| rank.get(&name)).collect();
        match parts.filter(|parts| parts.iter().any(|part| **part != tensor)) {
            Some(parts) => {
                let all = [&tensor].into_iter().chain(parts).cloned().enumerate();
                first.tensors.extend(all.map(|(rank, part)| (of_rank(&name, rank), part)));
            }
            None => first.tensors.push((name, tensor)),
        }
    }
    first
}

impl Request {
    /// The trace of an importer's passes. `stage_of` knows the stages of some tensors.
    ///
    /// # Panics
    /// If it has no sequence.
    pub fn into_trace(
        self,
        path: &Path,
        producer: &str,
        stage_of: impl Fn(&str) -> Option<String>,
    ) -> Result<Trace> {
        let (tensors, batch) = padded(self.sequences);
        let order = tensors.iter().map(|(name, _)| name.clone()).collect();
        let mut trace = Trace::of_dump(path, producer, tensors.into_iter().collect(), stage_of)?;
        trace.order = order;
        trace.origin.notes = self.notes;
        trace.set_steps(batch)?;
        Ok(trace)
    }
}

#[cfg(test)]
mod tests;
