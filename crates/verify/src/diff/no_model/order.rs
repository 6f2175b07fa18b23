//! Puts the tensors of an unknown model in order, from the traces' own record or else their names.

use std::cmp::Reverse;
use std::collections::HashMap;

use bloomery_checkpoint::internal::StageKind;
use bloomery_checkpoint::internal::family::known_names;

use super::tensors::Compared;
use crate::tolerance::thresholds::GAIN_JUMP;
use crate::trace::Trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    Before,
    Layer(usize),
    After,
}

impl Position {
    /// The first number in a module's path is its layer's.
    pub fn of(name: &str) -> Self {
        match name.split('.').find_map(|part| part.parse::<u16>().ok()) {
            Some(layer) => Self::Layer(layer.into()),
            None if is_lookup(name) => Self::Before,
            None => Self::After,
        }
    }

    pub fn layer(self) -> Option<usize> {
        if let Self::Layer(layer) = self { Some(layer) } else { None }
    }
}

/// Whether `name` is an embedding, or some other module that runs before the first layer.
pub fn is_lookup(name: &str) -> bool {
    if let Some(kind) = known_names::kind(name) {
        return kind.is_lookup() || kind == StageKind::EmbeddingSum;
    }
    let is_in_layer = name.split('.').any(|part| part.parse::<u16>().is_ok());
    // GPT-NeoX calls its head `embed_out`.
    !is_in_layer
        && !name.ends_with("_out")
        && ["emb", "wte", "wpe", "position"].iter().any(|word| name.contains(word))
}

pub fn sort(compared: &mut [Compared], reference: &Trace, engine: &Trace) {
    let recorded =
        [reference, engine].into_iter().find(|trace| !trace.order.is_empty()).map(|trace| {
            let places: HashMap<_, _> = trace.order.iter().zip(0usize..).collect();
            let place = |(stage, stored): (String, String)| Some((stage, *places.get(&stored)?));
            trace.stored_names().into_iter().filter_map(place).collect::<HashMap<_, _>>()
        });
    let recorded =
        recorded.filter(|places| compared.iter().all(|tensor| places.contains_key(&tensor.name)));
    if let Some(places) = recorded {
        compared.sort_by_key(|tensor| places[&tensor.name]);
        let first = compared.iter().position(|tensor| tensor.position.layer().is_some());
        compared[..first.unwrap_or(0)]
            .iter_mut()
            .for_each(|tensor| tensor.position = Position::Before);
        return;
    }
    // A name can mislead, as in `embedding_norm` for the last norm. The first layer would have its error.
    let first =
        compared.iter().filter_map(|tensor| tensor.position.layer()).min().map(Position::Layer);
    let in_first =
        compared.iter().filter(|tensor| Some(tensor.position) == first).map(|tensor| tensor.median);
    let most = GAIN_JUMP * in_first.reduce(f64::max).unwrap_or(f64::INFINITY);
    for tensor in compared.iter_mut().filter(|tensor| tensor.position == Position::Before) {
        if tensor.median > most && known_names::kind(&tensor.name).is_none() {
            tensor.position = Position::After;
        }
    }
    // Known names come in their own order. An unknown module comes before the known ones around it,
    // and of two at one depth the worse is likelier to be the source.
    compared.sort_by(|a, b| {
        let key = |tensor: &Compared| {
            let mut parents = std::iter::successors(Some(&tensor.name[..]), |name| {
                Some(name.rsplit_once('.')?.0)
            });
            let known = parents.find_map(known_names::order);
            (tensor.position, known.is_none(), known, Reverse(tensor.name.split('.').count()))
        };
        key(a).cmp(&key(b)).then(b.median.total_cmp(&a.median))
    });
}
