//! Converts llama.cpp's KV cache to the layout of the Hugging Face model.
//!
//! In some architectures, the two columns of K that rope rotates together are adjacent. A quantized
//! cache may also have been rotated by a Hadamard matrix, which older files do not record.

use bloomery_checkpoint::internal::gguf::{self, Type};
use bloomery_checkpoint::internal::{FloatTypeExt, Generic, Tensor};
use bloomery_checkpoint::{FloatType, Model};

use super::state::{CAPTURE_INSTEAD, State, Stored, name_layers};
use crate::Result;
use crate::schema::Healthy;
use crate::tolerance::precision;
use crate::trace::Trace;
use crate::trace::dump::chain::{Chain, separation};
use crate::trace::dump::names::attention;
use crate::trace::layout::Layout;
use crate::trace::matching::kind_and_layer;

const HALVES: [&str; 2] = ["k_cache", "v_cache"];
const SAME_SHAPE: &str = "the dump must come from a model of the same shape";
const NAME_THE_MODEL: &str = "pass the GGUF that llama.cpp ran as `--model`";
/// The size of the rotation of V, and the least of K.
const ROTATION: usize = 64;
/// In the right layout, rows are within this distance of the model's even with a fault. In a wrong
/// layout, the distance is near √2.
const MAX_LAYOUT_DISTANCE: f64 = 0.7;
/// A block of 32 normal values peaks near 2.5 standard deviations, so half a step of Q8_0 is this
/// fraction of one.
pub const Q8_ROUNDOFF: f32 = 2.5 / 254.0;

pub fn fit_to_model(trace: &mut Trace, state: &State, model: &Model) -> Result<()> {
    let own = gguf::architecture_of(model.naming.family);
    if let Some(name) = own.filter(|name| !gguf::has_plain_cache(name)) {
        let problem = format!("is a llama.cpp cache, and that of a {name} model is not read");
        return Err(trace.error(problem, CAPTURE_INSTEAD));
    }
    let s = model.settings.attention();
    let layers = name_caches(
        trace,
        state,
        &Vec::from_iter(model.settings.windows().iter().map(Option::is_some)),
    )?;
    let architecture = state.architecture.as_deref().or(own);
    let paired =
        architecture.and_then(gguf::pairs_rows).and_then(|paired| paired.then_some(s.head_dim));
    for (half, stage) in HALVES.into_iter().enumerate() {
        let stored: Vec<_> = layers.iter().map(|(layer, both)| (*layer, &both[half])).collect();
        for &(layer, _) in &stored {
            let (found, expected) =
                (trace.tensor(&attention(layer, stage))?.shape[1], s.kv_heads * s.head_dim);
            if found != expected {
                let problem = format!(
                    "has {found} values for each token in its {stage}, where the model has {expected}"
                );
                return Err(trace.error(problem, SAME_SHAPE));
            }
        }
        let Some(&(_, Stored { kind, rotation, .. })) = stored.first() else { continue };
        let pairs = paired.filter(|_| half == 0);
        let mut layout =
            Layout { rotation: rotation.filter(|&size| size > 0), pairs, ..Layout::default() };
        if rotation.is_none() && kind.float_type().is_none() && s.head_dim.is_multiple_of(ROTATION)
        {
            let usual = if half == 0 { 1 << s.head_dim.trailing_zeros() } else { ROTATION };
            let layouts = [Some(usual), Some(ROTATION), None]
                .map(|rotation| Layout { rotation, ..layout.clone() });
            let expected = Chain::to(model, &attention(0, stage))?.run(&trace.ids[..1]);
            layout =
                recognise(trace, stage, expected.row(0), &layouts)?.unwrap_or(layouts[0].clone());
        }
        for &(layer, stored) in &stored {
            undo(&layout, trace, &attention(layer, stage))?;
            allow_for(trace, layer, stage, stored.kind, stored.noise);
        }
        trace.origin.healthy.extend(healthy(&layout, stage, *kind));
    }
    Ok(())
}

