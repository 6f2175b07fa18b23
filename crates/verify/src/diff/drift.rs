//! Drift: how far two whole runs are apart at each stage, with all earlier error carried along.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::Role;
use bloomery_runtime::internal::{Matrix, StageId};

use crate::schema::Logits;
use crate::tolerance::measure::{self, Measure};
use crate::tolerance::precision;
use crate::trace::{BoundTrace, Trace};
use crate::{Error, Result, columns};

/// A layer's stages in order, for traces that come with no model. Their number sets the depth, and so
/// the limits.
const LAYER_ORDER: [&str; 27] = [
    ".input_layernorm",
    ".self_attn.wqkv",
    ".self_attn.qkv_proj",
    ".self_attn.q_proj",
    ".self_attn.k_proj",
    ".self_attn.v_proj",
    ".self_attn.q_norm",
    ".self_attn.k_norm",
    ".self_attn.q_rope",
    ".self_attn.k_rope",
    ".self_attn.k_cache",
    ".self_attn.v_cache",
    ".self_attn.o_proj.input",
    ".self_attn.o_proj",
    ".post_attention_layernorm.input",
    ".post_attention_layernorm",
    ".pre_feedforward_layernorm.input",
    ".pre_feedforward_layernorm",
    ".mlp.gate",
    ".mlp.gate_up_proj",
    ".mlp.gate_proj",
    ".mlp.up_proj",
    ".mlp.down_proj.input",
    ".mlp.down_proj",
    ".mlp",
    ".post_feedforward_layernorm",
    "",
];

/// Healthy drift, in unit roundoffs, after `n` stages is taken to be this times √n. Roundings add
/// like a random walk, and attention and the gated product amplify them.
const GROWTH: f32 = 1.0;

/// Stage `id` of both runs, for the tokens that both have.
pub fn pair(
    reference: &BoundTrace,
    engine: &BoundTrace,
    id: StageId,
) -> Result<Option<[Matrix; 2]>> {
    let Some(first) = reference.read(id, None)? else { return Ok(None) };
    let Some(theirs) = engine.read(id, Some(&first))? else { return Ok(None) };

    let square = reference.has_square_heads(id);
    let ours =
        square.then(|| reference.read(id, Some(&theirs))).transpose()?.flatten().unwrap_or(first);
    let tokens = [reference, engine].map(|taps| taps.rows(id));
    if tokens == [None, None] {
        return Ok(Some([ours, theirs]));
    }
    let row = |side: usize, token: usize| {
        tokens[side].map_or(Some(token), |rows| rows.iter().position(|&row| row == token))
    };
    let shared = (0..engine.trace.ids.len()).filter_map(|token| row(0, token).zip(row(1, token)));
    let (our_rows, their_rows): (Vec<_>, Vec<_>) = shared.unzip();
    Ok((!our_rows.is_empty()).then(|| {
        [columns::gather_rows(&ours, &our_rows), columns::gather_rows(&theirs, &their_rows)]
    }))
}

/// The mean KL divergence of the engine's next-token distribution from the reference's, and the
/// share of tokens for which both pick the same.
pub fn logits(reference: &Matrix, engine: &Matrix) -> Logits {
    let width = reference.width().min(engine.width());
    let log_softmax = |row: &[f32]| {
        let row = &row[..width];
        let best = (0..width).fold(0, |best, id| if row[id] > row[best] { id } else { best });
        let shifted = row.iter().map(|&x| f64::from(x) - f64::from(row[best]));
        let total = shifted.clone().map(f64::exp).sum::<f64>().ln();
        (best, shifted.map(|x| x - total).collect::<Vec<_>>())
    };
    let rows = measure::by_row(reference, engine, |_, ours, theirs| {
        let ((a, p), (b, q)) = (log_softmax(ours), log_softmax(theirs));
        // A masked token has no probability, and so no term.
        let terms = p.iter().zip(&q).filter(|(p, _)| **p != f64::NEG_INFINITY);
        let kl = terms.map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        (kl, usize::from(a == b && !kl.is_nan()))
    });
    let (kl, same) = rows.iter().fold((0.0, 0), |sums, row| (sums.0 + row.0, sums.1 + row.1));
    let tokens = reference.tokens() as f64;
    Logits { kl: kl / tokens, top1: same as f64 / tokens }
}

