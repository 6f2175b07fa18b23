//! Fits traces to their model, and compares each of their sequences and ranks.

use std::collections::BTreeSet;

use bloomery_checkpoint::{Model, Progress, Unit};

use super::views::{self, Place};
use super::{Policy, Request, Side, diff, guesses, ranks};
use crate::replay::native::arithmetic::Arithmetic;
use crate::replay::torch::{self, TorchReference};
use crate::schema::{Report, Status, Verdict};
use crate::trace::matching::{self, Matched, Reference};
use crate::trace::{Trace, dump};
use crate::{Error, Result};

/// One sequence of each side that is a trace.
type Row = [Option<Trace>; 2];

#[derive(Clone, Copy)]
struct Fitter<'a> {
    sides: [Side<'a>; 2],
    request: &'a Request<'a>,
    progress: &'a dyn Progress,
}

/// As [`diff`], for traces as their engines left them.
pub fn fit_and_diff(
    sides: [Side; 2],
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let _python = torch::keep_python();
    let mut request = request.clone();
    if let Side::Trace(engine) = sides[1] {
        let has_weights = request.model.is_some() || sides[0].is_quantized();
        request.policy.assumed = request.policy.with_captured(engine, has_weights);
    }
    let fitter = Fitter { sides, request: &request, progress };
    let native = fitter.models().filter_map(Side::model).next_back();
    let (mut traces, mut inputs) = (sides.map(|side| side.trace().cloned()), Vec::new());
    for trace in traces.iter_mut().flatten() {
        inputs.extend(matching::find_inputs(trace, native, progress)?);
    }
    let rows = fitter.split(traces)?;
    let (count, mut known, mut reports) = (rows.len(), None, Vec::new());
    // The user's tokens are those of one row of a batch.
    let given = request.ids.as_deref().filter(|&ids| {
        count == 1
            || !rows.iter().flat_map(|(_, row)| row).flatten().any(|own| own.ids.starts_with(ids))
    });
    for (index, mut row) in rows {
        fitter.bind(&mut row, given)?;
        let (matched, mut first) = match known.take() {
            Some(matched) => (matched, None),
            None => fitter.match_by_value(&row)?,
        };
        for (rank, row) in ranks::views(&row, &matched)? {
            let mut report = match first.take().filter(|_| rank.is_none()) {
                Some(report) => report,
                None => fitter.diff(&row, request.policy)?,
            };
            row.iter()
                .flatten()
                .try_for_each(|trace| ranks::attribute(&mut report, trace, native))?;
            reports.push((Place { row: index, rank }, report));
        }
        if count > 1 {
            progress.start(&format!("row {index} is compared"), 0, Unit::Steps);
        }
        if let Some((_, report)) = reports.first_mut().filter(|(_, report)| report.map.is_empty()) {
            for (trace, own) in
                row.iter().zip(&matched).filter_map(|(trace, own)| Some((trace.as_ref()?, own)))
            {
                report.map.extend(matching::rules(&[&inputs[..], &own.bindings].concat(), trace));
                inputs.clear();
                check_strangers(report, own, trace)?;
            }
        }
        known = Some(matched);
    }
    Ok(views::merge(reports))
}

