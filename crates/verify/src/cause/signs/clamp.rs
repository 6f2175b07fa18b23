//! INT4 zero points folded into the codes as `clamp(q − z + 8, 0, 15)`.
//!
//! A group's codes ran from 0 to 15. If `z` was 10 or more they now end at 13 or less, and all that
//! fell below 0 is piled up there. Groups whose `z` was 8 still reach both ends, and lost nothing.
//! A correct symmetric quantizer may clip too, but no more in lopsided groups than in the others.
//! So the test is whether code 0 is more crowded, against codes 1 and 2, in lopsided groups.

use std::ops::AddAssign;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Code, Granularity, Quantized};

use super::{groups_of, spread_rows};
use crate::cause::thresholds::{
    MIN_CLAMP_EXCESS, MIN_CLAMP_ODDS_RATIO, MIN_SHARE_AT_AN_END, SIGNIFICANT_DEVIATIONS,
};

const SAMPLED_ROWS: usize = 4096;
const SAMPLED_MODULES: usize = 64;

/// The terms of a Mantel–Haenszel test, which add up over modules.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clamp {
    /// How many more weights the lopsided groups have at code 0 than chance gives.
    excess: f64,
    variance: f64,
    /// The numerator and the denominator of the odds ratio.
    odds: [f64; 2],
}

impl Clamp {
    /// `None` if the weight cannot be the clamp's output.
    pub fn of(weight: &Quantized) -> Option<Self> {
        let (scheme, [rows, columns]) = (weight.scheme, weight.shape);
        let by_row = matches!(scheme.granularity, Granularity::Group(_) | Granularity::Channel);
        // A negative scale is a symmetric quantizer's way to give each group's larger side the extra code.
        let is_signed = weight.scales().iter().any(|&scale| scale < 0.0);
        if scheme.code != Code::Int(4) || scheme.offset || !by_row || is_signed {
            return None;
        }
        let group_of = groups_of(weight);
        let mut codes = vec![0; columns];
        // For lopsided and then for balanced groups: the weights at code 0 beside the one that set
        // the scale, and those at codes 1 and 2.
        let mut table = [[0.0; 2]; 2];
        let (mut groups, mut at_an_end) = (0.0, 0.0);
        for row in spread_rows(rows, SAMPLED_ROWS) {
            if weight.row_zeros(row).is_some_and(|zeros| zeros.iter().any(|&zero| zero != 8)) {
                return None;
            }
            weight.row_codes(row, &mut codes);
            let mut counts = vec![[0u32; 16]; weight.row_scales(row).len()];
            for (&code, &group) in codes.iter().zip(&group_of) {
                counts[group][usize::from(code)] += 1;
            }
            // A group of zeros says nothing.
            for count in counts.iter().filter(|count| count[8] < count.iter().sum()) {
                groups += 1.0;
                at_an_end += f64::from(count[0] + count[15] > 0);
                if count[0] > 0 && (count[15] > 0 || count[14] == 0) {
                    let line = &mut table[usize::from(count[15] > 0)];
                    line[0] += f64::from(count[0] - 1);
                    line[1] += f64::from(count[1] + count[2]);
                }
            }
        }
        let [[a, b], [c, d]] = table;
        let total = a + b + c + d;
        (total > 1.0 && at_an_end >= MIN_SHARE_AT_AN_END * groups).then(|| Self {
            excess: a - (a + b) * (a + c) / total,
            variance: (a + b) * (c + d) * (a + c) * (b + d) / (total * total * (total - 1.0)),
            odds: [a * d / total, b * c / total],
        })
    }

    /// The test over a model's first quantized modules together, as one small module says little.
    pub fn pooled(model: &Model) -> Self {
        let quantized = model.modules().iter().filter(|module| module.encoding.scheme().is_some());
        let terms = quantized
            .filter_map(|module| Self::of(model.weight(&module.role.name).ok()?.quantized()?));
        let mut all = Self::default();
        terms.take(SAMPLED_MODULES).for_each(|terms| all += terms);
        all
    }

    /// Whether the odds ratio is that of a clamp, significant or not.
    pub fn leans(&self) -> bool {
        self.odds[0] > MIN_CLAMP_ODDS_RATIO * self.odds[1]
    }

    pub fn evidence(&self) -> Option<String> {
        let sure =
            self.excess >= MIN_CLAMP_EXCESS.max(SIGNIFICANT_DEVIATIONS * self.variance.sqrt());
        (sure && self.leans()).then(|| {
            let ratio = self.odds[0] / self.odds[1];
            let times = if ratio < 100.0 { format!("{ratio:.1}") } else { "over 100".into() };
            format!(
                "every zero point is 8, and code 0 is {times} times as crowded in groups that stop \
                 short of code 14 as in groups that reach both ends; correct rounding gives about 1"
            )
        })
    }
}

impl AddAssign for Clamp {
    fn add_assign(&mut self, other: Self) {
        self.excess += other.excess;
        self.variance += other.variance;
        self.odds = [0, 1].map(|side| self.odds[side] + other.odds[side]);
    }
}
