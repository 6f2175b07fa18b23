//! Cuts a run's tokens out of a pass's tensors, wherever their axis lies.

use std::ops::Range;

use bloomery_checkpoint::internal::{Role, Tensor};

use super::Pass;
use super::sequences::Run;

/// One pass's share of a sequence's tensor.
pub struct Part<'a> {
    pub pass: &'a Pass,
    pub run: &'a Run,
    pub tensor: &'a Tensor,
}

impl Part<'_> {
    /// Its row of the batch, and its tokens within that row.
    fn place(&self) -> (usize, Range<usize>) {
        let (width, tokens) = (self.width(), &self.run.tokens);
        let row = tokens.start / width.max(1);
        (row, tokens.start - row * width..tokens.end - row * width)
    }

    fn width(&self) -> usize {
        self.pass.ids.len() / self.pass.batch
    }

    /// Whether the tensor keeps the batch as its first axis, and does not fold it into the tokens.
    fn is_by_row(&self) -> bool {
        self.pass.batch > 1 && self.tensor.shape.first() == Some(&self.pass.batch)
    }

    fn has_tokens_at(&self, axis: usize) -> bool {
        let size = if self.is_by_row() { self.width() } else { self.pass.ids.len() };
        let is_batch = self.is_by_row() && axis == 0 && self.width() > 1;
        !is_batch && self.tensor.shape.get(axis) == Some(&size)
    }

    fn rows(&self, axis: usize) -> Tensor {
        let (row, tokens) = self.place();
        match self.is_by_row() {
            true if self.width() == 1 => along(self.tensor, 0, row..row + 1),
            true => along(&entry(self.tensor, row), axis, tokens),
            false => along(self.tensor, axis, self.run.tokens.clone()),
        }
    }
}

/// One sequence's tensor, from its `parts` in `runs` passes.
pub fn join(parts: &[Part], runs: usize) -> Option<Tensor> {
    let first = &parts[0];
    let is_whole = first.run.tokens.len() == first.pass.ids.len();
    if first.tensor.dtype.bitsize() < 8 || first.tensor.data.is_empty() {
        return None;
    }
    let mut axes = 0..first.tensor.shape.len();
    let axis = axes.find(|&axis| parts.iter().all(|part| part.has_tokens_at(axis)));
    match axis {
        _ if is_whole && runs == 1 => Some(first.tensor.clone()),
        Some(axis) if parts.len() == runs => {
            stack(&parts.iter().map(|part| part.rows(axis)).collect::<Vec<_>>())
        }
        // Such as an image, which only the first pass reads.
        None if parts.len() == 1 && is_whole => Some(first.tensor.clone()),
        None if parts.len() == 1 && first.is_by_row() => Some(entry(first.tensor, first.place().0)),
        _ => None,
    }
}

/// The rows of the pass's logits that belong to `run`, and the index in it of each one's token.
pub fn logits(pass: &Pass, run: &Run) -> Option<(Vec<usize>, Tensor)> {
    let (_, tensor) = pass.tensors.iter().find(|(name, _)| name == Role::HEAD)?;
    let width = *tensor.shape.last().filter(|&&width| width > 0)?;
    let (count, row_length) =
        (tensor.shape.iter().product::<usize>() / width, pass.ids.len() / pass.batch);
    let tokens: Vec<_> = match &pass.logit_rows {
        Some(rows) if rows.len() == count => rows.iter().copied().map(Some).collect(),
        // A packed batch has a row for the last token of each sequence.
        None if pass.batch == 1 && count == run.slot.1 && (2..row_length).contains(&count) => {
            (0..count).map(|slot| (slot == run.slot.0).then_some(run.tokens.end - 1)).collect()
        }
        None if count.is_multiple_of(pass.batch) && count <= pass.ids.len() => {
            let kept = count / pass.batch;
            let is_known = kept == row_length || run.slot.1 <= pass.batch;
            let token = |at: usize| (at / kept + 1) * row_length - kept + at % kept;
            (0..count).map(|at| is_known.then(|| token(at))).collect()
        }
        _ => return None,
    };
    let own = tokens.into_iter().enumerate().filter_map(|(row, token)| {
        token
            .filter(|token| run.tokens.contains(token))
            .map(|token| (token - run.tokens.start, row))
    });
    let flat = Tensor { shape: vec![count, width], ..tensor.clone() };
    let mut own: Vec<_> = own.collect();
    own.sort_unstable();
    let rows: Vec<_> = own.iter().map(|&(_, row)| along(&flat, 0, row..row + 1)).collect();
    Some((own.into_iter().map(|(token, _)| token).collect(), stack(&rows)?))
}

/// Entry `index` of the first axis, which stays as an axis of 1.
pub fn entry(tensor: &Tensor, index: usize) -> Tensor {
    let shape = [&[1], &tensor.shape[1..]].concat();
    Tensor { shape, ..along(tensor, 0, index..index + 1) }
}

/// The entries `range` of `axis`, as `[entries, all the rest]`.
pub fn along(tensor: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let [outer, inner] = [&tensor.shape[..axis], &tensor.shape[axis + 1..]]
        .map(|axes| axes.iter().product::<usize>());
    let (size, bytes) = (tensor.shape[axis], inner * tensor.dtype.bitsize() / 8);
    let data = if outer == 1 {
        tensor.data.slice(range.start * bytes..range.end * bytes)
    } else {
        let starts = range.clone().flat_map(|at| (0..outer).map(move |o| (o * size + at) * bytes));
        starts.map(|start| &tensor.data[start..][..bytes]).collect::<Vec<_>>().concat().into()
    };
    Tensor::new(tensor.dtype, &[range.len(), outer * inner], data)
}

/// `parts` one after the other along their first axis, if they are alike in the rest.
pub fn stack(parts: &[Tensor]) -> Option<Tensor> {
    let (first, others) = parts.split_first()?;
    let fits =
        |part: &Tensor| part.dtype == first.dtype && part.shape.get(1..) == first.shape.get(1..);
    if others.is_empty() {
        return Some(first.clone());
    }
    (!first.shape.is_empty() && others.iter().all(fits)).then(|| {
        let rows = parts.iter().map(|part| part.shape[0]).sum();
        let data = parts.iter().map(|part| &part.data[..]).collect::<Vec<_>>().concat();
        Tensor::new(first.dtype, &[&[rows], &first.shape[1..]].concat(), data)
    })
}
