//! The report as one self-contained page.
//!
//! These modules compute shapes and words. Only the templates write markup, and they escape every
//! value, so a name from a file stays text. The page has no script, and its policy forbids requests.

mod chart;
mod heat;
mod map;

use std::collections::HashMap;

use bloomery_runtime::internal::OptionsExt;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::Report;
use crate::phrase::percent;
use crate::schema::{Finding, StageReport, Status};

const TEMPLATES: [(&str, &str); 3] = [
    ("page.html", include_str!("page.html")),
    ("figures.html", include_str!("figures.html")),
    ("style.css", include_str!("style.css")),
];

impl Report {
    /// The report as one page, with no script and nothing to fetch.
    pub fn to_html(&self) -> String {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        for (name, source) in TEMPLATES {
            templates.add_template(name, source).expect("valid template");
        }
        let page = templates.get_template("page.html").expect("added above");
        page.render(self.view()).expect("the view has every value that the templates use")
    }

    fn view(&self) -> Value {
        let points = Point::all(self);
        let count = |status| self.stages.iter().filter(|stage| stage.status == status).count();
        let finding = |finding: &Finding| {
            let own = points.iter().find(|point| point.stage.name == finding.stage);
            context! {
                heat => finding.heat_map.as_ref().and_then(|map| heat::draw(map, self.tokens)),
                row => own.map(Point::row),
                ..Value::from_serialize(finding)
            }
        };
        let run = self.execution.map(|run| {
            let dtype = run.dtype.map(|dtype| format!(" in {dtype}")).unwrap_or_default();
            format!("on {}{dtype}, {}", run.device, run.decisions())
        });
        let logits = self.logits.map(|logits| {
            context! { kl => number(logits.kl), top1 => (100.0 * logits.top1).floor().to_string() }
        });
        context! {
            version => env!("CARGO_PKG_VERSION"),
            coverage => ((1000.0 * self.coverage).floor() / 10.0).to_string(),
            ok => count(Status::Ok),
            diverged => count(Status::Diverged),
            unchecked => count(Status::Unchecked),
            run,
            reservation => self.reservation(),
            logits,
            findings => self.findings.iter().map(finding).collect::<Value>(),
            // A server's stages are kinds of probes, and do not follow each other through layers.
            chart => chart::draw(&points).filter(|_| !self.leads_with_cause),
            sections => map::draw(&points),
            stages => points.iter().map(Point::row).collect::<Value>(),
            ..Value::from_serialize(self)
        }
    }
}

/// A stage, as the figures show it.
struct Point<'a> {
    stage: &'a StageReport,
    /// The number of the finding that it belongs to.
    finding: Option<usize>,
    /// Whether that finding first shows here.
    first: bool,
}

impl<'a> Point<'a> {
    fn all(report: &'a Report) -> Vec<Self> {
        let mut marks = HashMap::new();
        for (index, finding) in report.findings.iter().enumerate().rev() {
            marks.extend(finding.also.iter().map(|name| (name, (index + 1, false))));
        }
        for (index, finding) in report.findings.iter().enumerate().rev() {
            marks.insert(&finding.stage, (index + 1, true));
        }
        let point = |stage: &'a StageReport| {
            let (finding, first) = marks.get(&stage.name).copied().unzip();
            Self { stage, finding, first: first == Some(true) }
        };
        report.stages.iter().map(point).collect()
    }

    /// The local error in units of its limit.
    fn ratio(&self) -> Option<f64> {
        let (error, limit) = self.stage.error.zip(self.stage.limit)?;
        Some(if error == 0.0 { 0.0 } else { error / limit })
    }

    fn row(&self) -> Value {
        let StageReport { name, status, error, limit, drift, cosine, .. } = self.stage;
        let [error, limit, drift] = [error, limit, drift].map(|x| x.map_or("–".into(), percent));
        let cosine = cosine.map_or("–".into(), |cosine| format!("{cosine:.4}"));
        context! { name, status, error, limit, drift, cosine, finding => self.finding }
    }
}

/// Two significant digits, or three for a number from 100 up.
fn number(x: f64) -> String {
    match x.abs() {
        0.0 => "0".into(),
        size if !(1e-4..1e5).contains(&size) => format!("{x:.1e}"),
        size => format!("{x:.*}", (1.0 - size.log10().floor()).max(0.0) as usize),
    }
}

/// A tenth of a pixel is enough, and keeps the page small.
fn pixel(x: f64) -> f64 {
    (10.0 * x).round() / 10.0
}

/// The smallest of 1, 2, 5, 10, 20, … that is at least `least`.
fn round_step(least: f64) -> usize {
    let steps = (0..12).flat_map(|power| [1, 2, 5].map(|digit| digit * 10usize.pow(power)));
    steps.into_iter().find(|&step| step as f64 >= least).unwrap_or(usize::MAX)
}
