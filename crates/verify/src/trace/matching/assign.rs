//! Pairs tensors with stages, nearest first. Distances here are squared.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::readings::{Rows, Shape, Source};
use super::{Binding, Expected};
use crate::trace::layout::Layout;

/// A cosine of 0.75. INT4 weights stay well within it, and unrelated values lie near 2.
const MAX_DISTANCE: f32 = 0.5;
/// A tensor is not looked at further if its first and last rows are both beyond a cosine of 0.5.
const UNRELATED: f32 = 1.0;
/// Two tensors within 1% of each other are one value, rounded in two ways.
const SAME: f32 = 1e-4;
/// Two stages are one value if they are within f32's rounding of each other.
const IDENTICAL: f32 = 1e-11;
/// If `a` is the right one of two and noise is unrelated to their difference, `b` is further from
/// the target by all of the distance between them. At least this share of that must show.
const MIN_LEAD: f32 = 0.5;

/// One reading of a tensor, near one stage.
struct Pair {
    source: usize,
    stage: usize,
    layout: Layout,
    rows: Arc<Rows>,
    distance: f32,
}

impl Pair {
    fn overlaps(&self, other: &Self) -> bool {
        self.source == other.source && overlap(&columns(&self.layout), &columns(&other.layout))
    }
}

fn columns(layout: &Layout) -> Range<usize> {
    layout.columns.clone().unwrap_or(0..usize::MAX)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn is_cache(stage: &Expected) -> bool {
    stage.names[0].ends_with("_cache")
}

/// Whether `stage` may be a sum of experts, which each expert's own output is near to.
fn is_mixture(stage: &Expected) -> bool {
    [".experts", ".mlp"].iter().any(|ending| stage.names[0].ends_with(ending))
}

/// Whether `rows` could be the rope `stage` with wrong angles, which change no first token.
fn may_be_rope(rows: &Rows, stage: &Expected) -> bool {
    stage.names[0].ends_with("_rope") && rows.squared_distance(&stage.values, 0..1) <= SAME
}

/// The bindings, and the names of the tensors that are as wide as the first stage and like none.
/// Those made `earlier` stay, as the stages after them are now computed from their tensors.
pub fn assign(
    sources: &[Source],
    stages: &[Expected],
    earlier: &[Binding],
) -> (Vec<Binding>, Vec<String>) {
    let mut classes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, stage) in stages.iter().enumerate() {
        let shape =
            Shape { width: stage.values.width(), head_dim: stage.head_dim, tiled: stage.tiled };
        classes.entry(shape).or_default().push(id);
    }
    let of_source = |id: usize| {
        let whole = pairs_of(sources, id, stages, &classes, false);
        if whole.is_empty() { pairs_of(sources, id, stages, &classes, true) } else { whole }
    };
    let by_source: Vec<_> = (0..sources.len()).into_par_iter().map(of_source).collect();
    let mut pairs: Vec<_> = by_source.iter().flatten().collect();
    let binding = |pair: &Pair| Binding {
        stage: stages[pair.stage].names[0].clone(),
        source: sources[pair.source].name.clone(),
        layout: pair.layout.clone(),
    };
    pairs.sort_by(|a, b| a.distance.total_cmp(&b.distance).then(a.stage.cmp(&b.stage)));

    let mut held: Vec<_> = stages.iter().map(|stage| stage.recorded.as_ref()).collect();
    let taken = |source: &Source| {
        earlier
            .iter()
            .filter(|own| own.source == source.name)
            .map(|own| columns(&own.layout))
            .collect()
    };
    // For each tensor, the columns that are accounted for.
    let mut spent: Vec<Vec<_>> = sources.iter().map(taken).collect();
    let is_closed = |&id: &usize| {
        held[id].is_none() && earlier.iter().any(|own| own.stage == stages[id].names[0])
    };
    let (mut bound, mut closed) =
        (earlier.to_vec(), BTreeSet::from_iter((0..stages.len()).filter(is_closed)));
    for (at, &pair) in pairs.iter().enumerate() {
        let is_spent =
            |pair: &Pair| spent[pair.source].iter().any(|own| overlap(own, &columns(&pair.layout)));
        let stage = &stages[pair.stage];
        if is_spent(pair) || closed.contains(&pair.stage) {
            continue;
        }
        if let Some(holder) = held[pair.stage] {
            spent[pair.source].extend(
                (Rows::of(holder, 1).distance_to(&pair.rows.values) <= SAME)
                    .then(|| columns(&pair.layout)),
            );
            continue;
        }
        let leads = |rival: &Pair, gap: f32| rival.distance - pair.distance >= MIN_LEAD * gap;
        let beats_stage = |rival: &Pair| {
            let gap = pair.rows.with(&stage.values).distance_to(&stages[rival.stage].values);
            // A wrong rope may leave its output nearer to its input, which another tensor holds, or
            // which this one is not.
            let is_apart = held[rival.stage].is_some() || rival.distance > SAME;
            let is_its_input = is_apart && may_be_rope(&pair.rows, stage);
            gap <= IDENTICAL || !gap.is_finite() || leads(rival, gap) || is_its_input
        };
        let beats_tensor = |rival: &&Pair| {
            let gap = pair.rows.distance_to(&rival.rows.values);
            gap <= SAME || leads(rival, gap)
        };
        let is_named =
            sources[pair.source].named.as_ref().is_some_and(|name| stage.names.contains(name));
        let mut other_stages = by_source[pair.source].iter().filter(|own| own.overlaps(pair));
        let mut other_tensors = pairs[at..]
            .iter()
            .filter(|own| own.stage == pair.stage && !own.overlaps(pair) && !is_spent(own));
        if !is_named && !other_stages.all(beats_stage) {
            continue;
        }
        if is_named || other_tensors.all(beats_tensor) {
            held[pair.stage] = Some(&pair.rows.values);
            spent[pair.source].push(columns(&pair.layout));
            bound.push(binding(pair));
        } else {
            closed.insert(pair.stage);
        }
    }
    let hidden = stages.first().map(|stage| stage.values.width());
    let strangers = sources
        .iter()
        .zip(&by_source)
        .filter(|(source, pairs)| pairs.is_empty() && Some(source.width()) == hidden);
    (bound, strangers.map(|(source, _)| source.name.clone()).collect())
}

