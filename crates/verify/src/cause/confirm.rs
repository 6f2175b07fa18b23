//! Decides which of a span's hypotheses is confirmed, and which is only suspected.

use std::collections::BTreeSet;

use bloomery_runtime::internal::Matrix;

use super::fit::PROGRESS;
use super::{Case, Explanation, Hypothesis, KINDS, Kind, decoy};
use crate::phrase::percent;
use crate::replay::native::span::Judged;
use crate::schema::Cause;
use crate::tolerance::measure::{self, Scope};

/// An edit must leave no more than this share of the error that failed.
const MUST_FALL_TO: f64 = 0.5;
/// What it leaves of the whole stage's error must be this share of it, or be within the floor.
const NEARLY_ALL: f64 = 1.0 / 3.0;
/// A theta that stands in for a scaling leaves about a third of the error, and so more than this.
const BEYOND_MIMICRY: f64 = 0.1;
/// The floors that a healthy stage reaches. Rounding's floor allows for more roundings than most
/// engines make, and quantization's is a plain estimate.
const AT_ROUNDING_FLOOR: f64 = 0.8;
const AT_QUANTIZATION_FLOOR: f64 = 1.3;
/// An edit that is not confirmed is suspected if it leaves this share of the error.
const SUSPECT: f64 = 0.15;
/// Edits whose errors are within this factor fit equally well.
const TIE: f64 = 1.03;
/// An edit with more fitted numbers than this can fit noise too, so it must halve a simpler one's
/// error to be preferred, and needs this many values for each of its numbers.
pub(super) const SIMPLE: usize = 4;
const VALUES_PER_NUMBER: usize = 3;
/// And it may leave only this share of what it leaves of a decoy.
const BEYOND_CHANCE: f64 = 0.6;
/// The hypotheses, best first, that are judged in full.
const FINALISTS: usize = 5;

/// A hypothesis, and how well it fits.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    /// Its place in [`KINDS`].
    pub kind: usize,
    pub hypothesis: Hypothesis<'a>,
    pub loss: f64,
}

/// The causes that an attempt settled on, and the span's replay with them if they are confirmed.
pub(super) type Found<'a> = (Vec<(Candidate<'a>, Explanation)>, Option<Judged>);

/// The hypotheses whose edits help, best first, and those that have no edit.
pub(super) fn propose<'a>(
    case: &Case<'a, '_>,
    kinds: &[usize],
    which: impl Fn(&Kind) -> Option<super::Propose>,
) -> (Vec<Candidate<'a>>, Vec<Candidate<'a>>) {
    let (mut candidates, mut suspicions) = (Vec::new(), Vec::new());
    for &kind in kinds {
        for hypothesis in which(&KINDS[kind]).map(|propose| propose(case)).unwrap_or_default() {
            let loss = hypothesis.edit.as_ref().map(|edit| case.loss_with(edit));
            let affordable = hypothesis.freedom * VALUES_PER_NUMBER <= case.recorded.values().len();
            match loss {
                None => suspicions.push(Candidate { kind, hypothesis, loss: case.loss }),
                Some(loss) if affordable && loss < case.loss - 0.1 * PROGRESS => {
                    candidates.push(Candidate { kind, hypothesis, loss });
                }
                Some(_) => {}
            }
        }
    }
    candidates.sort_by(|a, b| a.loss.total_cmp(&b.loss));
    (candidates, suspicions)
}

/// The simplest of the candidates that are confirmed and fit best, or else a suspect.
pub(super) fn choose<'a>(case: &Case<'a, '_>, candidates: &[Candidate<'a>]) -> Found<'a> {
    // Of each kind, the best simple hypothesis and the best free one.
    let mut seen = BTreeSet::new();
    let is_free = |candidate: &Candidate| candidate.hypothesis.freedom > SIMPLE;
    let as_good = |best: &Candidate<'a>| {
        let same = candidates
            .iter()
            .filter(|c| c.kind == best.kind && c.loss <= best.loss + 0.1 * PROGRESS);
        same.filter(|c| is_free(c) == is_free(best)).min_by_key(|c| c.hypothesis.freedom)
    };
    let best = candidates.iter().filter(|&c| seen.insert((c.kind, is_free(c)))).filter_map(as_good);
    let judge = |candidate: &'_ Candidate<'a>| {
        let judged = case.edited(&[candidate.hypothesis.edit.as_ref()?]).judge(case.recorded);
        Some((candidate.clone(), judged))
    };
    let finalists: Vec<_> = best.take(FINALISTS).filter_map(judge).collect();
    let (mut confirmed, rest): (Vec<_>, Vec<_>) = finalists
        .into_iter()
        .filter(|(c, judged)| {
            !is_free(c) || (stands_out(case, c, judged) && beats_decoy(case, c, judged))
        })
        .partition(|(c, judged)| reaches_floor(case, judged, c.hypothesis.freedom));

    let score = |(candidate, judged): &(Candidate, Judged)| {
        let error = left(case, judged, candidate.hypothesis.freedom);
        // Far below the floor, as with f32, what differs is only how well each fit converged.
        error.hypot(0.1 * judged.measure.floor) * if is_free(candidate) { 2.0 } else { 1.0 }
    };
    let lowest = confirmed.iter().map(score).fold(f64::INFINITY, f64::min);
    confirmed.retain(|finalist| score(finalist) <= TIE * lowest);
    let yields = |candidate: &Candidate| case.library.yielding.contains(&KINDS[candidate.kind].id);
    if !confirmed.iter().all(|(candidate, _)| yields(candidate)) {
        confirmed.retain(|(candidate, _)| !yields(candidate));
    }
    confirmed.sort_by_key(|(candidate, _)| {
        (candidate.hypothesis.freedom.saturating_sub(1), candidate.kind)
    });
    let mut confirmed = confirmed.into_iter();
    if let Some((winner, judged)) = confirmed.next() {
        let others = confirmed.map(|(other, _)| other.kind).filter(|&kind| kind != winner.kind);
        let result = fall(case, &judged, "with that change");
        let sure = !may_be_a_stand_in(case, &winner, &judged);
        let explanation =
            explain(&winner, sure, result, others.map(|kind| KINDS[kind].id).collect());
        return (vec![(winner, explanation)], sure.then_some(judged));
    }
    let suspect = rest.into_iter().find(|(candidate, judged)| {
        left(case, judged, candidate.hypothesis.freedom) <= SUSPECT * case.judged.measure.error
            || (judged.passes() && !is_free(candidate) && halves(case, judged))
    });
    let suspect = suspect.map(|(candidate, judged)| {
        let [before, after] = [case.judged, &judged].map(|judged| percent(judged.measure.error));
        let result = format!("; with that change the error falls from {before} only to {after}");
        (explain(&candidate, false, result, Vec::new()), candidate)
    });
    (suspect.into_iter().map(|(explanation, candidate)| (candidate, explanation)).collect(), None)
}

