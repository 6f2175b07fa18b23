//! What a device must do to run a graph.

use crate::{Matrix, Pass, Result, StageId};

/// The rows that each stage has produced so far, by stage. Only named stages are filled.
pub type Recorded = [Matrix];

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

    /// Records all of `passes`, which start the sequence. A backend may take them a stage at a
    /// time, so that it holds only that stage's weights.
    fn record(&mut self, passes: &[Pass], recorded: &mut Recorded) -> Result<()> {
        passes.iter().try_for_each(|&pass| self.pass(pass, 1, Some(recorded)).map(drop))
    }

    /// Empties the caches. The weights stay loaded.
    fn restart(&mut self);

    /// Reads back every row that the cache stage `stage` holds.
    fn cache(&mut self, stage: StageId) -> Result<Matrix>;
}
