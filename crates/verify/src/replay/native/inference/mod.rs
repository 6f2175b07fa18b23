//! Recognises an engine's [`Arithmetic`] from its trace.
//!
//! An error of the right size is no proof, as a fault could have that size too. But rounding errors
//! are as good as random, and follow from the values. So each kind of arithmetic is simulated on the
//! first layers, and is believed if its errors are, value by value, those of the trace.

mod cache;
mod probe;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Category, FloatTypeExt, ModelExt, StageKind};
use bloomery_runtime::internal::Activations;

use self::probe::{Probe, Sample};
use super::NativeReplayer;
use super::arithmetic::{Arithmetic, Cache, Inputs};
use super::narrow::{Group, Narrow, Rounder, Scaling};
use crate::replay::Outcome;
use crate::tolerance::thresholds::{
    ASSUMED_ACCUMULATION_RUN, LACKING_SHARE, MAX_LACKING, MIN_ACCUMULATION_RUN, MIN_SIZE_SUPPORT,
    MIN_SUPPORT, NOISY_SHARE, SAME_SIZE,
};
use crate::{Result, columns};

/// The blocks in which ggml and DeepSeek's kernels scale activations.
const INT8_BLOCK: usize = 32;
const FP8_BLOCK: usize = 128;

/// The usual one of each type comes first. It alone is tried where the first layers are not recorded.
const INPUTS: [Rounder; 7] = [
    Rounder::by_peak(Narrow::Int8, Group::Token),
    Rounder::by_peak(Narrow::Int8, Group::Columns(INT8_BLOCK)),
    Rounder { to: Narrow::Int8, scaling: Scaling::Range(Group::Token) },
    Rounder { to: Narrow::Int8, scaling: Scaling::Range(Group::Tensor) },
    Rounder::by_peak(Narrow::E4M3, Group::Token),
    Rounder::by_peak(Narrow::E4M3, Group::Columns(FP8_BLOCK)),
    Rounder::unscaled(Narrow::E4M3),
];

#[derive(Default)]
pub struct Inference {
    pub shown: Arithmetic,
    /// The `--assume` whose noise has the size of the trace's errors, where nothing could be shown.
    pub suggestion: Option<&'static str>,
}

/// Whether `outcomes` have more error than a plain engine's.
pub fn is_called_for(outcomes: &[Outcome]) -> bool {
    let judgements = || outcomes.iter().filter_map(Outcome::judgement);
    let noisy = judgements()
        .filter(|judgement| !judgement.quantized && !judgement.measure.is_clearly_noise());
    outcomes.iter().any(|outcome| outcome.divergence().is_some())
        || noisy.count() as f64 > NOISY_SHARE * judgements().count() as f64
}

/// `outcomes` are those of `replayer`, which allows for no inferred arithmetic yet.
pub fn infer(replayer: &NativeReplayer, outcomes: &[Outcome]) -> Result<Inference> {
    let probe = Probe::new(replayer, outcomes);
    let candidates = candidates(replayer, probe.is_distant());
    let (samples, values) = probe.run(&candidates)?;
    let all = || candidates.iter().copied().zip(&samples);
    let best = |is_of_family: fn(&Arithmetic) -> bool| {
        let supported = all().filter(|(candidate, _)| is_of_family(candidate));
        let scored =
            supported.filter_map(|(candidate, samples)| Some((support(samples)?, candidate)));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1).unwrap_or_default()
    };
    let mut shown = best(|c| c.operands.is_some()).or(best(|c| c.activations.is_some()));
    // INT8 weights alone are a quantization, which needs its checkpoint.
    if matches!(shown.activations, Some(Inputs::Rounded(rounder)) if rounder.to == Narrow::Int8) {
        shown = shown.or(best(|c| c.int8_weights));
    }
    if replayer.assumed.cache.is_none() {
        let precision =
            shown.operands.map_or(replayer.precision.unit_roundoff(), Narrow::unit_roundoff);
        shown.cache =
            values.best(precision).or_else(|| best(|c| c.cache.is_some()).cache).map(|cache| {
                Cache { is_read_as_recorded: reads_recorded_cache(replayer, outcomes), ..cache }
            });
    }
    shown = shown.or(best(|c| c.state.is_some()));
    if probe.is_distant() {
        shown = shown.or(stated(replayer));
    }
    if shown != Arithmetic::default() {
        return Ok(Inference { shown, suggestion: None });
    }
    let in_f16 = all().find(|(candidate, _)| candidate.accumulation.is_some());
    shown.accumulation = in_f16.and_then(|(_, samples)| accumulation_run(samples));
    let of_same_size = all().find(|(_, samples)| {
        let ratio = columns::median(samples.iter().map(|sample| sample.error / sample.simulated));
        probe.is_distant() && ratio.is_some_and(|ratio| is_same_size(ratio, 1.0))
    });
    Ok(Inference { shown, suggestion: of_same_size.map(|(candidate, _)| flag(candidate)) })
}