impl<'a> Fitter<'a> {
    /// The last is the nearest to what the engine loaded.
    fn models(self) -> impl DoubleEndedIterator<Item = Side<'a>> {
        self.sides.into_iter().chain(self.request.model).filter(|side| side.trace().is_none())
    }

    /// The rows of a batch, each with its index on the last side that is a trace.
    fn split(self, traces: Row) -> Result<Vec<(usize, Row)>> {
        let keeps_mask = self.models().any(Side::needs_torch);
        let [ours, theirs] =
            traces.map(|trace| trace.map(|trace| trace.sequences(keeps_mask)).transpose());
        let rows: Vec<Row> = match (ours?, theirs?) {
            (None, None) => vec![[None, None]],
            (Some(ours), None) => ours.into_iter().map(|own| [Some(own), None]).collect(),
            (None, Some(theirs)) => theirs.into_iter().map(|own| [None, Some(own)]).collect(),
            (Some(ours), Some(theirs)) if ours.len() == theirs.len() => ours
                .into_iter()
                .zip(theirs)
                .map(|(ours, theirs)| [Some(ours), Some(theirs)])
                .collect(),
            (Some(ours), Some(theirs)) => return views::pair_by_ids(&ours, theirs),
        };
        Ok(rows.into_iter().enumerate().collect())
    }

    /// Fills in what a dump does not record.
    fn bind(self, [ours, theirs]: &mut Row, given: Option<&[u32]>) -> Result<()> {
        if let Some(model) = self.models().rev().find(|side| side.needs_torch()) {
            let mut traces = ours.iter_mut().chain(theirs.iter_mut());
            traces.try_for_each(|trace| dump::bind_for_torch(trace, model.generic()))?;
        }
        let models: Vec<&Model> = self.models().filter_map(Side::model).collect();
        dump::bind(
            [ours.as_mut(), theirs.as_mut()],
            &models,
            given,
            self.request.image.as_ref(),
            self.progress,
        )
    }

    /// Binds the tensors of unknown names. If that took a diff with those bindings, it is given too.
    fn match_by_value(self, row: &Row) -> Result<([Matched; 2], Option<Report>)> {
        let mut matched: [Matched; 2] = Default::default();
        let model = self.models().next_back();
        for (trace, own) in
            row.iter().zip(&mut matched).filter_map(|(trace, own)| Some((trace.as_ref()?, own)))
        {
            let Some(model) = model.filter(|_| trace.may_be_matched()) else {
                ranks::check_joined(trace)?;
                continue;
            };
            self.progress.start("matching the tensors to the model", 0, Unit::Steps);
            let (python, device) = (&self.request.python, self.request.options.device);
            let in_torch = TorchReference { stored: model.generic(), python, device };
            let reference: &dyn Reference = model.model().map_or(&in_torch, |model| model);
            *own = matching::infer(trace, reference)?;
        }
        let is_guess = |side: usize| {
            row[side].as_ref().is_some_and(|trace| trace.origin.is_capture())
                || !matched[side].bindings.is_empty()
        };
        let (Some(model), Some(side)) = (model, (0..2).rfind(|&side| is_guess(side))) else {
            return Ok((matched, None));
        };
        let first_view =
            |matched: &[Matched; 2]| Ok::<_, Error>(ranks::views(row, matched)?.swap_remove(0).1);
        // A stage that fails may yet turn out to be another tensor, so it is not announced.
        let report =
            self.diff(&first_view(&matched)?, Policy { announces: false, ..self.request.policy })?;
        let trace = row[side].as_ref().expect("it holds a guess");
        if guesses::failing(&report, &matched[side], trace).is_empty() {
            return Ok((matched, Some(report)));
        }
        let quick = Policy {
            announces: false,
            seeks_no_cause: true,
            min_coverage: 0.0,
            ..self.request.policy
        };
        // Which tensor is which shows in the replay of this one trace.
        let alone = Request { model: None, tensors_only: true, ..self.request.clone() };
        let sides = [[self.sides[0], model], [model, self.sides[1]]][side];
        let judge = |own: &Matched| {
            let mut both = matched.clone();
            both[side] = own.clone();
            let mut row = first_view(&both)?;
            row[1 - side] = None;
            Fitter { sides, request: &alone, ..self }.diff(&row, quick)
        };
        // A confirmed cause corrects what later stages read, and so changes their errors.
        let fewer =
            guesses::drop_look_alikes(matched[side].clone(), judge(&matched[side])?, trace, judge)?;
        let is_same = fewer.notes.is_empty();
        matched[side] = fewer;
        Ok((matched, is_same.then_some(report)))
    }

    fn diff(self, row: &Row, policy: Policy) -> Result<Report> {
        let [reference, engine] =
            [0, 1].map(|side| row[side].as_ref().map_or(self.sides[side], Side::Trace));
        diff(reference, engine, &Request { policy, ..self.request.clone() }, self.progress)
    }
}

impl Policy {
    /// What the user declared of `engine`, and then what its capture saw.
    fn with_captured(self, engine: &Trace, has_weights: bool) -> Arithmetic {
        let Some(captured) = engine.origin.captured().filter(|_| !self.strict) else {
            return self.assumed;
        };
        let stated = captured
            .assume
            .iter()
            .chain(captured.assume_without_weights.iter().filter(|_| !has_weights));
        stated.filter_map(|text| text.parse().ok()).fold(self.assumed, Arithmetic::or)
    }
}

/// Tensors that stop matching part of the way may be a fault's, and must not leave an agreement.
fn check_strangers(report: &Report, matched: &Matched, trace: &Trace) -> Result<()> {
    let judged: BTreeSet<_> =
        report.stages.iter().filter(|own| own.status == Status::Ok).map(|own| &own.name).collect();
    let last = matched.bindings.iter().rfind(|own| judged.contains(&own.stage));
    match (last, matched.strangers.first()) {
        (Some(last), Some(stranger)) if report.verdict == Verdict::Agree && report.coverage < 1.0 => Err(trace.error(
            format!(
                "matches the model up to `{}`, and has {} tensors that are like no stage, such as `{stranger}`: the engine may diverge there",
                last.stage,
                matched.strangers.len()
            ),
            "record the logits too, or name those tensors with `--map`",
        )),
        _ => Ok(()),
    }
}
