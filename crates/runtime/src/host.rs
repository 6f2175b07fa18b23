//! Walks a graph in host memory, with the reference or the cpu kernels.

use bloomery_checkpoint::FloatType;

use crate::backend::{Backend, Recorded, Sink};
use crate::{
    Device, Graph, Kernel, Loader, Matrix, Op, Operands, Pass, Result, StageId, cpu, reference,
};

/// A stage whose weights are loaded.
#[expect(clippy::large_enum_variant, reason = "a host holds only one of the two kinds")]
enum Loaded {
    Reference(Operands),
    Cpu(Kernel),
}

/// What a walk is for.
enum Goal<'a, 'b> {
    LastLogits,
    AllLogits,
    /// Every named stage, and with it all the logits.
    Record(&'a mut Recorded),
    /// The same, each handed over as soon as it is whole. No weight and no cache is kept.
    Stream(&'a mut Sink<'b>),
}

pub struct Host<'a> {
    loader: Loader<'a>,
    graph: Graph,
    device: Device,
    /// Each stage's output is rounded to this.
    dtype: FloatType,
    /// By stage, loaded at first use.
    loaded: Vec<Option<Loaded>>,
    /// By stage; empty except for the cache stages.
    caches: Vec<Matrix>,
}

impl<'a> Host<'a> {
    pub fn new(loader: Loader<'a>, graph: &Graph, device: Device, dtype: FloatType) -> Self {
        let caches = graph.empty_outputs();
        let loaded = graph.stages.iter().map(|_| None).collect();
        Self { loader, graph: graph.clone(), device, dtype, loaded, caches }
    }

    /// Takes each stage over all of `passes` before the next stage, and returns the last pass's logits.
    fn walk(&mut self, passes: &[Pass], mut goal: Goal) -> Result<Matrix> {
        let last_uses = self.graph.last_uses();
        let head = self.graph.stages.len() - 1;
        // By stage, then by pass.
        let mut values: Vec<Vec<Matrix>> = vec![Vec::new(); head + 1];
        for (id, stage) in self.graph.stages.iter().enumerate() {
            if id == head && matches!(goal, Goal::LastLogits) {
                for x in &mut values[stage.inputs[0]] {
                    *x = Matrix::new(x.width(), x.row(x.tokens() - 1).to_vec());
                }
            }
            let loaded = match (self.loaded[id].take(), self.device) {
                (Some(loaded), _) => loaded,
                (None, Device::Reference) => Loaded::Reference(self.loader.load(&stage.op)?),
                (None, _) => Loaded::Cpu(Kernel::new(stage, self.loader.load(&stage.op)?)),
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
                let mut output = match &loaded {
                    Loaded::Reference(operands) => reference::eval(stage, operands, &inputs, pass),
                    Loaded::Cpu(kernel) => kernel.run(&inputs, pass),
                };
                if self.dtype != FloatType::F32 {
                    output = output.map(|x| self.dtype.round(x));
                }
                if stage.op == Op::Cache {
                    self.caches[id].append(&output);
                    continue;
                }
                if let (Goal::Record(recorded), Some(_)) = (&mut goal, &stage.name) {
                    recorded[id].append(&output);
                }
                values[id].push(output);
            }
            let streaming = matches!(goal, Goal::Stream(_));
            self.loaded[id] = (!streaming).then_some(loaded);
            if let (Goal::Stream(sink), Some(name)) = (&mut goal, &stage.name) {
                let mut rows = self.caches[id].clone();
                values[id].iter().for_each(|own| rows.append(own));
                sink(name, rows)?;
            }
            for &input in stage.inputs.iter().filter(|&&input| last_uses[input] == id) {
                values[input].clear();
                if streaming {
                    self.caches[input] = Matrix::zeros(0, self.caches[input].width());
                }
            }
        }
        Ok(values[head].pop().expect("there is a pass"))
    }
}

impl Backend for Host<'_> {
    fn pass(
        &mut self,
        pass: Pass,
        limit: usize,
        recorded: Option<&mut Recorded>,
    ) -> Result<Option<u32>> {
        let goal = recorded.map_or(Goal::LastLogits, Goal::Record);
        let logits = cpu::awake(|| self.walk(&[pass], goal))?;
        let logits = &logits.row(logits.tokens() - 1)[..limit];
        let best = (0..limit).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
        Ok((!logits.iter().any(|logit| logit.is_nan())).then_some(best as u32))
    }

    fn record(&mut self, passes: &[Pass], _: &Graph, sink: &mut Sink) -> Result<()> {
        cpu::awake(|| self.walk(passes, Goal::Stream(sink)).map(drop))
    }

    fn logits(&mut self, pass: Pass, _: &Graph) -> Result<Matrix> {
        cpu::awake(|| self.walk(&[pass], Goal::AllLogits))
    }

    fn restart(&mut self) {
        self.caches.iter_mut().for_each(|cache| *cache = Matrix::zeros(0, cache.width()));
    }

    fn cache(&mut self, stage: StageId) -> Result<Matrix> {
        Ok(self.caches[stage].clone())
    }
}
