//! The state of a recurrence or of a short convolution is not carried from one pass to the next.

use bloomery_checkpoint::internal::{Op, State};
use bloomery_runtime::internal::Matrix;

use super::sites::{is_convolution, is_recurrence};
use super::{Case, Hypothesis, Kind};
use crate::columns;
use crate::replay::native::Step;
use crate::replay::native::recurrence::Handover;

pub(super) const KIND: Kind = Kind {
    id: "recurrent-state",
    fix: "store the delta rule's state and the convolution's last inputs after every pass, and start the sequence's next pass from them",
    propose,
    search: None,
};

type Change = fn(&Step, &Matrix, &Matrix) -> Matrix;

const ZERO: Change = |_, state, _| state.map(|_| 0.0);
const STALE: Change = |_, _, began_with| began_with.clone();

fn has_state(step: &Step) -> bool {
    matches!(step.stage.op.state(), State::Fixed(_))
}

/// Kernels disagree on whether a head's matrix is `[key_dim, value_dim]` or the reverse, and on
/// whether a convolution's oldest input comes first.
fn in_other_order(step: &Step, state: &Matrix, _: &Matrix) -> Matrix {
    let Op::DeltaRule(shape) = &step.stage.op else {
        return columns::gather_rows(state, &Vec::from_iter((0..state.tokens()).rev()));
    };
    let turned =
        |head: &[f32]| Matrix::new(shape.value_dim, head.into()).transposed().values().to_vec();
    Matrix::new(state.width(), state.rows().flat_map(turned).collect())
}

/// The ways to get a state wrong, each with its words and the number of its fitted parameters.
fn handovers(case: &Case) -> Vec<(Handover, String, usize)> {
    let (tokens, prefill, mut all) = (case.tokens(), case.span.pass.prefill, Vec::new());
    let mut add = |starts: Vec<usize>, change, what: String, fitted_params| {
        all.extend((!starts.is_empty()).then_some((
            Handover { starts, change },
            what,
            fitted_params,
        )));
    };
    let decode = || prefill..tokens;
    add(decode().take(1).collect(), ZERO, "is not carried from the prefill into decode".into(), 0);
    add(decode().collect(), ZERO, "is zero at every decode step".into(), 0);
    add(
        decode().skip(1).collect(),
        STALE,
        "is not stored in decode: every step starts from the prompt's".into(),
        0,
    );
    add(
        decode().take(1).collect(),
        in_other_order,
        "is stored in one order by the prefill, and read in another by decode".into(),
        0,
    );
    for chunk in
        case.onsets().into_iter().filter(|&chunk| chunk != prefill && case.is_right_before(chunk))
    {
        add(
            vec![chunk],
            ZERO,
            format!("is reset at token {chunk}, as if a new sequence began there"),
            1,
        );
        // A trace may not say where decoding began.
        add((chunk..tokens).collect(), ZERO, format!("is zero at every token from {chunk} on"), 1);
        for end in [prefill, tokens] {
            add(
                (chunk..end).step_by(chunk).collect(),
                ZERO,
                format!("is not carried between chunks of {chunk} tokens"),
                1,
            );
        }
    }
    all
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    type Pick = fn(&Step) -> bool;
    let states: [(Pick, &str); 3] = [
        (is_recurrence, "the delta rule"),
        (is_convolution, "the convolution"),
        (has_state, "both the convolution and the delta rule"),
    ];
    let mut found = Vec::new();
    for (pick, name) in states {
        let Some(sites) = case.sites(name, pick).into_iter().next() else { continue };
        for (handover, what, fitted_params) in handovers(case) {
            let edit = sites.each(move |step| step.handover = Some(handover.clone()));
            let detail = format!("in the {}, the state of {name} {what}", case.recorded_side());
            found.push(Hypothesis::new(edit, detail).fitted(fitted_params));
        }
    }
    found
}
