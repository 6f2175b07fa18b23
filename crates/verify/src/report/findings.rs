//! Groups diverged stages into findings: one for each independent fault, however many layers it
//! shows in.

use std::collections::BTreeSet;

use bloomery_runtime::internal::{Graph, Op, StageId};

use crate::cause::{self, Explanation};
use crate::phrase::percent;
use crate::schema::{Cause, Check, Finding};
use crate::tolerance::measure::{Measure, Scope, Signature};
use crate::tolerance::pattern::Pattern;

/// Divergences whose cosines lie further apart than this, with none between, are unlike.
const COSINE_GAP: f64 = 0.35;
/// Gains are alike within this share of the larger.
const GAIN_GAP: f64 = 0.2;
/// A fault that shows in this share of one kind of stage is taken to be in all of them, and so
/// also in the longer spans that hold one.
const WIDESPREAD: f64 = 1.0 / 3.0;
/// An unnamed quantization shows in nearly every projection, and leaves each roughly right.
const EVERYWHERE: f64 = 0.8;
const ROUGHLY_RIGHT: f64 = 0.8;

const PROJECTION: &str = "projection";
const EXPERTS: &str = "experts";

/// The kinds of operation in a span.
pub type Kinds = BTreeSet<&'static str>;

/// One stage that one check found wrong.
pub struct Divergence {
    pub stage: StageId,
    pub check: Check,
    pub span: Vec<StageId>,
    pub evidence: Evidence,
    /// The stored module behind the stage, which a tied head shares with the embedding.
    pub stored_as: Option<String>,
    /// How many stages with the same kinds of operation this check judged.
    pub peers: usize,
    pub cause: Option<Explanation>,
    /// Whether the causes that were confirmed elsewhere are ruled out here.
    pub distinct: bool,
    pub pattern: Option<Pattern>,
}

