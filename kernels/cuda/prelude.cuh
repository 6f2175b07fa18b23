// What every kernel needs, in place of the CUDA headers.
//
// Each source is compiled once per activation type, which the macro T names. Each kernel takes
// one struct, whose Rust copy is in the module that launches it.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef float f32;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

#ifdef __CUDACC_RTC__
#include "ptx.cuh"
#else
#include "host_intrinsics.h"
#endif

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int grid_column() { return blockIdx.y * blockDim.x + threadIdx.x; }
DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

DEVICE float widen(f32 x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }

DEVICE void store(f32* to, float x) { *to = x; }
template <class Half> DEVICE void store(Half* to, float x) {
    to->bits = (u16)pack(Half(), x, 0.0f);
}

// Rows of activations.
struct View {
    T* data;
    i64 stride;

    DEVICE T* row(int index) const { return data + index * stride; }
};

// Reduces over each run of LANES neighbouring lanes. Every lane gets the result.
template <int LANES> DEVICE float sum_lanes(float x) {
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) x += __shfl_xor_sync(ALL_LANES, x, mask);
    return x;
}

template <int LANES> DEVICE float max_lanes(float x) {
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, mask));
    return x;
}

// Starts copying row[first .. first + 8] of 16-bit values, with zeros from `length` on.
DEVICE void copy_chunk(uint4* to, const T* row, int first, int length) {
    copy_async_16(to, row + first, 2 * min(max(length - first, 0), 8));
}

// Where chunk `chunk` (16 bytes) of row `row` lies in a shared tile with CHUNKS to a row. The
// XOR spreads a column of eight rows, which ldmatrix reads at once, over all banks.
template <int CHUNKS> DEVICE int swizzle(int row, int chunk) {
    return row * CHUNKS + (chunk ^ (row & 7));
}
