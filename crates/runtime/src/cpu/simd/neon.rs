//! NEON, which every AArch64 CPU has. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::Simd;
use super::define::{by_register, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon;

impl Simd for Neon {
    type V = [uint32x4_t; 4];

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    by_register! {
        add(a, b) = vaddq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        min(a, b) = vminq_f32(a, b);
        fma(a, b, c) = vfmaq_f32(c, a, b);
        and(a, b) = vandq_u32(a, b);
        add_words(a, b) = vaddq_u32(a, b);
        to_floats(a) = vcvtq_f32_s32(a);
    }

    intrinsics! {
        fn shl(a: Self::V, bits: u32) -> Self::V {
            a.map(|words| vshlq_u32(words, vdupq_n_s32(bits as i32)))
        }
        fn shr(a: Self::V, bits: u32) -> Self::V {
            a.map(|words| vshlq_u32(words, vdupq_n_s32(-(bits as i32))))
        }
        fn lookup(words: Self::V, table: Self::V) -> Self::V {
            let table = uint8x16x4_t(cast(table[0]), cast(table[1]), cast(table[2]), cast(table[3]));
            // The table is indexed by byte: entry n is bytes 4n to 4n + 3.
            words.map(|words| {
                let entries = vandq_u32(words, vdupq_n_u32(15));
                cast(vqtbl4q_u8(table, cast(vmlaq_n_u32(vdupq_n_u32(0x0302_0100), entries, 0x0404_0404))))
            })
        }
        fn lookup_bytes(bytes: Self::V, table: [u8; 16]) -> Self::V {
            bytes.map(|bytes| cast(vqtbl1q_u8(cast(table), cast(bytes))))
        }
        fn dot_bytes(sums: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V {
            std::array::from_fn(|n| {
                let (unsigned, signed): (uint16x8_t, int16x8_t) = (cast(unsigned[n]), cast(signed[n]));
                let even = vshrq_n_s16::<8>(vshlq_n_s16::<8>(signed));
                let even = vmulq_s16(cast(vandq_u16(unsigned, vdupq_n_u16(0xff))), even);
                let odd = vmulq_s16(cast(vshrq_n_u16::<8>(unsigned)), vshrq_n_s16::<8>(signed));
                cast(vpadalq_s16(vpadalq_s16(cast(sums[n]), even), odd))
            })
        }
        fn interleave(a: Self::V, b: Self::V) -> [Self::V; 2] {
            cast([0, 1, 2, 3].map(|n| [vzip1q_u32(a[n], b[n]), vzip2q_u32(a[n], b[n])]))
        }
        // The intrinsic for this instruction needs a newer Rust.
        fn widen_f16(halves: &[u8; 32]) -> Self::V {
            cast::<_, [uint16x4_t; 4]>(*halves).map(|halves| {
                let floats: uint32x4_t;
                asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
                floats
            })
        }
        fn widen_u16(halves: &[u8; 32]) -> Self::V {
            cast::<_, [uint16x4_t; 4]>(*halves).map(|halves| vmovl_u16(halves))
        }
        fn widen_u8(bytes: &[u8; 16]) -> Self::V {
            let halves = cast::<_, [uint8x8_t; 2]>(*bytes).map(|bytes| vmovl_u8(bytes));
            cast::<_, [uint16x4_t; 4]>(halves).map(|halves| vmovl_u16(halves))
        }
    }
}
