//! Columns take the scales of the wrong groups: `g_idx` was lost, or the group size is wrong.

use bloomery_runtime::internal::Matrix;

use super::codes::{Parts, edit_codes, edit_weights};
use super::sites::{has_codes, is_linear};
use super::{Case, Hypothesis, Kind, Sites};
use crate::cause::fit::whiten;
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "group-index",
    fix: "keep `g_idx` and take each column's group from it, with the group or block size of the quantization config",
    propose,
    search: Some(search),
};

/// How far a wrong group size is taken to be from the right one.
const SIZES: [(usize, usize); 6] = [(1, 8), (1, 4), (1, 2), (2, 1), (4, 1), (8, 1)];
const MAX_ITERATIONS: usize = 24;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("every projection", has_codes) {
        let lost = edit_codes(&sites, |parts, _| {
            parts.g_idx = (0..parts.columns).map(|column| column / parts.group_size).collect();
            Some(())
        });
        found.push(Hypothesis::new(
            lost,
            format!("the `g_idx` of {} is ignored by the {}", sites.name, case.recorded_side()),
        ));
    }
    found.extend(wrong_sizes(case, true));
    found
}

fn wrong_sizes<'a>(case: &Case<'a, '_>, all: bool) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in
        case.sites("every projection", has_codes).into_iter().filter(|sites| sites.is_all() == all)
    {
        for ((times, over), wraps) in
            SIZES.into_iter().flat_map(|size| [(size, false), (size, true)])
        {
            let regroup =
                move |at: usize, size: usize, count: usize| match at * over / (size * times) {
                    index if wraps => index % count,
                    index => index.min(count - 1),
                };
            for bands in [false, true].into_iter().filter(|_| !wraps || over > 1) {
                let edit = edit_codes(&sites, move |parts, _| {
                    if bands {
                        let band = Some(parts.band).filter(|&band| band > 1)?;
                        let from = |at: usize| {
                            regroup(at / parts.groups, band, parts.rows.div_ceil(band))
                                * band
                                * parts.groups
                                + at % parts.groups
                        };
                        parts.scales =
                            (0..parts.scales.len()).map(|at| parts.scales[from(at)]).collect();
                    }
                    parts.g_idx = (0..parts.columns)
                        .map(|column| regroup(column, parts.group_size, parts.groups))
                        .collect();
                    Some(())
                });
                let factor = if over == 1 { times.to_string() } else { format!("1/{over}") };
                let detail = format!(
                    "the {} takes the groups of {} to be {factor} times their size",
                    case.recorded_side(),
                    sites.name
                );
                found.push(Hypothesis::new(edit, detail).fitted(1));
            }
        }
    }
    found
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let targets = case.targets(|step| has_codes(step) && is_linear(step));
    let fitted = targets.iter().filter_map(|(step, target)| by_column(case, step, target));
    fitted.chain(wrong_sizes(case, false)).collect()
}

/// Any `g_idx`: each column in turn takes the group that leaves the least error.
fn by_column<'a>(case: &Case<'a, '_>, step: &Step, target: &Matrix) -> Option<Hypothesis<'a>> {
    let mut parts = Parts::of(step.weight().quantized()?);
    let stored = parts.g_idx.clone();
    let [x, mut left] = whiten(case.input(step, 0), &target.zip(case.output(step), |a, b| a - b));
    let x = x.transposed();
    for _ in 0..MAX_ITERATIONS {
        let before = parts.g_idx.clone();
        for (column, x) in x.rows().enumerate().take_while(|_| !case.budget.is_spent()) {
            let mut pull = vec![0.0; parts.rows];
            for (left, x) in left.rows().zip(x) {
                pull.iter_mut().zip(left).for_each(|(pull, left)| *pull += x * left);
            }
            let change = |group| -> Vec<f32> {
                (0..parts.rows)
                    .map(|row| {
                        parts.value(row, column, group)
                            - parts.value(row, column, parts.g_idx[column])
                    })
                    .collect()
            };
            let cost = |change: &[f32]| {
                columns::dot(x, x) * columns::dot(change, change)
                    - 2.0 * columns::dot(change, &pull)
            };
            let options = (0..parts.groups)
                .map(|group| (group, change(group)))
                .map(|(group, change)| (cost(&change), group, change));
            if let Some((_, group, change)) =
                options.filter(|option| option.0 < 0.0).min_by(|a, b| a.0.total_cmp(&b.0))
            {
                left = columns::edit(left, |token, row, left| left - x[token] * change[row]);
                parts.g_idx[column] = group;
            }
        }
        if parts.g_idx == before {
            break;
        }
    }
    let moved = stored.iter().zip(&parts.g_idx).filter(|(a, b)| a != b).count();
    let detail = format!(
        "{moved} of the {} columns of {} take the scales of another group, as when `g_idx` is lost",
        parts.columns,
        step.name()
    );
    let weight = parts.build();
    Some(
        Hypothesis::new(edit_weights(&Sites::only(step), move |_| Some(weight.clone())), detail)
            .fitted(moved),
    )
}
