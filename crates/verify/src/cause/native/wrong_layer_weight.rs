//! A layer was given another layer's tensor.

use bloomery_checkpoint::internal::Place;

use super::{Case, Hypothesis, Kind, Sites};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "wrong-layer-weight",
    fix: "check how layer numbers are mapped to keys; sorted as text they run 0, 1, 10, 11, 2",
    propose: |_| Vec::new(),
    search: Some(search),
};

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (mut found, catalog) = (Vec::new(), case.catalog);
    let in_layer = move |step: &Step, layer: usize| {
        let place = step.stage.place;
        place.layer.filter(|&own| own != layer)?;
        catalog.at(Place { layer: Some(layer), ..place })
    };
    let layers = catalog.replayer.graph.stages.iter().filter_map(|stage| stage.place.layer).max();
    let sites = case.sites("the whole layer", |step| {
        !(step.operands.weights.is_empty() && step.operands.parameters.is_empty())
            && step.stage.place.layer.is_some()
    });
    for (sites, layer) in sites
        .iter()
        .flat_map(|sites: &Sites| (0..=layers.unwrap_or(0)).map(move |layer| (sites, layer)))
    {
        let edit = sites.edit(move |step| step.take_weights(&in_layer(step, layer)?));
        let detail = match case.undoing() {
            true => {
                format!("the right weights for {} are in the engine's layer {layer}", sites.name)
            }
            false => format!("the engine has layer {layer}'s weights in {}", sites.name),
        };
        found.push(Hypothesis::new(edit, &detail).fitted(1));

        if !sites.first.operands.bias.is_empty() {
            let edit = sites.edit(move |step| {
                let bias = step.operands.bias.clone();
                step.take_weights(&in_layer(step, layer)?).map(|()| step.operands_mut().bias = bias)
            });
            found.push(Hypothesis::new(edit, detail).fitted(1));
        }

        // If the right weights were overwritten, no edit restores them, but the copy shows.
        let is_copy = || {
            in_layer(&sites.first, layer)
                .is_some_and(|other| other.operands.weights == sites.first.operands.weights)
        };
        let varied = || {
            sites.first.weight().map_rows(|_, row| row.iter().any(|&x| x != row[0])).contains(&true)
        };
        let has_weights = !sites.first.operands.weights.is_empty();
        if case.undoing() && sites.is_single() && has_weights && is_copy() && varied() {
            found.push(Hypothesis::suspicion(format!(
                "the engine's {} is a copy of layer {layer}'s",
                sites.name
            )));
        }
    }
    found
}
