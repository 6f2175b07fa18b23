//! The input for comparing two models when the user gives none.

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Generic, Place, Settings, StageKind};
use bloomery_runtime::internal::Image;

use super::Side;
use crate::Result;
use crate::replay::torch::ModelInfo;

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
    let positions = model.module_at(Place::outer(StageKind::PositionEmbedding));
    ids.truncate(positions.map_or(MAX_TOKENS, |table| table.role.shape[0].min(MAX_TOKENS)));
    Ok(ids)
}

/// The ids to run an engine on, to compare it with `reference`.
pub fn ids_for(reference: Side) -> Result<Vec<u32>> {
    let text = || reference.tokenizer().ok().flatten()?.encode(PROBE).ok();
    Ok(match reference {
        Side::Model(model) => probe_ids(model)?,
        Side::Trace(trace) if !trace.ids.is_empty() => trace.ids.clone(),
        // Any vocabulary has these.
        _ => {
            text().unwrap_or_else(|| (0..MAX_TOKENS as u32 / 2).map(|at| 3 + at * 7 % 29).collect())
        }
    })
}

/// The probe's ids for a model that PyTorch runs. With none, it draws its own.
pub fn probe_of(stored: Option<&Generic>, about: &ModelInfo) -> Vec<u32> {
    // Tensors can be compared without a tokenizer, so one that cannot be read is no error.
    let tokenizer = stored.and_then(|model| model.tokenizer().ok().flatten());
    let ids = tokenizer.and_then(|tokenizer| tokenizer.encode(PROBE).ok()).unwrap_or_default();
    let known =
        ids.into_iter().filter(|&id| about.vocabulary.is_none_or(|size| (id as usize) < size));
    known.take(about.positions.map_or(MAX_TOKENS, |limit| limit.min(MAX_TOKENS))).collect()
}

/// One tile of seeded noise, if the model takes images. Its tokens are put into `ids`.
pub(crate) fn probe_image(settings: &Settings, ids: &mut Vec<u32>) -> Option<Image> {
    let vision = settings.vision.as_ref()?;
    let (token, size) = (vision.image_token?, vision.tiling.size);
    ids.retain(|&id| id != token);
    let at = ids.len().min(1);
    ids.splice(at..at, vec![token; vision.tokens_per_tile()]);
    let mut rng = fastrand::Rng::with_seed(0);
    Some(Image {
        tiles: 1,
        size,
        pixels: (0..3 * size * size).map(|_| 4.0 * rng.f32() - 2.0).collect(),
    })
}
