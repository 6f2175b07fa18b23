//! AVX2, where a vector is two registers, and AVX-512, where it is one.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Simd;
use super::define::{by_register, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type V = [__m256i; 2];
    const SPLITS_BYTES: bool = true;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enter(work) }
    }

    by_register! {
        add(a, b) = _mm256_add_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        min(a, b) = _mm256_min_ps(a, b);
        fma(a, b, c) = _mm256_fmadd_ps(a, b, c);
        and(a, b) = _mm256_and_si256(a, b);
        add_words(a, b) = _mm256_add_epi32(a, b);
        to_floats(a) = _mm256_cvtepi32_ps(a);
    }

    intrinsics! {
        fn shl(a: Self::V, bits: u32) -> Self::V {
            let bits = _mm256_set1_epi32(bits as i32);
            [_mm256_sllv_epi32(a[0], bits), _mm256_sllv_epi32(a[1], bits)]
        }
        fn shr(a: Self::V, bits: u32) -> Self::V {
            let bits = _mm256_set1_epi32(bits as i32);
            [_mm256_srlv_epi32(a[0], bits), _mm256_srlv_epi32(a[1], bits)]
        }
        fn lookup(words: Self::V, table: Self::V) -> Self::V {
            let mut out = words;
            for word in &mut out {
                let low = _mm256_permutevar8x32_ps(cast(table[0]), *word);
                let high = _mm256_permutevar8x32_ps(cast(table[1]), *word);
                *word = cast(_mm256_blendv_ps(low, high, cast(_mm256_slli_epi32::<28>(*word))));
            }
            out
        }
        fn lookup_bytes(bytes: Self::V, table: [u8; 16]) -> Self::V {
            let table = cast([table; 2]);
            [_mm256_shuffle_epi8(table, bytes[0]), _mm256_shuffle_epi8(table, bytes[1])]
        }
        // Eight pairs of a nibble's products come to at most 8 · 2 · 15 · 128, which fits in 16 bits.
        fn dot_bytes(sums: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V {
            [
                _mm256_add_epi16(sums[0], _mm256_maddubs_epi16(unsigned[0], signed[0])),
                _mm256_add_epi16(sums[1], _mm256_maddubs_epi16(unsigned[1], signed[1])),
            ]
        }
        fn settle(sums: Self::V) -> Self::V {
            let ones = _mm256_set1_epi16(1);
            [_mm256_madd_epi16(sums[0], ones), _mm256_madd_epi16(sums[1], ones)]
        }
        fn interleave(a: Self::V, b: Self::V) -> [Self::V; 2] {
            let mut out = [a, b];
            for (n, out) in out.iter_mut().enumerate() {
                let low = _mm256_unpacklo_epi32(a[n], b[n]);
                let high = _mm256_unpackhi_epi32(a[n], b[n]);
                out[0] = _mm256_permute2x128_si256::<0x20>(low, high);
                out[1] = _mm256_permute2x128_si256::<0x31>(low, high);
            }
            out
        }
        fn widen_f16(halves: &[u8; 32]) -> Self::V {
            let [low, high]: [__m128i; 2] = cast(*halves);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
        fn widen_u16(halves: &[u8; 32]) -> Self::V {
            let [low, high]: [__m128i; 2] = cast(*halves);
            [_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)]
        }
        fn widen_u8(bytes: &[u8; 16]) -> Self::V {
            let bytes = cast(*bytes);
            [_mm256_cvtepu8_epi32(bytes), _mm256_cvtepu8_epi32(_mm_srli_si128::<8>(bytes))]
        }
        fn prefetch<const NEAR>(address: *const u8) -> () {
            match NEAR {
                true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool, const BF16: bool = false>(());

impl<const VNNI: bool, const BF16: bool> Avx512<VNNI, BF16> {
    pub fn detect() -> Option<Self> {
        let found = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"))
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        found.then_some(Self(()))
    }
}

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    type V = [__m512i; 1];
    const WIDE: bool = true;
    const SPLITS_BYTES: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enter<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enter_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enter_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe {
            if BF16 {
                enter_bf16(work)
            } else if VNNI {
                enter_vnni(work)
            } else {
                enter(work)
            }
        }
    }

    by_register! {
        add(a, b) = _mm512_add_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        min(a, b) = _mm512_min_ps(a, b);
        fma(a, b, c) = _mm512_fmadd_ps(a, b, c);
        and(a, b) = _mm512_and_si512(a, b);
        add_words(a, b) = _mm512_add_epi32(a, b);
        to_floats(a) = _mm512_cvtepi32_ps(a);
        lookup(words, table) = _mm512_permutexvar_ps(words, table);
    }

    // A lookup is one instruction, where a mask and a conversion are two.
    #[inline(always)]
    fn nibbles(self, words: Self::V) -> Self::V {
        let table: [f32; 16] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        self.lookup(words, cast(table))
    }

    intrinsics! {
        fn shl(a: Self::V, bits: u32) -> Self::V {
            [_mm512_sllv_epi32(a[0], _mm512_set1_epi32(bits as i32))]
        }
        fn shr(a: Self::V, bits: u32) -> Self::V {
            [_mm512_srlv_epi32(a[0], _mm512_set1_epi32(bits as i32))]
        }
        fn lookup_bytes(bytes: Self::V, table: [u8; 16]) -> Self::V {
            [_mm512_shuffle_epi8(cast([table; 4]), bytes[0])]
        }
        fn dot_bytes(sums: Self::V, unsigned: Self::V, signed: Self::V) -> Self::V {
            match VNNI {
                true => [_mm512_dpbusd_epi32(sums[0], unsigned[0], signed[0])],
                false => [_mm512_add_epi16(sums[0], _mm512_maddubs_epi16(unsigned[0], signed[0]))],
            }
        }
        fn settle(sums: Self::V) -> Self::V {
            if VNNI { sums } else { [_mm512_madd_epi16(sums[0], _mm512_set1_epi16(1))] }
        }
        fn dot_pairs(a: Self::V, b: Self::V, sums: Self::V) -> Self::V {
            assert!(BF16);
            let pairs = std::mem::transmute::<__m512i, __m512bh>;
            [cast(_mm512_dpbf16_ps(cast(sums[0]), pairs(a[0]), pairs(b[0])))]
        }
        fn interleave(a: Self::V, b: Self::V) -> [Self::V; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [[_mm512_permutex2var_epi32(a[0], low, b[0])], [_mm512_permutex2var_epi32(a[0], high, b[0])]]
        }
        fn widen_f16(halves: &[u8; 32]) -> Self::V {
            cast(_mm512_cvtph_ps(cast(*halves)))
        }
        fn narrow(words: Self::V) -> [u8; 32] {
            cast(_mm512_cvtepi32_epi16(words[0]))
        }
        fn widen_u16(halves: &[u8; 32]) -> Self::V {
            [_mm512_cvtepu16_epi32(cast(*halves))]
        }
        fn widen_u8(bytes: &[u8; 16]) -> Self::V {
            [_mm512_cvtepu8_epi32(cast(*bytes))]
        }
        fn prefetch<const NEAR>(address: *const u8) -> () {
            match NEAR {
                true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            }
        }
    }
}
