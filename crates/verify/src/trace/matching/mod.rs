//! Binds tensors of unknown names to stages, by their values. See docs/matching.md.
//!
//! Each stage is computed from the recorded ones before it, for a few tokens, and takes the tensor
//! that is clearly nearest. That is repeated, as each tensor that is bound sharpens the values
//! expected after it.

mod assign;
mod inputs;
pub mod native;
mod patterns;
mod readings;
mod rules;

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::Role;
use bloomery_checkpoint::internal::gguf::ValueHeads;
use bloomery_runtime::internal::Matrix;

pub use self::inputs::find_inputs;
use self::readings::Source;
pub use self::rules::rules;
use super::Trace;
use super::assemble::rank_of;
use super::layout::{Layout, Ranks};
use crate::Result;
use crate::tolerance::measure::is_padding;

/// Enough for rope to turn keys well away from their projections, and quick to compute.
const PREFIX_TOKENS: usize = 32;
const SAMPLED_TOKENS: usize = 8;
/// Healthy float engines settle in two rounds, and 4-bit ones in three.
const MAX_ROUNDS: usize = 4;

/// A stage, at the sampled tokens.
pub struct Expected {
    /// Its own name comes first.
    pub names: Vec<String>,
    pub values: Matrix,
    /// What the trace holds for it.
    pub recorded: Option<Matrix>,
    /// Set for queries and keys, whose columns rope pairs.
    pub head_dim: Option<usize>,
    /// Set where the engine is known to hold the value heads in another order.
    pub tiled: Option<ValueHeads>,
}

/// A model's stages, each computed from those that a trace records before it.
#[derive(Default)]
pub struct Survey {
    pub stages: Vec<Expected>,
    /// The stored tensors that record none.
    pub unknown: Vec<String>,
    /// Of those, the ones that have a stage's name and another shape.
    pub misfits: Vec<String>,
    pub vocabulary: Option<usize>,
}

pub trait Reference {
    /// With no `tokens`, it need not compute any stage.
    fn survey(&self, trace: &Trace, tokens: &[usize]) -> Result<Survey>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub stage: String,
    /// The tensor's name, without its rank.
    pub source: String,
    pub layout: Layout,
}

#[derive(Clone, Default)]
pub struct Matched {
    /// In the order of the stages.
    pub bindings: Vec<Binding>,
    /// The stored tensors that are set aside, as only their names fit a stage.
    pub misfits: Vec<String>,
    /// The names of each stage but the logits, in order.
    pub stages: Vec<Vec<String>>,
    /// The tensors that are as wide as the residual stream, and like no stage.
    pub strangers: Vec<String>,
    pub notes: Vec<String>,
}

pub fn infer(trace: &Trace, reference: &dyn Reference) -> Result<Matched> {
    let count = trace.ids.len().min(PREFIX_TOKENS);
    let spread = (0..SAMPLED_TOKENS).map(|at| at * count.saturating_sub(1) / (SAMPLED_TOKENS - 1));
    let tokens = Vec::from_iter(BTreeSet::from_iter(spread));
    let mut matched = Matched::default();
    let outline = reference.survey(trace, &[])?;
    if trace.origin.is_capture() {
        matched.misfits = outline.misfits;
    } else if !outline.misfits.is_empty() {
        // The diff says what is wrong with them.
        return Ok(matched);
    }
    let names = BTreeSet::from_iter(outline.unknown.iter().map(|stored| rank_of(stored).1));
    let sources = Source::all(trace, names, &tokens)?;
    let logits = outline.vocabulary.filter(|_| !trace.has(Role::HEAD));
    let logits = logits
        .map(|size| find_logits(trace, &outline.unknown, size, &outline.stages))
        .transpose()?
        .flatten();
    let wanted =
        |stage: &Expected| sources.iter().any(|source| source.may_hold(stage.values.width()));
    let is_open = outline.stages.iter().any(|stage| stage.recorded.is_none() && wanted(stage));

    for _ in 0..if is_open { MAX_ROUNDS } else { 0 } {
        let stages = reference.survey(&matched.apply(trace)?, &tokens)?.stages;
        let mut bindings;
        (bindings, matched.strangers) = assign::assign(&sources, &stages, &matched.bindings);
        patterns::complete(&mut bindings, &sources, &stages);
        if bindings == matched.bindings {
            break;
        }
        matched.bindings = bindings;
    }
    let bound = matched.apply(trace)?;
    matched.bindings.retain(|own| bound.has(&own.stage));
    matched.bindings.extend(logits);
    matched.stages = outline.stages.into_iter().map(|own| own.names).collect();
    Ok(matched)
}

