//! Runs a step that has a state of fixed size in several passes, so that the state can be changed
//! between them: rounded, as a correct engine may, or lost, as a faulty one does.

use bloomery_checkpoint::internal::State;
use bloomery_runtime::internal::{Matrix, Pass, reference};

use super::step::Step;

/// What an engine does to the state between passes.
#[derive(Clone)]
pub struct Handover {
    /// The first token of each pass that starts from a changed state, in order.
    pub starts: Vec<usize>,
    /// Gives that state from the step, the right state, and the one that the pass before began with.
    pub change: fn(&Step, &Matrix, &Matrix) -> Matrix,
}

/// Rounds the state that the token at a position reads.
pub type Rounding<'a> = &'a mut dyn FnMut(usize, &mut Matrix);

/// The output of `step`, with its own handover and any `rounding`.
pub fn run(step: &Step, inputs: &[&Matrix], pass: Pass, mut rounding: Option<Rounding>) -> Matrix {
    let State::Fixed([rows, columns]) = step.stage.op.state() else {
        return reference::eval(&step.stage, &step.operands, inputs, pass);
    };
    let handover_at = |token: usize| {
        step.handover.as_ref().filter(|handover| handover.starts.binary_search(&token).is_ok())
    };
    let tokens = inputs[0].tokens();
    let is_boundary = |&token: &usize| {
        [0, pass.prefill, tokens].contains(&token)
            || rounding.is_some()
            || handover_at(token).is_some()
    };
    let boundaries: Vec<_> = (0..=tokens).filter(is_boundary).collect();
    let mut state = Matrix::zeros(rows, columns);
    let (mut began_with, mut y) = (state.clone(), Matrix::zeros(0, step.stage.width));
    for pair in boundaries.windows(2) {
        let (start, end) = (pair[0], pair[1]);
        if let Some(handover) = handover_at(start) {
            state = (handover.change)(step, &state, &began_with);
            began_with.clone_from(&state);
        } else if start == pass.prefill {
            began_with.clone_from(&state);
        }
        rounding.iter_mut().for_each(|round| round(start, &mut state));
        let piece: Vec<_> = inputs.iter().map(|x| x.piece(start..end)).collect();
        let piece: Vec<_> = piece.iter().collect();
        y.append(&reference::advance(&step.stage, &step.operands, &piece, pass, &mut state));
    }
    y
}
