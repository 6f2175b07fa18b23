//! Decides whether a recorded stage is wrong or only in another basis. A change of basis is
//! harmless only if every stage that reads it is seen to undo it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Effect, Graph};
use bloomery_runtime::internal::Matrix;

use super::basis::Basis;
use super::span::{NativeSpan, Value};
use crate::replay::{self, BasisChange, StageId};
use crate::tolerance::Assessment;
use crate::tolerance::thresholds::{
    FAILING_BASIS_RATIO, NEGLIGIBLE_BASIS_ERROR, PASSING_BASIS_RATIO,
};

type Comparison<'a> = replay::Comparison<NativeSpan<'a>>;

/// A recorded stage in another basis.
struct Rebased {
    basis: Basis,
    /// The stage where that basis began.
    origin: StageId,
    raw: Rc<Value>,
}

/// A change of basis, and what the stages that read it have shown so far.
struct Change<'a> {
    kind: BasisChange,
    /// The origin compared in the model's basis, if it fails there.
    failure: Option<Comparison<'a>>,
    /// Whether any recorded stage read it, and whether one undid it.
    read: bool,
    undone: bool,
    /// The stages that did not, each compared as if it should have.
    kept: Vec<Comparison<'a>>,
}

/// What became of a change of basis that the origin does not pass without.
pub enum Resolution<'a> {
    /// It is a fault, in its origin or in a stage that fails to undo it.
    Fault(Box<Comparison<'a>>),
    /// It is like the harmless ones, but no stage that reads it was recorded.
    Unconfirmed(StageId),
}

pub struct BasisTracker<'a> {
    graph: &'a Graph,
    /// The type that weights were rounded to after a scale was folded into them.
    weights: FloatType,
    expects_folds: bool,
    rebased: HashMap<StageId, Rebased>,
    changes: BTreeMap<StageId, Change<'a>>,
    /// The stages that are in another basis, and harmlessly so.
    pub harmless: BTreeMap<StageId, BasisChange>,
    /// By origin, the stages that were read in its basis.
    members: BTreeMap<StageId, BTreeSet<StageId>>,
}

impl<'a> BasisTracker<'a> {
    pub fn new(graph: &'a Graph, weights: FloatType, expects_folds: bool) -> Self {
        let (rebased, changes, harmless, members) = Default::default();
        Self { graph, weights, expects_folds, rebased, changes, harmless, members }
    }

    /// Judges `span` in the basis that fits. Its recorded inputs are in the model's basis, and so
    /// is the recorded output that is returned.
    pub fn judge(&mut self, span: NativeSpan<'a>, recorded: Matrix) -> Comparison<'a> {
        let (id, raw) = (span.last().id, Rc::new(Value::from(recorded.clone())));
        let origins: BTreeSet<_> =
            span.inputs.keys().filter_map(|input| Some(self.rebased.get(input)?.origin)).collect();
        let (rebased_span, carried) = self.follow(&span);
        let mut best = match &carried {
            Some((basis, _)) => (Comparison::new(rebased_span, basis.undo(&recorded)), None),
            None => self.fit(rebased_span, &recorded),
        };
        let mut carried = carried;

        // A stage that only carries a scale is as right in one basis as in the other.
        let only_carried =
            carried.as_ref().filter(|(basis, _)| basis.kind() == BasisChange::Scaled);
        let only_carried = only_carried.map(|(_, origin)| *origin);
        for origin in origins.into_iter().filter(|&origin| Some(origin) != only_carried) {
            let mut plain = best.0.span.clone();
            for (input, value) in &mut plain.inputs {
                if let Some(rebased) = self.rebased.get(input).filter(|r| r.origin == origin) {
                    *value = rebased.raw.clone();
                }
            }
            let other = match &carried {
                Some((basis, from)) if *from != origin => {
                    (Comparison::new(plain, basis.undo(&recorded)), None)
                }
                _ => self.fit(plain, &recorded),
            };
            let change = self.changes.get_mut(&origin).expect("it has a live stage");
            change.read = true;
            if fits_better(&best.0.judged, &other.0.judged) {
                change.undone = true;
            } else if fits_better(&other.0.judged, &best.0.judged) {
                let (mut missed, _) = std::mem::replace(&mut best, other);
                carried = carried.filter(|(_, from)| *from != origin);
                missed.span.folded_input =
                    missed.span.inputs.keys().find_map(|input| match self.rebased.get(input)? {
                        Rebased { basis: Basis::Scaled { factors, .. }, origin: from, .. }
                            if *from == origin =>
                        {
                            Some((*input, factors.clone()))
                        }
                        _ => None,
                    });
                change.kept.push(missed);
            }
        }

        let (comparison, fitted) = best;
        if let Some((basis, failure)) = fitted {
            let kind = basis.kind();
            self.changes
                .insert(id, Change { kind, failure, read: false, undone: false, kept: Vec::new() });
            carried = Some((basis, id));
        }
        if let Some((basis, origin)) = carried {
            self.members.entry(origin).or_default().insert(id);
            self.rebased.insert(id, Rebased { basis, origin, raw });
        }
        comparison
    }

    /// `span` with the noise that its inputs' bases add, and the basis that reaches its output.
    fn follow(&self, span: &NativeSpan<'a>) -> (NativeSpan<'a>, Option<(Basis, StageId)>) {
        let mut span = span.clone();
        let of_input = |input: &StageId| {
            self.rebased.get(input).map(|rebased| (*input, (rebased.basis.clone(), rebased.origin)))
        };
        let mut bases: HashMap<_, _> = span.inputs.keys().filter_map(of_input).collect();
        let mut undone = BTreeSet::new();
        for step in &mut span.steps {
            for (slot, input) in step.stage.inputs.iter().enumerate() {
                let Some((basis, origin)) = bases.get(input) else { continue };
                if basis.kind().effect(&step.stage, slot) == Effect::Carries {
                    bases.insert(step.id, (basis.through(&step.stage), *origin));
                } else if step.stage.op.is_product() {
                    undone.insert(*origin);
                    step.allowances
                        .iter_mut()
                        .for_each(|a| a.rounding = a.rounding.or(Some(self.weights)));
                }
            }
        }
        for (input, value) in &mut span.inputs {
            if let Some(rebased) = self.rebased.get(input).filter(|r| undone.contains(&r.origin)) {
                *value = Rc::new(rebased.basis.undo_with_noise(&rebased.raw.clean));
            }
        }
        let carried = bases.remove(&span.last().id);
        (span, carried)
    }

    /// Judges `recorded` as it is, or in a basis of its own. With that basis comes the comparison
    /// that fails without it.
    fn fit(
        &self,
        span: NativeSpan<'a>,
        recorded: &Matrix,
    ) -> (Comparison<'a>, Option<(Basis, Option<Comparison<'a>>)>) {
        let plain = Comparison::new(span, recorded.clone());
        // Under quantization a slight scale can pass here, and yet show in the next projection.
        let hidden = plain.judged.quantized && self.has_harmless(BasisChange::Scaled);
        if plain.judged.passes() && !hidden {
            return (plain, None);
        }
        let Some(basis) = Basis::fit(self.graph, plain.span.last().id, recorded, &plain.judged)
        else {
            return (plain, None);
        };
        let rebased = Comparison::new(plain.span.clone(), basis.undo(recorded));
        // Interleaving has no parameter, so it is accepted even if the stage has a fault too.
        let fits = match basis.kind() {
            BasisChange::Scaled => rebased.judged.passes(),
            BasisChange::Interleaved => fits_better(&rebased.judged, &plain.judged),
        };
        match fits {
            true => (rebased, Some((basis, Some(plain).filter(|plain| !plain.judged.passes())))),
            false => (plain, None),
        }
    }