/// Whether the stages that were given more room need it: `plain` are the outcomes without the
/// inferred arithmetic, and `allowed` those with it.
pub fn is_consistent(plain: &[Outcome], allowed: &[Outcome]) -> bool {
    let pairs = plain
        .iter()
        .zip(allowed)
        .filter_map(|(plain, allowed)| plain.judgement().zip(allowed.judgement()));
    let widened = pairs.map(|(plain, allowed)| (&plain.measure, allowed.measure.noise_floor));
    let like: Vec<_> =
        widened.filter(|(plain, floor)| *floor > SAME_SIZE * plain.noise_floor).collect();
    let lacking = like
        .iter()
        .filter(|(plain, floor)| plain.test.passes() && plain.error < LACKING_SHARE * floor);
    lacking.count() as f64 <= MAX_LACKING * like.len() as f64
}

/// With `few`, only the commonest, as each costs a run of the whole model.
fn candidates(replayer: &NativeReplayer, few: bool) -> Vec<Arithmetic> {
    let (assumed, none) = (replayer.assumed, Arithmetic::default());
    let mut all = Vec::new();
    let is_coarser = |narrow: &Narrow| narrow.step(1.0) / 2.0 > replayer.precision.unit_roundoff();
    let operands =
        [Narrow::Tf32, Narrow::Tf32Truncated, Narrow::Bf16].into_iter().filter(is_coarser);
    all.extend(
        operands
            .filter(|_| assumed.operands.is_none())
            .map(|narrow| Arithmetic { operands: Some(narrow), ..none }),
    );
    let is_known = assumed.activations.is_some()
        || replayer.quantized_activations != Activations::Float
        || replayer.bound.trace.origin.int8_activations;
    if !is_known {
        let rounded =
            INPUTS.into_iter().take(if few { 1 } else { INPUTS.len() }).map(Inputs::Rounded);
        // Of two that fit alike, the later is named.
        let inputs = rounded.chain(stated(replayer).activations);
        all.extend(inputs.map(|inputs| Arithmetic { activations: Some(inputs), ..none }));
        all.extend((!few).then_some(Arithmetic { int8_weights: true, ..none }));
    }
    if replayer.precision == FloatType::F16 && assumed.accumulation.is_none() {
        all.push(Arithmetic { accumulation: Some(ASSUMED_ACCUMULATION_RUN), ..none });
    }
    // The commonest cache is replayed too, which follows its error through the rest of a layer.
    let pass = replayer.bound.trace.pass();
    let decode = (!few && pass.prefill < pass.ids.len()).then_some(pass.prefill);
    all.extend([0].into_iter().chain(decode).map(|first_reader| {
        let cache = Cache { first_reader, ..Cache::new(Rounder::unscaled(Narrow::E4M3)) };
        Arithmetic { cache: Some(cache), ..none }
    }));
    // A state is rounded after every token, or only where a pass stores it.
    let has_state = replayer.stages.iter().any(|stage| stage.category == Category::Recurrence);
    for narrow in [Narrow::Tf32, Narrow::Bf16]
        .into_iter()
        .filter(is_coarser)
        .filter(|_| has_state && assumed.state.is_none())
    {
        all.extend([0].into_iter().chain(decode).map(|first_reader| {
            let state = Cache { first_reader, ..Cache::new(Rounder::unscaled(narrow)) };
            Arithmetic { state: Some(state), ..none }
        }));
    }
    all
}

