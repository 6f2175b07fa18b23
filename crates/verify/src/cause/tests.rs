//! When a cause is confirmed, suspected or not named. Each test plants a fault of a known size in a
//! bf16 engine, whose noise floor is 0.3%.

use std::collections::BTreeSet;

use super::toy::{BIAS, GAIN, Kind, ToyCatalog};
use super::*;
use crate::columns;
use crate::replay::toy::{TOKENS, ToyReplayer, WIDTH, edit};

/// Doubles a projection, with nothing to fit.
const DOUBLED: Kind =
    ("doubled", |_| Some(Hypothesis::new(edit("proj", |_, _, y| 2.0 * y), "doubled")));

/// The causes of one projection whose values became `fault(token, column, value)`, and whether it fails.
fn examine(kinds: &'static [Kind], fault: impl Fn(usize, usize, f32) -> f32) -> (Vec<Cause>, bool) {
    let plant = |name: &str, y| if name == "h.0.proj" { columns::edit(y, &fault) } else { y };
    let mut found = ToyCatalog(kinds).diagnose(&ToyReplayer::new(1, "", plant), Budget::UNLIMITED);
    let causes =
        found.diagnoses.remove(&0).unwrap_or_default().causes.into_iter().map(|found| found.cause);
    (causes.collect(), found.outcomes[0].divergence().is_some())
}

/// The id of the one cause, and whether it is confirmed.
fn named(
    kinds: &'static [Kind],
    fault: impl Fn(usize, usize, f32) -> f32,
) -> Option<(&'static str, bool)> {
    let (causes, fails) = examine(kinds, fault);
    assert!(fails && causes.len() <= 1);
    causes.first().map(|cause| (cause.id, cause.confirmed))
}

/// ±1 in a checkerboard, which is neither a gain nor a bias.
fn sign(token: usize, column: usize) -> f32 {
    [1.0, -1.0][(token + column) % 2]
}

#[test]
fn a_correct_stage_gets_no_cause() {
    let (causes, fails) = examine(&[GAIN, BIAS], |_, _, y| y);
    assert!(!fails && causes.is_empty());
}

#[test]
fn an_edit_that_reaches_the_noise_floor_is_confirmed_with_the_planted_number() {
    let (causes, _) = examine(&[BIAS, GAIN], |_, _, y| 1.5 * y);
    assert_eq!((causes[0].id, causes[0].confirmed), ("gain", true));
    assert_eq!(
        causes[0].detail,
        "a gain of 1.5; with that change the error falls from 50% to rounding noise"
    );
}

/// The error is about 100%, and undoing the gain leaves `rest`.
#[test]
fn an_edit_that_stops_short_of_the_floor_is_suspected_only_if_it_removes_85_percent() {
    let with = |rest: f32| {
        named(&[DOUBLED], |token, column, y| 2.0 * y * (1.0 + rest * sign(token, column)))
    };
    assert_eq!(with(0.0), Some(("doubled", true)));
    assert_eq!(with(0.13), Some(("doubled", false)));
    assert_eq!(with(0.18), None);
}

#[test]
fn an_error_of_no_known_shape_gets_no_cause() {
    assert_eq!(
        named(&[GAIN, BIAS], |token, column, y| y * (1.0 + 0.1 * sign(token, column))),
        None
    );
}

#[test]
fn of_two_that_fit_alike_the_earlier_is_named_and_the_other_is_its_alternative() {
    for kinds in [&[GAIN, DOUBLED], &[DOUBLED, GAIN]] {
        let (causes, _) = examine(kinds, |_, _, y| 2.0 * y);
        assert_eq!((causes[0].id, &causes[0].alternatives[..]), (kinds[0].0, &[kinds[1].0][..]));
    }
}

#[test]
fn of_two_that_fit_alike_the_one_with_fewer_parameters_is_named() {
    const THREE: Kind = ("three", |case| Some(DOUBLED.1(case)?.fitted(3)));
    assert_eq!(named(&[THREE, DOUBLED], |_, _, y| 2.0 * y), Some(("doubled", true)));
}

#[test]
fn a_fit_with_many_parameters_is_confirmed_for_the_fault_that_it_describes() {
    assert_eq!(named(&[GAIN, BIAS], |_, column, y| y + 0.01 * column as f32), Some(("bias", true)));
}

