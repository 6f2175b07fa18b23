//! A layer that shares an earlier layer's cache reads another layer's. These are proposals of
//! `kv-cache-slot`.

use std::rc::Rc;

use bloomery_checkpoint::internal::{Place, StageKind};
use bloomery_runtime::internal::Matrix;

use super::sites::is_causal;
use super::{Case, Edit, Hypothesis};
use crate::replay::native::Step;

pub fn hypotheses<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let graph = case.catalog.replayer.graph;
    let source = |step: &Step| graph.stages[step.stage.inputs[1]].place.layer;
    let mut shared = case.span.steps.iter().filter(|step| is_causal(step));
    let Some(step) = shared.find(|step| source(step) != step.stage.place.layer) else {
        return Vec::new();
    };
    let of_layer = |layer: usize| {
        // As a difference, so that the inputs keep their noise.
        let moves = [(1, StageKind::KeyCache), (2, StageKind::ValueCache)].map(|(slot, kind)| {
            let own = case.input(step, slot);
            let id = graph.at(Place::in_layer(layer, kind)).filter(|&id| {
                id != step.stage.inputs[slot] && graph.stages[id].width == own.width()
            })?;
            Some(case.value_of(id)?.zip(own, |other, own| other - own))
        });
        let moves: Vec<Matrix> = moves.into_iter().collect::<Option<_>>()?;
        let (caches, lender) = (step.stage.inputs[1..].to_vec(), source(step)?);
        let edit: Edit = Rc::new(move |step| {
            let is_reader = is_causal(step)
                && step.stage.inputs[1..] == caches
                && step.stage.place.layer != Some(lender);
            let moves = is_reader.then(|| moves.clone())?;
            step.before(move |inputs| {
                inputs[1..]
                    .iter_mut()
                    .zip(&moves)
                    .for_each(|(x, by)| *x = x.zip(by, |x, by| x + by));
            });
            Some(())
        });
        let (engine, reference) = case.sides(lender, layer);
        Some(Hypothesis::new(
            edit,
            format!(
                "the engine shares the cache of layer {engine}, the reference that of layer {reference}"
            ),
        ))
    };
    (0..step.stage.place.layer.unwrap_or(0)).filter_map(of_layer).collect()
}