/// Quantization noise hides what a fit with many numbers gets wrong: a few wrong weights on a steady
/// input look like a bias. Reaching that floor therefore proves little, unless it was far below.
fn stands_out(case: &Case, candidate: &Candidate, after: &Judged) -> bool {
    let Hypothesis { corroborated, freedom, .. } = candidate.hypothesis;
    corroborated
        || !after.output().quantized
        || left(case, after, freedom) <= NEARLY_ALL * case.judged.measure.error
}

/// Across several quantized stages, one fitted number can mimic another fault, as a theta does a
/// scaling. That is likeliest when undoing, where the true settings are not among the rivals.
fn may_be_a_stand_in(case: &Case, candidate: &Candidate, after: &Judged) -> bool {
    let Hypothesis { corroborated, freedom, .. } = candidate.hypothesis;
    let share = if case.undoing() { BEYOND_MIMICRY } else { NEARLY_ALL };
    freedom > 0
        && !corroborated
        && case.span.steps.len() > 1
        && after.output().quantized
        && left(case, after, freedom) > share * case.judged.measure.error
}

/// Whether a fit with many numbers leaves clearly less of the record's error than of a decoy's.
fn beats_decoy(case: &Case, candidate: &Candidate, after: &Judged) -> bool {
    let Some(decoy) = after.passes().then(|| decoy::record(case)).flatten() else {
        return after.passes();
    };
    let judged = case.span.judge(&decoy);
    let null = Case::new(case.library, case.span, &decoy, &judged);
    let kind = &KINDS[candidate.kind];
    let hypotheses =
        [Some(kind.propose), kind.search].into_iter().flatten().flat_map(|propose| propose(&null));
    let share_left = |case: &Case, output: &Matrix| {
        let distance = |output| measure::distance(case.recorded, output).0;
        distance(output) / distance(&case.judged.output().clean)
    };
    let by_chance = hypotheses.filter_map(|hypothesis| null.replay(&hypothesis.edit?));
    let by_chance = by_chance.map(|output| share_left(&null, &output)).fold(1.0, f64::min);
    share_left(case, &after.output().clean) <= BEYOND_CHANCE * by_chance
}

/// The error that an edit leaves, with what its fitted numbers could take from any noise put back.
fn left(case: &Case, after: &Judged, freedom: usize) -> f64 {
    after.measure.error / (1.0 - freedom as f64 / case.recorded.values().len() as f64).sqrt()
}

/// Whether the error that failed has fallen by half, in the very place where it failed.
fn halves(case: &Case, after: &Judged) -> bool {
    let failed = match case.judged.tail {
        Some(tail) if case.judged.passes() && !tail.passes() => tail,
        _ => case.judged.measure.test,
    };
    let error = |judged: &Judged| {
        let output: &Matrix = &judged.output().clean;
        let (engine, reference) = case.sides(output, case.recorded);
        match failed.scope {
            Scope::Stage => judged.measure.error,
            scope => scope.error(reference, engine, case.span.last().stage.head_dim),
        }
    };
    !failed.error.is_finite() || error(after) <= MUST_FALL_TO * error(case.judged)
}

pub(super) fn reaches_floor(case: &Case, after: &Judged, freedom: usize) -> bool {
    let floors = if after.output().quantized { AT_QUANTIZATION_FLOOR } else { AT_ROUNDING_FLOOR };
    let allowed = (floors * after.measure.floor).max(NEARLY_ALL * case.judged.measure.error);
    after.passes() && halves(case, after) && left(case, after, freedom) <= allowed
}

pub(super) fn fall(case: &Case, after: &Judged, change: &str) -> String {
    let floor = if after.output().quantized { "the quantization's noise" } else { "rounding" };
    let before = &case.judged.measure;
    match before.test.scope {
        _ if !before.error.is_finite() => format!("; {change} the error falls to {floor}"),
        Scope::Token(_) | Scope::Head(_) => {
            format!("; {change} the error falls from {} to {floor}", percent(before.test.error))
        }
        _ => format!("; {change} the error falls from {} to {floor}", percent(before.error)),
    }
}

pub(super) fn explain(
    candidate: &Candidate,
    confirmed: bool,
    result: String,
    alternatives: Vec<&'static str>,
) -> Explanation {
    let Kind { id, fix, .. } = KINDS[candidate.kind];
    let detail = candidate.hypothesis.detail.clone() + &result;
    let cause = Cause { id, confirmed, detail, fix: fix.into(), alternatives };
    Explanation { cause, size: candidate.hypothesis.size }
}
