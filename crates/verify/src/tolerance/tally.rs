//! The tests of [`super::judge`] for the logits, which come a few tokens at a time.

use std::collections::BTreeSet;

use bloomery_runtime::internal::Matrix;

use super::judge::{is_settled, with_spread};
use super::measure::{self, Measure, Scope, Sums, Test};
use super::{NoiseFloor, Pair, Quantization};

/// What the tests need of the pieces so far. The logits have no heads, and no test of their gain.
pub struct Tally {
    rows: Vec<Sums>,
    near_tied: BTreeSet<usize>,
    pub quantization: Quantization,
    pub worst_element: Option<Test>,
}

impl Tally {
    pub fn new() -> Self {
        let (rows, near_tied, worst_element) = Default::default();
        Self { rows, near_tied, quantization: Quantization::None, worst_element }
    }

    /// Adds the next rows. `noise` counts its near ties from the stage's first row.
    pub fn add(&mut self, pair: Pair, noise: NoiseFloor, perturbed: impl Iterator<Item = Matrix>) {
        let variance = with_spread(noise.variance, pair.expected, perturbed);
        let (reference, engine) = pair.sides();
        if let Quantization::Predicted { .. } = noise.quantization {
            let mut worst = measure::worst_element(reference, engine, &variance);
            if let Some(Test { scope: Scope::Element { token, .. }, .. }) = &mut worst {
                *token += self.rows.len();
            }
            self.worst_element = Test::worst(self.worst_element.into_iter().chain(worst));
        }
        self.rows.extend(measure::row_sums(reference, engine, &variance));
        (self.near_tied, self.quantization) = (noise.near_tied, noise.quantization);
    }

    pub fn measure(&self) -> Measure {
        let mut measure = Measure::of_tokens(&self.rows, &self.near_tied);
        if self.quantization == Quantization::Inherited {
            measure.cap();
        }
        measure
    }

    /// Whether a tally with no perturbed replays is enough.
    pub fn is_settled(&self) -> bool {
        is_settled(&self.measure(), self.worst_element, self.quantization)
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;
    use crate::tolerance::judge;

    #[test]
    fn pieces_are_measured_as_the_whole_is() {
        let mut rng = fastrand::Rng::with_seed(0);
        let expected = Matrix::zeros(12, 300).map(|_| rng.f32() - 0.5);
        let [recorded, perturbed] =
            [(); 2].map(|()| expected.map(|x| x + 0.01 * (rng.f32() - 0.5)));
        let predicted = Quantization::Predicted { clipping: None };
        for quantization in [Quantization::None, predicted, Quantization::Inherited] {
            let noise = |expected: &Matrix| NoiseFloor {
                variance: expected.map(|_| 1e-8),
                quantization,
                near_tied: BTreeSet::from([7]),
                tuned_floor: None,
            };
            let pair = Pair {
                recorded: &recorded,
                expected: &expected,
                trace_is_reference: false,
                head_dim: None,
            };
            let whole = judge(pair, noise(&expected), iter::repeat(perturbed.clone()));
            let mut tally = Tally::new();
            for rows in [0..1, 1..5, 5..12] {
                let [recorded, expected, perturbed] =
                    [&recorded, &expected, &perturbed].map(|x| x.piece(rows.clone()));
                let pair = Pair { recorded: &recorded, expected: &expected, ..pair };
                tally.add(pair, noise(&expected), iter::repeat(perturbed));
            }
            assert_eq!(
                format!("{:?}", (tally.measure(), tally.worst_element)),
                format!("{:?}", (whole.measure, whole.worst_element))
            );
        }
    }
}
