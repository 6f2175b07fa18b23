//! The codes within each packed word are read in the wrong order: AWQ's against the plain one.

use super::codes::edit_codes;
use super::sites::{has_codes, is_linear};
use super::{Case, Hypothesis, Kind};
use crate::columns;

pub(super) const KIND: Kind = Kind {
    id: "nibble-order",
    fix: "unpack each word in its format's order: AWQ holds outputs 0 2 4 6 1 3 5 7, and the others count up from the low bits",
    propose,
    search: Some(search),
};

const ORDERS: [(&str, [usize; 8]); 4] = [
    ("AWQ's order against the plain one", [0, 2, 4, 6, 1, 3, 5, 7]),
    ("the plain order against AWQ's", [0, 4, 1, 5, 2, 6, 3, 7]),
    ("each byte's halves exchanged", [1, 0, 3, 2, 5, 4, 7, 6]),
    ("from the high bits down", [7, 6, 5, 4, 3, 2, 1, 0]),
];

/// The place that `at` is read from. A last, short word is left alone.
fn source(order: [usize; 8], at: usize, count: usize) -> usize {
    if at / 8 * 8 + 8 <= count { at / 8 * 8 + order[at % 8] } else { at }
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    hypotheses(case, true)
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    hypotheses(case, false)
}

/// For all the span's projections together, or for parts of them.
fn hypotheses<'a>(case: &Case<'a, '_>, all: bool) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for (how, order) in ORDERS {
        for sites in case
            .sites("every projection", has_codes)
            .into_iter()
            .filter(|sites| sites.is_all() == all)
        {
            for (codes, zeros) in [(true, true), (true, false), (false, true)] {
                let edit = edit_codes(&sites, move |parts, _| {
                    let rows = parts.rows;
                    let from = move |at: usize, width: usize| {
                        source(order, at / width, rows) * width + at % width
                    };
                    if codes {
                        parts.codes = (0..parts.codes.len())
                            .map(|at| parts.codes[from(at, parts.columns)])
                            .collect();
                    }
                    if zeros {
                        parts.zeros = (0..parts.zeros.len())
                            .map(|at| parts.zeros[from(at, parts.groups)])
                            .collect();
                    }
                    Some(())
                });
                let what = if codes { "codes" } else { "zero points" };
                found.push(Hypothesis::new(
                    edit,
                    format!(
                        "the {what} of {} are unpacked in the wrong order along the outputs: {how}",
                        sites.name
                    ),
                ));
            }
            let edit = edit_codes(&sites, move |parts, _| {
                let from = |at: usize| {
                    at - at % parts.columns + source(order, at % parts.columns, parts.columns)
                };
                parts.codes = (0..parts.codes.len()).map(|at| parts.codes[from(at)]).collect();
                Some(())
            });
            found.push(Hypothesis::new(
                edit,
                format!(
                    "the codes of {} are unpacked in the wrong order along the inputs: {how}",
                    sites.name
                ),
            ));
        }
        // With the scales moved as well, whole outputs change places.
        for sites in case
            .sites("every projection", is_linear)
            .into_iter()
            .filter(|sites| all && sites.is_all())
        {
            let edit = sites.each(move |step| {
                let order: Vec<_> =
                    (0..step.stage.width).map(|at| source(order, at, step.stage.width)).collect();
                step.after(
                    move |y, _| {
                        if y.width() == order.len() { columns::gather(&y, &order) } else { y }
                    },
                );
            });
            found.push(Hypothesis::new(
                edit,
                format!("each 8 outputs of {} are in the wrong order: {how}", sites.name),
            ));
        }
    }
    found
}