/// Two traces compared with no model to replay them.
pub struct Alone {
    /// The stages that both hold, in order, each with its cosine.
    pub stages: Vec<(String, Measure, f64)>,
    /// The stages that only one holds.
    pub unpaired: Vec<String>,
    pub unknown: Vec<String>,
    pub logits: Option<Logits>,
    pub precisions: [FloatType; 2],
}

pub fn alone(reference: &Trace, engine: &Trace) -> Result<Alone> {
    // A limit that let such noise add up over the layers would let anything pass.
    if let Some(trace) = [reference, engine].into_iter().find(|trace| trace.origin.int8_activations)
    {
        return Err(trace.error(
            "was run with 8-bit activations, whose noise only the model can tell".into(),
            "pass `--model`, or record it with `--set quantize.activations=off`",
        ));
    }
    let mut names: Vec<_> =
        reference.stages().chain(engine.stages()).map(|name| (depth(name), name)).collect();
    names.sort_unstable();
    names.dedup();
    let unknown = names
        .iter()
        .filter(|(depth, _)| depth.is_none())
        .map(|(_, name)| name.to_string())
        .collect();
    let known = names.iter().filter_map(|&(depth, name)| Some((depth?, name)));
    let (shared, unpaired): (Vec<_>, Vec<_>) =
        known.partition(|(_, name)| reference.has(name) && engine.has(name));
    if shared.is_empty() {
        return Err(Error::Incomparable {
            problem: format!(
                "{} and {} have no stage in common, so there is nothing to compare",
                reference.name, engine.name
            ),
            hint: "record the same stages in both, or pass `--model` to replay each",
        });
    }
    let precision =
        |trace: &Trace| trace.precision(shared.iter().map(|(_, name)| *name), &[Role::EMBEDDING]);
    let precisions = [precision(reference)?, precision(engine)?];
    let roundoff = precision::roundoff(precision::coarser(precisions[0], precisions[1]));

    let layers = names
        .iter()
        .filter_map(|(depth, _)| depth.filter(|&d| d < usize::MAX - 1))
        .max()
        .unwrap_or(0);
    let (mut stages, mut found_logits) = (Vec::new(), None);
    for (depth, name) in shared {
        let readings = reference.readings(name)?;
        let theirs = measure::nearest(engine.readings(name)?, readings.first());
        let ours = measure::nearest(readings, Some(&theirs));
        if ours.width() != theirs.width()
            && !(name == Role::HEAD && measure::is_padding(ours.width(), theirs.width()))
        {
            return Err(Error::Incomparable {
                problem: format!(
                    "`{name}` is {} wide in one trace and {} in the other",
                    ours.width(),
                    theirs.width()
                ),
                hint: "the traces must come from models of the same shape",
            });
        }
        // With only the last stages recorded the depth is unknown, so a deep model is assumed.
        let depth = if depth < usize::MAX - 1 {
            depth
        } else if layers > 0 {
            layers
        } else {
            32 * LAYER_ORDER.len()
        };
        let deviation = GROWTH * roundoff * (depth as f32 + 1.0).sqrt();
        let measure = Measure::of(
            &ours,
            &theirs,
            &ours.map(|x| (deviation * x).powi(2)),
            None,
            &BTreeSet::new(),
        );
        stages.push((name.to_owned(), measure, measure::distance(&ours, &theirs).1));
        if name == Role::HEAD {
            found_logits = Some(logits(&ours, &theirs));
        }
    }
    let unpaired = unpaired.into_iter().map(|(_, name)| name.to_owned()).collect();
    Ok(Alone { stages, unpaired, unknown, logits: found_logits, precisions })
}

/// A stage's place in the order of any model.
fn depth(name: &str) -> Option<usize> {
    match name {
        Role::EMBEDDING => Some(0),
        "model.norm" => Some(usize::MAX - 1),
        Role::HEAD => Some(usize::MAX),
        _ => {
            let rest = name.strip_prefix("model.layers.")?;
            let (layer, stage) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
            let within = LAYER_ORDER.iter().position(|&known| known == stage)?;
            Some(usize::from(layer.parse::<u16>().ok()?) * LAYER_ORDER.len() + within + 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_both_mask_adds_nothing_to_kl() {
        let [even, odds] =
            [0.0, 3f32.ln()].map(|x| Matrix::new(3, vec![x, 0.0, f32::NEG_INFINITY]));
        let expected = 0.5 * (0.5f64 / 0.75).ln() + 0.5 * (0.5f64 / 0.25).ln();
        approx::assert_relative_eq!(logits(&even, &odds).kl, expected, max_relative = 1e-6);
    }
}
