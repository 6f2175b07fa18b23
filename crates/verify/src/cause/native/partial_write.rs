//! A kernel leaves some rows or columns of its output zero or stale.

use bloomery_runtime::internal::Matrix;

use super::sites::{is_attention, is_product};
use super::{Case, Edit, Hypothesis, Kind, Sites, at};
use crate::cause::thresholds::STALE_VALUE_DISTANCE;
use crate::columns;
use crate::phrase::listed;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "partial-write",
    fix: "check the kernel's grid and its bounds for a last, ragged tile",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for (step, target) in case.targets(|_| true) {
        let (engine, reference) = case.sides(case.output(step), &target);
        let mut leftovers = vec![("zero".to_owned(), engine.map(|_| 0.0))];
        // Nothing comes before the first token, and its own recorded row would explain any error in it.
        let previous = |token: usize, column: usize, _| match token {
            0 => reference.row(0)[column],
            _ => engine.row(token - 1)[column],
        };
        leftovers.push((
            "still holding the previous token's values".into(),
            columns::edit(engine.clone(), previous),
        ));
        let (bound, stages) = (case.catalog.replayer.bound, &case.catalog.replayer.graph.stages);
        let alike = (0..step.id)
            .rev()
            .filter(|&id| stages[id].width == step.stage.width && bound.has(id) && !case.undoing());
        for id in alike.take(8) {
            let earlier =
                bound.read(id, None).ok().flatten().filter(|x| x.tokens() == engine.tokens());
            // What a sibling's weights would give is the same but for rounding, and neither may win by that.
            let is_sibling = step.is_linear() && stages[id].inputs == step.stage.inputs;
            let sibling =
                is_sibling.then(|| case.catalog.load(id)).flatten().filter(Step::is_linear);
            let earlier = earlier.map(|x| {
                sibling.map_or(x, |sibling| sibling.eval(&[case.input(step, 0)], case.span.pass))
            });
            leftovers.extend(
                earlier.map(|x| (format!("still holding the output of {}", stages[id].label()), x)),
            );
        }
        for (what, leftover) in leftovers {
            let Some(block) = Block::find(engine, reference, &leftover) else { continue };
            let detail = format!("the engine's {} has {} {what}", step.name(), block.describe());
            let filling = if case.undoing() { target.clone() } else { leftover };
            let fitted_params = if case.undoing() { block.size() } else { 2 };
            let edit = at(step, move |step| {
                let (block, filling) = (block.clone(), filling.clone());
                step.after(move |y, _| {
                    columns::edit(y, |t, c, x| {
                        if block.rows[t] && block.columns[c] { filling.row(t)[c] } else { x }
                    })
                });
            });
            found.push(Hypothesis::new(edit, detail).fitted(fitted_params));
        }
    }
    found
}

/// The rows and columns whose crossings are unwritten.
#[derive(Clone)]
struct Block {
    rows: Vec<bool>,
    columns: Vec<bool>,
}

impl Block {
    fn find(engine: &Matrix, reference: &Matrix, leftover: &Matrix) -> Option<Self> {
        let width = engine.width();
        let (engine, reference, leftover) =
            (engine.values(), reference.values(), leftover.values());
        let left = |at: usize| {
            (engine[at] - leftover[at]).abs()
                < STALE_VALUE_DISTANCE * (engine[at] - reference[at]).abs()
        };
        let lines = |count: usize,
                     others: &[bool],
                     at: &dyn Fn(usize, usize) -> usize,
                     share: f64| {
            let hits = |line: usize| {
                (0..others.len()).filter(|&other| others[other] && left(at(line, other))).count()
            };
            let hits: Vec<_> = (0..count).map(hits).collect();
            let most = hits.iter().copied().max().unwrap_or(0);
            hits.into_iter()
                .map(|hits| hits > 0 && hits as f64 >= share * most as f64)
                .collect::<Vec<_>>()
        };
        let tokens = engine.len() / width;
        let rows = lines(tokens, &vec![true; width], &|token, column| token * width + column, 0.5);
        let columns = lines(width, &rows, &|column, token| token * width + column, 0.5);
        // A value that happens to be small says nothing, so most of a line stands for all of it.
        let whole = |lines: Vec<bool>| {
            let most = lines.iter().filter(|&&line| line).count() * 10 >= lines.len() * 9;
            lines.iter().map(|&line| line || most).collect::<Vec<_>>()
        };
        let exact = (0..engine.len())
            .all(|at| !(rows[at / width] && columns[at % width]) || engine[at] == leftover[at]);
        let block = if exact {
            Self { rows, columns }
        } else {
            Self { rows: whole(rows), columns: whole(columns) }
        };
        (block.size() > 0).then_some(block)
    }

    fn size(&self) -> usize {
        [&self.rows, &self.columns]
            .iter()
            .map(|lines| lines.iter().filter(|&&line| line).count())
            .product()
    }

    fn describe(&self) -> String {
        let part = |name, lines: &[bool]| {
            let indices: Vec<_> = (0..lines.len()).filter(|&line| lines[line]).collect();
            (indices.len() < lines.len()).then(|| listed(name, &indices))
        };
        match (part("column", &self.columns), part("token", &self.rows)) {
            (Some(columns), Some(rows)) => format!("{columns} of {rows}"),
            (columns, rows) => columns.or(rows).unwrap_or("all its values".into()),
        }
    }
}

/// Inside a span: the last rows or the last columns of a product are zero.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    let hidden = case.sites("", |step: &Step| is_product(step) || is_attention(step)).into_iter();
    for sites in hidden.filter(|sites| sites.is_single() && !case.undoing()) {
        let (name, width) = (&sites.name, sites.first.stage.width as i64);
        if let Some(first) =
            case.fit_whole(0..=width - 1, |first| zeroed(&sites, 0, first as usize))
        {
            let detail = format!("the engine's {name} has columns {first} to {} zero", width - 1);
            found.push(Hypothesis::new(zeroed(&sites, 0, first as usize), detail).fitted(1));
        }
        for onset in case.onsets().into_iter().filter(|&onset| case.is_right_before(onset)) {
            let detail = format!("the engine's {name} is zero from token {onset} on");
            found.push(Hypothesis::new(zeroed(&sites, onset, 0), detail).fitted(1));
        }
    }
    found
}

fn zeroed<'a>(sites: &Sites, row: usize, column: usize) -> Edit<'a> {
    sites.each(move |step| {
        step.after(move |y, _| {
            columns::edit(y, |t, c, x| if t >= row && c >= column { 0.0 } else { x })
        })
    })
}