/// The logits are told by their width alone, as a broken engine's are like nothing.
fn find_logits(
    trace: &Trace,
    unknown: &[String],
    vocabulary: usize,
    stages: &[Expected],
) -> Result<Option<Binding>> {
    let tokens = trace.stored_tokens.unwrap_or(trace.ids.len());
    let parts = trace.parts_of(Role::HEAD);
    if parts.len() > 1 {
        let width = trace.stored_tensor(&parts[0])?.shape.last().copied().unwrap_or(0);
        let ranks = if is_padding(width, vocabulary) { Ranks::Copies } else { Ranks::Shards(1) };
        let (stage, layout) = (String::from(Role::HEAD), Layout { ranks, ..Layout::default() });
        return Ok(Some(Binding { source: stage.clone(), stage, layout }));
    }
    let mut found = Vec::new();
    for name in unknown.iter().filter(|name| rank_of(name).0.is_none()) {
        let tensor = trace.stored_tensor(name)?;
        let (width, all) =
            (tensor.shape.last().copied().unwrap_or(0), tensor.shape.iter().product::<usize>());
        let is_wide = width == vocabulary || (width > vocabulary && is_padding(width, vocabulary));
        if is_wide
            && [width, tokens * width].contains(&all)
            && tensor.to_i64().is_none()
            && stages.iter().all(|stage| stage.values.width() != width)
        {
            found.push((trace.order.iter().position(|own| own == name), name, tensor));
        }
    }
    found.sort_by_key(|(place, ..)| *place);
    let Some((place, name, last)) = found.last() else { return Ok(None) };
    let is_clear = place.is_some() || found.iter().all(|(.., other)| other.data == last.data);
    Ok(is_clear.then(|| Binding {
        stage: Role::HEAD.into(),
        source: (*name).clone(),
        layout: Layout::default(),
    }))
}

impl Matched {
    /// `trace`, with these bindings.
    pub fn apply(&self, trace: &Trace) -> Result<Trace> {
        let mut bound = trace.clone();
        bound.leave_out(&self.misfits);
        bound.origin.notes.extend(self.notes.iter().cloned());
        // Another row of a batch may lack a tensor.
        for own in self.bindings.iter().filter(|own| trace.stores(&trace.parts_of(&own.source)[0]))
        {
            bound.bind_view(&own.stage, &own.source, own.layout.clone())?;
        }
        Ok(bound)
    }

    /// The same without `stages`, whether they were bound by value or by name.
    pub fn without(&self, stages: &BTreeSet<String>, trace: &Trace) -> Self {
        let mut fewer = self.clone();
        fewer.bindings.retain(|own| !stages.contains(&own.stage));
        let aliases = self.stages.iter().filter(|names| stages.contains(&names[0])).flatten();
        let names: BTreeSet<_> = aliases.chain(stages).collect();
        let named = trace.stored_names().into_iter();
        let named = named.filter(|(stage, stored)| names.contains(stage) || names.contains(stored));
        fewer.misfits.extend(named.map(|(_, stored)| stored));
        fewer
    }
}

/// `model.layers.3.mlp` is in layer 3 of the kind `model.layers.$1.mlp`.
pub fn kind_and_layer(stage: &str) -> (String, Option<usize>) {
    let mut segments: Vec<_> = stage.split('.').collect();
    let found = segments.iter().enumerate().find_map(|(at, own)| Some((at, own.parse().ok()?)));
    found.iter().for_each(|&(at, _)| segments[at] = "$1");
    (segments.join("."), found.map(|(_, layer)| layer))
}
