// The kernels that treat each token's row alone. blockIdx.x is the token.
#include "activation.cuh"
#include "matrix.cuh"

DEVICE int grid_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct Embed {
    Matrix w;
    View out;
    const u32* ids;
    const int* sources; // the matrix's column map, or null
    int rows;
    int columns; // on the device
};

DEVICE void embed_row(const Embed& p) {
    const int column = grid_column();
    if (column >= p.columns) return;
    const int target = p.sources ? p.sources[column] : column;
    if (target < 0) return;
    const u32 id = p.ids[blockIdx.x];
    const float nan = __uint_as_float(0x7fc00000u);
    const float value =
        id < (u32)p.rows ? weight_at(p.w, id / TILE_ROWS, id % TILE_ROWS, column) : nan;
    store(p.out.row(blockIdx.x) + target, value * p.w.global_scale);
}

// Puts activations into the column order of a matrix whose groups were sorted or padded.
struct Gather {
    View x;
    View out;
    const int* sources; // -1 for padding
    i64 columns;
};

DEVICE void gather_row(const Gather& p) {
    const int column = grid_column();
    if (column >= p.columns) return;
    const int source = p.sources[column];
    p.out.row(blockIdx.x)[column] = source < 0 ? T() : p.x.row(blockIdx.x)[source];
}

struct RmsNorm {
    View x;
    View out;
    const float* weight;
    int width;
    float eps;
};

DEVICE void normalize_row(const RmsNorm& p) {
    // A thread keeps its first values in registers. Up to 8192 columns that is all of them, and
    // the kernel waits for memory once.
    constexpr int KEPT = 8;
    const T* x = p.x.row(blockIdx.x);
    T* out = p.out.row(blockIdx.x);
    float kept[KEPT], weights[KEPT], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        const int column = i * blockDim.x + threadIdx.x;
        kept[i] = column < p.width ? widen(x[column]) : 0.0f;
        weights[i] = column < p.width ? p.weight[column] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < KEPT; i++) squares += kept[i] * kept[i];
    const int rest = KEPT * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (int column = rest; column < p.width; column += blockDim.x)
        squares += widen(x[column]) * widen(x[column]);

    float* warp_sums = shared_memory<float>();
    squares = sum_lanes<32>(squares);
    if (lane_id() == 0) warp_sums[warp_id()] = squares;
    __syncthreads(); // every warp's squares are in
    squares = sum_lanes<32>(lane_id() < (int)blockDim.x / 32 ? warp_sums[lane_id()] : 0.0f);

    const float scale = 1.0f / sqrtf(squares / p.width + p.eps);
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        const int column = i * blockDim.x + threadIdx.x;
        if (column < p.width) store(out + column, kept[i] * scale * weights[i]);
    }
#pragma unroll 1
    for (int column = rest; column < p.width; column += blockDim.x)
        store(out + column, widen(x[column]) * scale * p.weight[column]);
}

// One of q, k and v: rotated if there are frequencies, then written to `out`, the cache or both.
struct RopePart {
    View x;
    View out;
    View cache;
    const float* inv_freq;
    int heads;
    int capacity;
};

struct Rope {
    RopePart q, k, v;
    const int* past;
    int head_dim;
    int head_stride; // in the cache
};

// blockIdx.z picks the part. A thread takes dimensions j and j + head_dim / 2 of one head.
DEVICE void rotate_row(const Rope& p) {
    const RopePart part = blockIdx.z == 0 ? p.q : blockIdx.z == 1 ? p.k : p.v;
    const int half = p.head_dim / 2, head = grid_column() / half, j = grid_column() % half;
    if (head >= part.heads) return;
    const int token = blockIdx.x, position = *p.past + token, column = head * p.head_dim + j;

    const float first = widen(part.x.row(token)[column]),
                second = widen(part.x.row(token)[column + half]);
    float low = first, high = second;
    if (part.inv_freq) {
        float sine, cosine;
        sincosf((float)position * part.inv_freq[j], &sine, &cosine);
        low = first * cosine - second * sine;
        high = second * cosine + first * sine;
    }
    if (part.out.data) {
        store(part.out.row(token) + column, low);
        store(part.out.row(token) + column + half, high);
    }
    if (position < part.capacity) {
        T* cached = part.cache.row(position) + head * p.head_stride + j;
        store(cached, low);
        store(cached + half, high);
    }
}

enum Operation { ADD, ADD_BIAS, GATE };

struct Elementwise {
    View a;
    View b;
    View out;
    const float* bias;
    i64 width;
    int operation;
    int activation;
};

DEVICE void combine_rows(const Elementwise& p) {
    const int token = blockIdx.x, column = grid_column();
    if (column >= p.width) return; // the last block is ragged
    const float a = widen(p.a.row(token)[column]);
    const float b = p.operation == ADD_BIAS ? p.bias[column] : widen(p.b.row(token)[column]);
    store(p.out.row(token) + column, p.operation == GATE ? activate(p.activation, a) * b : a + b);
}

struct Candidate {
    float logit;
    u32 id;

    // NaN beats every number, so that the host sees it. Among equals the lowest id wins.
    DEVICE void consider(float other, u32 other_id) {
        const bool nan = logit != logit, other_nan = other != other;
        const bool equal = other == logit || (nan && other_nan);
        if (equal ? other_id < id : other_nan || other > logit) *this = {other, other_id};
    }

    DEVICE void consider_warp() {
#pragma unroll
        for (int mask = 1; mask < 32; mask *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, logit, mask);
            consider(other, __shfl_xor_sync(ALL_LANES, id, mask));
        }
    }
};

struct Argmax {
    const T* logits;
    Candidate* best;
    i64 limit;
};

// One block of 32 warps.
DEVICE void find_best(const Argmax& p) {
    Candidate best = {negative_infinity(), 0xffffffffu};
#pragma unroll 8
    for (int id = threadIdx.x; id < (int)p.limit; id += 1024)
        best.consider(widen(p.logits[id]), id);
    best.consider_warp();
    Candidate* warp_best = shared_memory<Candidate>();
    if (lane_id() == 0) warp_best[warp_id()] = best;
    __syncthreads();
    if (warp_id() > 0) return;
    best = warp_best[lane_id()];
    best.consider_warp();
    if (lane_id() == 0) *p.best = best;
}

KERNEL(embed, Embed, 256, 1, embed_row)
KERNEL(gather, Gather, 256, 1, gather_row)
KERNEL(rms_norm, RmsNorm, 1024, 1, normalize_row)
KERNEL(rope, Rope, 256, 1, rotate_row)
KERNEL(elementwise, Elementwise, 256, 1, combine_rows)
KERNEL(argmax, Argmax, 1024, 1, find_best)
