//! Sixteen lanes of 32 bits, on whatever registers the CPU has. Kernels are written once over
//! [`Simd`], so every instruction set shares their layouts and their order of summation.
//!
//! A kernel must be `#[inline(always)]` and use no closure around a vector operation: only code
//! that ends up inside [`Simd::enter`] is compiled for the wider instructions.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod define;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use bloomery_checkpoint::FloatType;
use bytemuck::{Pod, Zeroable, cast};

pub use self::plain::Plain;

pub const LANES: usize = 16;

/// A vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

/// A value of such a type proves that the CPU has its instructions.
pub trait Simd: Copy {
    /// Floats or words, as each operation takes it.
    type V: Pod;
    /// Whether a vector is one of 32 registers.
    const WIDE: bool = false;
    /// Whether products of bytes are summed in 16 bits, so that a byte must go as two nibbles.
    const SPLITS_BYTES: bool = false;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a · b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;

    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn add_words(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl(self, a: Self::V, bits: u32) -> Self::V;
    fn shr(self, a: Self::V, bits: u32) -> Self::V;
    /// Signed words as floats.
    fn to_floats(self, a: Self::V) -> Self::V;
    /// `table[word & 15]`.
    fn lookup(self, words: Self::V, table: Self::V) -> Self::V;
    /// `table[byte]` for each byte, none of which is above 15.
    fn lookup_bytes(self, bytes: Self::V, table: [u8; 16]) -> Self::V;
    /// Adds to each word the dot product of its four unsigned bytes with the four signed ones.
    /// Where [`Self::SPLITS_BYTES`], the sums start at zero, take at most eight of these with no
    /// unsigned byte above 15 or four with none above 31, and mean nothing until [`Self::settle`] has
    /// had them.
    fn dot_bytes(self, sums: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V;
    /// `a[0], b[0], a[1], b[1], …`.
    fn interleave(self, a: Self::V, b: Self::V) -> [Self::V; 2];

    fn widen_f16(self, halves: &[u8; 32]) -> Self::V;
    fn widen_u16(self, halves: &[u8; 32]) -> Self::V;
    fn widen_u8(self, bytes: &[u8; 16]) -> Self::V;

    #[inline(always)]
    fn settle(self, sums: Self::V) -> Self::V {
        sums
    }

    /// Adds to each float the dot product of the two bf16 values in each word of `a` and `b`.
    #[inline(always)]
    fn dot_pairs(self, a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
        let high = self.word(0xffff_0000);
        let sums = self.fma(self.and(a, high), self.and(b, high), sums);
        self.fma(self.shl(a, 16), self.shl(b, 16), sums)
    }

    /// Starts loading the line at `address`, which need not be valid: into L1 if `NEAR`, or else L2.
    #[inline(always)]
    fn prefetch<const NEAR: bool>(self, _address: *const u8) {}

    /// Keeps a stream that has reached `place` coming.
    #[inline(always)]
    fn read_ahead<T>(self, place: &T) {
        self.prefetch::<true>(std::ptr::from_ref(place).cast::<u8>().wrapping_add(1024));
    }

    /// The low half of each word.
    #[inline(always)]
    fn narrow(self, words: Self::V) -> [u8; 32] {
        let (words, mut halves) = (cast::<_, [u32; LANES]>(words), [0u16; LANES]);
        for (half, word) in halves.iter_mut().zip(words) {
            *half = word as u16;
        }
        cast(halves)
    }

    /// The lowest four bits of each word, as a float.
    #[inline(always)]
    fn nibbles(self, words: Self::V) -> Self::V {
        self.to_floats(self.and(words, self.word(15)))
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::V {
        cast([x; LANES])
    }

    #[inline(always)]
    fn word(self, word: u32) -> Self::V {
        cast([word; LANES])
    }

    /// The sixteen floats of type `dtype` from element `at` of `bytes`.
    #[inline(always)]
    fn widen(self, dtype: FloatType, bytes: &[u8], at: usize) -> Self::V {
        const SHORT: &str = "sixteen floats remain";
        match dtype {
            FloatType::F32 => cast::<[u8; 64], _>(*bytes[4 * at..].first_chunk().expect(SHORT)),
            FloatType::F16 => self.widen_f16(bytes[2 * at..].first_chunk().expect(SHORT)),
            FloatType::Bf16 => {
                self.shl(self.widen_u16(bytes[2 * at..].first_chunk().expect(SHORT)), 16)
            }
        }
    }

    #[inline(always)]
    fn sum(self, a: Self::V) -> f32 {
        let mut lanes: [f32; LANES] = cast(a);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] += lanes[lane + half];
            }
        }
        lanes[0]
    }

    #[inline(always)]
    fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
        let mut sums = self.splat(0.0);
        for (a, b) in a.iter().zip(b) {
            sums = self.fma(cast(*a), cast(*b), sums);
        }
        a_tail.iter().zip(b_tail).fold(self.sum(sums), |sum, (a, b)| sum + a * b)
    }

    /// Four perfect shuffles turn sixteen rows into sixteen columns.
    #[inline(always)]
    fn transpose(self, rows: [Self::V; LANES]) -> [Self::V; LANES] {
        self.shuffle(self.shuffle(self.shuffle(self.shuffle(rows))))
    }

    #[inline(always)]
    fn shuffle(self, rows: [Self::V; LANES]) -> [Self::V; LANES] {
        let mut out = rows;
        for n in 0..LANES / 2 {
            [out[2 * n], out[2 * n + 1]] = self.interleave(rows[n], rows[n + LANES / 2]);
        }
        out
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum Isa {
    Plain(Plain),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(x86::Avx512<true>),
    /// The second serves only products of bf16 with bf16.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(x86::Avx512<true>, x86::Avx512<true, true>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// From the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        let all = [
            Some(Self::Plain(Plain)),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect()
                .zip(x86::Avx512::detect())
                .map(|(s, pairs)| Self::Avx512Bf16(s, pairs)),
            #[cfg(target_arch = "aarch64")]
            Some(Self::Neon(neon::Neon)),
        ];
        all.into_iter().flatten().collect()
    }

    pub fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().pop().expect("the plain loops run anywhere"));
        *BEST
    }

    /// Whether products of bf16 with bf16 go by [`Simd::dot_pairs`]. The plain loops do, as its
    /// definition.
    pub fn takes_pairs(self) -> bool {
        matches!(self.name(), "plain" | "avx512-bf16")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(_) => "plain",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(..) => "avx512-bf16",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}

/// Runs `$body`, compiled for `$isa`, with its [`Simd`] in `$s`.
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa {
            Isa::Plain($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni($s) | Isa::Avx512Bf16($s, _) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(super) use with_simd;

/// Like [`with_simd`], where the instruction set [takes pairs](Isa::takes_pairs).
macro_rules! with_pairs {
    ($isa:expr, |$s:ident| $body:expr) => {
        match ($isa, $crate::cpu::simd::Plain) {
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512Bf16(_, $s), _) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            (_, $s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(super) use with_pairs;
