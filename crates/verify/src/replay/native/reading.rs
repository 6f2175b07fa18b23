//! Decides whether a recorded stage is wrong or only spelled in another basis. A change of basis
//! is healthy only where every stage that reads it is seen to undo it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use bloomery_checkpoint::FloatType;
use bloomery_runtime::internal::{Graph, Matrix, Op, StageId};

use crate::replay::native::basis::{Basis, Effect, Kind};
use crate::replay::native::span::{Judged, Span, Value};

/// Of two readings that both pass, the one whose error is this share of the other's is meant.
/// Closer than that, a quantizer's slight shrinking could pass for an undone scale.
const CLEARLY_NEARER: f64 = 0.97;
/// A reading that fails says something only if its error is this share of the other's.
const FAR_NEARER: f64 = 0.5;
/// Errors this share of the floor are all as good as none.
const NEGLIGIBLE: f64 = 0.3;

/// A span, the record that it is held to, and how that came out.
pub struct Trial<'a> {
    pub span: Span<'a>,
    pub recorded: Matrix,
    pub judged: Judged,
}

impl<'a> Trial<'a> {
    pub fn new(span: Span<'a>, recorded: Matrix) -> Self {
        Self { judged: span.judge(&recorded), span, recorded }
    }
}

/// A recorded stage in another basis.
struct Rebased {
    basis: Basis,
    /// The stage where that basis began.
    origin: StageId,
    raw: Rc<Value>,
}

/// A change of basis, and what its readers have said of it.
struct Change<'a> {
    kind: Kind,
    /// The origin as it was recorded, if that fails.
    failure: Option<Trial<'a>>,
    read: bool,
    undone: bool,
    kept: bool,
}

/// What became of a change of basis that the origin does not pass without.
pub enum Ruling<'a> {
    /// It is a fault, to be judged as it was recorded.
    Fault(Box<Trial<'a>>),
    /// It is like the healthy ones, but no stage that reads it was recorded.
    Unconfirmed(StageId),
}

pub struct Readings<'a> {
    graph: &'a Graph,
    /// The type that weights were rounded to after a scale was folded into them.
    weights: FloatType,
    rebased: HashMap<StageId, Rebased>,
    changes: BTreeMap<StageId, Change<'a>>,
    /// The stages that are in a healthy other basis.
    pub healthy: BTreeMap<StageId, Kind>,
    /// By origin, the stages that were read in its basis.
    members: BTreeMap<StageId, BTreeSet<StageId>>,
}

impl<'a> Readings<'a> {
    pub fn new(graph: &'a Graph, weights: FloatType) -> Self {
        let (rebased, changes, healthy, members) = Default::default();
        Self { graph, weights, rebased, changes, healthy, members }
    }

