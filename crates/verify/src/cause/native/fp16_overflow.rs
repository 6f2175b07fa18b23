//! An activation, or a norm's square, passes the largest f16.

use bloomery_runtime::internal::Matrix;

use super::sites::is_norm;
use super::{Case, Explanation, Hypothesis, Kind};
use crate::cause::thresholds::F16_OVERFLOW_SLACK;
use crate::columns;
use crate::phrase::listed;
use crate::replay::Span;
use crate::schema::Cause;

pub(super) const KIND: Kind = Kind {
    id: "fp16-overflow",
    fix: "run this stage in bf16 or f32, and sum a norm's squares in f32",
    propose,
    search: None,
};

const F16_MAX: f32 = 65504.0;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    type Square = fn(&[f32]) -> f32;
    let squares: [(&str, Square); 2] = [
        ("a square", |row| row.iter().fold(0.0, |top, x| (x * x).max(top))),
        ("the sum of squares", |row| row.iter().map(|x| x * x).sum()),
    ];
    for sites in case.sites("the norms", is_norm) {
        for (what, square) in squares {
            let edit = sites.each(move |step| {
                let run = step.weight().shape()[1];
                step.after(move |mut y, inputs| {
                    let rows = y.values_mut().chunks_mut(run).zip(inputs[0].values().chunks(run));
                    rows.filter(|(_, x)| square(x) > F16_MAX).for_each(|(y, _)| y.fill(0.0));
                    y
                });
            });
            found.push(Hypothesis::new(
                edit,
                format!("{what} in {} overflows f16, which leaves rows of zeros", sites.name),
            ));
        }
    }
    if case.span.steps.iter().any(|step| is_large(case.output(step).values())) {
        let large = case.sites("the stages", |_| true).into_iter();
        for sites in
            large.filter(|sites| sites.is_all() || is_large(case.output(&sites.first).values()))
        {
            let edit = sites.each(|step| step.after(|y, _| y.map(|x| x.clamp(-F16_MAX, F16_MAX))));
            found.push(Hypothesis::new(
                edit,
                format!("{} stops at 65504, the largest f16", sites.name),
            ));
        }
    }
    found
}

fn is_large(values: &[f32]) -> bool {
    values.iter().any(|x| x.abs() * F16_OVERFLOW_SLACK > F16_MAX)
}

/// No edit reproduces an infinity. The cause holds if the recorded output is right wherever it is finite,
/// and is not finite only from where the replay passes f16's range.
pub(super) fn explain_non_finite(case: &Case) -> Option<Explanation> {
    let (replayed, recorded) = (case.judged.expected(), case.recorded);
    let broken: Vec<_> = (0..recorded.tokens())
        .filter(|&t| recorded.row(t).iter().any(|x| !x.is_finite()))
        .collect();
    let overflows = |x: &Matrix| {
        broken.first().is_some_and(|&first| first < x.tokens() && is_large(x.row(first)))
    };
    let step = case
        .span
        .steps
        .iter()
        .find(|step| overflows(case.output(step)))
        .filter(|_| !case.undoing())?;
    let finite = recorded.zip(replayed, |x, replayed| if x.is_finite() { x } else { replayed });
    let rest = columns::edit(
        finite,
        |t, column, x| if broken.contains(&t) { replayed.row(t)[column] } else { x },
    );
    let top = case.output(step).row(broken[0]).iter().fold(0f32, |top, x| x.abs().max(top));
    let cause = Cause {
        id: KIND.id,
        confirmed: case.span.judge(&rest).passes(),
        detail: format!(
            "{} reaches {top:.0}, past the largest f16 (65504), and the engine's values are not finite at {}",
            step.name(),
            listed("token", &broken)
        ),
        fix: KIND.fix.into(),
        alternatives: Vec::new(),
    };
    Some(Explanation { cause, size: None })
}
