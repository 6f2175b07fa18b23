//! Reads a trace's logits a few tokens at a time.

use std::collections::BTreeSet;
use std::ops::Range;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Role};
use bloomery_runtime::internal::{Matrix, logit_pieces};

use super::Trace;
use crate::{Result, columns};

impl Trace {
    /// The type and width of the logits, if they are stored as `[tokens, width]` in a usual type.
    fn plain_logits(&self) -> Result<Option<(FloatType, usize)>> {
        let (tensor, tokens) = (self.tensor(Role::HEAD)?, self.stored_rows(Role::HEAD)?.len());
        Ok(match tensor.shape[..] {
            [rows, width] | [1, rows, width] if rows == tokens && width > 0 => {
                FloatType::of(tensor.dtype).zip(Some(width))
            }
            _ => None,
        })
    }

    /// The rows of each piece of the logits. Unless they are large, one piece has them all.
    pub(crate) fn logit_pieces(&self) -> Result<Vec<Range<usize>>> {
        let width = self.plain_logits()?.map_or(0, |(_, width)| width);
        Ok(logit_pieces(self.rows(Role::HEAD)?.len(), width))
    }

    /// Some of the rows that [`Self::readings`] gives for the logits.
    pub(crate) fn logit_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        let rows: Vec<_> = rows.into_iter().collect();
        let Some((dtype, width)) = self.plain_logits()? else {
            return Ok(columns::gather_rows(&self.readings(Role::HEAD)?[0], &rows));
        };
        let kept = BTreeSet::from_iter(self.rows(Role::HEAD)?);
        let stored = self.stored_rows(Role::HEAD)?.into_iter().enumerate();
        let places: Vec<_> = stored.filter(|(_, token)| kept.contains(token)).collect();
        // The map goes at the end, and with it the pages that were read.
        let (tensor, bytes) = (self.tensor(Role::HEAD)?, width * dtype.bytes());
        let mut logits = Matrix::zeros(rows.len(), width);
        for (row, out) in rows.into_iter().zip(logits.rows_mut()) {
            dtype.decode(&tensor.data[places[row].0 * bytes..][..bytes], out);
        }
        Ok(logits)
    }
}
