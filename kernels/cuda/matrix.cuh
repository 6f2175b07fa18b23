// The device layout of a weight matrix. src/repack.rs writes it.
//
// A tile is 16 rows. A step is 64 columns of a tile: four A fragments of mma.m16n8k16. Each lane's
// share of a step is 16 pairs of neighbouring columns, in the order of the fragments' registers,
// cut into chunks of 16 bytes:
//
//   codes   uint4 [tile][step][chunk][lane]
//   scales  float [tile][group][g][2]          rows g and g + 8
//   bytes   u8    [tile][group][g][2]          their zero points, or NVFP4's E4M3 scales
//
// A 32-bit word holds 16 / bits pairs, with pair i at bit i * bits of each half, so one shift and
// one mask unpack both codes of a pair. A group is 16 << group_shift columns.
#pragma once
#include "prelude.cuh"

enum Encoding { DENSE_F32, DENSE_F16, DENSE_BF16, INT4, INT8, FP8, NVFP4 };

constexpr int TILE_ROWS = 16;
constexpr int STEP_COLUMNS = 64;

struct Matrix {
    const uint4* codes;
    const float* scales;
    const u8* bytes;
    int encoding;
    int tiles;
    int steps;
    int groups;
    int group_shift;
    float global_scale;
};

DEVICE constexpr int code_bits(int encoding) {
    return encoding == DENSE_F32                   ? 32
           : encoding == INT4 || encoding == NVFP4 ? 4
           : encoding == INT8 || encoding == FP8   ? 8
                                                   : 16;
}

// Both small floats are placed in an f16, whose exponent bias is then corrected.
DEVICE float widen_e4m3(u32 code) {
    return 256.0f * widen(f16{(u16)((code & 0x80) << 8 | (code & 0x7f) << 7)});
}
DEVICE float widen_e2m1(u32 code) {
    return 16384.0f * widen(f16{(u16)((code & 8) << 12 | (code & 7) << 9)});
}

// One weight, without the global scale. This is the plain decoder; tensor cores use dequantize.cuh.
DEVICE float weight_at(const Matrix& w, int tile, int row, int column) {
    const int bits = code_bits(w.encoding);
    const int lane = row % 8 * 4 + column % 8 / 2;
    const int pair = column % STEP_COLUMNS / 8 * 2 + row / 8;
    const int word = bits == 32 ? 2 * pair + column % 2 : pair * bits / 16;
    const i64 chunk = ((i64)tile * w.steps + column / STEP_COLUMNS) * (bits / 4) + word / 4;
    u32 code = reinterpret_cast<const u32*>(w.codes + chunk * 32 + lane)[word % 4];
    if (w.encoding == DENSE_F32) return __uint_as_float(code);

    code = (code >> (pair * bits % 16 + column % 2 * 16)) & ((1u << bits) - 1);
    if (w.encoding == DENSE_F16) return widen(f16{(u16)code});
    if (w.encoding == DENSE_BF16) return widen(bf16{(u16)code});

    const i64 group = (i64)tile * w.groups + (column / 16 >> w.group_shift);
    const i64 at = group * TILE_ROWS + row % 8 * 2 + row / 8;
    if (w.encoding == NVFP4) return widen_e2m1(code) * widen_e4m3(w.bytes[at]);
    return w.scales[at] * (w.encoding == FP8 ? widen_e4m3(code) : (float)((int)code - w.bytes[at]));
}
