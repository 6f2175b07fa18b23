//! A replayer with no graph goes through the same tolerances, causes, findings and reports.

use bloomery_checkpoint::Silent;
use bloomery_runtime::internal::Matrix;

use super::*;
use crate::cause::Budget;
use crate::cause::toy::{BIAS, GAIN, ToyCatalog};
use crate::columns;
use crate::replay::Replayer;
use crate::replay::toy::{TOKENS, ToyReplayer};
use crate::report::builder::ReportBuilder;
use crate::schema::{Check, Status};

const LAYERS: usize = 4;

/// The report on an engine that records the stages whose names end in `recorded`.
fn report(recorded: &str, fault: impl Fn(&str, Matrix) -> Matrix) -> Report {
    let replayer = ToyReplayer::new(LAYERS, recorded, fault);
    let found = ToyCatalog(&[GAIN, BIAS]).diagnose(&replayer, Budget::UNLIMITED);
    let mut builder =
        ReportBuilder::new(replayer.stages(), "model".into(), "engine".into(), TOKENS);
    builder.add_replay(Check::Engine, found, &replayer);
    drift::check(&mut builder, &[&replayer], &Silent).unwrap();
    builder.finish(false)
}

fn times(gain: f32, stages: &str) -> impl Fn(&str, Matrix) -> Matrix {
    move |name, y| if name.ends_with(stages) { y.map(|y| gain * y) } else { y }
}

#[test]
fn a_correct_engine_agrees() {
    let report = report("", |_, y| y);
    assert_eq!((report.verdict, report.coverage), (Verdict::Agree, 1.0));
    assert_eq!(report.stages.len(), 2 * LAYERS);
    assert!(report.stages.iter().all(|stage| stage.status == Status::Ok));
    assert_eq!(report.healthy[0].id, "precision");
}

#[test]
fn a_fault_fails_its_own_stage_and_no_later_one() {
    let report = report("", times(1.5, "h.1.proj"));
    let failing = report.stages.iter().filter(|stage| stage.status != Status::Ok);
    assert_eq!(failing.map(|stage| &stage.name).collect::<Vec<_>>(), ["h.1.proj"]);
    assert_eq!(report.verdict, Verdict::Diverge);
    assert!(report.to_string().contains("a gain of 1.5"));
}

#[test]
fn a_fault_in_every_layer_is_one_finding_with_its_cause() {
    let report = report("", times(0.5, "proj"));
    let [finding] = &report.findings[..] else { panic!("{report}") };
    assert_eq!(finding.stage, "h.0.proj");
    assert_eq!(finding.also, ["h.1.proj", "h.2.proj", "h.3.proj"]);
    assert!(finding.cause.as_ref().is_some_and(|cause| cause.id == "gain" && cause.confirmed));
}

#[test]
fn a_fault_in_a_stage_that_was_not_recorded_is_found_in_its_span() {
    let report = report("act", times(2.0, "h.2.proj"));
    let [finding] = &report.findings[..] else { panic!("{report}") };
    assert_eq!(finding.span, ["h.2.proj", "h.2.act"]);
    assert!(finding.cause.as_ref().unwrap().detail.starts_with("a gain of 2;"));
    assert_eq!(report.coverage, 1.0);
}

#[test]
fn a_fault_of_no_known_cause_is_described() {
    let report = report("", |name, y| {
        columns::edit(y, |token, _, y| if (name, token) == ("h.3.act", 5) { -y } else { y })
    });
    let [finding] = &report.findings[..] else { panic!("{report}") };
    assert!(finding.cause.is_none() && finding.heat_map.is_some());
    assert!(finding.evidence.contains("wrong at token 5"), "{}", finding.evidence);
}

#[test]
fn stages_after_the_last_recorded_one_are_unchecked() {
    let report = report("h.0.act", |_, y| y);
    assert_eq!(report.coverage, 1.0 / LAYERS as f64);
    assert_eq!(report.stages.last().unwrap().status, Status::Unchecked);
}
