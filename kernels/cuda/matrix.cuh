// The device layout of a weight matrix. src/repack.rs writes it.
//
// A tile is 16 rows. A step is 64 columns of a tile: four A fragments of mma.m16n8k16. Each lane's
// share of a step is 16 pairs of neighbouring columns, in the order of the fragments' registers,
// cut into chunks of 16 bytes:
//
//   codes          uint4 [tile][step][chunk][lane]
//   scales         float [tile][group][g][2]        rows g and g + 8
//   extras         u8    [tile][group][g][2]        their zero points, or NVFP4's E4M3 scales
//             or   float [tile][group][g][2]        their offsets
//   global_scales  float [tile][row]                for NVFP4, whose stacked parts each have one
//
// A 32-bit word holds 16 / bits pairs, with pair i at bit i * bits of each half, so one shift and
// one mask unpack both codes of a pair. A group is 16 << group_shift columns.
#pragma once
#include "prelude.cuh"

enum Encoding {
    DENSE_F32,
    DENSE_F16,
    DENSE_BF16,
    INT4,
    INT8,
    FP8,
    NVFP4,
    TABLE4,
    AFFINE4,
    AFFINE8
};

constexpr int TILE_ROWS = 16;
constexpr int STEP_COLUMNS = 64;

struct Matrix {
    const uint4* codes;
    const float* scales;
    const u8* extras;
    const float* global_scales; // or null
    int encoding;
    int tiles;
    int steps;
    int columns;
    int groups;
    int group_shift;
    u32 table[4]; // a byte for each TABLE4 code: its value plus TABLE_ZERO

    DEVICE float global_scale(int tile, int row) const {
        return global_scales ? global_scales[tile * TILE_ROWS + row] : 1.0f;
    }

    // The table's byte for each of the four codes in the low half of `codes`.
    DEVICE u32 look_up(u32 codes) const {
        const u32 low = __byte_perm(table[0], table[1], codes & 0x7777);
        const u32 high = __byte_perm(table[2], table[3], codes & 0x7777);
        return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
    }
};

constexpr int TABLE_ZERO = 128;

DEVICE constexpr int code_bits(int encoding) {
    if (encoding <= DENSE_BF16) return encoding == DENSE_F32 ? 32 : 16;
    return encoding == INT8 || encoding == FP8 || encoding == AFFINE8 ? 8 : 4;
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
    if (w.encoding == NVFP4) return widen_e2m1(code) * widen_e4m3(w.extras[at]);
    const float scale = w.scales[at];
    if (w.encoding == FP8) return scale * widen_e4m3(code);
    if (w.encoding == TABLE4) return scale * ((int)(w.look_up(code) & 0xff) - TABLE_ZERO);
    if (w.encoding == INT4 || w.encoding == INT8) return scale * ((int)code - w.extras[at]);
    return scale * code + reinterpret_cast<const float*>(w.extras)[at];
}