/// What the checkpoint asks for.
fn stated(NativeReplayer { model, .. }: &NativeReplayer) -> Arithmetic {
    let asks = model.modules().iter().any(|module| module.activations.input.is_some());
    let cache = super::scales::cache_type(model).filter(|_| model.kv_cache_scheme().is_some());
    Arithmetic {
        activations: asks.then_some(Inputs::Stated),
        cache: cache.map(|to| Cache::new(Rounder::by_peak(to, Group::Tensor))),
        ..Arithmetic::default()
    }
}

/// How well the simulated errors match the real ones, if enough stages show that they do.
fn support(samples: &[Sample]) -> Option<f64> {
    let visible: Vec<_> = samples.iter().filter(|sample| sample.is_visible()).collect();
    let supporters = visible.iter().filter(|sample| sample.matches()).count();
    let mean =
        visible.iter().map(|sample| sample.mean_cosine()).sum::<f64>() / visible.len() as f64;
    (supporters > 0 && supporters as f64 >= MIN_SUPPORT * visible.len() as f64).then_some(mean)
}

/// The order of an f16 sum is the kernel's own, so its errors cannot be matched value by value. Their
/// size must grow with each product's width as predicted, for one number of terms between roundings.
fn accumulation_run(samples: &[Sample]) -> Option<f32> {
    // A plain engine's error is about half the noise floor.
    let excess =
        |sample: &Sample| (sample.error.powi(2) - (sample.floor / 2.0).powi(2)).max(0.0).sqrt();
    let ratios: Vec<_> = samples.iter().map(|sample| excess(sample) / sample.simulated).collect();
    let ratio = columns::median(ratios.iter().copied())?;
    let alike = ratios.iter().filter(|&&other| is_same_size(other, ratio)).count();
    let run = ASSUMED_ACCUMULATION_RUN / ratio.powi(2) as f32;
    let is_above_rounding =
        columns::median(samples.iter().map(|sample| sample.error / sample.floor))? > 1.0;
    let is_consistent = alike >= 2 && alike as f64 >= MIN_SIZE_SUPPORT * ratios.len() as f64;
    (is_above_rounding && is_consistent && run >= MIN_ACCUMULATION_RUN).then_some(run)
}

fn is_same_size(a: f64, b: f64) -> bool {
    a <= SAME_SIZE * b && b <= SAME_SIZE * a
}

/// Whether the caches are recorded, and most of the attention that reads them passes as it is.
fn reads_recorded_cache(replayer: &NativeReplayer, outcomes: &[Outcome]) -> bool {
    let stages = &replayer.graph.stages;
    let is_recorded_cache =
        |&id: &usize| replayer.stages[id].category == Category::Cache && replayer.records(id);
    let reads_them = |&id: &usize| {
        let caches = if stages[id].kind() == StageKind::KvUp { 1 } else { 2 };
        stages[id].inputs.iter().filter(|id| is_recorded_cache(id)).count() == caches
    };
    let readers =
        outcomes.iter().filter_map(Outcome::judgement).filter(|j| j.span.iter().any(reads_them));
    readers.map(|j| if j.measure.is_clearly_noise() { 1 } else { -1 }).sum::<i32>() > 0
}

fn flag(candidate: Arithmetic) -> &'static str {
    match candidate {
        Arithmetic { operands: Some(Narrow::Bf16), .. } => "products=bf16",
        Arithmetic { operands: Some(_), .. } => "products=tf32",
        Arithmetic { accumulation: Some(_), .. } => "accumulation=f16",
        Arithmetic { cache: Some(_), .. } => "cache=fp8",
        Arithmetic { state: Some(_), .. } => "state=bf16",
        _ => "activations=int8",
    }
}
