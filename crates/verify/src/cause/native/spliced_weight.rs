//! A run of a weight's rows or columns was taken from another tensor, as by a loader with a wrong offset.

use std::ops::Range;

use bloomery_checkpoint::internal::{Place, Weight};

use super::sites::is_linear;
use super::{Case, Edit, Hypothesis, Kind, at};
use crate::linalg::of_weight;
use crate::phrase::listed;
use crate::replay::native::Step;
use crate::tolerance::pattern::confined_to;

pub(super) const KIND: Kind = Kind {
    id: "spliced-weight",
    fix: "check the offsets with which fused or sharded weights are cut, and that no buffer is reused while it loads",
    propose,
    search: Some(|case| {
        hypotheses(
            case,
            if case.span.steps.len() == 1 { MAX_LAYERS_APART } else { MAX_LAYERS_APART_IN_SPAN },
        )
    }),
};

/// The equal blocks from which a run is grown.
const BLOCKS: usize = 8;
/// The donors, and axes, whose run is fitted to the element.
const FINALISTS: usize = 4;
/// How far away a donor is sought. Each is held in memory, and costs two replays.
const MAX_LAYERS_APART: usize = 32;
const MAX_LAYERS_APART_IN_SPAN: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Rows,
    Columns,
}

struct Splice<'c> {
    step: &'c Step,
    donor: Step,
    axis: Axis,
}

impl Splice<'_> {
    fn shapes(&self) -> [[usize; 2]; 2] {
        [self.step, &self.donor].map(|step| step.weight().shape())
    }

    /// The rows or columns that both weights have.
    fn len(&self) -> usize {
        let [own, donor] = self.shapes().map(|shape| shape[self.axis as usize]);
        own.min(donor)
    }

    fn fits(&self) -> bool {
        let [own, donor] = self.shapes().map(|shape| shape[1 - self.axis as usize]);
        own == donor
    }

    /// A whole weight from elsewhere has other causes.
    fn is_part(&self, run: &Range<usize>) -> bool {
        run.len() < self.step.weight().shape()[self.axis as usize]
    }

    fn edit<'a>(&self, run: Range<usize>) -> Edit<'a> {
        let (donor, axis) = (self.donor.clone(), self.axis);
        at(self.step, move |step| {
            let (mut spliced, donor) = (of_weight(step.weight()), of_weight(donor.weight()));
            let (rows, columns) = match axis {
                Axis::Rows => (run.clone(), 0..donor.width()),
                Axis::Columns => (0..donor.tokens(), run.clone()),
            };
            for (own, donor) in spliced.rows_mut().zip(donor.rows()).take(rows.end).skip(rows.start)
            {
                own[columns.clone()].copy_from_slice(&donor[columns.clone()]);
            }
            step.operands_mut().weights[0] =
                Weight::from_f32(step.weight().shape(), spliced.values());
        })
    }

    /// The longest run in which the two are the same.
    fn shared_run(&self) -> Option<Range<usize>> {
        let lines = |step: &Step| {
            let weight = of_weight(step.weight());
            if self.axis == Axis::Rows { weight } else { weight.transposed() }
        };
        let (own, donor) = (lines(self.step), lines(&self.donor));
        let is_copy = |&line: &usize| {
            own.row(line) == donor.row(line) && own.row(line).iter().any(|&x| x != 0.0)
        };
        let same: Vec<_> = (0..self.len()).filter(is_copy).collect();
        let longest = same.chunk_by(|a, b| a + 1 == *b).max_by_key(|run| run.len())?;
        Some(longest[0]..longest[longest.len() - 1] + 1)
    }

    fn describe(&self, run: &Range<usize>) -> String {
        let lines = listed(
            if self.axis == Axis::Rows { "row" } else { "column" },
            &Vec::from_iter(run.clone()),
        );
        format!("the engine's {} has {lines} of {}", self.step.name(), self.donor.label())
    }
}

/// A sibling's rows give that sibling's output, as a stale buffer would. So they are tried beside it.
fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let is_in_part =
        || confined_to(case.judged.expected(), case.recorded, &case.judged.variance, 1).is_some();
    if case.span.steps.len() == 1 && !case.undoing() && is_in_part() {
        hypotheses(case, 0)
    } else {
        Vec::new()
    }
}

/// With donors from up to `reach` layers away.
fn hypotheses<'a>(case: &Case<'a, '_>, reach: usize) -> Vec<Hypothesis<'a>> {
    // A weight is the same for every token.
    if 2 * case.wrong.len() < case.recorded.tokens() && case.span.steps.len() == 1 {
        return Vec::new();
    }
    let mut splices = Vec::new();
    for step in
        case.span.steps.iter().filter(|step| is_linear(step) && step.stage.place.layer.is_some())
    {
        for donor in donors(case, step, reach) {
            let along = |axis| Splice { step, donor: donor.clone(), axis };
            splices.extend([Axis::Rows, Axis::Columns].map(along).into_iter().filter(Splice::fits));
        }
    }
    if case.undoing() {
        // The right weights are gone, but the copy shows.
        let copies = splices.iter().take_while(|_| !case.budget.is_spent()).filter_map(|splice| {
            Some((splice, splice.shared_run().filter(|run| splice.is_part(run))?))
        });
        return copies
            .take(1)
            .map(|(splice, run)| Hypothesis::suspicion(splice.describe(&run)))
            .collect();
    }
    // The donor as a whole moves the output along the error, by the share of it that was taken.
    let likeness = |splice: &Splice| {
        let moved = case.replay(&splice.edit(0..splice.len()))?;
        Some(case.alignment(&moved)).filter(|cosine| cosine.is_finite())
    };
    let mut ranked: Vec<_> =
        splices.iter().filter_map(|splice| Some((likeness(splice)?, splice))).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let fit = |(_, splice): &(f64, &Splice)| {
        let (run, _) = case
            .fit_run(splice.len(), BLOCKS, |run| splice.edit(run))
            .filter(|(run, _)| splice.is_part(run))?;
        Some(Hypothesis::new(splice.edit(run.clone()), splice.describe(&run)).fitted(2))
    };
    ranked.iter().take(FINALISTS).filter_map(fit).collect()
}

/// The other projections of its layer, and its like in the layers within `reach`.
fn donors(case: &Case, step: &Step, reach: usize) -> Vec<Step> {
    let (stages, place) = (&case.catalog.replayer.graph.stages, step.stage.place);

    let is_donor = |other: Place| match other.layer.zip(place.layer) {
        _ if other.in_tower != place.in_tower || other == place => false,
        Some((theirs, own)) => {
            theirs == own || (other.kind == place.kind && theirs.abs_diff(own) <= reach)
        }
        None => false,
    };
    let ids = (0..stages.len()).filter(|&id| {
        is_donor(stages[id].place) && stages[id].op.category() == step.stage.op.category()
    });
    ids.filter_map(|id| case.catalog.load(id)).collect()
}
