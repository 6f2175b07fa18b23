//! The input for comparing two models when the user gives none.

use bloomery_checkpoint::Model;

use crate::Result;

/// Prose, digits and code, so that many kinds of token are exercised.
pub const PROBE: &str = "The harbour froze in 1709, and for eleven weeks no ship could leave. \
    Merchants kept ledgers of what spoiled first.\ndef total(xs): return sum(xs)";

/// Enough positions for a wrong rope to show, and few enough to be quick.
const MAX_TOKENS: usize = 48;

/// The probe's ids, or seeded ids where the model has no tokenizer.
pub fn probe_ids(model: &Model) -> Result<Vec<u32>> {
    let vocab_size = model.settings.vocab_size as u32;
    let mut ids = model
        .tokenizer()?
        .map(|tokenizer| tokenizer.encode(PROBE))
        .transpose()?
        .unwrap_or_default();
    if ids.is_empty() {
        let mut rng = fastrand::Rng::with_seed(0);
        ids = (0..MAX_TOKENS).map(|_| rng.u32(..vocab_size)).collect();
    }
    ids.truncate(MAX_TOKENS);
    Ok(ids)
}
