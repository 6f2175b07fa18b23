// One token times a matrix. A block takes a tile, and its warps share out the columns.
//
// Memory is the limit, so each warp streams its steps through a ring of its own, with about 4 KiB
// in flight and no barrier. The products still go through mma, with the token in all eight
// columns: that leaves the ALUs free to unpack codes.
#include "dequantize.cuh"
#include "linear.cuh"

constexpr int WARPS = 8;

template <class F> struct Shared {
    static constexpr int STAGES = F::BITS == 4 ? 8 : 4;

    struct Stage {
        typename F::Packed w;
        uint4 x[STEP_CHUNKS];
    } rings[WARPS][STAGES];
    float sums[WARPS][TILE_ROWS];
};

template <class F> DEVICE void gemv(const Linear& launch) {
    const Linear p = launch.batch(blockIdx.y, 1);
    if (p.tokens == 0) return;
    constexpr int STAGES = Shared<F>::STAGES;
    Shared<F>& shared = *shared_memory<Shared<F>>();
    const int tile = blockIdx.x, warp = warp_id(), lane = lane_id();

    typename F::template Loader<WARPS> loader(p.w, tile, warp);
    // Past the last step this commits an empty group, to keep the count regular.
    const auto prefetch = [&](u32 turn) {
        const int step = turn * WARPS + warp;
        if (step < p.w.steps) {
            auto& stage = shared.rings[warp][turn % STAGES];
            loader.start_next(stage.w, p.w);
            if (lane < STEP_CHUNKS)
                copy_chunk(stage.x + lane, p.x.data, step * STEP_COLUMNS + 8 * lane, p.w.columns);
        }
        commit_copies();
    };
#pragma unroll 1
    for (u32 turn = 0; turn < STAGES - 1; turn++) prefetch(turn);

    float sums[4] = {};
#pragma unroll 2
    for (u32 turn = 0; (int)turn * WARPS + warp < p.w.steps; turn++) {
        wait_copies<STAGES - 2>();
        __syncwarp(); // this step has arrived, and no lane still reads the one before
        prefetch(turn + STAGES - 1);

        const auto& stage = shared.rings[warp][turn % STAGES];
        u32 b[8];
        load_matrices(b, stage.x + lane / 8);
        load_matrices(b + 4, stage.x + 4 + lane / 8);
#pragma unroll
        for (int span = 0; span < F::SPANS; span++)
            F::multiply(sums, F::decode(p.w, stage.w, span), b + 2 * F::SPAN * span);
    }

    if (lane % 4 == 0) {
        shared.sums[warp][lane / 4] = sums[0];
        shared.sums[warp][lane / 4 + 8] = sums[2];
    }
    __syncthreads(); // every warp's sums are in
    if (warp > 0) return;
    if (lane < TILE_ROWS) {
#pragma unroll
        for (int other = 1; other < WARPS; other++)
            shared.sums[0][lane] += shared.sums[other][lane];
    }
    __syncwarp();
    if (lane < TILE_ROWS) finish<1>(p, tile, lane, 0, shared.sums[0] + lane, 0);
}

#define DEFINE_GEMV(name, encoding, scales) \
    KERNEL(gemv_##name, Linear, 32 * WARPS, 2, gemv<Format<encoding, scales>>)
FOR_EACH_FORMAT(DEFINE_GEMV)
