//! Two log-scale panels along the stages: local error against its limit, and drift.

use std::fmt::Write;

use bloomery_checkpoint::internal::family::known_names::{self, InLayer};
use bloomery_checkpoint::internal::{StageKind, Vision};
use minijinja::{Value, context};

use super::{Point, pixel, round_step};
use crate::schema::Status;

const LEFT: f64 = 68.0;
const WIDTH: f64 = 924.0;
/// The top and the height of each panel.
const LOCAL: [f64; 2] = [44.0, 180.0];
const DRIFT: [f64; 2] = [282.0, 120.0];
/// The room that a label on the stage axis needs.
const LABEL_WIDTH: f64 = 26.0;

/// A log axis over whole decades. What lies outside is drawn at its edge.
struct Axis {
    panel: [f64; 2],
    low: i32,
    high: i32,
}

impl Axis {
    /// It covers `values` and the decades `least`, but no more than the decades `most`.
    fn new(panel: [f64; 2], values: &[Option<f64>], least: [i32; 2], most: [i32; 2]) -> Self {
        let logs = || values.iter().flatten().map(|x| x.log10()).filter(|log| log.is_finite());
        let low = logs().fold(least[0].into(), f64::min).floor() as i32;
        let high = logs().fold(least[1].into(), f64::max).ceil() as i32;
        Self { panel, low: low.max(most[0]), high: high.min(most[1]) }
    }

    /// NaN is at the top, as it is worse than any number.
    fn y(&self, value: f64) -> f64 {
        let share = (value.log10() - f64::from(self.low)) / f64::from(self.high - self.low);
        let [top, height] = self.panel;
        pixel(if share.is_nan() { top } else { top + height * (1.0 - share.clamp(0.0, 1.0)) })
    }

    fn view(&self, label: impl Fn(i32) -> String) -> Value {
        let crowded = self.panel[1] / f64::from(self.high - self.low) < 18.0;
        let decades = (self.low..=self.high).filter(|decade| !crowded || decade % 2 == 0);
        let ticks = decades.map(|decade| {
            let sign = if decade == self.low { "≤ " } else { "" };
            context! { y => self.y(10f64.powi(decade)), label => format!("{sign}{}", label(decade)) }
        });
        context! { top => self.panel[0], height => self.panel[1], ticks => ticks.collect::<Value>() }
    }
}

fn power_of_ten(decade: i32) -> String {
    match decade {
        -3..=3 => format!("{:.*}", (-decade).max(0) as usize, 10f64.powi(decade)),
        _ => format!("1e{decade}"),
    }
}

pub fn draw(points: &[Point]) -> Option<Value> {
    let ratios: Vec<_> = points.iter().map(Point::ratio).collect();
    let drifts: Vec<_> = points.iter().map(|point| point.stage.drift).collect();
    ratios.iter().chain(&drifts).flatten().next()?;
    let errors: Vec<_> = points.iter().map(|point| point.stage.error).collect();
    let local = Axis::new(LOCAL, &ratios, [-1, 1], [-3, 6]);
    let drift = Axis::new(DRIFT, &[&drifts[..], &errors].concat(), [-3, -2], [-8, 3]);
    let step = WIDTH / points.len() as f64;
    let x = |index: usize| pixel(LEFT + step * (index as f64 + 0.5));

    // Hundreds of plain dots are one path, each a line of no length with a round cap.
    let [mut passed, mut unchecked, mut own, mut line] = [const { String::new() }; 4];
    let (mut marks, mut labels, mut free) = (Vec::new(), Vec::new(), 0.0);
    for (index, point) in points.iter().enumerate() {
        let x = x(index);
        let add = |path: &mut String, command: char, y: f64| {
            write!(path, "{command}{x} {y}h0").expect("a string takes any text");
        };
        let y = local.y(ratios[index].unwrap_or(f64::NAN));
        match (point.stage.status, ratios[index]) {
            (Status::Diverged, ratio) => {
                let finite = ratio.is_some_and(f64::is_finite);
                marks.push(context! { x, y, finite, row => point.row() });
            }
            (_, None) => {}
            (Status::Ok, _) => add(&mut passed, 'M', y),
            (Status::Unchecked, _) => add(&mut unchecked, 'M', y),
        }
        if let Some(error) = errors[index].filter(|error| error.is_finite()) {
            add(&mut own, 'M', drift.y(error));
        }
        if let Some(value) = drifts[index] {
            let command = if line.is_empty() { 'M' } else { 'L' };
            add(&mut line, command, drift.y(value));
        }
        if point.first {
            // Neighbouring findings' numbers stand side by side.
            let at = pixel(x.max(free));
            free = at + 20.0;
            labels.push(context! { x, at, number => point.finding });
        }
    }
    Some(context! {
        left => LEFT,
        width => WIDTH,
        dot => pixel((1.6 * step).clamp(2.6, 8.0)),
        local => local.view(|d| if d == 0 { "limit".into() } else { power_of_ten(d) + "×" }),
        drift => drift.view(|decade| power_of_ten(decade + 2) + "%"),
        limit => local.y(1.0),
        bands => bands(points, step),
        passed, unchecked, own, line, marks, labels,
    })
}

/// A band for each layer and for each run of stages outside the layers, labelled where that fits.
fn bands(points: &[Point], step: f64) -> Value {
    let place = |point: &Point| {
        let name = &point.stage.name;
        let layer = InLayer::of(name).map(|found| found.layer);
        let is_last =
            matches!(known_names::kind(name), Some(StageKind::FinalNorm | StageKind::Head));
        let label = match (Vision::owns(name), layer) {
            (true, Some(_)) => "v",
            (false, Some(_)) => "",
            (true, None) => "vision",
            (false, None) if is_last => "head",
            (false, None) => "embed",
        };
        (label, layer)
    };
    let runs: Vec<_> = points.chunk_by(|a, b| place(a) == place(b)).collect();
    let every = round_step(LABEL_WIDTH * runs.len() as f64 / WIDTH);
    let (mut start, mut free) = (0, 0.0);
    let band = |run: &&[Point]| {
        let (x, width) = (LEFT + step * start as f64, step * run.len() as f64);
        start += run.len();
        let label = match place(&run[0]) {
            (prefix, Some(layer)) if layer % every == 0 => format!("{prefix}{layer}"),
            (name, None) if width > 1.4 * LABEL_WIDTH => name.into(),
            _ => String::new(),
        };
        let middle = x + width / 2.0;
        let fits = !label.is_empty() && middle >= free;
        if fits {
            free = middle + 0.8 * LABEL_WIDTH;
        }
        let label = fits.then_some(label);
        context! { x => pixel(x), width => pixel(width), middle => pixel(middle), label }
    };
    runs.iter().map(band).collect()
}
