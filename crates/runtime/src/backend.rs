//! What a device must do to run a graph.

use crate::{Graph, Matrix, Op, Pass, Result, StageId};

/// The rows that each stage has produced so far, by stage. Only named stages are filled.
pub type Recorded = [Matrix];

/// Takes one stage of a recording, by name.
pub type Sink<'a> = dyn FnMut(&str, Matrix) -> Result<()> + Send + 'a;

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

    /// Records all of `passes`, which start the sequence, and hands over each named stage in turn. A
    /// backend may take them a stage at a time, so that it holds only that stage's weights.
    fn record(&mut self, passes: &[Pass], graph: &Graph, sink: &mut Sink) -> Result<()> {
        let mut recorded = graph.empty_outputs();
        passes.iter().try_for_each(|&pass| self.pass(pass, 1, Some(&mut recorded)).map(drop))?;
        self.hand_over(graph, recorded, sink)
    }

    /// Hands over what was recorded, with the caches as they are now.
    fn hand_over(&mut self, graph: &Graph, recorded: Vec<Matrix>, sink: &mut Sink) -> Result<()> {
        for (id, (stage, rows)) in graph.stages.iter().zip(recorded).enumerate() {
            let Some(name) = &stage.name else { continue };
            sink(name, if stage.op == Op::Cache { self.cache(id)? } else { rows })?;
        }
        Ok(())
    }

    /// Runs `pass`, and returns the logits of each of its tokens. `graph` is the backend's own.
    fn logits(&mut self, pass: Pass, graph: &Graph) -> Result<Matrix> {
        let mut recorded = graph.empty_outputs();
        self.pass(pass, 1, Some(&mut recorded))?;
        Ok(recorded.pop().expect("a graph ends in its logits"))
    }

    /// Empties the caches. The weights stay loaded.
    fn restart(&mut self);

    /// Reads back every row that the cache stage `stage` holds.
    fn cache(&mut self, stage: StageId) -> Result<Matrix>;
}
