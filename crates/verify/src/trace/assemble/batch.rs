//! A trace that holds a batch: its ids and its tensors have a row for each sequence, or the
//! sequences are packed into one.

use std::collections::{BTreeMap, BTreeSet};

use bloomery_checkpoint::internal::{Dtype, Role, Tensor};

use super::sequences::{self, Joined};
use super::{Pass, Sequence, gather, rows};
use crate::Result;
use crate::trace::{IDS, Tensors, Trace};

const MASK: &str = "attention_mask";
const POSITIONS: &str = "position_ids";
const BOUNDARIES: &str = "cu_seqlens";

/// What the shapes do not say of each sequence. A list is empty if it is not stated.
#[derive(Clone, Default)]
pub struct Batch {
    pub prefill: Vec<usize>,
    /// The tokens that have logits. Their rows come first.
    pub logit_rows: Vec<Vec<usize>>,
}

/// The tensors of a trace that holds `sequences`, padded on the right if there are several.
pub fn padded(mut sequences: Vec<Sequence>) -> (Vec<(String, Tensor)>, Batch) {
    let batch = Batch {
        prefill: sequences.iter().map(|own| own.prefill).collect(),
        logit_rows: sequences.iter().map(|own| own.logit_rows.clone()).collect(),
    };
    let integers = |values: Vec<i64>| Tensor::from_i64(&values);
    let is_batch = sequences.len() > 1;
    for Sequence { ids, tensors, .. } in sequences.iter_mut().filter(|own| !own.ids.is_empty()) {
        let inputs = [(IDS.into(), integers(ids.iter().map(|&id| id.into()).collect()))];
        tensors.splice(..0, inputs);
        tensors.extend(is_batch.then(|| (MASK.into(), integers(vec![1; ids.len()]))));
    }
    if !is_batch {
        return (sequences.remove(0).tensors, batch);
    }
    let tables: Vec<BTreeMap<_, _>> = sequences
        .iter()
        .map(|own| own.tensors.iter().map(|(name, x)| (name, x)).collect())
        .collect();
    let stacked = |(name, _): &(String, Tensor)| {
        let parts: Vec<_> = tables.iter().map(|table| table.get(name)).collect::<Option<_>>()?;
        let longest = parts.iter().map(|part| part.shape.first()).max()??;
        let pad = |part: &&&Tensor| {
            let mut data = part.data.to_vec();
            data.resize(data.len() / part.shape[0] * longest, 0);
            // What has no row for each token still has its own axis of the batch.
            let axes: &[usize] = if part.shape.len() > 2 { &[1] } else { &[1, *longest] };
            Tensor::new(part.dtype, &[axes, &part.shape[1..]].concat(), data)
        };
        let fits = |part: &&&Tensor| part.shape.len() <= 2 || *longest == 1;
        let parts = parts.iter().all(fits).then(|| parts.iter().map(pad).collect::<Vec<_>>())?;
        Some((name.clone(), rows::stack(&parts)?))
    };
    (sequences[0].tensors.iter().filter_map(stacked).collect(), batch)
}

impl Trace {
    /// Sets how each sequence ran.
    pub(crate) fn set_steps(&mut self, batch: Batch) -> Result<()> {
        let rows = self.batch_ids.as_ref().map_or(1, |ids| ids.shape[0]);
        let is_in_order = |tokens: &Vec<usize>| tokens.is_sorted_by(|a, b| a < b);
        if ![0, 1, rows].contains(&batch.prefill.len())
            || ![0, rows].contains(&batch.logit_rows.len())
            || !batch.logit_rows.iter().all(is_in_order)
        {
            let problem =
                format!("has a `prefill` or `logit_rows` that does not fit its {rows} sequences");
            return Err(self.error(problem, "docs/trace.md gives their form"));
        }
        if rows == 1 {
            self.prefill = batch.prefill.first().copied().filter(|&tokens| tokens > 0);
            self.stored_logits = batch.logit_rows.first().cloned().filter(|rows| !rows.is_empty());
        }
        self.batch = batch;
        Ok(())
    }

    /// A trace for each of its sequences. With `keeps_mask`, one sequence keeps its padding.
    pub(crate) fn sequences(&self, keeps_mask: bool) -> Result<Vec<Self>> {
        let (mut pass, used) = self.as_pass()?;
        let width = pass.ids.len() / pass.batch;
        let is_plain = |positions: &Vec<i64>| positions.iter().copied().eq(0..width as i64);
        let is_masked = used == [MASK] && keeps_mask;
        if pass.batch == 1 && (is_masked || pass.positions.as_ref().is_none_or(is_plain)) {
            return Ok(vec![self.clone()]);
        }
        let is_input = |name: &&String| [MASK, POSITIONS, BOUNDARIES].contains(&name.as_str());
        let views = self.views.values().flat_map(|view| &view.parts);
        let stored =
            self.names.values().filter(|name| !self.views.contains_key(*name)).chain(views);
        let logits = self.names.get(Role::HEAD).filter(|name| !self.views.contains_key(*name));
        for name in BTreeSet::from_iter(stored.filter(|name| !is_input(name))) {
            let own = if Some(name) == logits { Role::HEAD } else { name };
            pass.tensors.push((own.into(), self.stored_tensor(name)?));
        }
        let passes = [pass];
        let Joined { sequences, .. } = sequences::join(&passes);
        if sequences.len() < passes[0].batch {
            let problem = format!("has a row of `{MASK}` that keeps no token, or keeps some apart");
            return Err(self.error(problem, "pad each sequence on its left or on its right"));
        }
        let of_row = |(row, runs): (usize, &Vec<_>)| {
            let mut dropped = BTreeSet::new();
            let mut sequence = gather(&passes, runs, &mut dropped);
            if let Some(tokens) = self.batch.logit_rows.get(row) {
                self.take_stated_logits(&mut sequence, row, tokens)?;
            }
            let stated = self.batch.prefill.get(row).or(self.batch.prefill.first());
            // One number counts the padding too.
            let is_shared = self.batch.prefill.len() < sequences.len();
            let padding = if is_shared { runs[0].tokens.start % width } else { 0 };
            sequence.prefill =
                stated.map_or(sequence.prefill, |all| all.saturating_sub(padding).max(1));
            Ok(self.of_sequence(sequence, dropped))
        };
        sequences.iter().enumerate().map(of_row).collect()
    }

