//! Writes bindings as the rules of a map.

use std::collections::{BTreeMap, BTreeSet};

use super::patterns::Pattern;
use super::{Binding, kind_and_layer};
use crate::trace::Trace;
use crate::trace::assemble::rank_of;

/// The rules that give `trace` these `bindings`, and no others.
pub fn rules(bindings: &[Binding], trace: &Trace) -> Vec<String> {
    let names: BTreeSet<_> = trace.names.values().map(|stored| rank_of(stored).1).collect();
    // For each binding, the rules that it could share with other layers.
    let shared = |own: &Binding| {
        let (kind, layer) = kind_and_layer(&own.stage);
        let patterns =
            layer.into_iter().flat_map(|layer| Pattern::with_step(&own.source, layer, 1));
        let rule = |Pattern { before, after, start, .. }| {
            let layer = if start == 0 { "$1".into() } else { format!("${{1{:+}}}", -start) };
            (before, after, format!("{}{}", kind.replace("$1", &layer), own.layout))
        };
        patterns.map(rule).collect::<Vec<_>>()
    };
    let mut members: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for own in bindings {
        shared(own).into_iter().for_each(|rule| members.entry(rule).or_default().push(&own.source));
    }
    let mut rules = Vec::new();
    for own in bindings {
        let widest = shared(own).into_iter().max_by_key(|rule| members[rule].len());
        let rule = match widest.filter(|rule| members[rule].len() > 1) {
            Some(rule) => {
                let (before, after, target) = &rule;
                let number = |name: &&str| {
                    let digits =
                        name.strip_prefix(before.as_str())?.strip_suffix(after.as_str())?;
                    digits.parse::<usize>().is_ok().then(|| digits.to_owned())
                };
                let numbers: Vec<_> = members[&rule].iter().filter_map(number).collect();
                let is_all = names.iter().filter_map(number).count() == numbers.len();
                // A layer's input is named after the next layer, of which the first is left out.
                let is_all_but_zero =
                    names.iter().filter_map(number).filter(|own| own != "0").count()
                        == numbers.len()
                        && numbers.iter().all(|own| !own.starts_with('0'));
                let group = match (is_all, is_all_but_zero) {
                    (true, _) => r"\d+".into(),
                    (_, true) => r"[1-9]\d*".into(),
                    _ => numbers.join("|"),
                };
                format!("{}({group}){} -> {target}", escape(before), escape(after))
            }
            None => format!("{} -> {}{}", escape(&own.source), own.stage, own.layout),
        };
        if !rules.contains(&rule) {
            rules.push(rule);
        }
    }
    rules
}

/// A hyphen and a `#` need no escape here, and are common in names.
fn escape(text: &str) -> String {
    let escaped = regex::escape(text).replace(r"\-", "-").replace(r"\#", "#");
    if escaped.starts_with('#') { format!(r"\{escaped}") } else { escaped }
}
