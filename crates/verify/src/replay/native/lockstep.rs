//! Takes several sweeps, and the run that one of them replays, over a model side by side. Each
//! weight is then read once, and the sweeps' products with it are one product.

use std::collections::BTreeMap;

use bloomery_checkpoint::{Progress, Unit};
use bloomery_runtime::internal::{Matrix, Op};

use super::Steps;
use super::sweep::{Sweep, Swept, tasks};
use crate::Result;
use crate::replay::native::span::Span;
use crate::trace::{BoundTrace, Run};

/// A run takes q, k and v in one product, so it reads this many stages ahead.
const FUSED: usize = 2;
/// With more tokens, decoding the weights again costs nothing beside a product, and the memory counts.
const MOST_BATCHED: usize = 512;

/// All of `steps` have one model and one graph. `run` comes with the taps of the trace that it fills.
pub fn lockstep(
    steps: &[Steps],
    mut run: Option<(Run, &BoundTrace)>,
    task: &str,
    progress: &dyn Progress,
) -> Result<Vec<Swept>> {
    let (model, stages) = (steps[0].replay.model, &steps[0].replay.graph.stages);
    let tasks: Vec<_> = steps.iter().map(|steps| tasks(steps.replay)).collect();
    let mut needed_until: Vec<_> = (0..stages.len()).collect();
    for task in tasks.iter().flatten() {
        task.stages.iter().for_each(|&id| needed_until[id] = needed_until[id].max(task.due));
    }
    let mut sweeps: Vec<_> = steps
        .iter()
        .zip(&tasks)
        .map(|(steps, tasks)| (Sweep::new(steps, tasks), tasks.iter().peekable()))
        .collect();

    let mut held = BTreeMap::new();
    progress.start(task, stages.len() as u64, Unit::Steps);
    for id in 0..stages.len() {
        for (ahead, stage) in stages.iter().enumerate().skip(id).take(1 + FUSED) {
            let hold =
                || stage.op.modules().iter().map(|role| model.hold(role)).collect::<Vec<_>>();
            held.entry(ahead).or_insert_with(hold);
        }
        if let Some((run, taps)) = run.as_mut().filter(|(_, taps)| taps.has(id)) {
            run.reach(taps.trace, taps.tensor(id))?;
        }
        loop {
            let (mut due, mut spans) = (Vec::new(), Vec::new());
            for (sweep, tasks) in &mut sweeps {
                let Some(task) = tasks.next_if(|task| task.due == id) else { continue };
                spans.push(sweep.span(&task.stages)?);
                due.push((sweep, task));
            }
            if due.is_empty() {
                break;
            }
            batch(&mut spans);
            due.into_iter()
                .zip(spans)
                .try_for_each(|((sweep, task), span)| sweep.advance(task, span))?;
        }
        held.retain(|&stage, _| needed_until[stage] > id);
        progress.advance(1);
    }
    run.iter_mut().try_for_each(|(run, taps)| run.reach(taps.trace, None))?;
    Ok(sweeps.into_iter().map(|(sweep, _)| sweep.finish()).collect())
}

/// Where two spans have the same product, and its input is known to both, takes it for both at once.
fn batch(spans: &mut [Span]) {
    let [first, second] = spans else { return };
    for ours in first.steps.iter_mut().filter(|step| matches!(step.stage.op, Op::Linear { .. })) {
        let Some(theirs) = second.steps.iter_mut().find(|step| step.id == ours.id) else {
            continue;
        };
        let input = &ours.stage.inputs[0];
        let Some((a, b)) = first.inputs.get(input).zip(second.inputs.get(input)) else { continue };
        if a.clean.tokens() > MOST_BATCHED || !ours.is_plain() || !theirs.is_plain() {
            continue;
        }
        let mut both = a.clean.clone();
        both.append(&b.clean);
        let product = ours.operate(&[&both], first.pass);
        let (top, bottom) = product.values().split_at(a.clean.tokens() * product.width());
        ours.foresee(a.clean.clone(), Matrix::new(product.width(), top.to_vec()));
        theirs.foresee(b.clean.clone(), Matrix::new(product.width(), bottom.to_vec()));
    }
}