    /// Judges `span` in the basis that fits. Its recorded inputs are in the model's basis, and so
    /// is the record that is returned.
    pub fn judge(&mut self, span: Span<'a>, recorded: Matrix) -> Trial<'a> {
        let (id, raw) = (span.last().id, Rc::new(Value::from(recorded.clone())));
        let origins: BTreeSet<_> =
            span.inputs.keys().filter_map(|input| Some(self.rebased.get(input)?.origin)).collect();
        let (rebased_span, carried) = self.follow(&span);
        let mut reading = match &carried {
            Some((basis, _)) => (Trial::new(rebased_span, basis.undo(&recorded)), None),
            None => self.fit(rebased_span, &recorded),
        };
        let mut carried = carried;

        // A stage that only carries a scale is as right in one basis as in the other.
        let silent = carried.as_ref().filter(|(basis, _)| basis.kind() == Kind::Scaled);
        let silent = silent.map(|(_, origin)| *origin);
        for origin in origins.into_iter().filter(|&origin| Some(origin) != silent) {
            let mut plain = reading.0.span.clone();
            for (input, value) in &mut plain.inputs {
                if let Some(rebased) = self.rebased.get(input).filter(|r| r.origin == origin) {
                    *value = rebased.raw.clone();
                }
            }
            let other = match &carried {
                Some((basis, from)) if *from != origin => {
                    (Trial::new(plain, basis.undo(&recorded)), None)
                }
                _ => self.fit(plain, &recorded),
            };
            let change = self.changes.get_mut(&origin).expect("it has a live stage");
            change.read = true;
            if is_meant(&reading.0.judged, &other.0.judged) {
                change.undone = true;
            } else if is_meant(&other.0.judged, &reading.0.judged) {
                change.kept = true;
                (reading, carried) = (other, carried.filter(|(_, from)| *from != origin));
            }
        }

        let (trial, fitted) = reading;
        if let Some((basis, failure)) = fitted {
            let kind = basis.kind();
            self.changes
                .insert(id, Change { kind, failure, read: false, undone: false, kept: false });
            carried = Some((basis, id));
        }
        if let Some((basis, origin)) = carried {
            self.members.entry(origin).or_default().insert(id);
            self.rebased.insert(id, Rebased { basis, origin, raw });
        }
        trial
    }

    /// `span` with the noise that its inputs' bases add, and the basis that reaches its output.
    fn follow(&self, span: &Span<'a>) -> (Span<'a>, Option<(Basis, StageId)>) {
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
                } else if matches!(step.stage.op, Op::Linear { .. } | Op::Experts(_)) {
                    undone.insert(*origin);
                    step.allowances
                        .iter_mut()
                        .for_each(|a| a.rounding = a.rounding.or(Some(self.weights)));
                }
            }
        }
        for (input, value) in &mut span.inputs {
            if let Some(rebased) = self.rebased.get(input).filter(|r| undone.contains(&r.origin)) {
                *value = Rc::new(rebased.basis.undo_with_doubt(&rebased.raw.clean));
            }
        }
        let carried = bases.remove(&span.last().id);
        (span, carried)
    }

    /// Judges the record as it is, or in a basis of its own. With that basis comes the trial that
    /// fails without it.
    fn fit(
        &self,
        span: Span<'a>,
        recorded: &Matrix,
    ) -> (Trial<'a>, Option<(Basis, Option<Trial<'a>>)>) {
        let plain = Trial::new(span, recorded.clone());
        // Under quantization a slight scale can pass here, and yet show in the next projection.
        let hidden = plain.judged.output().quantized && self.has_healthy(Kind::Scaled);
        if plain.judged.passes() && !hidden {
            return (plain, None);
        }
        let Some(basis) = Basis::fit(self.graph, plain.span.last().id, recorded, &plain.judged)
        else {
            return (plain, None);
        };
        let rebased = Trial::new(plain.span.clone(), basis.undo(recorded));
        // Interleaving has no parameter, so it is believed even beside a fault.
        let fits = match basis.kind() {
            Kind::Scaled => rebased.judged.passes(),
            Kind::Interleaved => is_meant(&rebased.judged, &plain.judged),
        };
        match fits {
            true => (rebased, Some((basis, Some(plain).filter(|plain| !plain.judged.passes())))),
            false => (plain, None),
        }
    }

    fn has_healthy(&self, kind: Kind) -> bool {
        self.healthy.values().any(|&seen| seen == kind)
            || self
                .changes
                .values()
                .any(|change| change.kind == kind && change.undone && !change.kept)
    }

    /// Rules on each change that no `live` stage is spelled in any more.
    pub fn settle(&mut self, live: impl Fn(StageId) -> bool) -> Vec<Ruling<'a>> {
        self.rebased.retain(|&id, _| live(id));
        let open: BTreeSet<_> = self.rebased.values().map(|rebased| rebased.origin).collect();
        let closed: Vec<_> = self.changes.keys().copied().filter(|id| !open.contains(id)).collect();
        let mut rulings = Vec::new();
        for origin in closed {
            let change = self.changes.remove(&origin).expect("it was listed");
            let members = self.members.remove(&origin).unwrap_or_default();
            if change.kept || !(change.undone || self.has_healthy(change.kind)) {
                rulings.extend(change.failure.map(|trial| Ruling::Fault(Box::new(trial))));
                continue;
            }
            self.healthy.extend(members.into_iter().map(|id| (id, change.kind)));
            if !change.read && change.failure.is_some() {
                rulings.push(Ruling::Unconfirmed(origin));
            }
        }
        rulings
    }
}

/// Whether the reading behind `this` is clearly nearer to the record than the `other`.
fn is_meant(this: &Judged, other: &Judged) -> bool {
    let negligible = NEGLIGIBLE * this.measure.floor.min(other.measure.floor);
    let share = if this.passes() { CLEARLY_NEARER } else { FAR_NEARER };
    this.measure.error.hypot(negligible) < share * other.measure.error.hypot(negligible)
}
