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
        let mut values = tensor.to_f32().unwrap_or_default();
        if name == Role::HEAD {
            values.retain(|&x| x > MASKED_LOGIT);
        }
        Ok(coarser(stored, of_values(&values, stored)))
    }
}
