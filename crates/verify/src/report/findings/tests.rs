//! Which failing stages make one finding.

use std::collections::BTreeSet;

use bloomery_runtime::internal::Matrix;

use super::*;

const LAYERS: usize = 6;
const LAYER: [Category; 4] =
    [Category::Norm, Category::Projection, Category::Cache, Category::Attention];
const NORM: usize = 0;
const PROJECTION: usize = 1;
const CACHE: usize = 2;
const ATTENTION: usize = 3;

/// A chain of stages, each named by its index.
fn stages() -> Vec<StageInfo> {
    let stage = |id: usize| StageInfo {
        name: id.to_string(),
        category: LAYER[id % LAYER.len()],
        inputs: id.checked_sub(1).into_iter().collect(),
        stored_as: None,
    };
    (0..LAYERS * LAYER.len()).map(stage).collect()
}

/// Stage `within` of `layer`, where the engine has `engine` and the reference `[1, 0]`.
fn failing(layer: usize, within: usize, engine: [f32; 2]) -> Divergence {
    let [reference, engine, variance] =
        [[1.0, 0.0], engine, [1e-6; 2]].map(|x| Matrix::new(2, x.into()));
    let measure = Measure::of(&reference, &engine, &variance, None, &BTreeSet::new());
    assert!(!measure.test.passes());
    let stage = layer * LAYER.len() + within;
    Divergence {
        stage,
        check: Check::Engine,
        span: vec![stage],
        evidence: Evidence::Measured(measure),
        peers: LAYERS,
        cause: None,
        distinct: false,
        unsearched: false,
        pattern: None,
    }
}

fn gain(gain: f32) -> [f32; 2] {
    [gain, 0.0]
}

fn cosine(cosine: f32) -> [f32; 2] {
    [cosine, (1.0 - cosine * cosine).sqrt()]
}

fn confirmed(divergence: Divergence, id: &'static str, size: Option<f64>) -> Divergence {
    let (detail, fix, alternatives) = Default::default();
    let cause = Cause { id, confirmed: true, detail, fix, alternatives };
    Divergence { cause: Some(Explanation { cause, size }), ..divergence }
}

/// The stages of each finding.
fn grouped_in(stages: &[StageInfo], divergences: &[Divergence]) -> Vec<Vec<usize>> {
    let members = |finding: Finding| {
        [finding.stage].into_iter().chain(finding.also).map(|name| name.parse().unwrap()).collect()
    };
    group(stages, divergences, false).into_iter().map(members).collect()
}

fn grouped(divergences: &[Divergence]) -> Vec<Vec<usize>> {
    grouped_in(&stages(), divergences)
}

#[test]
fn one_cause_is_one_finding_however_its_stages_look() {
    let [first, second] = [failing(0, NORM, gain(2.0)), failing(3, PROJECTION, cosine(0.1))]
        .map(|divergence| confirmed(divergence, "norm-eps", None));
    assert_eq!(grouped(&[first, second]), [[0, 13]]);
}

#[test]
fn two_causes_are_two_findings_though_their_stages_look_alike() {
    let first = confirmed(failing(0, NORM, cosine(0.9)), "norm-eps", None);
    let second = confirmed(failing(1, NORM, cosine(0.9)), "norm-offset", None);
    assert_eq!(grouped(&[first, second]), [[0], [4]]);
}

#[test]
fn one_cause_at_two_sizes_is_two_findings() {
    let scaled = |layer, size: f32| {
        confirmed(failing(layer, PROJECTION, gain(size)), "scale-factor", Some(size.into()))
    };
    assert_eq!(grouped(&[scaled(0, 2.0), scaled(1, 0.5), scaled(2, 2.1)]), [vec![1, 9], vec![5]]);
}

