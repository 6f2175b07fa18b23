//! A finding's heat map: tokens down, and heads or columns across.

use std::fmt::Write;

use minijinja::{Value, context};

use super::{pixel, round_step};
use crate::phrase::percent;
use crate::schema::HeatMap;

const SIZE: [f64; 2] = [288.0, 128.0];
/// Shades go by the square root of the error, so that one hot cell leaves the rest visible.
const SHADES: usize = 10;

pub fn draw(map: &HeatMap, tokens: usize) -> Option<Value> {
    let (rows, columns) = (map.rows.len(), map.rows.iter().map(Vec::len).max().filter(|&n| n > 0)?);
    let finite = map.rows.iter().flatten().filter(|x| x.is_finite());
    let peak = f64::from(finite.fold(0f32, |peak, x| peak.max(x.abs())));
    let shade = |x: &f32| match x.is_finite() {
        true => (((f64::from(x.abs()) / peak).sqrt() * SHADES as f64) as usize).min(SHADES - 1),
        false => SHADES,
    };
    // One path for each shade, in units of cells. The last holds what is not finite.
    let mut paths = vec![String::new(); SHADES + 1];
    for (y, row) in map.rows.iter().enumerate() {
        let mut x = 0;
        for run in row.chunk_by(|a, b| shade(a) == shade(b)) {
            let length = run.len();
            write!(paths[shade(&run[0])], "M{x} {y}h{length}v1h-{length}z")
                .expect("a string takes any text");
            x += length;
        }
    }
    let ticks = |cells: usize, per_cell: usize, size: f64, room: f64| {
        let step = round_step(room * cells as f64 / size);
        let tick = |cell: usize| {
            context! { at => pixel(size * (cell as f64 + 0.5) / cells as f64), label => cell * per_cell }
        };
        (0..cells).step_by(step).map(tick).collect::<Value>()
    };
    let across = if map.heads { 1 } else { map.columns_per_cell };
    Some(context! {
        width => SIZE[0],
        height => SIZE[1],
        rows,
        columns,
        not_finite => paths.pop(),
        paths,
        // A vision stage's rows are patches.
        down => if (rows - 1) * map.tokens_per_row >= tokens { "row" } else { "token" },
        across => if map.heads { "head" } else { "column" },
        row_ticks => ticks(rows, map.tokens_per_row, SIZE[1], 22.0),
        column_ticks => ticks(columns, across, SIZE[0], if map.heads { 20.0 } else { 40.0 }),
        middle => percent(peak / 4.0),
        peak => percent(peak),
    })
}
