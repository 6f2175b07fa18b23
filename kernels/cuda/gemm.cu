// Many tokens times a matrix, on tensor cores.
//
// A block computes 128 rows for 128 tokens, and each of its eight warps 32 rows for 64 tokens.
// Steps of both operands stream through a ring of three shared stages. Weights stay packed until
// they are in registers.
#include "dequantize.cuh"
#include "linear.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_TILES = 8;
constexpr int BLOCK_TOKENS = 128;
constexpr int WARP_TILES = 2;
constexpr int WARP_TOKENS = 64;
constexpr int STAGES = 3;
// Four floats of padding keep the lanes of a warp in different banks when they store their sums.
constexpr int PITCH = BLOCK_TILES * TILE_ROWS + 4;

template <class F> struct Stage {
    uint4 x[BLOCK_TOKENS * STEP_CHUNKS];
    typename F::Packed w[BLOCK_TILES];
};

// Starts loading a step. Past the last one it commits an empty group, to keep the count regular.
template <class F, class Loader>
DEVICE void prefetch(const Linear& p, Loader& loader, Stage<F>* stages, int step) {
    if (step < p.w.steps) {
        Stage<F>& stage = stages[step % STAGES];
        loader.start_next(stage.w[warp_id()], p.w);
#pragma unroll
        for (int base = 0; base < BLOCK_TOKENS; base += THREADS / STEP_CHUNKS) {
            const int row = base + threadIdx.x / STEP_CHUNKS, chunk = threadIdx.x % STEP_CHUNKS;
            copy_chunk(stage.x + swizzle<STEP_CHUNKS>(row, chunk), p.x.row(row),
                       step * STEP_COLUMNS + 8 * chunk, row < p.tokens ? p.w.columns : 0);
        }
    }
    commit_copies();
}

DEVICE int warp_tile() { return warp_id() % 4 * WARP_TILES; }
DEVICE int warp_token() { return warp_id() / 4 * WARP_TOKENS; }

template <class F>
DEVICE void multiply_span(float (*sums)[WARP_TILES][4], const Matrix& w, const Stage<F>& stage,
                          int span) {
    const int lane = lane_id();
    typename F::Operand a[WARP_TILES];
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) a[m] = F::decode(w, stage.w[warp_tile() + m], span);
#pragma unroll
    for (int n = 0; n < WARP_TOKENS / 8; n += 2) {
        // One ldmatrix gives a fragment for each of two sets of eight tokens.
        const int row = warp_token() + 8 * (n + lane / 16) + lane % 8;
        u32 b[2][2 * F::SPAN];
#pragma unroll
        for (int f = 0; f < F::SPAN; f++) {
            u32 both[4];
            load_matrices(
                both, stage.x + swizzle<STEP_CHUNKS>(row, 2 * (span * F::SPAN + f) + lane / 8 % 2));
#pragma unroll
            for (int i = 0; i < 4; i++) b[i / 2][2 * f + i % 2] = both[i];
        }
#pragma unroll
        for (int i = 0; i < 2 * WARP_TILES; i++)
            F::multiply(sums[n + i % 2][i / 2], a[i / 2], b[i % 2]);
    }
}

template <class F> DEVICE void gemm(const Linear& launch) {
    const Linear p = launch.batch(blockIdx.x, BLOCK_TOKENS);
    if (p.tokens == 0) return;
    Stage<F>* stages = shared_memory<Stage<F>>();
    const int lane = lane_id();
    const bool has_tokens = warp_token() < p.tokens;

    // Each warp loads one tile. Tiles past the last repeat it, and the epilogue drops their sums.
    typename F::template Loader<1> loader(
        p.w, min((int)blockIdx.y * BLOCK_TILES + warp_id(), p.w.tiles - 1), 0);
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) prefetch(p, loader, stages, step);

    float sums[WARP_TOKENS / 8][WARP_TILES][4] = {};
#pragma unroll 1
    for (int step = 0; step < p.w.steps; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads(); // this step has arrived, and nobody still reads the one before
        prefetch(p, loader, stages, step + STAGES - 1);
        if (!has_tokens) continue;
        // Unrolled, four spans would need more registers than there are.
#pragma unroll 1
        for (int span = 0; span < F::SPANS; span++)
            multiply_span(sums, p.w, stages[step % STAGES], span);
    }

    // The sums go through shared memory so that a warp stores neighbouring outputs.
    __syncthreads(); // the stages are free
    float* block_sums = shared_memory<float>();
#pragma unroll
    for (int i = 0; i < WARP_TOKENS / 8 * WARP_TILES * 4; i++) {
        const int n = i / 4 / WARP_TILES, m = i / 4 % WARP_TILES, c = i % 4;
        const int token = warp_token() + 8 * n + lane % 4 * 2 + c % 2;
        block_sums[token * PITCH + (warp_tile() + m) * TILE_ROWS + lane / 4 + c / 2 * 8] =
            sums[n][m][c];
    }
    __syncthreads();

    constexpr int BATCH = 8, ROWS = BLOCK_TILES * TILE_ROWS;
    const int row = threadIdx.x % ROWS;
#pragma unroll 1
    for (int token = threadIdx.x / ROWS * BATCH; token < BLOCK_TOKENS;
         token += THREADS / ROWS * BATCH) {
        finish<BATCH>(p, blockIdx.y * BLOCK_TILES + row / TILE_ROWS, row % TILE_ROWS, token,
                      block_sums + token * PITCH + row, PITCH);
    }
}

#define DEFINE_GEMM(name, encoding, scales) \
    KERNEL(gemm_##name, Linear, THREADS, 1, gemm<Format<encoding, scales>>)
FOR_EACH_FORMAT(DEFINE_GEMM)
