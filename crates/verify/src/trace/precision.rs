//! Which float type the engine behind a trace computed in.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::FloatTypeExt;

use super::Trace;
use crate::Result;
use crate::tolerance::precision::{coarser, narrow_roundoff, of_values};

impl Trace {
    /// The coarsest type among `tensors`. The values of `lookups`, such as the embedding, have the
    /// precision of the weights and not of the engine, so for those only the stored type counts.
    pub(crate) fn precision<'a>(
        &self,
        tensors: impl Iterator<Item = &'a str>,
        lookups: &[&str],
    ) -> Result<FloatType> {
        if let Some(dtype) = self.dtype {
            return Ok(dtype);
        }
        let mut coarsest = FloatType::F32;
        for name in tensors {
            let tensor = self.tensor(name)?;
            let stored = FloatType::of(tensor.dtype).unwrap_or(FloatType::F32);
            coarsest = coarser(coarsest, stored);
            if coarsest == FloatType::Bf16 {
                break;
            }
            if !lookups.contains(&name) && narrow_roundoff(tensor.dtype) == 0.0 {
                coarsest =
                    coarser(coarsest, of_values(&tensor.to_f32().unwrap_or_default(), stored));
            }
        }
        Ok(coarsest)
    }
}
