// mma and ldmatrix. The index formulas are those of the PTX ISA, in its own terms, and share
// nothing with the kernels.
#include <immintrin.h>

#include <bit>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

// Element i of a fragment. A register holds two, the lower first.
uint16_t element(const uint32_t* registers, int i) { return registers[i / 2] >> (i % 2 * 16); }

template <class Widen> void mma(void* const* operands, Widen widen) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const Mma& own = *static_cast<Mma*>(operands[lane]);
        const int group_id = lane >> 2, id_in_group = lane % 4;
        for (int i = 0; i < 8; i++) {
            const int row = i < 2 || (i >= 4 && i < 6) ? group_id : group_id + 8;
            a[row][id_in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widen(element(own.a, i));
        }
        for (int i = 0; i < 4; i++)
            b[id_in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group_id] = widen(element(own.b, i));
    }
    for (int row = 0; row < 16; row++) {
        __m256 sum = _mm256_setzero_ps();
        for (int k = 0; k < 16; k++)
            sum = _mm256_fmadd_ps(_mm256_set1_ps(a[row][k]), _mm256_loadu_ps(b[k]), sum);
        _mm256_storeu_ps(product[row], sum);
    }
    for (int lane = 0; lane < 32; lane++) {
        float* c = static_cast<Mma*>(operands[lane])->c;
        for (int i = 0; i < 4; i++)
            c[i] += product[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
    }
}

template <bool TRANSPOSED> void load(void* const* operands) {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < 32; lane++) {
        const void* row = static_cast<LoadMatrices*>(operands[lane])->row;
        check_shared(row, 16);
        memcpy(matrices[lane / 8][lane % 8], row, 16);
    }
    for (int lane = 0; lane < 32; lane++) {
        const int row = lane / 4, column = lane % 4 * 2;
        for (int m = 0; m < 4; m++) {
            const auto at = [&](int j) -> uint32_t {
                return TRANSPOSED ? matrices[m][j][row] : matrices[m][row][j];
            };
            static_cast<LoadMatrices*>(operands[lane])->to[m] = at(column) | at(column + 1) << 16;
        }
    }
}

} // namespace

void mma_f16(void* const* operands) {
    mma(operands, [](uint16_t bits) { return _cvtsh_ss(bits); });
}

void mma_bf16(void* const* operands) {
    mma(operands, [](uint16_t bits) { return std::bit_cast<float>((uint32_t)bits << 16); });
}

void load_matrices(void* const* operands) { load<false>(operands); }
void load_matrices_transposed(void* const* operands) { load<true>(operands); }

} // namespace emulator