    /// Its ids and their positions, with the names of the tensors that gave those.
    fn as_pass(&self) -> Result<(Pass, Vec<&'static str>)> {
        let batch = self.batch_ids.as_ref().map_or(1, |ids| ids.shape[0]);
        let all = self.batch_ids.as_ref().and_then(Tensor::to_i64);
        let ids = all.map_or(self.ids.clone(), |all| all.iter().map(|&id| id as u32).collect());
        let read = |name: &str| -> Result<Option<Vec<i64>>> {
            let tensor = self.has(name).then(|| self.tensor(name)).transpose()?;
            Ok(tensor.and_then(|tensor| match tensor.dtype {
                Dtype::BOOL | Dtype::U8 | Dtype::I8 => {
                    Some(tensor.data.iter().map(|&x| x.into()).collect())
                }
                _ => tensor
                    .to_i64()
                    .or_else(|| Some(tensor.to_f32()?.iter().map(|&x| x as i64).collect())),
            }))
        };
        let fits = |values: &Vec<i64>| values.len() == ids.len() && !ids.is_empty();
        let ends = read(BOUNDARIES)?.filter(|ends| {
            ends.is_sorted() && ends.first() == Some(&0) && ends.last() == Some(&(ids.len() as i64))
        });
        let mask = read(MASK)?.filter(|mask| fits(mask) && mask.contains(&0));
        let restarts =
            read(POSITIONS)?.filter(|all| fits(all) && all[0] == 0 && all[1..].contains(&0));
        let (positions, used) = match (mask, ends, restarts) {
            (Some(mask), ..) => {
                let count = |seen: &mut i64, &kept: &i64| {
                    *seen += i64::from(kept != 0);
                    Some(if kept != 0 { *seen - 1 } else { -1 })
                };
                let rows = mask.chunks(ids.len() / batch);
                (Some(rows.flat_map(|row| row.iter().scan(0, count)).collect()), vec![MASK])
            }
            (_, Some(ends), _) if batch == 1 => (
                Some(ends.windows(2).flat_map(|pair| 0..pair[1] - pair[0]).collect()),
                vec![BOUNDARIES],
            ),
            (.., Some(positions)) if batch == 1 => (Some(positions), vec![POSITIONS]),
            _ => (None, Vec::new()),
        };
        Ok((Pass { batch, ids, positions, ..Pass::default() }, used))
    }

    /// Replaces the logits of `sequence` by the first rows that are stored for it.
    fn take_stated_logits(
        &self,
        sequence: &mut Sequence,
        row: usize,
        tokens: &[usize],
    ) -> Result<()> {
        sequence.tensors.retain(|(name, _)| name != Role::HEAD);
        let stored = self.has(Role::HEAD).then(|| self.tensor(Role::HEAD)).transpose()?;
        let fits = |all: &Tensor| matches!(all.shape[..], [batch, rows, _] if row < batch && tokens.len() <= rows);
        if let Some(all) = stored.filter(|all| fits(all) && !tokens.is_empty()) {
            let own = rows::along(&rows::entry(&all, row), 1, 0..tokens.len());
            sequence.tensors.push((Role::HEAD.into(), own));
        }
        sequence.logit_rows = tokens.into();
        Ok(())
    }

    /// This trace, with the tokens and the tensors of `sequence`.
    fn of_sequence(&self, sequence: Sequence, dropped: BTreeSet<String>) -> Self {
        let mut tensors: BTreeMap<_, _> = sequence.tensors.into_iter().collect();
        let logits = self.names.get(Role::HEAD).filter(|name| !self.views.contains_key(*name));
        if let Some((name, tensor)) =
            logits.and_then(|name| Some((name, tensors.remove(Role::HEAD)?)))
        {
            tensors.insert(name.clone(), tensor);
        }
        for (name, _) in &self.inputs {
            // A model takes these as `[1, tokens]`.
            if let Some(ids) =
                tensors.get_mut(name).filter(|own| own.shape == [sequence.ids.len(), 1])
            {
                ids.shape.reverse();
            }
        }
        let mut trace = Self { batch_ids: None, batch: Batch::default(), ..self.clone() };
        trace.views.retain(|_, view| view.parts.iter().all(|part| tensors.contains_key(part)));
        trace.names.retain(|_, name| tensors.contains_key(name) || trace.views.contains_key(name));
        trace.inputs.retain(|name, value| !value.is_null() || tensors.contains_key(name));
        trace.left_out.extend(dropped);
        trace.stored_logits = logits.map(|_| sequence.logit_rows);
        (trace.ids, trace.prefill) = (sequence.ids, Some(sequence.prefill));
        Self { tensors: Tensors::Memory(tensors), ..trace }
    }
}
