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
    Input,
    Experts,
    Recurrent,
    Vision,
    Plain,
    Gemv,
    Gemm,
    Flash,
}

impl Source {
    pub fn ptx(self, dtype: DType) -> &'static str {
        macro_rules! module {
            ($name:literal: $($dtype:ident $suffix:literal),+) => {
                match dtype {
                    $(DType::$dtype => include_str!(concat!("../ptx/", $name, ".", $suffix, ".ptx")),)+
                    #[allow(unreachable_patterns)]
                    _ => unreachable!("{self:?} is not built for {dtype:?}"),
                }
            };
        }
        match self {
            Self::Rowwise => module!("rowwise": F32 "f32", F16 "f16", BF16 "bf16"),
            Self::Input => module!("input": F32 "f32", F16 "f16", BF16 "bf16"),
            Self::Experts => module!("experts": F32 "f32", F16 "f16", BF16 "bf16"),
            Self::Recurrent => module!("recurrent": F32 "f32", F16 "f16", BF16 "bf16"),
            Self::Vision => module!("vision": F32 "f32", F16 "f16", BF16 "bf16"),
            Self::Plain => module!("plain": F32 "f32"),
            Self::Gemv => module!("gemv": F16 "f16", BF16 "bf16"),
            Self::Gemm => module!("gemm": F16 "f16", BF16 "bf16"),
            Self::Flash => module!("flash": F16 "f16", BF16 "bf16"),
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

    /// A launch with a thread for each of `columns` in each row of `view`.
    pub fn per_column(source: Source, name: &str, view: &View, columns: usize) -> Self {
        Self::new(source, view.dtype, name).grid([view.rows, columns.div_ceil(256), 1], 256)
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
