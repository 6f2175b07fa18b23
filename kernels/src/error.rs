//! Why the GPU cannot be used, or a launch was refused.

use cudarc::driver::DriverError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no CUDA driver was found: libcuda could not be loaded")]
    NoDriver,
    #[error(
        "the driver is too old: it supports CUDA {}.{}, and the kernels need 12.1",
        .version / 1000,
        .version % 1000 / 10
    )]
    OldDriver { version: i32 },
    #[error("the CUDA driver found no device")]
    NoDevice,
    #[error(
        "the device is too old: {name} has compute capability {major}.{minor}, and the kernels need 8.0"
    )]
    OldDevice { name: String, major: i32, minor: i32 },
    #[error("too little device memory: {needed} bytes are needed and {free} bytes are free")]
    OutOfMemory { needed: usize, free: usize },
    #[error(
        "{what} is misaligned: its rows must start at multiples of {alignment} bytes, \
         but it starts at byte {offset} with {stride} bytes to a row"
    )]
    Misaligned { what: &'static str, alignment: usize, offset: usize, stride: usize },
    /// Shapes, types or values that the kernels do not take.
    #[error("{0}")]
    Invalid(String),
    #[error("the CUDA driver reported {:?}", .0.0)]
    Driver(DriverError),
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

/// Returns [`Error::Invalid`] with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
