//! Wraps intrinsics as the safe operations of a [`Simd`](super::Simd).

/// Defines operations as one intrinsic on each register of a vector.
macro_rules! by_register {
    ($($name:ident($first:ident $(, $rest:ident)*) = $intrinsic:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $name(self, $first: Self::V $(, $rest: Self::V)*) -> Self::V {
            let mut out = $first;
            for (n, out) in out.iter_mut().enumerate() {
                // SAFETY: `self` exists only where the CPU has this instruction.
                *out = cast(unsafe { $intrinsic($(cast($argument[n])),*) });
            }
            out
        }
    )*};
}

/// Defines operations whose bodies are intrinsics on registers alone.
macro_rules! intrinsics {
    ($(fn $name:ident $(<const $flag:ident>)? ($($argument:ident: $kind:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $flag: bool>)? (self, $($argument: $kind),*) -> $output {
            // SAFETY: `self` exists only where the CPU has these instructions. None touches memory
            // but a prefetch, which cannot fault.
            unsafe { $body }
        }
    )*};
}

pub(super) use {by_register, intrinsics};
