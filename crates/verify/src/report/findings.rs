//! Groups failing stages into findings: one for each independent fault, however many layers it
//! shows in.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::cause::{self, Explanation};
use crate::replay::{Categories, Category, StageId, StageInfo, categories};
use crate::schema::{Cause, Check, Finding};
use crate::tolerance::measure::{Measure, Signature};
use crate::tolerance::pattern::Pattern;
use crate::tolerance::thresholds::{
    QUANTIZED_COSINE, QUANTIZED_SHARE, SIMILAR_COSINE, SIMILAR_GAIN, WIDESPREAD_SHARE,
};

const QUANTIZATION_HINT: &str = "suspected quantization, as nearly every projection is a little off. \
    If the engine loaded a quantized checkpoint, name it with `--model`";

/// One stage that one check found wrong.
pub struct Divergence {
    pub stage: StageId,
    pub check: Check,
    pub span: Vec<StageId>,
    pub evidence: Evidence,
    /// How many spans with the same categories this check judged.
    pub peers: usize,
    pub cause: Option<Explanation>,
    /// Whether the causes that were confirmed elsewhere are ruled out here.
    pub distinct: bool,
    /// Whether the search ran out of time before it could tell this from other failures.
    pub unsearched: bool,
    pub pattern: Option<Pattern>,
}

pub enum Evidence {
    Measured(Measure),
    /// The id of the cause that a differing setting is, and that setting in words.
    Setting(&'static str, String),
}

/// How well a divergence is explained.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    NoCause,
    Suspected,
    Confirmed,
}

impl Divergence {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.span.contains(&other.stage) || other.span.contains(&self.stage)
    }

    /// Whether both were found by checks that see the same faults.
    fn is_comparable(&self, other: &Self) -> bool {
        self.check.side() == other.check.side()
    }

    fn certainty(&self) -> Certainty {
        match &self.cause {
            None => Certainty::NoCause,
            Some(found) if found.cause.confirmed => Certainty::Confirmed,
            Some(_) => Certainty::Suspected,
        }
    }

    fn cosine(&self) -> Option<f64> {
        match self.evidence {
            Evidence::Measured(Measure { signature: Signature::Distorted { cosine }, .. }) => {
                Some(cosine)
            }
            _ => None,
        }
    }
}

/// `divergences` must be in the order of their stages, and the findings then are too. With
/// `unnamed_engine`, the checkpoint that the engine loaded is unknown.
pub fn group(
    stages: &[StageInfo],
    divergences: &[Divergence],
    unnamed_engine: bool,
) -> Vec<Finding> {
    let grouping = Grouping::new(stages, divergences);
    let mut groups = components(divergences.len(), |a, b| grouping.are_one_fault(a, b));
    grouping.attach_less_certain(&mut groups);
    groups.iter_mut().for_each(|group| group.sort_unstable());
    groups.sort();
    let finding = |group: Vec<usize>| {
        let members: Vec<_> = group.iter().map(|&member| &divergences[member]).collect();
        finding(stages, &members, unnamed_engine && grouping.looks_quantized(&group))
    };
    groups.into_iter().map(finding).collect()
}

/// The tests on divergences, each of which is known by its index.
struct Grouping<'a> {
    stages: &'a [StageInfo],
    divergences: &'a [Divergence],
    /// Those of each one's span.
    categories: Vec<Categories>,
    /// Whether many spans with the same categories fail too.
    widespread: Vec<bool>,
}

impl<'a> Grouping<'a> {
    fn new(stages: &'a [StageInfo], divergences: &'a [Divergence]) -> Self {
        let categories: Vec<_> = divergences.iter().map(|d| categories(stages, &d.span)).collect();
        let all = || divergences.iter().zip(&categories);
        let is_widespread = |(this, own): (&Divergence, &Categories)| {
            let count = all().filter(|&(d, other)| this.is_comparable(d) && own == other).count();
            count > 1 && count as f64 >= WIDESPREAD_SHARE * this.peers as f64
        };
        Self { stages, divergences, widespread: all().map(is_widespread).collect(), categories }
    }

