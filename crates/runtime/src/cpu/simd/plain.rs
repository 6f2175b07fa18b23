//! Each vector operation as a plain loop: the definition, and the fallback.

use std::array::from_fn;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::FloatTypeExt;
use bytemuck::cast;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Plain;

type Words = [u32; LANES];

#[inline(always)]
fn on_floats(a: Words, b: Words, f: impl Fn(f32, f32) -> f32) -> Words {
    from_fn(|n| f(cast(a[n]), cast(b[n])).to_bits())
}

impl Simd for Plain {
    type V = Words;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    fn add(self, a: Words, b: Words) -> Words {
        on_floats(a, b, |a, b| a + b)
    }

    #[inline]
    fn mul(self, a: Words, b: Words) -> Words {
        on_floats(a, b, |a, b| a * b)
    }

    #[inline]
    fn min(self, a: Words, b: Words) -> Words {
        on_floats(a, b, f32::min)
    }

    // Without the instruction, a fused product would be a library call.
    #[inline]
    fn fma(self, a: Words, b: Words, c: Words) -> Words {
        self.add(self.mul(a, b), c)
    }

    #[inline]
    fn and(self, a: Words, b: Words) -> Words {
        from_fn(|n| a[n] & b[n])
    }

    #[inline]
    fn add_words(self, a: Words, b: Words) -> Words {
        from_fn(|n| a[n].wrapping_add(b[n]))
    }

    #[inline]
    fn shl(self, a: Words, bits: u32) -> Words {
        a.map(|word| word << bits)
    }

    #[inline]
    fn shr(self, a: Words, bits: u32) -> Words {
        a.map(|word| word >> bits)
    }

    #[inline]
    fn to_floats(self, a: Words) -> Words {
        a.map(|word| (word as i32 as f32).to_bits())
    }

    fn lookup(self, words: Words, table: Words) -> Words {
        words.map(|word| table[word as usize & 15])
    }

    fn lookup_bytes(self, bytes: Words, table: [u8; 16]) -> Words {
        bytes
            .map(|word| u32::from_le_bytes(word.to_le_bytes().map(|byte| table[usize::from(byte)])))
    }

    fn dot_bytes(self, sums: Words, unsigned: Words, signed: Words) -> Words {
        from_fn(|n| {
            let pairs = unsigned[n].to_le_bytes().into_iter().zip(signed[n].to_le_bytes());
            sums[n].wrapping_add_signed(pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum())
        })
    }

    fn interleave(self, a: Words, b: Words) -> [Words; 2] {
        [0, LANES / 2].map(|start| from_fn(|n| [&a, &b][n % 2][start + n / 2]))
    }

    fn widen_f16(self, halves: &[u8; 32]) -> Words {
        let mut floats = [0.0; LANES];
        FloatType::F16.decode(halves, &mut floats);
        cast(floats)
    }

    #[inline]
    fn widen_u16(self, halves: &[u8; 32]) -> Words {
        cast::<_, [u16; LANES]>(*halves).map(u32::from)
    }

    #[inline]
    fn widen_u8(self, bytes: &[u8; 16]) -> Words {
        bytes.map(u32::from)
    }
}
