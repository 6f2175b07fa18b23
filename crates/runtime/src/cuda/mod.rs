//! The cuda backend. Weights and caches stay on the device.
//!
//! An image runs a tile at a time and a prompt in chunks, launch by launch. A single token is one
//! launch of a CUDA graph, which reads its id and position from device memory.

mod device;
mod lower;
mod plan;
mod weights;

use std::ops::Range;

use bloomery_checkpoint::FloatType;
use bloomery_kernels::{Captured, DType, Error, Gpu, Program, View};

use self::device::Device;
use self::plan::Plan;
use crate::backend::{Backend, Recorded};
use crate::{Graph, Image, Loader, Matrix, Op, Pass, Result, StageId};

/// The GPU that the cuda backend would use.
pub fn gpu() -> Result<String, Error> {
    Gpu::open()?.describe()
}

pub struct Cuda {
    gpu: Gpu,
    device: Device,
    /// The decode step, and the `limit` that it was captured for.
    decode: Option<(usize, Captured)>,
    cached: usize,
}

impl Cuda {
    /// Uploads the model, once it is known to fit. Only with `record` can passes be recorded.
    pub fn new(
        loader: &Loader,
        graph: &Graph,
        dtype: FloatType,
        capacity: usize,
        image: Option<&Image>,
        record: bool,
    ) -> Result<Self> {
        let gpu = Gpu::open()?;
        let tiles = image.map_or(0, |image| image.tiles);
        let plan = Plan::new(loader, graph, device_type(dtype), capacity.max(1), tiles, record)?;
        gpu.require_memory(plan.bytes())?;
        let device = Device::new(&gpu, loader, plan)?;
        // The driver compiles kernels as they load. That should not count as the first pass.
        for tokens in [1, device.plan.chunk] {
            gpu.load(&device.whole(tokens, 1)?)?;
        }
        Ok(Self { gpu, device, decode: None, cached: 0 })
    }

    fn decode(&mut self, limit: usize, recorded: Option<&mut Recorded>) -> Result<()> {
        let graph = match self.decode.take() {
            Some((captured_for, graph)) if captured_for == limit => graph,
            _ => self.gpu.capture(self.device.whole(1, limit)?)?,
        };
        self.decode.insert((limit, graph)).1.launch()?;
        // Each stage of a decode step has memory of its own, so all are still there.
        let stages = self.device.plan.tower.end..self.device.plan.graph.stages.len();
        recorded.map_or(Ok(()), |recorded| self.read(stages, 1, recorded))
    }

    /// Runs the tower on each tile of `image`, and keeps the features on the device.
    fn see(&self, pass: Pass, image: &Image, mut recorded: Option<&mut Recorded>) -> Result<()> {
        let device = &self.device;
        let Op::Patches { size } = device.plan.graph.stages[0].op else {
            unreachable!("a session checks that its model takes the image");
        };
        let patches = image.patches(size);
        for (tile, patches) in
            patches.values().chunks(patches.values().len() / image.tiles).enumerate()
        {
            device.set_tile(pass, patches)?;
            for id in device.plan.tower.clone() {
                self.run_step(id..id + 1, 0, recorded.as_deref_mut())?;
            }
            self.gpu.run(&device.keep_features(tile)?)?;
        }
        Ok(())
    }

    /// A later step may reuse the buffers, so they are read at once.
    fn run_step(
        &self,
        stages: Range<StageId>,
        tokens: usize,
        recorded: Option<&mut Recorded>,
    ) -> Result<()> {
        self.gpu.run(&self.device.step(stages.clone(), tokens)?)?;
        recorded.map_or(Ok(()), |recorded| self.read(stages, tokens, recorded))
    }

    fn prefill(
        &self,
        tokens: usize,
        limit: usize,
        mut recorded: Option<&mut Recorded>,
    ) -> Result<()> {
        let device = &self.device;
        for step in &device.plan.steps {
            self.run_step(step.clone(), tokens, recorded.as_deref_mut())?;
        }
        self.gpu.run(&device.choose(tokens, limit)?)?;
        let Some(recorded) = recorded else { return Ok(()) };

        // Only a trace wants the other tokens' logits. The last token's are those that chose.
        let (mut program, head) = (Program::default(), device.plan.head());
        let earlier = device.earlier_logits(&mut program, tokens)?;
        self.gpu.run(&program)?;
        append(&mut recorded[head], &earlier)?;
        self.read(head..head + 1, 1, recorded)
    }

    fn read(&self, stages: Range<StageId>, tokens: usize, recorded: &mut Recorded) -> Result<()> {
        let device = &self.device;
        for id in stages.filter(|&id| device.plan.is_recorded(id)) {
            append(&mut recorded[id], &device.output(id, tokens)?)?;
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn pass(
        &mut self,
        pass: Pass,
        limit: usize,
        mut recorded: Option<&mut Recorded>,
    ) -> Result<Option<u32>> {
        if let Some(image) = pass.image {
            self.see(pass, image, recorded.as_deref_mut())?;
        }
        let chunk = self.device.plan.chunk;
        for (index, ids) in pass.ids.chunks(chunk).enumerate() {
            self.device.set_inputs(pass, index * chunk, ids.len())?;
            match ids.len() {
                1 => self.decode(limit, recorded.as_deref_mut())?,
                tokens => self.prefill(tokens, limit, recorded.as_deref_mut())?,
            }
            self.cached += ids.len();
        }
        let best = self.device.best.read()?[0];
        Ok((!best.logit.is_nan()).then_some(best.id))
    }

    /// The kernels take each fixed state to be zero at position 0, so the device needs no reset.
    fn restart(&mut self) {
        self.cached = 0;
    }

    fn cache(&mut self, stage: StageId) -> Result<Matrix> {
        let values = if self.cached == 0 {
            Vec::new()
        } else {
            self.device.caches[&stage].read(self.cached)?
        };
        Ok(Matrix::new(self.device.plan.graph.stages[stage].width, values))
    }
}

fn append(rows: &mut Matrix, view: &View) -> Result<()> {
    rows.append(&Matrix::new(rows.width(), view.read()?));
    Ok(())
}

fn device_type(dtype: FloatType) -> DType {
    match dtype {
        FloatType::F32 => DType::F32,
        FloatType::F16 => DType::F16,
        FloatType::Bf16 => DType::BF16,
    }
}

impl From<Error> for crate::Error {
    fn from(problem: Error) -> Self {
        let hint = match problem {
            Error::NoDriver => "install NVIDIA's driver, or pass `--device cpu`",
            Error::OldDriver { .. } => "update NVIDIA's driver, or pass `--device cpu`",
            Error::NoDevice => {
                "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass `--device cpu`"
            }
            Error::OldDevice { .. } => {
                "name a newer device in CUDA_VISIBLE_DEVICES, or pass `--device cpu`"
            }
            Error::OutOfMemory { .. } => {
                "free some, run fewer tokens, quantize the model, or pass `--device cpu`"
            }
            _ => "`--device cpu` does not need these kernels",
        };
        Self::Cuda { problem, hint }
    }
}
