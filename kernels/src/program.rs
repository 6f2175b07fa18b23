//! Launches as data. The modules that add them check their arguments; `Gpu` only queues them.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::DeviceRepr;

use crate::memory::Buffer;
use crate::{Array, DType, View};

/// A list of checked kernel launches. It keeps their memory alive.
#[derive(Default)]
pub struct Program {
    pub(crate) launches: Vec<Launch>,
}

impl Program {
    /// Adds the launches of `other` after these.
    pub fn append(&mut self, other: Program) {
        self.launches.extend(other.launches);
    }
}

/// A file in `cuda/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Rowwise,
    Plain,
    Gemv,
    Gemm,
    Flash,
}

impl Source {
    pub fn ptx(self, dtype: DType) -> &'static str {
        match (self, dtype) {
            (Self::Rowwise, DType::F32) => include_str!("../ptx/rowwise.f32.ptx"),
            (Self::Rowwise, DType::F16) => include_str!("../ptx/rowwise.f16.ptx"),
            (Self::Rowwise, DType::BF16) => include_str!("../ptx/rowwise.bf16.ptx"),
            (Self::Plain, DType::F32) => include_str!("../ptx/plain.f32.ptx"),
            (Self::Gemv, DType::F16) => include_str!("../ptx/gemv.f16.ptx"),
            (Self::Gemv, DType::BF16) => include_str!("../ptx/gemv.bf16.ptx"),
            (Self::Gemm, DType::F16) => include_str!("../ptx/gemm.f16.ptx"),
            (Self::Gemm, DType::BF16) => include_str!("../ptx/gemm.bf16.ptx"),
            (Self::Flash, DType::F16) => include_str!("../ptx/flash.f16.ptx"),
            (Self::Flash, DType::BF16) => include_str!("../ptx/flash.bf16.ptx"),
            _ => unreachable!("{self:?} is not built for {dtype:?}"),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub source: Source,
    pub dtype: DType,
    pub name: String,
}

/// Room for the struct that a kernel takes. The driver reads as much of it as the kernel declares.
#[repr(C)]
pub(crate) struct Params([u64; 32]);

// SAFETY: plain integers in C layout.
unsafe impl DeviceRepr for Params {}

pub(crate) struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared: u32,
    pub params: Params,
    pub buffers: Vec<Buffer>,
}

/// `View` in cuda/prelude.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct RawView {
    pub data: u64,
    stride: u64,
}

impl Launch {
    pub fn new(source: Source, dtype: DType, name: impl Into<String>) -> Self {
        Self {
            kernel: Kernel { source, dtype, name: name.into() },
            grid: [1; 3],
            threads: 0,
            shared: 0,
            params: Params([0; 32]),
            buffers: Vec::new(),
        }
    }

    /// Sizes are at most `MAX_EXTENT`, so they fit.
    pub fn grid(mut self, grid: [usize; 3], threads: usize) -> Self {
        self.grid = grid.map(|size| size as u32);
        self.threads = threads as u32;
        self
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        self.shared = bytes as u32;
        self
    }

    /// The address of `array`, or null. The launch keeps the array alive.
    pub fn array<'a, T: 'a>(&mut self, array: impl Into<Option<&'a Array<T>>>) -> u64 {
        array.into().map_or(0, |array| self.keep(&array.buffer))
    }

    pub fn view<'a>(&mut self, view: impl Into<Option<&'a View>>) -> RawView {
        view.into().map_or(RawView::zeroed(), |view| RawView {
            data: self.keep(&view.buffer) + view.offset as u64,
            stride: view.stride as u64,
        })
    }

    fn keep(&mut self, buffer: &Buffer) -> u64 {
        self.buffers.push(buffer.clone());
        buffer.address()
    }

    pub fn finish(mut self, params: impl Pod, program: &mut Program) {
        let bytes = bytemuck::bytes_of(&params);
        bytemuck::bytes_of_mut(&mut self.params.0)[..bytes.len()].copy_from_slice(bytes);
        program.launches.push(self);
    }
}
