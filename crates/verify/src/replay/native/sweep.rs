//! One replay's pass over the graph, a span at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bloomery_runtime::internal::{Matrix, StageId};

use super::{Judgement, Outcome, Replay, Steps};
use crate::cause::Search;
use crate::replay::native::basis::Kind;
use crate::replay::native::reading::{Readings, Ruling, Trial};
use crate::replay::native::span::{Span, Value, Values};
use crate::tolerance::pattern::Pattern;
use crate::{Result, columns};

/// Healthy GPTQ has an outlier in one projection of fourteen, and clamping in most, so outliers
/// count only when this share of the quantized projections has one.
const OUTLIER_SHARE: f64 = 0.5;
/// The stages that are held at once: two layers and a little more. Causes are sought among them.
const LONGEST_SPAN: usize = 48;

/// What a sweep does once the walk over the graph has reached stage `due`.
pub struct Task {
    pub due: StageId,
    /// The stages to load.
    pub stages: Vec<StageId>,
    /// The whole span, if its last stage is among them and is to be judged.
    judges: Option<Vec<StageId>>,
}

pub struct Swept {
    pub outcomes: Vec<Outcome>,
    /// The first cause that won a tie, and whose edit later stages inherit.
    pub tied: Option<&'static str>,
}

pub struct Sweep<'a> {
    steps: &'a Steps<'a>,
    values: Values,
    /// By stage, how many reads of its output are still to come.
    readers: Vec<usize>,
    /// Stages whose values may hold a fault already found, or hold a NaN.
    suspect: BTreeSet<StageId>,
    non_finite: BTreeSet<StageId>,
    outcomes: Vec<Outcome>,
    readings: Readings<'a>,
    search: Search<'a>,
    tied: Option<&'static str>,
}

/// A replay's tasks, in order. Each recorded stage is judged with the stages that lead to it and to
/// no earlier one.
pub fn tasks(Replay { graph, taps, .. }: &Replay) -> Vec<Task> {
    let (mut reached, mut tasks) = (vec![false; graph.stages.len()], Vec::<Task>::new());
    for id in (0..graph.stages.len()).filter(|&id| taps.has(id)) {
        let (mut span, mut pending) = (Vec::new(), vec![id]);
        while let Some(next) = pending.pop() {
            if !std::mem::replace(&mut reached[next], true) {
                span.push(next);
                pending.extend(&graph.stages[next].inputs);
            }
        }
        span.sort_unstable();
        let (early, late) = span.split_at(span.len().saturating_sub(LONGEST_SPAN));
        let before = tasks.last().map_or(0, |task| task.due);
        let carry = |&id: &StageId| Task { due: id.max(before), stages: vec![id], judges: None };
        tasks.extend(early.iter().map(carry));
        tasks.push(Task { due: id, stages: late.to_vec(), judges: Some(span) });
    }
    tasks
}

impl<'a> Sweep<'a> {
    pub fn new(steps: &'a Steps<'a>, tasks: &[Task]) -> Self {
        let Replay { graph, model, .. } = steps.replay;
        let mut readers = vec![0; graph.stages.len()];
        let needed = tasks.iter().flat_map(|task| &task.stages);
        needed.flat_map(|&id| &graph.stages[id].inputs).for_each(|&id| readers[id] += 1);
        Self {
            steps,
            values: Values::new(),
            readers,
            suspect: BTreeSet::new(),
            non_finite: BTreeSet::new(),
            outcomes: vec![Outcome::Unreached; graph.stages.len()],
            readings: Readings::new(graph, model.float_type()),
            search: Search::new(steps),
            tied: None,
        }
    }

    pub fn finish(mut self) -> Swept {
        mark_bases(&mut self.outcomes, &self.readings.healthy);
        count_outliers(&mut self.outcomes);
        Swept { outcomes: self.outcomes, tied: self.tied }
    }

    /// Carries out `task`, whose stages [`Self::span`] has loaded.
    pub fn advance(&mut self, task: &Task, span: Span<'a>) -> Result<()> {
        let Some(ids) = &task.judges else {
            self.keep(span.carry());
            return Ok(());
        };
        let Replay { graph, taps, .. } = self.steps.replay;
        let reads = |set: &BTreeSet<StageId>| {
            ids.iter().flat_map(|&id| &graph.stages[id].inputs).any(|input| set.contains(input))
        };
        let (id, shadowed, follows_nan) = (task.due, reads(&self.suspect), reads(&self.non_finite));
        // With as many heads as tokens, only the replay tells a tensor's axes apart.
        let expected = taps.has_square_heads(id).then(|| span.carry()[&id].clean.clone());
        let recorded = taps.read(id, expected.as_ref())?.expect("a span ends in a recorded stage");
        let mut trial = self.readings.judge(fit_width(span, &recorded), recorded);
        ids.iter().for_each(|&id| self.outcomes[id] = Outcome::Spanned);
        let failed = !trial.judged.passes();
        let mut mended = false;
        if failed && (shadowed || follows_nan) {
            self.outcomes[id] = Outcome::Shadowed;
        } else {
            mended = self.conclude(&mut trial, ids.to_vec());
        }
        if shadowed || (failed && !mended) {
            self.suspect.extend(&ids[..ids.len() - 1]);
        }
        if failed && !trial.recorded.is_finite() {
            self.non_finite.insert(id);
        }

        trial.judged.values.insert(id, Rc::new(Value::from(trial.recorded)));
        self.keep(trial.judged.values);
        for ruling in self.readings.settle(|id| self.values.contains_key(&id)) {
            match ruling {
                Ruling::Fault(mut trial) => {
                    let Some(judgement) = self.outcomes[trial.span.last().id].judgement() else {
                        continue;
                    };
                    self.conclude(&mut trial, judgement.span.clone());
                }
                Ruling::Unconfirmed(id) => self.outcomes[id] = Outcome::Unreached,
            }
        }
        Ok(())
    }