    /// Whether any input of `span` was recorded in another basis.
    pub fn is_read_by(&self, span: &NativeSpan) -> bool {
        span.inputs.keys().any(|input| self.rebased.contains_key(input))
    }

    fn has_harmless(&self, kind: BasisChange) -> bool {
        (self.expects_folds && kind == BasisChange::Scaled)
            || self.harmless.values().any(|&seen| seen == kind)
            || self
                .changes
                .values()
                .any(|change| change.kind == kind && change.undone && change.kept.is_empty())
    }

    /// Resolves each change of basis that no `live` stage is in any more.
    pub fn resolve(&mut self, live: impl Fn(StageId) -> bool) -> Vec<Resolution<'a>> {
        self.rebased.retain(|&id, _| live(id));
        let open: BTreeSet<_> = self.rebased.values().map(|rebased| rebased.origin).collect();
        let closed: Vec<_> = self.changes.keys().copied().filter(|id| !open.contains(id)).collect();
        let mut resolutions = Vec::new();
        for origin in closed {
            let change = self.changes.remove(&origin).expect("it was listed");
            let members = self.members.remove(&origin).unwrap_or_default();
            // Where other readers undo a scale, the fault is in those that miss it.
            let was_missed = change.undone && change.kind == BasisChange::Scaled;
            if (!change.kept.is_empty() && !was_missed)
                || !(change.undone || self.has_harmless(change.kind))
            {
                resolutions.extend(
                    change.failure.map(|comparison| Resolution::Fault(Box::new(comparison))),
                );
                continue;
            }
            let missed = change.kept.into_iter().filter(|reader| !reader.judged.passes());
            resolutions.extend(missed.map(|reader| Resolution::Fault(Box::new(reader))));
            self.harmless.extend(members.into_iter().map(|id| (id, change.kind)));
            if !change.read && change.failure.is_some() {
                resolutions.push(Resolution::Unconfirmed(origin));
            }
        }
        resolutions
    }
}

/// Whether the basis behind `this` fits the recorded output clearly better than the `other`.
fn fits_better(this: &Assessment, other: &Assessment) -> bool {
    let negligible =
        NEGLIGIBLE_BASIS_ERROR * this.measure.noise_floor.min(other.measure.noise_floor);
    let share = if this.passes() { PASSING_BASIS_RATIO } else { FAILING_BASIS_RATIO };
    this.measure.error.hypot(negligible) < share * other.measure.error.hypot(negligible)
}
