//! Finds out from layer 0 whether llama.cpp ran a quantization of a float model.
//!
//! llama-quantize is deterministic. Each of its simple recipes is tried, with the input rounded
//! just as llama.cpp rounds it. The right one leaves only the cache's own rounding, and any other
//! leaves at least the error of 8-bit weights, which is about ten times that.

use bloomery_checkpoint::internal::gguf::{Type, quantize, quantized_model};
use bloomery_checkpoint::internal::{StageKind, Weight};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::Matrix;

use crate::Result;
use crate::schema::Healthy;
use crate::trace::Trace;
use crate::trace::dump::chain::{Chain, as_weight, mean_separation};
use crate::trace::dump::names::attention;

const TYPES: [Type; 6] = [Type::BF16, Type::Q8_0, Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1];
const TOKENS: usize = 32;
/// The error in V from f16 weights, inputs and cache: three roundings, of at most 2⁻¹¹/√3 each.
const F16_NOISE: f64 = 0.0005;
/// The error that remains with the right recipe, as some of the input's 8-bit codes round the other
/// way.
const MAX_RECIPE_ERROR: f64 = 0.002;
/// A quantized cache may be this many times as far off as its scales predict.
const CACHE_MARGIN: f64 = 1.3;
/// A recipe must leave at most this share of the error that the float weights leave.
const MAX_REMAINING_ERROR: f64 = 0.7;
/// With this many experts llama-quantize keeps K and V in Q8_0, so they say nothing of the rest.
const EXPERTS_WITH_Q8_CACHE: usize = 8;

#[derive(Clone, Copy)]
pub struct Recipe {
    /// The type of the GGUF that was quantized, if converting to it rounded the weights.
    via: Option<FloatType>,
    pub projections: Type,
    /// `None` if it was left in floats.
    embedding: Option<Type>,
}

/// The recipe that made llama.cpp's weights from `model`'s, if the two differ.
pub fn identify(trace: &Trace, model: &Model) -> Result<Option<Recipe>> {
    let stages = ["v_cache", "k_cache"].map(|half| attention(0, half));
    let (s, is_float) = (&model.settings, !model.is_quantized());
    if !is_float || !trace.has(&stages[0]) {
        return Ok(None);
    }
    let ids = &trace.ids[..trace.ids.len().min(TOKENS)];
    let probe = |stage: &String, ids| -> Result<_> {
        let roundoff = trace.origin.roundoffs.get(stage).map_or(0.0, |&u| f64::from(u));
        Ok(Probe {
            chain: Chain::to(model, stage)?.narrowed(ids),
            ids: (0..ids.len() as u32).collect(),
            recorded: trace.readings(stage)?.swap_remove(0),
            cache_noise: CACHE_MARGIN * roundoff / 1.5f64.sqrt(),
        })
    };
    // Only the first key is free of rope, which may be what is wrong.
    let (values, keys) = (probe(&stages[0], ids)?, probe(&stages[1], &ids[..1])?);
    let unchanged = mean_separation(&values.chain.run(&values.ids), &values.recorded);
    if unchanged <= F16_NOISE.hypot(values.cache_noise) {
        return Ok(None);
    }

    let fits = |kind: &Type| s.hidden_size.is_multiple_of(kind.block_len());
    let mixed = s.moe().is_some_and(|moe| moe.router.experts == EXPERTS_WITH_Q8_CACHE);
    let own = Some(model.embedding().encoding.float_type());
    let vias =
        [None, Some(FloatType::F16), Some(FloatType::Bf16)].into_iter().filter(|&via| via != own);
    let mut tried = Vec::new();
    for (via, projections) in vias.flat_map(|via| TYPES.map(|kind| (via, kind))) {
        if !fits(&projections) || (mixed && projections != Type::BF16) {
            continue;
        }
        let chain = values.chain.with_projection(|weight| rounded(weight, via, Some(projections)));
        // A tied embedding is the head too, which keeps more bits.
        for embedding in [Some(projections), Some(Type::Q6_K), Some(Type::Q8_0), None] {
            if embedding.as_ref().is_none_or(fits) {
                let recipe = Recipe { via, projections, embedding };
                tried.push((values.error(&chain, recipe), recipe));
            }
        }
    }
    let Some((error, recipe)) = tried.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return Ok(None);
    };
    // K-quant mixes give V more bits than the rest. One key varies more than many values do.
    let chain =
        keys.chain.with_projection(|weight| rounded(weight, recipe.via, Some(recipe.projections)));
    let proved = error <= MAX_RECIPE_ERROR.hypot(values.cache_noise)
        && error <= MAX_REMAINING_ERROR * unchanged
        && keys.error(&chain, recipe) <= 2.0 * MAX_RECIPE_ERROR.hypot(keys.cache_noise);
    Ok(proved.then_some(recipe))
}

/// Some rows of layer 0's cache, and the stages that lead to them.
struct Probe {
    chain: Chain,
    ids: Vec<u32>,
    recorded: Matrix,
    cache_noise: f64,
}

impl Probe {
    /// The error that remains with `recipe`, given the chain with its projection. A scale factor
    /// for each token, as a wrong epsilon causes, is not counted.
    fn error(&self, chain: &Chain, recipe: Recipe) -> f64 {
        let chain = chain.with_embedding(|table| rounded(table, recipe.via, recipe.embedding));
        // Some GPU backends do not round the input.
        let inputs =
            [if recipe.projections == Type::BF16 { Type::BF16 } else { Type::Q8_0 }, Type::F32];
        let error = |kind| {
            let round = |x: &Matrix| Matrix::new(x.width(), quantize(&as_weight(x), kind).to_f32());
            mean_separation(&chain.run_with(&self.ids, round), &self.recorded)
        };
        inputs.into_iter().map(error).fold(f64::MAX, f64::min)
    }
}

fn rounded(weight: &Weight, via: Option<FloatType>, kind: Option<Type>) -> Weight {
    via.map(Type::from)
        .into_iter()
        .chain(kind)
        .fold(weight.clone(), |weight, kind| quantize(&weight, kind))
}

/// The checkpoint that made `trace`, where that was shown to be a quantization of `reference`.
pub fn loaded_model(reference: &Model, trace: &Trace) -> Result<Option<(Model, Healthy)>> {
    // The noise of bf16 inputs covers that of bf16 weights.
    let Some(Recipe { via, projections, embedding }) =
        trace.origin.recipe.filter(|recipe| recipe.projections != Type::BF16)
    else {
        return Ok(None);
    };
    let model = quantized_model(reference, via, |role| match role.kind() {
        StageKind::Embedding => embedding,
        _ => (role.is_projection() && role.shape[1].is_multiple_of(projections.block_len()))
            .then_some(projections),
    });
    let embedding = embedding.map_or("float".into(), |kind| kind.to_string());
    let detail = format!(
        "llama.cpp ran {projections} projections and a {embedding} embedding, as layer 0 shows, so the reference was quantized likewise"
    );
    Ok(Some((model, Healthy { id: "quantized-weights", detail })))
}