    /// Enters the outcome of `trial`. Where a cause is confirmed, `trial` is left with it applied,
    /// so that later stages are judged for their own faults. Returns whether that happened.
    fn conclude(&mut self, trial: &mut Trial<'a>, span: Vec<StageId>) -> bool {
        let judged = &trial.judged;
        let (mut measure, tail) = (judged.measure.clone(), judged.tail);
        let (near_tied, compensated) = (judged.output().rerouted, judged.compensated);
        let (diagnosis, mended) = match self.steps.replay.diagnose {
            true => self.search.diagnose(trial),
            false => Default::default(),
        };
        if trial.span.carries && self.tied.is_none() {
            let mut causes = diagnosis.causes.iter().map(|explanation| &explanation.cause);
            self.tied = causes.find(|cause| !cause.alternatives.is_empty()).map(|cause| cause.id);
        }
        measure.also(diagnosis.test);
        let failed = [Some(measure.test), tail].into_iter().flatten().any(|test| !test.passes());
        let pattern = failed.then(|| Pattern::of(trial));
        let judgement = Judgement {
            measure,
            span,
            diagnosis,
            pattern,
            basis: None,
            near_tied,
            compensated,
            tail,
        };
        self.outcomes[trial.span.last().id] = Outcome::Judged(Box::new(judgement));
        mended.map(|mended| trial.judged = mended).is_some()
    }

    pub fn span(&mut self, ids: &[StageId]) -> Result<Span<'a>> {
        let replay = self.steps.replay;
        let steps: Vec<_> = ids.iter().map(|&id| self.steps.load(id)).collect::<Result<_>>()?;
        let reads = || steps.iter().flat_map(|step| &step.stage.inputs);
        reads().for_each(|&input| self.readers[input] -= 1);
        let (&last, earlier) = ids.split_last().expect("a span has a stage");
        Ok(Span {
            inputs: reads().filter_map(|id| Some((*id, self.values.get(id)?.clone()))).collect(),
            steps,
            pass: replay.taps.trace.pass(),
            precision: replay.taps.precision,
            trace_is_reference: replay.trace_is_reference,
            carries: earlier.iter().any(|&id| self.readers[id] > 0),
            rows: replay.taps.rows(last),
        })
    }

    /// Takes the new ones of `values`, and lets go of all that no stage will read again.
    fn keep(&mut self, values: Values) {
        for (id, value) in values {
            self.values.entry(id).or_insert(value);
        }
        self.values.retain(|&id, _| self.readers[id] > 0);
    }
}

/// Vocabularies get padded, so logits are replayed as wide as they were recorded. Columns that the
/// model lacks are taken as they are.
fn fit_width<'a>(mut span: Span<'a>, recorded: &Matrix) -> Span<'a> {
    let step = span.steps.last_mut().expect("a span has a stage");
    if recorded.width() != step.stage.width {
        let recorded = recorded.clone();
        step.after(move |y, _| {
            columns::edit(recorded.clone(), |token, column, x| {
                *y.row(token).get(column).unwrap_or(&x)
            })
        });
    }
    span
}

fn mark_bases(outcomes: &mut [Outcome], healthy: &BTreeMap<StageId, Kind>) {
    for (&id, &kind) in healthy {
        if let Outcome::Judged(judgement) = &mut outcomes[id] {
            judgement.basis = Some(kind);
        }
    }
}

/// Fails the projections that have an outlier, if too many do.
fn count_outliers(outcomes: &mut [Outcome]) {
    let tails: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.judgement()?.tail).collect();
    let outliers = tails.iter().filter(|tail| !tail.passes()).count();
    if outliers < 2 || (outliers as f64) < OUTLIER_SHARE * tails.len() as f64 {
        return;
    }
    for outcome in outcomes {
        if let Outcome::Judged(judgement) = outcome {
            judgement.measure.also(judgement.tail);
        }
    }
}
