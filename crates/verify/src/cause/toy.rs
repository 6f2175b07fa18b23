//! Causes for the replayer that tests use.

use bloomery_runtime::internal::Matrix;
use fastrand::Rng;

use super::{Budget, Diagnosed, diagnose};
use super::{Case, Catalog, Effort, Hypothesis};
use crate::columns;
use crate::replay::toy::ToyReplayer;
use crate::replay::toy::{Edit, TOKENS, ToySpan, WIDTH, edit};
use crate::replay::{Replayer, Verdicts};
use bloomery_checkpoint::Silent;

/// A cause's id, and how it is proposed.
pub type Kind = (&'static str, fn(&Case<ToyCatalog>) -> Option<Hypothesis<Edit>>);

/// Any factor on a projection.
pub const GAIN: Kind = ("gain", |case| {
    let times = |gain: f64| edit("proj", move |_, _, y| y * gain as f32);
    let gain = case.fit_number(0.01..=100.0, 4, 1.0, times)?;
    Some(Hypothesis::new(times(gain), format!("a gain of {gain}")).fitted(1).sized(gain))
});

/// Any vector added to a projection's output, fitted as the mean error of each column.
pub const BIAS: Kind = ("bias", |case| {
    let errors = case.recorded.zip(case.judged.expected(), |a, b| a - b).transposed();
    let bias: Vec<f32> = errors.rows().map(|row| row.iter().sum::<f32>() / TOKENS as f32).collect();
    Some(
        Hypothesis::new(edit("proj", move |_, column, y| y + bias[column]), "a bias").fitted(WIDTH),
    )
});

#[derive(Clone, Copy)]
pub struct ToyCatalog(pub &'static [Kind]);

impl Catalog for ToyCatalog {
    type Span = ToySpan;

    fn count(self) -> usize {
        self.0.len()
    }

    fn describe(self, kind: usize) -> (&'static str, &'static str) {
        (self.0[kind].0, "mend it")
    }

    fn propose(case: &Case<Self>, kind: usize, effort: Effort) -> Vec<Hypothesis<Edit>> {
        (effort == Effort::Quick)
            .then(|| case.catalog.0[kind].1(case))
            .flatten()
            .into_iter()
            .collect()
    }

    /// The same errors, each with a random sign.
    fn control(case: &Case<Self>) -> Option<Matrix> {
        let mut rng = Rng::with_seed(0);
        let signs = case.recorded.map(|_| if rng.bool() { 1.0 } else { -1.0 });
        Some(columns::edit(case.judged.expected().clone(), |token, column, expected| {
            expected + signs.row(token)[column] * (case.recorded.row(token)[column] - expected)
        }))
    }
}

impl ToyCatalog {
    /// Judges each stage, and then seeks the causes.
    pub fn diagnose(self, replayer: &ToyReplayer, budget: Budget) -> Diagnosed {
        let mut verdicts = Verdicts::new(replayer.stages(), ());
        replayer.replay(&mut verdicts, "", &Silent).unwrap();
        diagnose(replayer, self, verdicts.finish().0, budget, &Silent).unwrap()
    }
}
