//! Decides what a graph needs on the device, before any of it is allocated.

use std::collections::BTreeMap;
use std::ops::Range;

use bloomery_checkpoint::{Code, Role, Scaling};
use bloomery_kernels::{Attention, Cache, DType, Layout, View};

use super::weights;
use crate::{Graph, Loader, Op, Result, StageId};

/// The most tokens that run together. It bounds activation memory, and fills an H100's SMs.
const MAX_CHUNK: usize = 512;

pub struct Plan {
    pub graph: Graph,
    pub dtype: DType,
    pub capacity: usize,
    pub chunk: usize,
    pub record: bool,
    /// Runs of stages that are launched together, up to but not including the head.
    pub steps: Vec<Range<StageId>>,
    /// Where each stage's output lies in a decode step, and in a chunk of a prompt.
    pub decode: Slots,
    pub prefill: Slots,
    /// By the stage that first reads the matrix.
    pub matrices: BTreeMap<StageId, Layout>,
    /// Whether the head reads the embedding's matrix.
    pub tied: bool,
    /// The f32 values of norm gains and biases.
    vectors: usize,
}

/// Activation buffers.
pub struct Slots {
    pub widths: Vec<usize>,
    /// By stage. Caches, and stages that only rename columns, have none.
    pub of_stage: BTreeMap<StageId, usize>,
}

impl Plan {
    pub fn new(
        loader: &Loader,
        graph: &Graph,
        dtype: DType,
        capacity: usize,
        record: bool,
    ) -> Result<Self> {
        require_kernels(loader, graph)?;
        let (model, head) = (loader.model, graph.stages.len() - 1);
        let stored_as = |role| model.module(role).map(|module| &module.stored_as);
        let tied = stored_as(Role::HEAD) == stored_as(Role::EMBEDDING);
        let mut matrices = BTreeMap::new();
        let mut vectors = 0;
        for (id, stage) in graph.stages.iter().enumerate() {
            match stage.op {
                Op::Linear { .. } if id == head && tied => {}
                Op::Linear { .. } | Op::Embed { .. } => {
                    matrices.insert(id, weights::layout(model, &stage.op, dtype)?);
                }
                Op::RmsNorm { .. } => vectors += stage.width,
                _ => {}
            }
            vectors += weights::stacked_rows(model, stage.op.biased_modules());
        }

        // Rope and the cache writes that follow it are one kernel.
        let rotates = |id: StageId| matches!(graph.stages[id].op, Op::Rope { .. } | Op::Cache);
        let ids: Vec<StageId> = (0..head).collect();
        let runs = ids.chunk_by(|&a, &b| rotates(a) && rotates(b));
        let steps: Vec<_> = runs.map(|run| run[0]..run[0] + run.len()).collect();
        Ok(Self {
            graph: graph.clone(),
            dtype,
            capacity,
            chunk: capacity.min(MAX_CHUNK),
            record,
            decode: Slots::separate(graph),
            prefill: Slots::reused(graph, &steps),
            steps,
            matrices,
            tied,
            vectors,
        })
    }

    pub fn head(&self) -> StageId {
        self.graph.stages.len() - 1
    }

    pub fn is_recorded(&self, id: StageId) -> bool {
        let stage = &self.graph.stages[id];
        stage.name.is_some() && stage.op != Op::Cache
    }

    /// Each cache stage, with its heads and their size.
    pub fn caches(&self) -> impl Iterator<Item = (StageId, usize, usize)> {
        let stages = self.graph.stages.iter().enumerate();
        stages.filter(|(_, stage)| stage.op == Op::Cache).map(|(id, stage)| {
            let head_dim = stage.head_dim.expect("a cache holds heads");
            (id, stage.width / head_dim, head_dim)
        })
    }

    /// The width of the one buffer in which products gather their inputs, if any does.
    pub fn gather_cols(&self) -> Option<usize> {
        self.matrices.values().filter_map(Layout::scratch_cols).max()
    }

    /// The width of the buffer for a chunk's logits, which only a trace needs.
    pub fn logit_cols(&self) -> Option<usize> {
        self.record.then(|| self.graph.stages[self.head()].width)
    }

