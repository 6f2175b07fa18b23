//! The device: opening it, loading kernels, and running programs on its one stream.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, LaunchConfig, PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;

use crate::error::require;
use crate::program::{Kernel, Launch, Source};
use crate::{DType, Error, Program, Result};

/// The embedded PTX is ISA 8.1 for compute_80.
const MIN_DRIVER: i32 = 12010;
const MIN_CAPABILITY: i32 = 8;

/// The first visible CUDA device. All its work runs in order on one stream.
pub struct Gpu {
    pub(crate) stream: Arc<CudaStream>,
    loaded: Mutex<Loaded>,
}

/// Modules load on first use, since the driver compiles each one and a model needs few.
#[derive(Default)]
struct Loaded {
    modules: HashMap<(Source, DType), Arc<CudaModule>>,
    functions: HashMap<Kernel, CudaFunction>,
}

/// A program as a CUDA graph. It keeps the program's memory and kernels alive.
pub struct Captured {
    graph: CudaGraph,
    _program: Program,
    _functions: Vec<CudaFunction>,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        // SAFETY: this only loads libcuda, whose initializers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoDriver);
        }
        match CudaContext::device_count().map_err(|error| (error.0, error)) {
            Ok(0) | Err((sys::CUresult::CUDA_ERROR_NO_DEVICE, _)) => return Err(Error::NoDevice),
            Err((sys::CUresult::CUDA_ERROR_STUB_LIBRARY, _)) => return Err(Error::NoDriver),
            Err((_, error)) => return Err(error.into()),
            Ok(_) => {}
        }
        let mut version = 0;
        // SAFETY: the driver is loaded, and writes one int.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        if version < MIN_DRIVER {
            return Err(Error::OldDriver { version });
        }

        let context = CudaContext::new(0)?;
        let (major, minor) = context.compute_capability()?;
        if major < MIN_CAPABILITY {
            return Err(Error::OldDevice { name: context.name()?, major, minor });
        }
        // SAFETY: events order memory between streams. Ours belongs to this one stream, and
        // `launch` keeps it off any other.
        unsafe { context.disable_event_tracking() };
        Ok(Self { stream: context.new_stream()?, loaded: Mutex::default() })
    }

    /// The device's name and compute capability.
    pub fn describe(&self) -> Result<String> {
        let context = self.stream.context();
        let (major, minor) = context.compute_capability()?;
        Ok(format!("{}, compute capability {major}.{minor}", context.name()?))
    }

    /// Fails with [`Error::OutOfMemory`] unless `needed` bytes are free.
    pub fn require_memory(&self, needed: usize) -> Result<()> {
        let free = self.free_memory()?;
        if needed > free { Err(Error::OutOfMemory { needed, free }) } else { Ok(()) }
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        // Freed memory goes back to the device when the stream is synchronized.
        self.stream.synchronize()?;
        Ok(self.stream.context().mem_get_info()?.0)
    }

    /// Loads the kernels of `program` now, and not when they are first launched.
    pub fn load(&self, program: &Program) -> Result<()> {
        program.launches.iter().try_for_each(|launch| self.function(launch).map(drop))
    }

    /// Queues each launch of `program`. A later read waits for them.
    pub fn run(&self, program: &Program) -> Result<()> {
        program.launches.iter().try_for_each(|launch| self.launch(launch))
    }

    /// Makes `program` one CUDA graph. Nothing runs until that is launched.
    pub fn capture(&mut self, program: Program) -> Result<Captured> {
        // Loading a module can synchronize, which a capture forbids.
        let functions = program.launches.iter().map(|launch| self.function(launch));
        let functions = functions.collect::<Result<_>>()?;
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let queued = self.run(&program);
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph?.ok_or_else(|| Error::Invalid("the capture gave no graph".into()))?;
        Ok(Captured { graph, _program: program, _functions: functions })
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        for buffer in &launch.buffers {
            require!(Arc::ptr_eq(buffer.stream(), &self.stream), "memory belongs to another Gpu");
        }
        let function = self.function(launch)?;
        let config = LaunchConfig {
            grid_dim: launch.grid.into(),
            block_dim: (launch.threads, 1, 1),
            shared_mem_bytes: launch.shared,
        };
        let mut builder = self.stream.launch_builder(&function);
        builder.arg(&launch.params);
        // SAFETY: `Program` made the kernel's one argument, and checked every address and size in
        // it. The launch owns those buffers, and freeing one is queued behind it on this stream.
        unsafe { builder.launch(config) }?;
        Ok(())
    }

    fn function(&self, launch: &Launch) -> Result<CudaFunction> {
        let Kernel { source, dtype, name } = &launch.kernel;
        let loaded = &mut *self.loaded.lock().expect("loading does not panic");
        if let Some(function) = loaded.functions.get(&launch.kernel) {
            return Ok(function.clone());
        }
        let module = match loaded.modules.entry((*source, *dtype)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(self.stream.context().load_module(Ptx::from_src(source.ptx(*dtype)))?)
            }
        };
        self.stream.context().bind_to_thread()?;
        let function = module.load_function(name)?;
        // Every launch of a kernel asks for the same amount.
        function.set_attribute(
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            launch.shared as i32,
        )?;
        loaded.functions.insert(launch.kernel.clone(), function.clone());
        Ok(function)
    }
}

impl Captured {
    /// Queues the whole program with one call to the driver.
    pub fn launch(&self) -> Result<()> {
        Ok(self.graph.launch()?)
    }
}