    fn are_one_fault(&self, a: usize, b: usize) -> bool {
        let (first, second) = (&self.divergences[a], &self.divergences[b]);
        let causes = first.cause.as_ref().zip(second.cause.as_ref());
        let same_cause = causes.is_some_and(|(x, y)| same_cause(x, y))
            && (first.is_comparable(second) || first.overlaps(second));
        let unexplained = first.cause.is_none() && second.cause.is_none();
        let is_setting = matches!(first.evidence, Evidence::Setting(..));
        same_cause
            || self.reads_wrong_cache(first, second)
            || self.reads_wrong_cache(second, first)
            || ((unexplained || is_setting) && self.look_alike(a, b))
    }

    /// Attention read the cache before its last token, when it may have held other rows than the
    /// recorded ones, or it bypassed the cache in the prefill. So it fails too, and no edit explains why.
    fn reads_wrong_cache(&self, reader: &Divergence, cache: &Divergence) -> bool {
        reader.is_comparable(cache)
            && self.stages[cache.stage].category == Category::Cache
            && reader.span.iter().any(|&stage| self.stages[stage].inputs.contains(&cache.stage))
            && cache
                .cause
                .as_ref()
                .is_some_and(|found| found.cause.id == "kv-cache-slot" || reader.cause.is_none())
    }

    /// Whether the evidence alone suggests one fault.
    fn look_alike(&self, a: usize, b: usize) -> bool {
        let (first, second) = (&self.divergences[a], &self.divergences[b]);
        let (x, y) = match (&first.evidence, &second.evidence) {
            (Evidence::Measured(x), Evidence::Measured(y)) => (x.signature, y.signature),
            (Evidence::Setting(_, x), Evidence::Setting(_, y)) => return x == y,
            _ => return false,
        };
        if !first.is_comparable(second) {
            // A NaN in the weights is met again when they run.
            return first.overlaps(second) && [x, y] == [Signature::NonFinite; 2];
        }
        let widespread = self.widespread[a] || self.widespread[b];
        if self.categories[a] == self.categories[b] {
            let [here, there] = [first, second].map(|d| d.pattern.as_ref()?.confined.as_ref());
            return first.unsearched
                || second.unsearched
                || (here.is_some() && here == there)
                || similar(x, y, widespread);
        }
        let [here, there] = [first, second].map(|d| &self.stages[d.stage].stored_as);
        let tied_weights = here.is_some() && here == there && first.stage != second.stage;
        // A fault in every long span need not be in a shorter one, if most of the shorter ones pass.
        let is_exception = |short: usize, long: usize| {
            self.categories[short].is_subset(&self.categories[long])
                && !self.widespread[short]
                && self.divergences[short].peers > 1
        };
        let related = widespread
            && !self.categories[a].is_disjoint(&self.categories[b])
            && !is_exception(a, b)
            && !is_exception(b, a);
        tied_weights || (related && similar(x, y, widespread))
    }

    /// Merges each group into a better explained one that looks like it, unless that group's cause was
    /// tried on it and ruled out.
    fn attach_less_certain(&self, groups: &mut Vec<Vec<usize>>) {
        let certainty =
            |group: &[usize]| group.iter().map(|&n| self.divergences[n].certainty()).max();
        groups.sort_by_key(|group| Reverse((certainty(group), group.len())));
        for at in (0..groups.len()).rev() {
            let (group, own) = (&groups[at], certainty(&groups[at]));
            let ruled_out = group.iter().filter(|&&n| self.divergences[n].distinct).count()
                >= group.len().min(2);
            let takes = |other: &Vec<usize>| {
                certainty(other) > own
                    && !(ruled_out && certainty(other) == Some(Certainty::Confirmed))
                    && (own == Some(Certainty::NoCause)
                        || other.iter().any(|&n| self.widespread[n]))
                    && other.iter().any(|&a| group.iter().any(|&b| self.look_alike(a, b)))
            };
            if let Some(other) = groups[..at].iter().position(takes) {
                let group = groups.remove(at);
                groups[other].extend(group);
            }
        }
    }