pub enum Evidence {
    Measured(Measure),
    /// The cause that a differing setting is, and that setting in words.
    Setting(&'static str, String),
}

pub fn kinds(graph: &Graph, span: &[StageId]) -> Kinds {
    let kind = |&id: &StageId| match graph.stages[id].op {
        Op::Embed { .. } | Op::Positions { .. } => "embedding",
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::Scale { .. } => "norm",
        Op::Linear { .. } | Op::Bias { .. } => PROJECTION,
        Op::Rope { .. } => "rope",
        Op::Attention(_) => "attention",
        Op::Experts(_) => EXPERTS,
        Op::PixelShuffle { .. } => "pixel shuffle",
        Op::Gated(_) | Op::Activate(_) => "activation",
        Op::Add => "residual",
        Op::Cache => "cache",
        Op::Copy | Op::Slice { .. } | Op::Patches { .. } | Op::Splice { .. } => "copy",
    };
    let mut kinds: Kinds = span.iter().map(kind).collect();
    if kinds.contains(EXPERTS) {
        kinds.insert(PROJECTION);
    }
    // What only moves or looks up values counts where it is all there is.
    for passive in ["copy", "cache", "residual", "embedding"] {
        if kinds.len() > 1 {
            kinds.remove(passive);
        }
    }
    kinds
}

/// `divergences` must be in graph order, and the findings then are too. With `unnamed_engine`, the
/// checkpoint that the engine loaded is unknown.
pub fn group(graph: &Graph, divergences: &[Divergence], unnamed_engine: bool) -> Vec<Finding> {
    let kinds: Vec<_> = divergences.iter().map(|d| kinds(graph, &d.span)).collect();
    let comparable =
        |a: usize, b: usize| divergences[a].check.side() == divergences[b].check.side();
    let all = || 0..divergences.len();
    let widespread: Vec<_> = all()
        .map(|a| {
            let count = all().filter(|&b| comparable(a, b) && kinds[a] == kinds[b]).count();
            count > 1 && count as f64 >= WIDESPREAD * divergences[a].peers as f64
        })
        .collect();

    let looks_alike = |a: usize, b: usize| {
        let (first, second) = (&divergences[a], &divergences[b]);
        let (x, y) = match (&first.evidence, &second.evidence) {
            (Evidence::Measured(x), Evidence::Measured(y)) => (x, y),
            (Evidence::Setting(_, x), Evidence::Setting(_, y)) => return x == y,
            _ => return false,
        };
        if !comparable(a, b) {
            // A NaN in the weights is met again when they run.
            return first.overlaps(second)
                && [x.signature, y.signature] == [Signature::NonFinite; 2];
        }
        let spread = widespread[a] || widespread[b];
        // A fault in every long span need not be in a shorter one, if most of those pass.
        let spares = |short: usize| !widespread[short] && divergences[short].peers > 1;
        let apart = [(a, b), (b, a)]
            .into_iter()
            .any(|(short, long)| kinds[short].is_subset(&kinds[long]) && spares(short));
        let related =
            kinds[a] == kinds[b] || (spread && !apart && !kinds[a].is_disjoint(&kinds[b]));
        let tied = first.stored_as.is_some()
            && first.stored_as == second.stored_as
            && first.stage != second.stage;
        let [here, there] = [first, second].map(|d| d.pattern.as_ref()?.confined.as_ref());
        let same_parts = kinds[a] == kinds[b] && here.is_some() && here == there;
        (tied && kinds[a] != kinds[b]) || same_parts || (related && alike(x, y, spread))
    };
    // Attention read the cache before its last token, when it may have held other rows.
    let reads_cache = |cache: usize, reader: usize| {
        let (id, span) = (divergences[cache].stage, &divergences[reader].span);
        comparable(cache, reader)
            && graph.stages[id].op == Op::Cache
            && span.iter().any(|&stage| graph.stages[stage].inputs.contains(&id))
            && divergences[cache].cause.as_ref().is_some_and(|c| c.cause.id == "kv-cache-slot")
    };
    let settled = |n: usize| divergences[n].cause.as_ref().filter(|c| c.cause.confirmed);
    let same_cause = |a: usize, b: usize| {
        let (first, second) = (&divergences[a], &divergences[b]);
        let both = first.cause.as_ref().zip(second.cause.as_ref());
        both.is_some_and(|(x, y)| x.is_like(y)) && (comparable(a, b) || first.overlaps(second))
    };
    let one_setting = |a: usize, b: usize| {
        matches!(divergences[a].evidence, Evidence::Setting(..)) && looks_alike(a, b)
    };
    let mut groups = components(all().collect(), |a, b| {
        let unexplained = divergences[a].cause.is_none() && divergences[b].cause.is_none();
        same_cause(a, b)
            || one_setting(a, b)
            || reads_cache(a, b)
            || reads_cache(b, a)
            || (unexplained && looks_alike(a, b))
    });

    // What was not explained belongs with an explained fault that looks like it, unless that
    // fault's cause was tried there and ruled out.
    let rank = |group: &[usize]| {
        group
            .iter()
            .map(|&n| {
                usize::from(divergences[n].cause.is_some()) + usize::from(settled(n).is_some())
            })
            .max()
    };
    groups.sort_by_key(|group| std::cmp::Reverse((rank(group), group.len())));
    for at in (0..groups.len()).rev() {
        let group = &groups[at];
        let distinct =
            group.iter().filter(|&&n| divergences[n].distinct).count() >= group.len().min(2);
        let takes = |other: &Vec<usize>| {
            rank(other) > rank(group)
                && !(distinct && rank(other) == Some(2))
                && (rank(group) == Some(0) || other.iter().any(|&n| widespread[n]))
                && other.iter().any(|&a| group.iter().any(|&b| looks_alike(a, b)))
        };
        if let Some(other) = groups[..at].iter().position(takes) {
            let group = groups.remove(at);
            groups[other].extend(group);
        }
    }
    groups.iter_mut().for_each(|group| group.sort_unstable());
    groups.sort();

    let mut findings = Vec::new();
    for members in groups {
        let first = members[0];
        let projections = members.iter().filter(|&&m| kinds[m].contains(PROJECTION));
        let rough = projections
            .filter(|&&m| divergences[m].cosine().is_some_and(|c| c > ROUGHLY_RIGHT))
            .count();
        let quantized = unnamed_engine
            && rough > 1
            && members.iter().all(|&m| settled(m).is_none())
            && rough as f64 >= EVERYWHERE * divergences[first].peers as f64;
        let members: Vec<_> = members.into_iter().map(|member| &divergences[member]).collect();
        findings.push(finding(graph, &members, quantized));
    }
    findings
}

/// The sets that `linked` joins, directly or through others.
fn components(
    mut unplaced: BTreeSet<usize>,
    linked: impl Fn(usize, usize) -> bool,
) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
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

fn like_gains(a: f64, b: f64) -> bool {
    (a - b).abs() <= GAIN_GAP * a.abs().max(b.abs())
}

impl Explanation {
    fn is_like(&self, other: &Self) -> bool {
        let named = |a: &Cause, b: &Cause| a.id == b.id || a.alternatives.contains(&b.id);
        (named(&self.cause, &other.cause) || named(&other.cause, &self.cause))
            && self.size.zip(other.size).is_none_or(|(a, b)| like_gains(a, b))
    }
}

fn alike(a: &Measure, b: &Measure, widespread: bool) -> bool {
    use Signature::*;
    match (a.signature, b.signature) {
        (NonFinite, NonFinite) => true,
        (Gain(a), Gain(b)) => like_gains(a, b),
        (Distorted { cosine: a }, Distorted { cosine: b }) => (a - b).abs() <= COSINE_GAP,
        // Among many distorted stages, a small error may happen to look like a gain.
        (Gain(gain), Distorted { .. }) | (Distorted { .. }, Gain(gain)) => {
            widespread && (gain - 1.0).abs() <= GAIN_GAP
        }
        _ => false,
    }
}

impl Divergence {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.span.contains(&other.stage) || other.span.contains(&self.stage)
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

fn finding(graph: &Graph, members: &[&Divergence], suspected_quantization: bool) -> Finding {
    let name = |id: StageId| graph.stages[id].label().to_owned();
    let first = members[0];
    let mut also: Vec<_> =
        members.iter().map(|member| member.stage).filter(|&id| id != first.stage).collect();
    also.dedup();
    let hint = "suspected quantization, as nearly every projection is a little off. If the engine loaded a \
                quantized checkpoint, name it with `--model`";
    let causes = || members.iter().filter_map(|member| Some(&member.cause.as_ref()?.cause));
    let mut cause = causes().find(|cause| cause.confirmed).or(causes().next()).cloned();
    let mut evidence = match &first.evidence {
        Evidence::Measured(measure) => describe(measure),
        Evidence::Setting(id, setting) => {
            let (detail, fix) = (setting.clone(), cause::fix_for(id).into());
            cause.get_or_insert(Cause {
                id,
                confirmed: false,
                detail,
                fix,
                alternatives: Vec::new(),
            });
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
        hint: suspected_quantization.then(|| hint.into()),
        heat_map: first.pattern.as_ref().map(|pattern| pattern.heat_map.clone()),
    }
}

/// What was measured, in words.
pub fn describe(measure: &Measure) -> String {
    let (error, limit) = (percent(measure.test.error), percent(measure.test.limit));
    let test = match measure.test.scope {
        Scope::Stage => format!("error {error}, limit {limit}"),
        Scope::Token(token) => format!("error {error} at token {token}, limit {limit}"),
        Scope::Head(head) => format!("error {error} in head {head}, limit {limit}"),
        Scope::Row(row) => format!("error {error} in row {row}, limit {limit}"),
        Scope::Gain => format!("gain off by {error}, limit {limit}"),
        Scope::Element { token, column } => format!(
            "error {error} at token {token}, column {column}, where its scales allow {limit}; most projections have such outliers"
        ),
    };
    match measure.signature {
        Signature::NonFinite => "it holds NaN or infinite values".into(),
        Signature::Gain(gain) => {
            format!("{test}; the engine's values are {gain:.3} times the reference's")
        }
        Signature::Distorted { cosine } => format!("{test}; cosine {cosine:.4}"),
    }
}