    pub fn attention_scratch(&self) -> usize {
        let needs = self.graph.stages.iter().map(|stage| match stage.op {
            Op::Attention(shape) => Attention::scratch_len(shape.heads, shape.head_dim),
            _ => 1,
        });
        needs.max().unwrap_or(1)
    }

    /// The device memory that running the graph takes.
    pub fn bytes(&self) -> usize {
        /// The ids, position, rope frequencies and result.
        const SMALL_ARRAYS: usize = 4096;
        let view = |rows, cols| View::bytes(self.dtype, rows, cols);
        let chunk_widths = self.prefill.widths.iter().copied();
        let chunk_widths = chunk_widths.chain(self.gather_cols()).chain(self.logit_cols());
        (self.matrices.values().map(Layout::bytes))
            .chain(self.caches().map(|(_, n, d)| Cache::bytes(self.dtype, self.capacity, n, d)))
            .chain(self.decode.widths.iter().map(|&width| view(1, width)))
            .chain(chunk_widths.map(|width| view(self.chunk, width)))
            .chain([size_of::<f32>() * (self.vectors + self.attention_scratch()), SMALL_ARRAYS])
            .fold(0, usize::saturating_add)
    }
}

/// Refuses a graph with a stage that no kernel computes.
fn require_kernels(loader: &Loader, graph: &Graph) -> Result<()> {
    for stage in &graph.stages {
        let mut lowered = stage.per_tile.is_none()
            && match &stage.op {
                Op::Embed { scale, .. } => *scale == 1.0,
                Op::RmsNorm { .. } => stage.head_dim.is_none(),
                Op::Rope { rope, .. } => rope.rotary_share == 1.0 && rope.amplitude == 1.0,
                op => !matches!(op, Op::Experts(_)),
            };
        for module in stage.op.modules() {
            let scheme = loader.model.module(module).and_then(|module| module.encoding.scheme());
            lowered &= loader.quantizer(module)?.is_none()
                && scheme.is_none_or(|scheme| {
                    matches!(scheme.code, Code::Int(_) | Code::Fp8)
                        && scheme.scaling == Scaling::Plain
                        && !scheme.offset
                        && scheme.column_scale.is_none()
                });
        }
        if !lowered {
            let name = stage.name.as_ref().or(stage.op.modules().first());
            let problem = format!("no kernel computes `{}`", name.map_or("", String::as_str));
            return Err(bloomery_kernels::Error::Invalid(problem).into());
        }
    }
    Ok(())
}

fn has_buffer(op: &Op) -> bool {
    !matches!(op, Op::Cache | Op::Copy | Op::Slice { .. })
}

impl Slots {
    /// A buffer for each stage.
    fn separate(graph: &Graph) -> Self {
        let owners = graph.stages.iter().enumerate().filter(|(_, stage)| has_buffer(&stage.op));
        let (of_stage, widths) =
            owners.enumerate().map(|(slot, (id, stage))| ((id, slot), stage.width)).unzip();
        Self { widths, of_stage }
    }

    /// Buffers that are reused once their last reader's step is over.
    fn reused(graph: &Graph, steps: &[Range<StageId>]) -> Self {
        let mut last_uses = graph.last_uses();
        for (id, stage) in graph.stages.iter().enumerate().rev() {
            if let Op::Copy | Op::Slice { .. } = stage.op {
                last_uses[stage.inputs[0]] = last_uses[stage.inputs[0]].max(last_uses[id]);
            }
        }
        let mut slots = Self { widths: Vec::new(), of_stage: BTreeMap::new() };
        let mut busy_until: Vec<StageId> = Vec::new();
        for step in steps {
            for id in step.clone().filter(|&id| has_buffer(&graph.stages[id].op)) {
                let width = graph.stages[id].width;
                let fits =
                    |&slot: &usize| slots.widths[slot] == width && busy_until[slot] < step.start;
                let slot = (0..busy_until.len()).find(fits).unwrap_or_else(|| {
                    slots.widths.push(width);
                    busy_until.push(0);
                    busy_until.len() - 1
                });
                busy_until[slot] = last_uses[id];
                slots.of_stage.insert(id, slot);
            }
        }
        slots
    }
}
