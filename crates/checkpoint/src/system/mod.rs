//! Files, memory, threads and the CPU, with a bound on what untrusted input may take of each.
//! Nothing here knows about models.

pub mod file;
pub mod guard;
pub mod hashing;
pub mod mapped;
pub mod partial;
pub(crate) mod pattern;
pub mod room;
pub mod stamp;
pub mod text;

/// Runs `work` with the widest SIMD that the CPU has. Only code that is inlined into it gains, so
/// pass an `#[inline(always)]` closure.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    // The bound matters: a closure of another kind would be called through a shim without SIMD.
    pulp::Arch::new().dispatch(work)
}
