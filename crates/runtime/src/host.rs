//! Walks a graph in host memory, with the reference or the cpu kernels.

use bloomery_checkpoint::FloatType;

use crate::backend::{Backend, Recorded};
use crate::{Graph, Loader, Matrix, Op, Operands, Pass, Result, Stage, StageId};

pub type Kernel = fn(&Stage, &Operands, &[&Matrix], Pass) -> Matrix;

pub struct Host<'a> {
    loader: Loader<'a>,
    graph: Graph,
    kernel: Kernel,
    /// Each stage's output is rounded to this.
    dtype: FloatType,
    /// By stage, loaded at first use.
    operands: Vec<Option<Operands>>,
    /// By stage; empty except for the cache stages.
    caches: Vec<Matrix>,
}

impl<'a> Host<'a> {
    pub fn new(loader: Loader<'a>, graph: &Graph, kernel: Kernel, dtype: FloatType) -> Self {
        let caches = graph.stages.iter().map(|stage| Matrix::zeros(0, stage.width)).collect();
        let operands = vec![None; graph.stages.len()];
        Self { loader, graph: graph.clone(), kernel, dtype, operands, caches }
    }

    /// Takes each stage over all of `passes` before the next stage, and returns the last logits.
    fn walk(
        &mut self,
        passes: &[Pass],
        keep_weights: bool,
        mut recorded: Option<&mut Recorded>,
    ) -> Result<Vec<f32>> {
        let last_uses = self.graph.last_uses();
        let head = self.graph.stages.len() - 1;
        // By stage, then by pass.
        let mut values: Vec<Vec<Matrix>> = vec![Vec::new(); head + 1];
        for (id, stage) in self.graph.stages.iter().enumerate() {
            if id == head && recorded.is_none() {
                // Only the last token's logits will be read.
                for x in &mut values[stage.inputs[0]] {
                    *x = Matrix::new(x.width(), x.row(x.tokens() - 1).to_vec());
                }
            }
            let operands = match self.operands[id].take() {
                Some(operands) => operands,
                None => self.loader.load(&stage.op)?,
            };
            for (index, &pass) in passes.iter().enumerate() {
                if stage.per_tile.is_some() && pass.image.is_none() {
                    values[id].push(Matrix::zeros(0, stage.width));
                    continue;
                }
                let input = |&input: &StageId| match self.graph.stages[input].op {
                    Op::Cache => &self.caches[input],
                    _ => &values[input][index],
                };
                let inputs: Vec<_> = stage.inputs.iter().map(input).collect();
                let mut output = (self.kernel)(stage, &operands, &inputs, pass);
                if self.dtype != FloatType::F32 {
                    output = output.map(|x| self.dtype.round(x));
                }
                if stage.op == Op::Cache {
                    self.caches[id].append(&output);
                    continue;
                }
                if let (Some(recorded), Some(_)) = (&mut recorded, &stage.name) {
                    recorded[id].append(&output);
                }
                values[id].push(output);
            }
            self.operands[id] = keep_weights.then_some(operands);
            for &input in stage.inputs.iter().filter(|&&input| last_uses[input] == id) {
                values[input].clear();
            }
        }
        let logits = values[head].last().and_then(|logits| logits.rows().last());
        Ok(logits.expect("a pass has a token").to_vec())
    }
}

impl Backend for Host<'_> {
    fn pass(
        &mut self,
        pass: Pass,
        limit: usize,
        recorded: Option<&mut Recorded>,
    ) -> Result<Option<u32>> {
        let logits = &self.walk(&[pass], true, recorded)?[..limit];
        let best = (0..limit).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
        Ok((!logits.iter().any(|logit| logit.is_nan())).then_some(best as u32))
    }

    fn record(&mut self, passes: &[Pass], recorded: &mut Recorded) -> Result<()> {
        self.walk(passes, false, Some(recorded)).map(drop)
    }

    fn restart(&mut self) {
        self.caches.iter_mut().for_each(|cache| *cache = Matrix::zeros(0, cache.width()));
    }

    fn cache(&mut self, stage: StageId) -> Result<Matrix> {
        Ok(self.caches[stage].clone())
    }
}
