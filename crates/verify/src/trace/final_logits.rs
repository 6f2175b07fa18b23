//! Whether a trace's logits are the head's output, or the model's own.
//!
//! They differ where a model divides or soft-caps them after its head. Their values are never asked
//! which they are, as an engine that has lost the cap would then pass. Only a tensor that was taken
//! from the head's module comes before it.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Logits, Role};

use super::Trace;
use super::dump::Kind;
use crate::Result;
use crate::tolerance::precision::{coarser, roundoff, underflow};
use crate::tolerance::thresholds::ROUNDINGS_IN_SOFT_CAP;

/// The names of a model's own output.
const FINAL: [&str; 2] = ["result", "logits"];
/// The logits that are decoded at a time.
const PIECE: usize = 1 << 16;

impl Trace {
    /// Whether the stage `lm_head` holds the model's final logits.
    pub(crate) fn has_final_logits(&self) -> bool {
        let Some(stored) = self.names.get(Role::HEAD) else { return false };
        let stored = self.views.get(stored).map_or(stored, |view| &view.parts[0]);
        self.origin.gives_final_logits
            || matches!(self.origin.kind, Kind::Capture(_) | Kind::LlamaLogits | Kind::EdgeLlm(_))
            || self.result.as_ref() == Some(stored)
            || !stored.contains(Role::HEAD)
    }

    /// Whether what follows the head can be checked, or has been.
    pub(crate) fn shows_final_logits(&self) -> bool {
        self.has_final_logits() || self.origin.final_logits_agree
    }

    /// Where the final logits are recorded beside the head's output, checks that `logits` makes the
    /// one from the other. If it does not, or is unknown, the final ones are compared.
    pub(crate) fn check_final_logits(&mut self, logits: Option<Logits>) -> Result<()> {
        let name = FINAL.into_iter().find(|name| self.has(name));
        let Some(name) = name.filter(|_| self.has(Role::HEAD) && !self.has_final_logits()) else {
            return Ok(());
        };
        if self.tensor(name)?.shape.last() != self.tensor(Role::HEAD)?.shape.last() {
            return Ok(());
        }
        if logits.map(|logits| self.follows_from_head(name, logits)).transpose()? == Some(true) {
            self.names.remove(name);
            self.origin.final_logits_agree = true;
            return Ok(());
        }
        self.rename(vec![(self.names[name].clone(), Role::HEAD.into())])
    }

    /// Two traces that have no model. If one has only final logits, the other's are compared with them.
    pub(crate) fn with_like_logits(traces: [&Self; 2]) -> Result<[Self; 2]> {
        let mut traces = traces.map(Self::clone);
        if traces.iter().any(Self::has_final_logits) {
            traces.iter_mut().try_for_each(|trace| trace.check_final_logits(None))?;
        }
        Ok(traces)
    }

    fn follows_from_head(&self, name: &str, logits: Logits) -> Result<bool> {
        let [head, last] = [self.tensor(Role::HEAD)?, self.tensor(name)?];
        let types = FloatType::of(head.dtype).zip(FloatType::of(last.dtype));
        let Some((of_head, of_last)) = types.filter(|_| head.shape == last.shape) else {
            return Ok(false);
        };
        let dtype = coarser(self.precision(Role::HEAD, false)?, of_last);
        // The divisor takes one more.
        let relative = (ROUNDINGS_IN_SOFT_CAP + 1.0) * roundoff(dtype);
        let absolute = underflow(dtype) * (1.0 + logits.soft_cap.unwrap_or(0.0));
        let decode = |dtype: FloatType, bytes: &[u8]| {
            let mut values = vec![0.0; bytes.len() / dtype.bytes()];
            dtype.decode(bytes, &mut values);
            values
        };
        let mut pieces = head
            .data
            .chunks(PIECE * of_head.bytes())
            .zip(last.data.chunks(PIECE * of_last.bytes()));
        Ok(pieces.all(|(head, last)| {
            let expected = decode(of_head, head).into_iter().map(|x| logits.finish(x));
            expected
                .zip(decode(of_last, last))
                .all(|(a, b)| (a - b).abs() <= relative * a.abs() + absolute)
        }))
    }
}