    /// Whether nearly every projection is a little off, with no confirmed cause.
    fn looks_quantized(&self, group: &[usize]) -> bool {
        let is_a_little_off = |&&n: &&usize| {
            self.categories[n].contains(&Category::Projection)
                && self.divergences[n].cosine().is_some_and(|cosine| cosine > QUANTIZED_COSINE)
        };
        let count = group.iter().filter(is_a_little_off).count();
        count > 1
            && is_a_little_off(&&group[0])
            && group.iter().all(|&n| self.divergences[n].certainty() != Certainty::Confirmed)
            && count as f64 >= QUANTIZED_SHARE * self.divergences[group[0]].peers as f64
    }
}

/// The sets of `0..count` that `linked` joins, directly or through others.
fn components(count: usize, linked: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let (mut unplaced, mut groups): (BTreeSet<_>, _) = ((0..count).collect(), Vec::new());
    while let Some(first) = unplaced.pop_first() {
        let (mut members, mut next) = (vec![first], 0);
        while let Some(&member) = members.get(next) {
            let joined: Vec<_> =
                unplaced.iter().copied().filter(|&other| linked(member, other)).collect();
            unplaced.retain(|other| !joined.contains(other));
            members.extend(joined);
            next += 1;
        }
        groups.push(members);
    }
    groups
}

fn similar_gains(a: f64, b: f64) -> bool {
    (a - b).abs() <= SIMILAR_GAIN * a.abs().max(b.abs())
}

fn same_cause(a: &Explanation, b: &Explanation) -> bool {
    let named = |a: &Cause, b: &Cause| a.id == b.id || a.alternatives.contains(&b.id);
    (named(&a.cause, &b.cause) || named(&b.cause, &a.cause))
        && a.size.zip(b.size).is_none_or(|(a, b)| similar_gains(a, b))
}

fn similar(a: Signature, b: Signature, widespread: bool) -> bool {
    use Signature::*;
    match (a, b) {
        (NonFinite, NonFinite) => true,
        (Gain(a), Gain(b)) => similar_gains(a, b),
        (Distorted { cosine: a }, Distorted { cosine: b }) => (a - b).abs() <= SIMILAR_COSINE,
        // Among many distorted stages, a small error may happen to look like a gain.
        (Gain(gain), Distorted { .. }) | (Distorted { .. }, Gain(gain)) => {
            widespread && (gain - 1.0).abs() <= SIMILAR_GAIN
        }
        _ => false,
    }
}

fn finding(stages: &[StageInfo], members: &[&Divergence], suspected_quantization: bool) -> Finding {
    let name = |id: StageId| stages[id].name.clone();
    let first = members[0];
    let mut also: Vec<_> =
        members.iter().map(|member| member.stage).filter(|&id| id != first.stage).collect();
    also.dedup();
    let causes = || members.iter().filter_map(|member| Some(&member.cause.as_ref()?.cause));
    let mut cause = causes()
        .min_by_key(|cause| (!cause.confirmed, cause.confirmed && !cause.alternatives.is_empty()))
        .cloned();
    // Where no stage has decided between two causes, neither is confirmed.
    cause.iter_mut().for_each(|cause| cause.confirmed &= cause.alternatives.is_empty());
    let mut evidence = match &first.evidence {
        Evidence::Measured(measure) => measure.describe(),
        Evidence::Setting(id, setting) => {
            let (detail, fix) = (setting.clone(), cause::native::fix_for(id).into());
            let alternatives = Vec::new();
            cause.get_or_insert(Cause { id, confirmed: false, detail, fix, alternatives });
            setting.clone()
        }
    };
    let confirmed = cause.as_ref().is_some_and(|cause| cause.confirmed);
    for clue in first.pattern.iter().flat_map(|pattern| &pattern.clues).filter(|_| !confirmed) {
        evidence += &format!("; {clue}");
    }
    Finding {
        stage: name(first.stage),
        also: also.into_iter().map(name).collect(),
        cause: cause.filter(|_| !suspected_quantization),
        check: first.check,
        span: first.span.iter().copied().map(name).collect(),
        evidence,
        hint: suspected_quantization.then(|| QUANTIZATION_HINT.into()),
        rows: Vec::new(),
        ranks: Vec::new(),
        heat_map: first.pattern.as_ref().map(|pattern| pattern.heat_map.clone()),
    }
}

#[cfg(test)]
mod tests;
