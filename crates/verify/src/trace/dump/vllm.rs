//! vLLM's `extract_hidden_states`: `token_ids` `[tokens]` and `hidden_states`
//! `[tokens, chosen layers, hidden]`. Layer id `i` is the residual stream after `i` layers. The
//! ids rise, and are not in the file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use bloomery_checkpoint::internal::container::Store;
use bloomery_checkpoint::internal::{Graph, Names, Place, StageKind, Tensor};
use bloomery_checkpoint::{Model, Progress};

use super::names::boundary;
use super::{Kind, chain, refuse};
use crate::trace::{IDS, Trace};
use crate::{Error, Result};

const STATES: &str = "hidden_states";
const TOKENS: &str = "token_ids";
const MAX_LAYERS: usize = 1025;
const GIVE_LAYERS: &str = "pass the ids of `eagle_aux_hidden_state_layer_ids` as `--layers`";
/// A hidden state is matched to a layer only if every other layer's output is this many times as
/// far from it.
const MARGIN: f64 = 3.0;

pub fn is_dump(store: &Store) -> bool {
    store.spec(STATES).is_some() && store.spec(TOKENS).is_some()
}

pub fn open(path: &Path, store: &Store) -> Result<Trace> {
    let states = store.load(STATES)?;
    let (&[tokens @ (1..), layers @ 1..=MAX_LAYERS, hidden @ (1..)], 8..) =
        (&states.shape[..], states.dtype.bitsize())
    else {
        let problem = format!(
            "has `{STATES}` of shape {:?}, expected [tokens, layers, hidden]",
            states.shape
        );
        return Err(refuse(
            path,
            problem,
            "pass the file that vLLM's ExampleHiddenStatesConnector wrote",
        ));
    };
    let mut tensors = BTreeMap::from([(IDS.to_owned(), store.load(TOKENS)?)]);
    for slot in 0..layers {
        let rows =
            states.data.chunks(hidden * states.dtype.bitsize() / 8).skip(slot).step_by(layers);
        let tensor =
            Tensor::new(states.dtype, &[tokens, hidden], rows.collect::<Vec<_>>().concat());
        tensors.insert(slot_name(slot), tensor);
    }
    let mut trace = Trace::of_dump(path, "vLLM", tensors, |_| None)?;
    trace.origin.kind = Kind::Vllm;
    Ok(trace)
}

fn slot_name(slot: usize) -> String {
    format!("{STATES}.{slot}")
}

/// Gives vLLM's states the layer ids that the user knows, if any.
pub fn name_layers(traces: &mut [&mut Trace], layers: &[usize]) -> Result<()> {
    let is_vllm = |trace: &Trace| matches!(trace.origin.kind, Kind::Vllm);
    if layers.is_empty() {
        return Ok(());
    }
    if !traces.iter().any(|trace| is_vllm(trace)) {
        let problem =
            "`--layers` is for vLLM's hidden states, and neither side is such a file".into();
        return Err(Error::Incomparable { problem, hint: "leave `--layers` out" });
    }
    let layers: Vec<_> = BTreeSet::from_iter(layers.iter().copied()).into_iter().collect();
    for trace in traces.iter_mut().filter(|trace| is_vllm(trace)) {
        let slots = trace.stages().count();
        if slots != layers.len() {
            let problem = format!("holds {slots} layers, but `--layers` names {}", layers.len());
            return Err(trace.error(problem, GIVE_LAYERS));
        }
        rename(trace, &layers)?;
    }
    Ok(())
}

fn rename(trace: &mut Trace, layers: &[usize]) -> Result<()> {
    trace.rename((0..).map(slot_name).zip(layers.iter().copied().map(boundary)).collect())
}

pub fn bind(trace: &mut Trace, model: Option<&Model>, progress: &dyn Progress) -> Result<()> {
    infer_layers(trace, model, progress)?;
    // The first state is the first layer's input, which may be more than the embedding.
    let with_image = trace.image.is_some();
    let first = model.map(|model| first_input(&Graph::new(&model.settings, with_image)));
    let first = first.or(with_image.then(|| Names::LLAMA.of(Place::outer(StageKind::ImageSplice))));
    match first.filter(|first| *first != boundary(0) && trace.has(&boundary(0))) {
        Some(first) => trace.rename(vec![(slot_name(0), first)]),
        None => Ok(()),
    }
}

fn first_input(graph: &Graph) -> String {
    let sum = graph.at(Place::in_layer(0, StageKind::MixerResidual)).expect("a model has a layer");
    graph.stages[graph.stages[sum].inputs[0]].label().into()
}

/// Infers the layer ids, unless the user gave them.
fn infer_layers(trace: &mut Trace, model: Option<&Model>, progress: &dyn Progress) -> Result<()> {
    let slots = trace.stages().count();
    if !trace.stages().all(|name| name.starts_with(STATES)) {
        let known = |model: &Model, stage: &str| {
            (0..=model.settings.layers.len()).any(|id| boundary(id) == stage)
        };
        let beyond = |stage: &&str| {
            !stage.starts_with(STATES) && model.is_some_and(|model| !known(model, stage))
        };
        return match trace.stages().find(beyond) {
            Some(stage) => Err(trace.error(
                format!("is said to hold `{stage}`, which is not a layer of the model"),
                GIVE_LAYERS,
            )),
            None => Ok(()),
        };
    }
    let model = model
        .ok_or_else(|| trace.error("does not say which layers it holds".into(), GIVE_LAYERS))?;
    let all: Vec<_> = (0..=model.settings.layers.len()).collect();
    if slots == all.len() {
        return rename(trace, &all);
    }
    // A state that does not fit the ids should not wait for the model to run.
    trace.readings(&slot_name(0))?;
    let stages: HashMap<_, _> = chain::record(model, trace.pass(), progress)?.into_iter().collect();
    let graph = Graph::new(&model.settings, false);
    let after = |layers: usize| match layers {
        0 => &stages[&first_input(&graph)],
        _ => &stages[graph.stages[graph.layer_ends()[layers] - 1].label()],
    };
    let mut layers: Vec<usize> = Vec::new();
    for slot in 0..slots {
        let state = trace.readings(&slot_name(slot))?.swap_remove(0);
        let distance = |&id: &usize| (chain::mean_separation(after(id), &state), id);
        let mut nearest: Vec<_> = all.iter().map(distance).collect();
        nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (best, id) = nearest[0];
        if MARGIN * best >= nearest[1].0 || layers.last().is_some_and(|&last| last >= id) {
            let problem = format!(
                "does not say which layers it holds, and state {} of {slots} does not clearly match any layer of the model",
                slot + 1
            );
            return Err(trace.error(problem, GIVE_LAYERS));
        }
        layers.push(id);
    }
    trace.origin.notes.push(format!(
        "the layer ids of {} were inferred to be {layers:?}; if vLLM was asked for others, pass those as `--layers`",
        trace.name
    ));
    rename(trace, &layers)
}
