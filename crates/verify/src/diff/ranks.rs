//! Says in which ranks of a tensor-parallel run a fault lies.

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Graph, Op};
use bloomery_runtime::internal::{Matrix, reference};

use crate::schema::{Finding, HeatMap, Report};
use crate::tolerance::{measure, precision};
use crate::trace::Trace;
use crate::trace::assemble::rank_of;
use crate::trace::layout::{Ranks, View};
use crate::trace::matching::Matched;
use crate::{Result, columns, linalg};

/// Copies differ if some token's are this many unit roundoffs apart. Summing in another order moves
/// them by one or two.
const MAX_COPY_ERROR: f64 = 4.0;
/// A rank is named if it errs this many times as much as the best one, as a token must to fail alone.
const MIN_CONTRAST: f64 = 4.0;

type Row = [Option<Trace>; 2];

/// Fails if `trace` holds parts of stages that nothing will join.
pub fn check_joined(trace: &Trace) -> Result<()> {
    match trace.stages().find(|name| rank_of(name).0.is_some()) {
        Some(name) => Err(trace.error(
            format!("has tensors that differ between ranks, such as `{name}`, and only the model tells how they join"),
            "pass the model as REF, or as `--model`",
        )),
        None => Ok(()),
    }
}

/// `row` with its bindings. If the ranks' copies of some stage differ, there is one for each rank.
pub fn views(row: &Row, matched: &[Matched; 2]) -> Result<Vec<(Option<usize>, Row)>> {
    let bind = |matched: [&Matched; 2]| -> Result<Row> {
        let [ours, theirs] = [0, 1]
            .map(|side| row[side].as_ref().map(|trace| matched[side].apply(trace)).transpose());
        Ok([ours?, theirs?])
    };
    let bound = bind(matched.each_ref())?;
    let (Some(engine), Some(original)) = (&bound[1], &row[1]) else {
        return Ok(vec![(None, bound)]);
    };
    for (at, names) in matched[1].stages.iter().enumerate() {
        let Some(view) = engine
            .view_of(&names[0])
            .filter(|view| view.layout.ranks == Ranks::Copies && view.parts.len() > 1)
        else {
            continue;
        };
        let (parts, dtype) = engine.parts(view)?;
        let limit = MAX_COPY_ERROR * f64::from(precision::roundoff(engine.dtype.unwrap_or(dtype)));
        let is_alike = |(a, b): (&[f32], &[f32])| {
            columns::squared_distance(a, b) <= limit.powi(2) * columns::dot(a, a)
        };
        if parts.iter().all(|part| part.rows().zip(parts[0].rows()).all(is_alike)) {
            continue;
        }
        // From here on each rank has inputs of its own, so their shards and sums are no one stage.
        let later = matched[1].stages[at + 1..].iter().map(|names| names[0].clone());
        let later = later.chain([bloomery_checkpoint::internal::Role::HEAD.into()]).collect();
        let mut cut = bind([&matched[0], &matched[1].without(&later, original)])?;
        let note = format!(
            "the ranks' copies of `{}` differ, so the stages after it are not compared",
            names[0]
        );
        cut[1].iter_mut().for_each(|engine| engine.origin.notes.push(note.clone()));
        let of_rank = |rank: usize| {
            let mut row = cut.clone();
            row[1].iter_mut().for_each(|engine| engine.rank = rank);
            (Some(rank), row)
        };
        return Ok((0..parts.len()).map(of_rank).collect());
    }
    Ok(vec![(None, bound)])
}

/// Names the ranks of each finding that only some ranks' shards or partial sums have.
pub fn attribute(report: &mut Report, trace: &Trace, model: Option<&Model>) -> Result<()> {
    for finding in report.findings.iter_mut().filter(|_| trace.has_ranks()) {
        let errors = match (trace.view_of(&finding.stage), &finding.heat_map, model) {
            (Some(view @ View { layout, .. }), Some(map), _)
                if matches!(layout.ranks, Ranks::Shards(_)) =>
            {
                by_shard(map, view, trace.tensor(&finding.stage)?.shape[1])
            }
            (.., Some(model)) => by_partial_sum(finding, trace, model)?,
            _ => continue,
        };
        let least = errors.iter().copied().fold(f64::INFINITY, f64::min);
        let stands_out = |&rank: &usize| {
            errors[rank] > MIN_CONTRAST * least || (errors[rank].is_nan() && least.is_finite())
        };
        finding.ranks = (0..errors.len()).filter(stands_out).collect();
    }
    Ok(())
}

/// Each rank's mean error, over the cells that lie within its columns.
fn by_shard(map: &HeatMap, view: &View, width: usize) -> Vec<f64> {
    let Ranks::Shards(step) = view.layout.ranks else { return Vec::new() };
    let size = width / view.parts.len().div_ceil(step);
    let of_rank = |rank: usize| {
        let cells = (rank / step * size).div_ceil(map.columns_per_cell)
            ..(rank / step + 1) * size / map.columns_per_cell;
        let errors: Vec<_> =
            map.rows.iter().flat_map(|row| row.get(cells.clone()).unwrap_or_default()).collect();
        errors.iter().map(|&&error| f64::from(error)).sum::<f64>() / errors.len() as f64
    };
    (0..view.parts.len()).map(of_rank).collect()
}

/// For a product whose input is sharded, how far each rank's share of the output is from 1. The
/// output is fitted as a weighted sum of the partial products that the ranks should have made.
fn by_partial_sum(finding: &Finding, trace: &Trace, model: &Model) -> Result<Vec<f64>> {
    let graph = Graph::new(&model.settings, false);
    let Some(output) = graph.named(&finding.stage).map(|id| &graph.stages[id]) else {
        return Ok(Vec::new());
    };
    let product = if output.op == Op::Copy { &graph.stages[output.inputs[0]] } else { output };
    let Op::Linear { modules, .. } = &product.op else { return Ok(Vec::new()) };
    let input = graph.stages[product.inputs[0]].label();
    let ranks = trace
        .view_of(input)
        .filter(|view| view.layout.ranks == Ranks::Shards(1))
        .map(|view| view.parts.len());
    let (Some(ranks), Some(name)) = (ranks, output.names().find(|name| trace.has(name))) else {
        return Ok(Vec::new());
    };
    let (x, weight) = (trace.readings(input)?.swap_remove(0), model.weight(&modules[0])?);
    let y = measure::nearest(trace.readings(name)?, None);
    let bias = model.bias(&modules[0])?.map(|bias| bias.to_f32());
    let scales = columns::token_weights(&y);
    let flat = |x: Matrix| {
        columns::edit(x, |token, _, value| value * scales[token].sqrt() as f32).values().to_vec()
    };
    let partial = |rank: usize| {
        let own =
            columns::edit(
                x.clone(),
                |_, column, value| if column * ranks / x.width() == rank { value } else { 0.0 },
            );
        flat(reference::product(&own, weight.shape()[0], |row, out| weight.decode_row(row, out)))
    };
    let partials =
        Matrix::new(y.values().len(), (0..ranks).flat_map(partial).collect()).transposed();
    let y = flat(columns::edit(y, |_, column, value| {
        value - bias.as_ref().map_or(0.0, |bias| bias[column])
    }));
    let shares = linalg::least_squares(&partials, &Matrix::new(1, y));
    // Rounding moves a share too, and one that happens to be exact is no measure for the others.
    let rounding = f64::from(precision::roundoff(trace.precision(name, false)?));
    Ok(shares.values().iter().map(|&share| (f64::from(share) - 1.0).abs().max(rounding)).collect())
}
