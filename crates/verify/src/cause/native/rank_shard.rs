//! Under tensor parallelism every rank loaded the first slice, or the sum over ranks was skipped.

use bloomery_checkpoint::internal::Weight;

use super::codes::{edit_weights, rearranged};
use super::sites::{is_linear, is_product};
use super::{Case, Hypothesis, Kind, Sites};
use crate::columns;

pub(super) const KIND: Kind = Kind {
    id: "rank-shard",
    fix: "give each rank its own slice, and sum the outputs of o_proj and down_proj over the ranks",
    propose: |case| hypotheses(case, |sites| sites.is_all()),
    search: Some(|case| hypotheses(case, |sites| !sites.is_all())),
};

const RANKS: [usize; 6] = [2, 3, 4, 6, 8, 16];

fn hypotheses<'a>(case: &Case<'a, '_>, wanted: fn(&Sites) -> bool) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("every projection", is_product).into_iter().filter(wanted) {
        let name = &sites.name;
        if case.undoing() {
            found.extend(repeats(sites.first.weight()).map(|ranks| {
                Hypothesis::suspicion(format!("the engine's {} holds one slice {ranks} times, as if every rank had loaded the first", sites.first.name()))
            }));
            continue;
        }
        for ranks in RANKS {
            let detail = format!("each of {ranks} ranks holds the first slice of {name}");
            found.push(Hypothesis::new(first_slice(&sites, ranks, None), &detail).fitted(1));
            if sites.is_single() {
                found.extend([false, true].map(|inputs| {
                    Hypothesis::new(first_slice(&sites, ranks, Some(inputs)), &detail).fitted(1)
                }));
            }
            let direct = sites.first.id == case.span.last().id;
            for rank in
                (0..ranks).filter(|&rank| direct || rank == 0 || rank + 1 == ranks || ranks <= 4)
            {
                let single = sites.is_single();
                let edit = sites.edit(move |step| {
                    let width = step.weight().shape()[1];
                    let applies = is_linear(step)
                        && width.is_multiple_of(ranks)
                        && (single || step.kind().ends_block());
                    let own = move |_, column: usize, x| {
                        if column / (width / ranks) == rank { x } else { 0.0 }
                    };
                    applies.then(|| {
                        step.before(move |inputs| inputs[0] = columns::edit(inputs[0].clone(), own))
                    })
                });
                let detail = format!(
                    "the output of {name} is only the share of rank {rank} of {ranks}, as if the sum over ranks was skipped"
                );
                found.push(Hypothesis::new(edit, detail).fitted(1));
            }
        }
    }
    found
}

/// Repeats the first slice of the inputs or of the outputs, or of whichever each module cuts.
fn first_slice<'a>(sites: &Sites, ranks: usize, inputs: Option<bool>) -> super::Edit<'a> {
    let repeat = move |inputs: bool| {
        move |weight: &Weight| {
            let [rows, columns] = weight.shape();
            let from = |at: usize| {
                if inputs {
                    at - at % columns + at % columns % (columns / ranks)
                } else {
                    at % (rows / ranks * columns)
                }
            };
            weight.shape()[usize::from(inputs)]
                .is_multiple_of(ranks)
                .then(|| rearranged(weight, from))
        }
    };
    let [along_outputs, along_inputs] =
        [false, true].map(|inputs| edit_weights(sites, repeat(inputs)));
    sites.edit(move |step| {
        if inputs.unwrap_or(step.kind().ends_block()) {
            return along_inputs(step);
        }
        along_outputs(step)?;
        let bias = &mut step.operands_mut().bias;
        *bias = bias[..bias.len() / ranks].repeat(ranks);
        Some(())
    })
}

/// How many times `weight` repeats one slice of its rows or its columns.
fn repeats(weight: &Weight) -> Option<usize> {
    let ([rows, columns], values) = (weight.shape(), weight.to_f32());
    let periodic =
        |values: &[f32], period: usize| values[period..] == values[..values.len() - period];
    RANKS.into_iter().rev().filter(|_| values.iter().any(|&x| x != values[0])).find(|&ranks| {
        (rows.is_multiple_of(ranks) && periodic(&values, values.len() / ranks))
            || (columns.is_multiple_of(ranks)
                && values.chunks(columns).all(|row| periodic(row, columns / ranks)))
    })
}
