//! A residual is dropped, scaled, or taken from the wrong place.

use bloomery_checkpoint::internal::Op;
use bloomery_runtime::internal::Pass;

use super::sites::is_norm;
use super::{Case, Hypothesis, Kind, at, number};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "residual",
    fix: "add each block's output, once, to what went into the block's norm",
    propose,
    search: None,
};

fn is_sum(step: &Step) -> bool {
    step.kind().is_residual_sum() && step.stage.op == Op::Add
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (mut found, side) = (Vec::new(), case.recorded_side());
    let (catalog, stages) = (case.catalog, &case.catalog.replayer.graph.stages);
    for sites in case.sites("both sums", is_sum) {
        let place = format!("at {}, the {side}", sites.name);
        let times = |slot: usize, factor: f64| {
            sites.each(move |step| {
                step.before(move |inputs| inputs[slot] = inputs[slot].map(|x| x * factor as f32))
            })
        };
        for (slot, what) in [(0, "the residual"), (1, "the block's output")] {
            found.push(Hypothesis::new(times(slot, 0.0), format!("{place} drops {what}")));
            // Where the block's last stage was not recorded, a factor on it is its own.
            if slot == 1
                && case.span.steps.iter().any(|step| step.id == sites.first.stage.inputs[1])
            {
                continue;
            }
            if let Some((p, loss)) =
                case.fit([0.0, 1.0, 2.0].map(|start| vec![start]), |p| times(slot, p[0]))
            {
                let factor = case.round(p[0], loss, |factor| times(slot, factor));
                found.push(
                    Hypothesis::new(
                        times(slot, factor),
                        format!("{place} adds {what} {} times", number(factor)),
                    )
                    .fitted(1),
                );
            }
        }

        let normed = sites.edit(move |step| {
            let norm =
                stages.iter().find(|stage| stage.inputs.first() == step.stage.inputs.first())?;
            let norm = catalog.at(norm.place).filter(is_norm)?;
            step.before(move |inputs| inputs[0] = norm.eval(&[&inputs[0]], Pass::together(&[], 0)));
            Some(())
        });
        found.push(Hypothesis::new(normed, format!("{place} takes the residual after the norm")));
    }

    // The second sum can take the layer's input, and so lose attention's output.
    for step in case.span.steps.iter().filter(|step| is_sum(step)) {
        let first = &stages[step.stage.inputs[0]];
        let Some(&input) = first.inputs.first().filter(|_| first.kind().is_residual_sum()) else {
            continue;
        };
        let known = case.judged.replayed.values.get(&input).map(|value| value.clean.clone());
        let Some(stale) = known.or_else(|| case.catalog.replayer.bound.read(input, None).ok()?)
        else {
            continue;
        };
        let edit = at(step, move |step| {
            let stale = stale.clone();
            step.before(move |inputs| inputs[0] = stale.clone());
        });
        found.push(Hypothesis::new(
            edit,
            format!(
                "at {}, the {side} takes the residual from before the previous block",
                step.name()
            ),
        ));
    }
    found
}
