//! A plan's memory on the device, and the launches that compute each stage in it.

use std::collections::BTreeMap;
use std::ops::Range;

use bloomery_checkpoint::{Activation, Rope};
use bloomery_kernels::{
    self as kernels, Array, Best, Cache, Combine, Gpu, Matrix, Position, Program, RopePart, View,
};

use super::plan::{Plan, Slots};
use super::weights;
use crate::{Epilogue, Loader, Op, Result, StageId};

pub struct Device {
    pub plan: Plan,
    pub caches: BTreeMap<StageId, Cache>,
    pub best: Array<Best>,
    matrices: BTreeMap<StageId, Matrix>,
    /// Norm gains and biases.
    vectors: BTreeMap<StageId, Array<f32>>,
    frequencies: Vec<Frequencies>,
    ids: Array<u32>,
    past: Position,
    decode: Vec<View>,
    prefill: Vec<View>,
    logits: Option<View>,
    gather_scratch: Option<View>,
    attention_scratch: Array<f32>,
}

/// One table serves every stage with the same rope.
struct Frequencies {
    rope: Rope,
    head_dim: usize,
    table: Array<f32>,
}

impl Device {
    pub fn new(gpu: &Gpu, loader: &Loader, plan: Plan) -> Result<Self> {
        let (mut matrices, mut vectors) = (BTreeMap::new(), BTreeMap::new());
        let mut frequencies: Vec<Frequencies> = Vec::new();
        for (id, stage) in plan.graph.stages.iter().enumerate() {
            let operands = loader.load(&stage.op)?;
            if let Some(layout) = plan.matrices.get(&id) {
                matrices.insert(id, weights::upload(gpu, layout, &operands.weights)?);
            }
            let vector = match stage.op {
                Op::RmsNorm { .. } => operands.weights[0].to_f32(),
                _ => operands.bias,
            };
            if !vector.is_empty() {
                vectors.insert(id, Array::upload(gpu, &vector)?);
            }
            if let Op::Rope { ref rope, head_dim } = stage.op
                && find_table(&frequencies, rope, head_dim).is_none()
            {
                let table = Array::new(gpu, head_dim / 2)?;
                frequencies.push(Frequencies { rope: rope.clone(), head_dim, table });
            }
        }

        let view = |rows, cols| View::new(gpu, plan.dtype, rows, cols);
        let views = |rows, slots: &Slots| -> kernels::Result<Vec<View>> {
            slots.widths.iter().map(|&width| view(rows, width)).collect()
        };
        let caches = plan.caches().map(|(id, heads, head_dim)| {
            Ok((id, Cache::new(gpu, plan.dtype, plan.capacity, heads, head_dim)?))
        });
        Ok(Self {
            caches: caches.collect::<Result<_>>()?,
            best: Array::new(gpu, 1)?,
            matrices,
            vectors,
            frequencies,
            ids: Array::new(gpu, plan.chunk)?,
            past: Position::new(gpu)?,
            decode: views(1, &plan.decode)?,
            prefill: views(plan.chunk, &plan.prefill)?,
            logits: plan.logit_cols().map(|cols| view(plan.chunk, cols)).transpose()?,
            gather_scratch: plan.gather_cols().map(|cols| view(plan.chunk, cols)).transpose()?,
            attention_scratch: Array::new(gpu, plan.attention_scratch())?,
            plan,
        })
    }

    /// Sets what the next launches read: `ids` follow `past` tokens, in a sequence of `context`.
    pub fn set_inputs(&self, ids: &[u32], past: usize, context: usize) -> Result<()> {
        self.ids.write(0, ids)?;
        self.past.set(past)?;
        // Within a sequence the context only grows, so a stretched table never goes back.
        for Frequencies { rope, head_dim, table } in &self.frequencies {
            if past == 0 || rope.is_stretched(context) {
                table.write(0, &rope.frequencies(*head_dim, context))?;
            }
        }
        Ok(())
    }

    /// Where stage `id` puts its output when `tokens` run together.
    pub fn output(&self, id: StageId, tokens: usize) -> Result<View> {
        let stage = &self.plan.graph.stages[id];
        Ok(match stage.op {
            Op::Copy => self.output(stage.inputs[0], tokens)?,
            Op::Slice { start } => {
                self.output(stage.inputs[0], tokens)?.columns(start..start + stage.width)?
            }
            _ if tokens == 1 => self.decode[self.plan.decode.of_stage[&id]].clone(),
            _ => self.prefill[self.plan.prefill.of_stage[&id]].rows(0..tokens)?,
        })
    }

    /// Every step, and then the choice of a token.
    pub fn whole(&self, tokens: usize, limit: usize) -> Result<Program> {
        let mut program = Program::default();
        for step in &self.plan.steps {
            program.append(self.step(step.clone(), tokens)?);
        }
        program.append(self.choose(tokens, limit)?);
        Ok(program)
    }

    /// The last token's logits, and the best id below `limit`.
    pub fn choose(&self, tokens: usize, limit: usize) -> Result<Program> {
        let (mut program, head) = (Program::default(), self.plan.head());
        let x = self.input(head, 0, tokens)?.rows(tokens - 1..tokens)?;
        let logits = self.output(head, 1)?;
        self.linear(&mut program, head, &x, None, &logits)?;
        program.argmax(&logits.columns(0..limit)?, &self.best)?;
        Ok(program)
    }

