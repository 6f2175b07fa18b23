//! What matches in some layers gives the pattern for all, the broken ones included.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::readings::Source;
use super::{Binding, Expected, kind_and_layer};
use crate::trace::layout::Layout;

static NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]+").expect("valid pattern"));

/// Names in which one number is `step · layer + start`.
#[derive(Clone, PartialEq)]
pub struct Pattern {
    pub before: String,
    pub after: String,
    /// The least number of digits.
    digits: usize,
    step: i64,
    pub start: i64,
}

impl Pattern {
    pub fn name(&self, layer: usize) -> String {
        let Self { before, after, digits, step, start } = self;
        format!("{before}{:0digits$}{after}", step * layer as i64 + start)
    }

    /// For each number in `name` that could be `layer` itself, its pattern.
    fn by_layer(name: &str, layer: usize) -> impl Iterator<Item = Self> {
        Self::with_step(name, layer, 1).filter(|own| own.start == 0)
    }

    pub fn with_step(name: &str, layer: usize, step: i64) -> impl Iterator<Item = Self> {
        NUMBER.find_iter(name).filter_map(move |found| {
            let (before, after) = (name[..found.start()].into(), name[found.end()..].into());
            let digits = if found.as_str().starts_with('0') { found.len() } else { 1 };
            let start = i64::from(found.as_str().parse::<u32>().ok()?) - step * layer as i64;
            Some(Self { before, after, digits, step, start })
        })
    }

    /// The pattern that gives two layers these names, if one does.
    fn through([(layer, name), (later, other)]: [(usize, &str); 2]) -> Option<Self> {
        let numbers = |name| {
            NUMBER.find_iter(name).map(|found| found.as_str().parse::<u32>().map_or(0, i64::from))
        };
        let gap = numbers(name).zip(numbers(other)).map(|(a, b)| b - a).find(|&gap| gap != 0)?;
        let step = gap.checked_div(later as i64 - layer as i64)?;
        Self::with_step(name, layer, step).find(|own| own.name(later) == other)
    }
}

/// Adds the bindings that the others' names imply.
pub fn complete(bindings: &mut Vec<Binding>, sources: &[Source], stages: &[Expected]) {
    let widths: BTreeMap<_, _> =
        sources.iter().map(|own| (own.name.as_str(), own.width())).collect();
    let mut kinds: BTreeMap<String, Vec<(usize, &Binding)>> = BTreeMap::new();
    for binding in bindings.iter() {
        if let (kind, Some(layer)) = kind_and_layer(&binding.stage) {
            kinds.entry(kind).or_default().push((layer, binding));
        }
    }
    kinds.values_mut().for_each(|bound| bound.sort_by_key(|(layer, _)| *layer));
    let patterns: BTreeMap<_, _> =
        kinds.iter().filter_map(|(kind, bound)| Some((kind, commonest(bound, &widths)?))).collect();
    let width_of =
        |name: &str| stages.iter().find(|own| own.names[0] == name).map(|own| own.values.width());
    let imply = |stage: &Expected| {
        let (kind, layer) = kind_and_layer(&stage.names[0]);
        let (pattern, example) = patterns.get(&kind).filter(|_| {
            stage.recorded.is_none() || bindings.iter().any(|own| own.stage == stage.names[0])
        })?;
        let source = pattern.name(layer?);
        let is_alike = widths.get(source.as_str()) == widths.get(example.source.as_str())
            && Some(stage.values.width()) == width_of(&example.stage);
        is_alike.then(|| Binding {
            stage: stage.names[0].clone(),
            source,
            layout: example.layout.clone(),
        })
    };
    let implied: Vec<_> = stages.iter().filter_map(imply).collect();

    // Two tensors that have each other's values are wrong, and not named the other way round.
    let place = |own: &Binding| (own.source.clone(), own.layout.columns.clone());
    let holder = |all: &[Binding], of: &Binding| {
        all.iter().find(|own| place(own) == place(of)).map(|own| own.stage.clone())
    };
    let is_exchanged = |own: &Binding| {
        let due =
            implied.iter().find(|other| other.stage == own.stage && place(other) != place(own));
        due.is_some_and(|due| {
            holder(bindings, due).is_some_and(|other| Some(other) == holder(&implied, own))
        })
    };
    let mut all: Vec<_> = bindings.iter().filter(|own| !is_exchanged(own)).cloned().collect();
    for binding in implied {
        let overlaps =
            |own: &Layout| own.columns.is_none() || own.columns == binding.layout.columns;
        if !all.iter().any(|own| {
            own.stage == binding.stage || (own.source == binding.source && overlaps(&own.layout))
        }) {
            all.push(binding);
        }
    }
    all.sort_by_cached_key(|own| stages.iter().position(|stage| stage.names[0] == own.stage));
    *bindings = all;
}

/// The pattern that at least half of one kind's bindings follow, and one of those.
fn commonest<'a>(
    bound: &[(usize, &'a Binding)],
    known: &BTreeMap<&str, usize>,
) -> Option<(Pattern, &'a Binding)> {
    let through = bound.windows(2).filter_map(|two| {
        Some((Pattern::through([0, 1].map(|at| (two[at].0, two[at].1.source.as_str())))?, two[0].1))
    });
    // With one layer, its own number in the name must lead to another tensor.
    let alone = bound.iter().flat_map(|&(layer, own)| {
        let leads_on = move |pattern: &Pattern| {
            [layer + 1, layer.wrapping_sub(1)]
                .iter()
                .any(|&other| known.contains_key(pattern.name(other).as_str()))
        };
        Pattern::by_layer(&own.source, layer)
            .filter(leads_on)
            .take(1)
            .map(move |pattern| (pattern, own))
    });
    let followers = |(pattern, example): &(Pattern, &Binding)| {
        let follows = |(layer, own): &&(usize, &Binding)| {
            pattern.name(*layer) == own.source && own.layout == example.layout
        };
        bound.iter().filter(follows).count()
    };
    // Any two names lie on some line, so a third must bear that out.
    let through = through.filter(|found| followers(found) > 2);
    let best = through.chain(alone).min_by_key(|found| Reverse(followers(found)));
    best.filter(|found| 2 * followers(found) >= bound.len())
}
