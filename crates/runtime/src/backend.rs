//! What a device must do to run a graph.

use crate::{Graph, Matrix, Pass, Result, StageId, state};

/// The rows that each stage has produced so far, by stage. Only named stages are filled.
pub type Recorded = [Matrix];

/// The outputs that later stages of a walk still need: by stage, then by pass.
pub type Live = [Vec<Matrix>];

/// For each stage, its output for no tokens.
pub fn empty_outputs(graph: &Graph) -> Vec<Matrix> {
    graph.stages.iter().map(|stage| Matrix::zeros(0, stage.width)).collect()
}

pub trait Backend {
    /// Runs `pass`, which follows the tokens already cached, and returns the id below `limit` with
    /// the highest logit for its last token: the lowest of equals, or `None` if a logit is NaN.
    ///
    /// With `recorded`, appends the pass's rows of every named stage other than the caches.
    /// Recording must not change what runs.
    fn pass(
        &mut self,
        pass: Pass,
        limit: usize,
        recorded: Option<&mut Recorded>,
    ) -> Result<Option<u32>>;

    /// The rows of stage `id` over all of `passes`, which start the sequence. It is called for each
    /// stage in turn, so a backend may hold only that stage's weights. An unnamed one has no rows.
    fn record(
        &mut self,
        id: StageId,
        passes: &[Pass],
        graph: &Graph,
        live: &mut Live,
    ) -> Result<Matrix> {
        if id == 0 {
            let mut recorded = empty_outputs(graph);
            passes
                .iter()
                .try_for_each(|&pass| self.pass(pass, 1, Some(&mut recorded)).map(drop))?;
            live.iter_mut().zip(recorded).for_each(|(live, rows)| live.push(rows));
        }
        self.recorded(id, graph, live[id].pop().expect("each stage is taken once"))
    }

    /// The `rows` that were recorded of stage `id`, or for a cache those that it holds now.
    fn recorded(&mut self, id: StageId, graph: &Graph, rows: Matrix) -> Result<Matrix> {
        if state::is_cache(&graph.stages[id]) { self.cache(id) } else { Ok(rows) }
    }

    /// Runs `pass`, and returns a row for each token that [`Self::head`] turns into its logits. A
    /// backend that cannot stop before the head gives the logits. `graph` is the backend's own.
    fn before_head(&mut self, pass: Pass, graph: &Graph) -> Result<Matrix> {
        let mut recorded = empty_outputs(graph);
        self.pass(pass, 1, Some(&mut recorded))?;
        Ok(recorded.pop().expect("a graph ends in its logits"))
    }

    /// The logits for some rows of [`Self::before_head`].
    fn head(&mut self, rows: Matrix) -> Result<Matrix> {
        Ok(rows)
    }

    /// Resets every stage's state. The weights stay loaded.
    fn restart(&mut self);

    /// Reads back every row that the cache stage `stage` holds.
    fn cache(&mut self, stage: StageId) -> Result<Matrix>;
}
