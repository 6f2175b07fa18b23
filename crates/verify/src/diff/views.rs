//! Joins the reports on each row of a batch, and on each rank, into one.

use std::collections::BTreeSet;

use crate::phrase::listed;
use crate::schema::{Finding, Report, Verdict};
use crate::trace::Trace;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    /// Set if each rank's copies were compared by themselves.
    pub rank: Option<usize>,
}

/// Each of the engine's sequences that the reference has too, with its index.
pub fn pair_by_ids(
    reference: &[Trace],
    engine: Vec<Trace>,
) -> Result<Vec<(usize, [Option<Trace>; 2])>> {
    let (count, mut rows) = (engine.len(), Vec::new());
    for (index, own) in engine.into_iter().enumerate() {
        let other = reference
            .iter()
            .find(|other| other.ids.starts_with(&own.ids) || own.ids.starts_with(&other.ids));
        rows.extend(other.map(|other| (index, [Some(other.clone()), Some(own)])));
    }
    let paired = rows.len();
    let Some((_, [_, Some(first)])) = rows.first_mut() else {
        return Err(Error::Incomparable {
            problem: format!(
                "none of the engine's {count} sequences has the tokens of one of the reference's {}",
                reference.len()
            ),
            hint: "pass the model as REF, which replays any tokens",
        });
    };
    let note = format!(
        "{} of the engine's {count} sequences are not in the reference, and are not compared",
        count - paired
    );
    first.origin.notes.extend((paired < count).then_some(note));
    Ok(rows)
}

/// Whether two findings have one confirmed cause, and whether they share a stage.
fn likeness(a: &Finding, b: &Finding) -> (bool, bool) {
    let cause =
        |own: &Finding| own.cause.as_ref().filter(|cause| cause.confirmed).map(|cause| cause.id);
    let shares_stage = a.stage == b.stage || a.also.contains(&b.stage) || b.also.contains(&a.stage);
    (cause(a).is_some() && cause(a) == cause(b), shares_stage)
}

/// # Panics
/// If there is no report.
pub fn merge(mut reports: Vec<(Place, Report)>) -> Report {
    let rows = Vec::from_iter(BTreeSet::from_iter(reports.iter().map(|(place, _)| place.row)));
    let ranks = BTreeSet::from_iter(reports.iter().filter_map(|(place, _)| place.rank));
    let mut findings: Vec<Finding> = Vec::new();
    for (place, report) in &mut reports {
        let earlier = findings.len();
        for mut finding in std::mem::take(&mut report.findings) {
            finding.rows.extend((rows != [0]).then_some(place.row));
            finding.ranks.extend(place.rank.filter(|_| finding.ranks.is_empty()));
            let nearest =
                findings[..earlier].iter_mut().max_by_key(|known| likeness(known, &finding));
            let Some(known) = nearest.filter(|known| likeness(known, &finding) != (false, false))
            else {
                findings.push(finding);
                continue;
            };
            let joined =
                |a: &[usize], b: &[usize]| Vec::from_iter(BTreeSet::from_iter([a, b].concat()));
            (known.rows, known.ranks) =
                (joined(&known.rows, &finding.rows), joined(&known.ranks, &finding.ranks));
            if known.cause.as_ref().is_none_or(|cause| !cause.confirmed)
                && finding.cause.as_ref().is_some_and(|cause| cause.confirmed)
            {
                known.cause = finding.cause;
            }
        }
    }
    for finding in &mut findings {
        if finding.ranks.iter().eq(&ranks) {
            finding.ranks.clear();
        }
        let of_rows = match &finding.rows[..] {
            [] => None,
            all if all == rows && rows.len() > 1 => Some(format!("in all {} rows", rows.len())),
            later if later == &rows[1..] && rows[0] == 0 => {
                Some(format!("only rows after the first ({})", listed("row", later)))
            }
            some => Some(format!("only {}", listed("row", some))),
        };
        let of_ranks =
            (!finding.ranks.is_empty()).then(|| format!("only {}", listed("rank", &finding.ranks)));
        of_rows
            .into_iter()
            .chain(of_ranks)
            .for_each(|place| finding.evidence += &format!("; {place}"));
    }

    let tokens = reports
        .iter()
        .filter(|(place, _)| place.rank.unwrap_or(0) == 0)
        .map(|(_, own)| own.tokens)
        .sum();
    let logits =
        reports.iter().filter_map(|(_, own)| own.logits).max_by(|a, b| a.kl.total_cmp(&b.kl));
    let mut untested = reports[0].1.untested.clone();
    untested.retain(|gap| {
        reports.iter().all(|(_, own)| own.untested.iter().any(|other| other.id == gap.id))
    });
    let (settings, map) = (reports[0].1.settings.clone(), reports[0].1.map.clone());
    // The stages of a report that diverges show the fault.
    reports.sort_by_key(|(_, own)| own.verdict == Verdict::Agree);
    let is_one = reports.len() == 1;
    let mut merged =
        reports.into_iter().map(|(_, own)| own).reduce(Report::joined).expect("there is a report");
    if !is_one {
        findings
            .sort_by_key(|finding| merged.stages.iter().position(|own| own.name == finding.stage));
    }
    merged.notes.extend(
        (rows.len() > 1)
            .then(|| format!("each of {} sequences was compared by itself", rows.len())),
    );
    Report { findings, tokens, logits, untested, settings, map, ..merged }
}
