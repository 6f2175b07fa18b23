//! A recording whose tensors have been matched with a model's stages.

use std::collections::BTreeMap;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Dtype, FloatTypeExt, Role};
use serde::Deserialize;
use serde_json::json;

use super::model::{Recording, TorchModel};
use crate::Result;
use crate::replay::native::narrow::Narrow;
use crate::tolerance::thresholds::{MIN_DISTINCT_VALUES, MIN_SHARE_OF_TYPE};
use crate::trace::{Trace, logits};

pub struct Binding<'a> {
    pub model: TorchModel<'a>,
    pub recording: Recording<'a>,
    pub name: String,
    pub tokens: usize,
    /// The type of the activations, but for a few stray tensors.
    pub precision: FloatType,
    /// By stored name, the coarsest type that each tensor passed through.
    pub precisions: BTreeMap<String, FloatType>,
    /// The type of the KV cache, if that is recorded and narrower than the rest.
    pub cache: Option<Narrow>,
    /// The tensors that record no stage.
    pub unknown: Vec<String>,
    /// Of those, the ones that are named as a stage is and have another shape, in words.
    pub misfits: Vec<String>,
    pub(super) id: usize,
}

#[derive(Deserialize)]
struct Reply {
    bound: Vec<Bound>,
    inputs: Vec<String>,
    misfits: Vec<String>,
    tokens: usize,
}

#[derive(Deserialize)]
struct Bound {
    stored: String,
    /// Whether its values are weights or constants, whose type says nothing of the engine.
    is_lookup: bool,
}

impl<'a> Binding<'a> {
    /// Runs `model` on the inputs of `recording`.
    pub fn new(model: &TorchModel<'a>, recording: Recording<'a>) -> Result<Self> {
        let id = model.server.new_id(None);
        let request = json!({"id": id, "model": model.id, "recording": recording.id});
        let Reply { bound, inputs, misfits, tokens } = model.server.call("bind", request)?.0;
        let mut binding = Self {
            model: model.clone(),
            recording,
            name: "the reference's run".into(),
            tokens,
            precision: FloatType::F32,
            precisions: BTreeMap::new(),
            cache: None,
            unknown: Vec::new(),
            misfits,
            id,
        };
        let Some(trace) = recording.trace else { return Ok(binding) };
        if bound.is_empty() {
            return Err(match binding.misfits.first() {
                Some(misfit) => trace.error(
                    format!("does not fit the model: {misfit}"),
                    "check that it was recorded from this model, with one sequence",
                ),
                None => trace.nothing_to_compare(),
            });
        }
        let bound: BTreeMap<_, _> = bound.into_iter().map(|b| (b.stored, b.is_lookup)).collect();
        let (mut computed, mut caches) = (Vec::new(), Vec::new());
        for (stage, stored) in trace.stored_names() {
            let Some(&is_lookup) = bound.get(&stored) else {
                binding.unknown.extend((!inputs.contains(&stored)).then_some(stored));
                continue;
            };
            let precision = precision_of(trace, &stage, is_lookup)?;
            computed.extend((!is_lookup).then_some(precision));
            if stage.ends_with("_cache") {
                caches.push(narrow_type(trace, &stage, precision)?);
            }
            binding.precisions.insert(stored, precision);
        }
        let is_common = |dtype: &FloatType| {
            let count =
                computed.iter().filter(|own| own.unit_roundoff() >= dtype.unit_roundoff()).count();
            count > 0 && count as f64 >= MIN_SHARE_OF_TYPE * computed.len() as f64
        };
        binding.precision =
            [FloatType::Bf16, FloatType::F16].into_iter().find(is_common).unwrap_or(FloatType::F32);
        let is_narrower =
            |narrow: &Narrow| narrow.unit_roundoff() > binding.precision.unit_roundoff();
        binding.cache = caches.first().copied().flatten().filter(is_narrower);
        binding.cache =
            binding.cache.filter(|_| caches.iter().all(|cache| *cache == binding.cache));
        binding.name.clone_from(&trace.name);
        Ok(binding)
    }

    pub fn describe(&self) -> String {
        let producer = self.recording.trace.and_then(|trace| trace.producer.as_ref());
        let producer = producer.map(|producer| format!(" by {}", producer.escape_debug()));
        format!("{} ({} trace{})", self.name, self.precision, producer.unwrap_or_default())
    }
}

fn precision_of(trace: &Trace, stage: &str, is_lookup: bool) -> Result<FloatType> {
    let first = (stage == Role::HEAD && !trace.ids.is_empty()).then(|| trace.logit_rows([0]).ok());
    let before_softmax = first
        .flatten()
        .filter(logits::are_log_probabilities)
        .as_ref()
        .and_then(logits::type_before_softmax);
    before_softmax.map_or_else(|| trace.precision(stage, is_lookup), Ok)
}

/// The narrowest type that holds all of a cache's values, as they are.
fn narrow_type(trace: &Trace, stage: &str, precision: FloatType) -> Result<Option<Narrow>> {
    let tensor = trace.tensor(stage)?;
    let values = tensor.to_f32().unwrap_or_default();
    let mut distinct: Vec<_> = values.iter().map(|x| x.to_bits()).collect();
    distinct.sort_unstable();
    distinct.dedup();
    let holds = |narrow: &Narrow| {
        distinct.len() >= MIN_DISTINCT_VALUES && values.iter().all(|&x| narrow.round(x) == x)
    };
    Ok(match (tensor.dtype, precision) {
        (Dtype::F8_E4M3, _) => Some(Narrow::E4M3),
        (Dtype::F8_E5M2, _) => Some(Narrow::E5M2),
        (_, FloatType::Bf16) => {
            [Narrow::E5M2, Narrow::E4M3].into_iter().find(holds).or(Some(Narrow::Bf16))
        }
        (_, FloatType::F16) => Some(Narrow::Tf32),
        (_, FloatType::F32) => None,
    })
}