/// Both edits remove the same 99.9% of any error, but only the first claims to be simple.
#[test]
fn a_fit_with_many_parameters_that_fits_a_random_error_too_is_not_named() {
    fn nearly(
        case: &Case<ToyCatalog>,
        fitted_params: usize,
    ) -> Option<Hypothesis<Edit<ToyCatalog>>> {
        let recorded = case.recorded.clone();
        let edit = edit("proj", move |t, c, y| y + 0.999 * (recorded.row(t)[c] - y));
        Some(Hypothesis::new(edit, "anything").fitted(fitted_params))
    }
    let fault = |token, column, y| y + 0.1 * sign(token, column);
    assert_eq!(named(&[("any", |case| nearly(case, 4))], fault), Some(("any", true)));
    assert_eq!(named(&[("any", |case| nearly(case, 5))], fault), None);
}

#[test]
fn an_edit_needs_three_recorded_values_for_each_parameter() {
    const MOST: usize = TOKENS * WIDTH / 3;
    let fault = |_, _, y| 2.0 * y;
    let enough = named(&[("many", |case| Some(DOUBLED.1(case)?.fitted(MOST)))], fault);
    assert_eq!(enough, Some(("many", true)));
    assert_eq!(named(&[("many", |case| Some(DOUBLED.1(case)?.fitted(MOST + 1)))], fault), None);
}

#[test]
fn a_hypothesis_with_no_edit_is_only_suspected_and_yields_to_a_confirmed_one() {
    const LOST: Kind = ("lost", |_| Some(Hypothesis::suspicion("lost")));
    assert_eq!(named(&[LOST], |_, _, y| 2.0 * y), Some(("lost", false)));
    assert_eq!(named(&[LOST, GAIN], |_, _, y| 2.0 * y), Some(("gain", true)));
}

/// The limit is 2.5 noise floors, or 0.8%. One rounded constant could cause a gain of 0.4%.
#[test]
fn a_gain_within_the_limit_fails_only_if_rounding_cannot_cause_it() {
    let fails = |kinds, gain: f32| examine(kinds, |_, _, y| gain * y).1;
    // Whether any cause is known makes no difference.
    for kinds in [&[][..], &[GAIN]] {
        assert!(fails(kinds, 1.006) && !fails(kinds, 1.003));
    }
}

#[test]
fn a_search_with_no_time_says_so_and_changes_no_verdict() {
    let plant =
        |name: &str, y: Matrix| y.map(|y| y * [1.006, 2.0][usize::from(name == "h.1.proj")]);
    let replayer = ToyReplayer::new(3, "", plant);
    let [whole, cut] = [Budget::UNLIMITED, Budget::none()]
        .map(|budget| ToyCatalog(&[GAIN]).diagnose(&replayer, budget));
    let failures = |found: &Diagnosed| {
        found.outcomes.iter().map(|outcome| outcome.divergence().is_some()).collect::<Vec<_>>()
    };
    assert_eq!(failures(&cut), failures(&whole));
    assert!(failures(&cut)[0] && failures(&cut)[2]);
    assert!(cut.cut_short && cut.diagnoses[&2].causes.is_empty());
    assert!(!whole.cut_short && whole.diagnoses[&2].causes[0].cause.confirmed);
}

#[test]
fn two_faults_in_one_span_are_both_confirmed() {
    const SHIFTED: Kind = ("shifted", |case| {
        let shifted = |by: f64| edit("act", move |_, _, y| y + by as f32);
        let by = case.fit_number(0.01..=10.0, 4, 1.0, shifted)?;
        Some(Hypothesis::new(shifted(by), "shifted").fitted(1))
    });
    let plant =
        |name: &str, y: Matrix| y.map(|y| if name == "h.0.proj" { 2.0 * y } else { y + 0.5 });
    let found = ToyCatalog(&[GAIN, SHIFTED])
        .diagnose(&ToyReplayer::new(1, "act", plant), Budget::UNLIMITED);
    let causes = &found.diagnoses[&1].causes;
    let causes: BTreeSet<_> =
        causes.iter().map(|found| (found.cause.id, found.cause.confirmed)).collect();
    assert_eq!(causes, [("gain", true), ("shifted", true)].into());
}
