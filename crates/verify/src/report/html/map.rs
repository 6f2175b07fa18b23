//! The layer × stage map: one grid for each stack of layers, and a row of chips for what lies between.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::family::known_names::{InLayer, order};
use minijinja::{Value, context};

use super::{Point, pixel, round_step};
use crate::schema::Status;

const LEFT: f64 = 236.0;
const WIDTH: f64 = 756.0;
const TOP: f64 = 20.0;
const ROW: f64 = 17.0;
const WIDEST_CELL: f64 = 56.0;

pub fn draw(points: &[Point]) -> Value {
    fn stack<'a>(point: &Point<'a>) -> Option<&'a str> {
        InLayer::of(&point.stage.name).map(|place| place.stack)
    }
    let section = |run: &[Point]| match stack(&run[0]) {
        Some(name) => context! { grid => grid(name, run), chips => () },
        None => context! { grid => (), chips => run.iter().map(cell).collect::<Value>() },
    };
    points.chunk_by(|a, b| stack(a) == stack(b)).map(section).collect()
}

fn cell(point: &Point) -> Value {
    let shade = match (point.stage.status, point.ratio()) {
        (Status::Unchecked, _) => "unchecked",
        (Status::Ok, Some(0.5..)) => "ok3",
        (Status::Ok, Some(0.1..)) => "ok2",
        (Status::Ok, _) => "ok1",
        (Status::Diverged, Some(..10.0)) => "bad1",
        (Status::Diverged, _) => "bad2",
    };
    context! { shade, first => point.first, ..point.row() }
}

fn grid(stack: &str, points: &[Point]) -> Value {
    let placed =
        || points.iter().filter_map(|point| Some((InLayer::of(&point.stage.name)?, point)));
    // A sparse trace may skip layers, and its columns are only those that it has.
    let layers = Vec::from_iter(placed().map(|(place, _)| place.layer).collect::<BTreeSet<_>>());
    let mut kinds: Vec<(&str, &str)> = Vec::new();
    for (place, point) in placed() {
        if !kinds.iter().any(|(kind, _)| *kind == place.stage) {
            kinds.push((place.stage, &point.stage.name));
        }
    }
    kinds.sort_by_key(|(_, name)| order(name).map_or((usize::MAX, true), |key| (key.2, key.3)));

    let width = pixel((WIDTH / layers.len() as f64 - 0.05).min(WIDEST_CELL));
    let x = |column: usize| pixel(LEFT + width * column as f64);
    let y = |row: usize| TOP + ROW * row as f64;
    let cells = placed().filter_map(|(place, point)| {
        let column = layers.binary_search(&place.layer).ok()?;
        let row = kinds.iter().position(|(kind, _)| *kind == place.stage)?;
        Some(context! { x => x(column), y => y(row), ..cell(point) })
    });
    let columns = layers.iter().enumerate().step_by(round_step(22.0 / width));
    let columns = columns.map(|(column, layer)| context! { x => x(column), layer });
    let rows = kinds.iter().enumerate().map(|(row, (kind, _))| {
        context! { y => y(row), label => if kind.is_empty() { "layer output" } else { kind } }
    });
    context! {
        stack,
        left => LEFT,
        height => y(kinds.len()),
        width,
        gap => if width < 6.0 { 0.4 } else { 1.5 },
        cells => cells.collect::<Value>(),
        columns => columns.collect::<Value>(),
        rows => rows.collect::<Value>(),
    }
}