/// With no graph, the config's `layer_types` say which layers a cache for sliding windows holds.
pub fn fit_to_config(trace: &mut Trace, state: &State, model: Option<&Generic>) -> Result<()> {
    if state.caches.iter().flatten().flatten().any(Stored::is_coded) {
        let problem = "has a quantized cache, which is read only for a built-in family".into();
        return Err(trace.error(problem, "run llama.cpp with its default cache type"));
    }
    let config = model.map(|model| {
        model.config.get("text_config").and_then(|inner| inner.as_object()).unwrap_or(&model.config)
    });
    let kinds = config.and_then(|config| config.get("layer_types")?.as_array());
    let slides: Vec<_> = match (kinds, &state.caches[..]) {
        (_, [only]) => vec![false; only.len()],
        (kinds, _) => kinds.into_iter().flatten().map(|kind| kind == "sliding_attention").collect(),
    };
    name_caches(trace, state, &slides).map(drop)
}

/// With no model, the other side's first key shows the size of a head.
pub fn fit_to_trace(trace: &mut Trace, state: &State, other: Option<&Trace>) -> Result<()> {
    let needs_model = |trace: &Trace, why: &str| {
        trace.error(format!("{why}, and cannot be read without its model"), NAME_THE_MODEL)
    };
    let [layers] = &state.caches[..] else { return Err(needs_model(trace, "has sliding windows")) };
    for stored in layers.iter().flatten() {
        let dtype = stored
            .kind
            .float_type()
            .filter(|_| !stored.is_coded())
            .ok_or_else(|| needs_model(trace, "has a quantized cache"))?;
        trace.dtype = trace.dtype.map(|own| precision::coarser(own, dtype));
    }
    let paired = state.architecture.as_deref().and_then(gguf::pairs_rows);
    let is_alike =
        |other: &&Trace| matches!(other.origin.kind, crate::trace::dump::Kind::LlamaState(_));
    if paired == Some(false) || other.filter(is_alike).is_some() || layers.is_empty() {
        return Ok(());
    }
    let stage = attention(0, HALVES[0]);
    let mut layout = None;
    if let Some(other) = other.filter(|other| other.has(&stage)) {
        let (expected, width) =
            (other.readings(&stage)?.swap_remove(0), trace.tensor(&stage)?.shape[1]);
        let heads = (4..=width).step_by(2).filter(|head| width.is_multiple_of(*head)).map(Some);
        let layouts = heads
            .chain(paired.is_none().then_some(None))
            .map(|pairs| Layout { pairs, ..Layout::default() });
        layout = recognise(trace, HALVES[0], expected.row(0), &layouts.collect::<Vec<_>>())?;
    }
    let layout = layout.ok_or_else(|| {
        needs_model(trace, "has keys whose order cannot be worked out from the other side")
    })?;
    (0..layers.len()).try_for_each(|layer| undo(&layout, trace, &attention(layer, HALVES[0])))?;
    trace.origin.healthy.extend(healthy(&layout, HALVES[0], Type::F16));
    Ok(())
}

/// For each stored layer, its index in a model whose layers have a window where `slides` says so.
fn name_caches<'a>(
    trace: &mut Trace,
    state: &'a State,
    slides: &[bool],
) -> Result<Vec<(usize, &'a [Stored; 2])>> {
    let mut assigned = Vec::new();
    for (index, cache) in state.caches.iter().enumerate() {
        let holds = |&layer: &usize| state.caches.len() == 1 || slides[layer] == (index == 1);
        let layers: Vec<_> = (0..slides.len()).filter(holds).collect();
        if index == 1 && cache.is_empty() {
            let note = "the sliding layers' cache has lost its first tokens, and is not compared";
            trace.origin.notes.push(note.into());
        } else if cache.len() != layers.len() {
            let problem = format!(
                "has a cache of {} layers, where the model has {}",
                cache.len(),
                layers.len()
            );
            return Err(trace.error(problem, SAME_SHAPE));
        }
        name_layers(trace, cache, layers.iter().copied())?;
        assigned.extend(layers.into_iter().zip(cache));
    }
    Ok(assigned)
}