    /// Adds the head for all tokens but the last, and returns where their logits will be.
    pub fn earlier_logits(&self, program: &mut Program, tokens: usize) -> Result<View> {
        let head = self.plan.head();
        let x = self.input(head, 0, tokens)?.rows(0..tokens - 1)?;
        let logits = self.logits.as_ref().expect("planned to record").rows(0..tokens - 1)?;
        self.linear(program, head, &x, None, &logits)?;
        Ok(logits)
    }

    pub fn step(&self, stages: Range<StageId>, tokens: usize) -> Result<Program> {
        let (mut program, id) = (Program::default(), stages.start);
        let stage = &self.plan.graph.stages[id];
        let (input, out) = (|index| self.input(id, index, tokens), || self.output(id, tokens));
        match stage.op {
            Op::Embed { .. } => program.embed(&self.ids, &self.matrices[&id], &out()?)?,
            Op::RmsNorm { eps, .. } => {
                program.rms_norm(&input(0)?, &self.vectors[&id], eps, &out()?)?;
            }
            Op::Linear { .. } => {
                let other = (stage.inputs.len() > 1).then(|| input(1)).transpose()?;
                self.linear(&mut program, id, &input(0)?, other.as_ref(), &out()?)?;
            }
            Op::Bias { .. } => program.add_bias(&input(0)?, &self.vectors[&id], &out()?)?,
            Op::Rope { .. } | Op::Cache => self.rope(&mut program, stages, tokens)?,
            Op::Attention(shape) => {
                let settings = kernels::Attention { scale: shape.scale, window: shape.window };
                let caches = [1, 2].map(|index| &self.caches[&stage.inputs[index]]);
                let scratch = &self.attention_scratch;
                program.attention(settings, &input(0)?, caches, &self.past, scratch, &out()?)?;
            }
            Op::Gated(act) => program.gate(activation(act), &input(0)?, &input(1)?, &out()?)?,
            Op::Add => program.add(&input(0)?, &input(1)?, &out()?)?,
            Op::Copy | Op::Slice { .. } => {}
            _ => unreachable!("the plan refuses the other stages"),
        }
        Ok(program)
    }

    fn input(&self, id: StageId, index: usize, tokens: usize) -> Result<View> {
        self.output(self.plan.graph.stages[id].inputs[index], tokens)
    }

    fn linear(
        &self,
        program: &mut Program,
        id: StageId,
        x: &View,
        other: Option<&View>,
        out: &View,
    ) -> Result<()> {
        let Op::Linear { epilogues, .. } = &self.plan.graph.stages[id].op else {
            unreachable!("stage {id} is not a product");
        };
        let other = || other.expect("this epilogue has a second input");
        let combine = match epilogues.last() {
            None | Some(Epilogue::Bias) => Combine::Nothing,
            Some(&Epilogue::GatedHalves(act)) => Combine::GatedHalves(activation(act)),
            Some(&Epilogue::GatedBy(act)) => Combine::GatedBy(activation(act), other()),
            Some(Epilogue::Residual) => Combine::Residual(other()),
        };
        let epilogue = kernels::Epilogue { bias: self.vectors.get(&id), combine };
        // The embedding is the first stage.
        let owner = if self.plan.tied && id == self.plan.head() { 0 } else { id };
        Ok(program.linear(
            x,
            &self.matrices[&owner],
            epilogue,
            self.gather_scratch.as_ref(),
            out,
        )?)
    }

    /// One launch for a run of rope and cache stages.
    fn rope(&self, program: &mut Program, run: Range<StageId>, tokens: usize) -> Result<()> {
        let stages = &self.plan.graph.stages;
        let cache_of = |source| run.clone().find(|&id| stages[id].inputs == [source]);
        // A cache that follows a rope of this run is written by that rope's part.
        let mut operands = Vec::new();
        for id in run.clone().filter(|&id| !run.contains(&stages[id].inputs[0])) {
            let x = self.input(id, 0, tokens)?;
            operands.push(match stages[id].op {
                Op::Rope { ref rope, head_dim } => {
                    let table = find_table(&self.frequencies, rope, head_dim);
                    (x, table, Some(self.output(id, tokens)?), cache_of(id))
                }
                _ => (x, None, None, Some(id)),
            });
        }
        let parts = operands.iter().map(|(x, inv_freq, out, cache)| RopePart {
            x,
            inv_freq: *inv_freq,
            out: out.as_ref(),
            cache: cache.map(|id| &self.caches[&id]),
        });
        let head_dim = stages[run.start].head_dim.expect("rope and caches work on heads");
        Ok(program.rope(&parts.collect::<Vec<_>>(), head_dim, &self.past)?)
    }
}

fn find_table<'a>(all: &'a [Frequencies], rope: &Rope, head_dim: usize) -> Option<&'a Array<f32>> {
    let found = all.iter().find(|known| (&known.rope, known.head_dim) == (rope, head_dim));
    found.map(|known| &known.table)
}

fn activation(activation: Activation) -> kernels::Activation {
    match activation {
        Activation::Silu => kernels::Activation::Silu,
        Activation::Gelu => kernels::Activation::GeluErf,
        Activation::GeluTanh => kernels::Activation::GeluTanh,
    }
}