#[test]
fn unexplained_failures_join_by_category_and_signature() {
    let pair = |within, engine| {
        grouped(&[failing(0, NORM, cosine(0.9)), failing(1, within, engine)]).len()
    };
    assert_eq!(pair(NORM, cosine(0.7)), 1);
    assert_eq!(pair(NORM, cosine(0.2)), 2);
    assert_eq!(pair(NORM, gain(3.0)), 2);
    assert_eq!(pair(NORM, [f32::NAN; 2]), 2);
    assert_eq!(pair(PROJECTION, cosine(0.9)), 2);
}

#[test]
fn distant_cosines_join_through_those_between() {
    let chain = [(0, 0.9), (1, 0.3), (2, 0.6)].map(|(layer, c)| failing(layer, NORM, cosine(c)));
    assert_eq!(grouped(&chain[..2]), [[0], [4]]);
    assert_eq!(grouped(&chain), [[0, 4, 8]]);
}

#[test]
fn the_same_failure_in_export_and_execution_is_two_findings() {
    let by = |layer, check| Divergence { check, ..failing(layer, NORM, cosine(0.9)) };
    assert_eq!(grouped(&[by(0, Check::Export), by(1, Check::Execution)]), [[0], [4]]);
    assert_eq!(grouped(&[by(0, Check::Export), by(1, Check::Weights)]), [[0, 4]]);
}

#[test]
fn an_unexplained_failure_joins_a_like_explained_one_unless_its_cause_was_ruled_out() {
    let with = |distinct| {
        let unexplained = Divergence { distinct, ..failing(0, NORM, cosine(0.9)) };
        let explained = confirmed(failing(1, NORM, cosine(0.8)), "norm-eps", None);
        let findings = group(&stages(), &[unexplained, explained], false);
        findings.iter().map(|finding| finding.cause.as_ref().map(|c| c.id)).collect::<Vec<_>>()
    };
    assert_eq!(with(false), [Some("norm-eps")]);
    assert_eq!(with(true), [None, Some("norm-eps")]);
}

#[test]
fn a_widespread_fault_takes_in_a_longer_span_that_holds_its_category() {
    let with_norms = |count| {
        let long =
            Divergence { span: vec![20, 21], peers: 1, ..failing(5, PROJECTION, cosine(0.9)) };
        let norms = (0..count).map(|layer| failing(layer, NORM, cosine(0.9)));
        grouped(&norms.chain([long]).collect::<Vec<_>>())
    };
    assert_eq!(with_norms(1), [[0], [21]]);
    assert_eq!(with_norms(2), [[0, 4, 21]]);
}

#[test]
fn attention_joins_the_wrong_cache_that_it_read_and_no_other() {
    let cache = || confirmed(failing(0, CACHE, cosine(0.9)), "kv-cache-slot", None);
    assert_eq!(grouped(&[cache(), failing(0, ATTENTION, gain(2.0))]), [[2, 3]]);
    assert_eq!(grouped(&[cache(), failing(1, ATTENTION, gain(2.0))]), [[2], [7]]);
}

#[test]
fn two_uses_of_one_stored_weight_are_one_finding() {
    let mut tied = stages();
    (tied[0].stored_as, tied[21].stored_as) = (Some("w".into()), Some("w".into()));
    let both = [failing(0, NORM, gain(2.0)), failing(5, PROJECTION, cosine(0.1))];
    assert_eq!(grouped(&both), [[0], [21]]);
    assert_eq!(grouped_in(&tied, &both), [[0, 21]]);
}

#[test]
fn quantization_is_suspected_only_if_nearly_every_projection_is_a_little_off() {
    let is_suspected = |layers, c, unnamed_engine| {
        let all: Vec<_> = (0..layers).map(|layer| failing(layer, PROJECTION, cosine(c))).collect();
        group(&stages(), &all, unnamed_engine)[0].hint.is_some()
    };
    assert!(is_suspected(5, 0.97, true));
    assert!(!is_suspected(4, 0.97, true));
    assert!(!is_suspected(6, 0.5, true));
    assert!(!is_suspected(6, 0.97, false));
}