/// The layout in which layer 0's first row, which rope leaves alone, is nearest to `expected`.
fn recognise(
    trace: &Trace,
    half: &str,
    expected: &[f32],
    layouts: &[Layout],
) -> Result<Option<Layout>> {
    if !trace.has(&attention(0, half)) {
        return Ok(None);
    }
    let rows = trace.readings(&attention(0, half))?.swap_remove(0);
    let distances = layouts
        .iter()
        .map(|layout| (separation(&layout.reorder(rows.row(0).to_vec()), expected), layout));
    let nearest = distances.min_by(|a, b| a.0.total_cmp(&b.0));
    Ok(nearest
        .filter(|(distance, _)| *distance < MAX_LAYOUT_DISTANCE)
        .map(|(_, layout)| layout.clone()))
}

/// Records the rounding errors of a cache that is coarser than f16.
fn allow_for(trace: &mut Trace, layer: usize, half: &str, kind: Type, noise: f32) {
    // Queries are rounded to the keys' type, or to Q8_0, and attention's weights to the values'.
    let partner = attention(layer, if half == HALVES[0] { "q_rope" } else { "o_proj.input" });
    let roundoffs = &mut trace.origin.roundoffs;
    match kind {
        Type::F32 | Type::F16 => {}
        Type::BF16 => roundoffs.extend(
            [attention(layer, half), partner].map(|stage| (stage, FloatType::Bf16.unit_roundoff())),
        ),
        _ => {
            // A roundoff u stands for a variance of 2u²/3.
            roundoffs.insert(attention(layer, half), noise * 1.5f32.sqrt());
            roundoffs.extend((half == HALVES[0]).then_some((partner, Q8_ROUNDOFF)));
        }
    }
}

/// The same for the `stage` that a capture has as the tensor `source`, if that is such a cache.
pub fn allow_for_captured_cache(trace: &mut Trace, stage: &str, source: &str, layout: &Layout) {
    let stated = trace.origin.captured().and_then(|captured| captured.caches.get(source));
    let stored = stated.and_then(|&(id, noise)| Some((Type::from_id(id, source).ok()?, noise)));
    let half = HALVES.into_iter().find(|half| stage.ends_with(half));
    if let (Some((kind, noise)), Some(half), Some(layer)) = (stored, half, kind_and_layer(stage).1)
    {
        allow_for(trace, layer, half, kind, noise);
        // Attention reads the queries only after it has rounded them, which no tensor shows.
        if half == HALVES[0] {
            trace.set_aside(&attention(layer, "q_rope"));
        }
        trace.origin.healthy.extend(healthy(&Layout { pairs: None, ..layout.clone() }, half, kind));
    }
}

fn undo(layout: &Layout, trace: &mut Trace, stage: &str) -> Result<()> {
    let tensor = trace.tensor(stage)?;
    let dtype = FloatType::of(tensor.dtype).expect("a cache is read as floats");
    let values = layout.reorder(tensor.to_f32().unwrap_or_default());
    trace.replace(stage, Tensor::from_f32(dtype, &tensor.shape, &values));
    Ok(())
}

fn healthy(layout: &Layout, half: &str, kind: Type) -> Vec<Healthy> {
    let mut seen = Vec::new();
    if layout.pairs.is_some() {
        let detail = "llama.cpp keeps the keys in GGUF's order, with rope's pairs side by side";
        seen.push(Healthy { id: "gguf-row-order", detail: detail.into() });
    }
    if kind.float_type().is_none() {
        let rotated = layout.rotation.map(|size| format!(", after a Hadamard rotation of {size}"));
        let detail = format!("llama.cpp holds the {half} in {kind}{}", rotated.unwrap_or_default());
        seen.push(Healthy { id: "quantized-cache", detail });
    }
    seen
}