/// The stages that one tensor is near to. One that is named as a stage is that stage's, however far.
fn pairs_of(
    sources: &[Source],
    id: usize,
    stages: &[Expected],
    classes: &BTreeMap<Shape, Vec<usize>>,
    in_part: bool,
) -> Vec<Pair> {
    let source = &sources[id];
    let named = source
        .named
        .as_ref()
        .and_then(|name| stages.iter().position(|own| own.names.contains(name)));
    let mut pairs = Vec::new();
    for (&shape, members) in classes {
        let may_hold = |&&stage: &&usize| {
            named.map_or(source.is_cache == is_cache(&stages[stage]), |own| own == stage)
                && !(in_part && is_mixture(&stages[stage]))
        };
        let members: Vec<_> = members.iter().filter(may_hold).collect();
        if members.is_empty() {
            continue;
        }
        for (layout, copies) in source.readings(shape, in_part) {
            for rows in copies.into_iter().map(Arc::new) {
                for &&stage in &members {
                    let (expected, tokens) = (&stages[stage].values, rows.values.tokens());
                    let is_related = |token: usize| {
                        rows.squared_distance(expected, token..token + 1) <= UNRELATED
                    };
                    if named.is_none() && !is_related(tokens - 1) && !is_related(0) {
                        continue;
                    }
                    let distance = rows.distance_to(expected);
                    let is_near = distance <= MAX_DISTANCE || may_be_rope(&rows, &stages[stage]);
                    if is_near || (named.is_some() && !in_part) {
                        pairs.push(Pair {
                            source: id,
                            stage,
                            layout: layout.clone(),
                            rows: rows.clone(),
                            distance,
                        });
                    }
                }
            }
        }
    }
    pairs
}
