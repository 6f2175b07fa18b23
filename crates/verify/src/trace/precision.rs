//! Which float type the engine behind a trace computed in.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Role};

use super::Trace;
use crate::Result;
use crate::tolerance::precision::{coarser, narrow_roundoff, of_values};
use crate::tolerance::thresholds::MASKED_LOGIT;

impl Trace {
    /// The coarsest type that the tensor `name` passed through. The values of a lookup, such as the
    /// embedding, have the precision of the weights and not of the engine, so there only the stored
    /// type counts.
    pub(crate) fn precision(&self, name: &str, is_lookup: bool) -> Result<FloatType> {
        if let Some(dtype) = self.dtype {
            return Ok(dtype);
        }
        let tensor = self.tensor(name)?;
        let stored = FloatType::of(tensor.dtype).unwrap_or(FloatType::F32);
        if is_lookup || stored == FloatType::Bf16 || narrow_roundoff(tensor.dtype) > 0.0 {
            return Ok(stored);
        }
        let of = |mut values: Vec<f32>| {
            values.retain(|&x| name != Role::HEAD || x > MASKED_LOGIT);
            coarser(stored, of_values(&values, stored))
        };
        let pieces = if name == Role::HEAD { self.logit_pieces()? } else { Vec::new() };
        if pieces.len() > 1 {
            let of_piece = |rows| Ok(of(self.logit_rows(rows)?.values().to_vec()));
            let found: Vec<_> = pieces.into_iter().map(of_piece).collect::<Result<_>>()?;
            if found.iter().all(|&dtype| dtype == found[0]) {
                return Ok(found[0]);
            }
        }
        Ok(of(tensor.to_f32().unwrap_or_default()))
    }
}
