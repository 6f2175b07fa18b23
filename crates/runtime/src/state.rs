//! What stages keep between the passes of a sequence, in host memory.

use bloomery_checkpoint::internal::State;

use crate::{Graph, Matrix, Stage};

/// The state of `stage` before the first token.
pub fn initial(stage: &Stage) -> Matrix {
    empty(stage.op.state(), stage.width)
}

/// Each stage's state before the first token.
pub fn all_initial(graph: &Graph) -> Vec<Matrix> {
    graph.stages.iter().map(initial).collect()
}

/// Whether later stages, and a trace, read the state of `stage` in place of its output.
pub fn is_cache(stage: &Stage) -> bool {
    stage.op.state() == State::Growing
}

fn empty(state: State, width: usize) -> Matrix {
    match state {
        State::None | State::Growing => Matrix::zeros(0, width),
        State::Fixed([rows, columns]) => Matrix::zeros(rows, columns),
    }
}
