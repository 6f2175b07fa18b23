// The kernels that treat each token's row alone. blockIdx.x is the token.
#include "activation.cuh"
#include "candidate.cuh"
#include "matrix.cuh"

struct Embed {
    Matrix w;
    View out;
    const u32* ids;
    const int* sources;         // the matrix's column map, or null
    const float* column_scales; // or null
    int rows;
    float scale;
};

DEVICE void embed_row(const Embed& p) {
    const int column = grid_column();
    if (column >= p.w.columns) return;
    const int target = p.sources ? p.sources[column] : column;
    if (target < 0) return;
    const u32 id = p.ids[blockIdx.x], tile = id / TILE_ROWS, row = id % TILE_ROWS;
    float value = not_a_number();
    if (id < (u32)p.rows) value = weight_at(p.w, tile, row, column) * p.w.global_scale(tile, row);
    if (p.column_scales) value *= p.column_scales[target];
    store(p.out.row(blockIdx.x) + target, value * p.scale);
}

struct RmsNorm {
    View x;
    View out;
    const float* weight;
    int width;
    float eps;
};

// blockIdx.y picks a run of `width` columns: the whole row, or one head.
DEVICE void normalize_row(const RmsNorm& p) {
    // A thread keeps its first values in registers. Up to 8192 columns that is all of them, and
    // the kernel waits for memory once.
    constexpr int KEPT = 8;
    const T* x = p.x.row(blockIdx.x) + blockIdx.y * p.width;
    T* out = p.out.row(blockIdx.x) + blockIdx.y * p.width;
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
    int pairs; // the number of frequencies
    float amplitude;
};

struct Rope {
    RopePart q, k, v;
    const int* past;
    int head_dim;
    int head_stride; // in the cache
};

// blockIdx.z picks the part. A thread takes two dimensions of one head: j and j + pairs, or two
// neighbours that are not rotated.
DEVICE void rotate_row(const Rope& p) {
    const RopePart part = blockIdx.z == 0 ? p.q : blockIdx.z == 1 ? p.k : p.v;
    const int half = p.head_dim / 2, head = grid_column() / half, j = grid_column() % half;
    if (head >= part.heads) return;
    const int token = blockIdx.x, position = *p.past + token;
    const bool rotates = j < part.pairs;
    const int dimension = rotates ? j : 2 * j, apart = rotates ? part.pairs : 1;
    const int column = head * p.head_dim + dimension;

    const float first = widen(part.x.row(token)[column]),
                second = widen(part.x.row(token)[column + apart]);
    float low = first, high = second;
    if (rotates) {
        float sine, cosine;
        sincosf((float)position * part.inv_freq[j], &sine, &cosine);
        sine *= part.amplitude;
        cosine *= part.amplitude;
        low = first * cosine - second * sine;
        high = second * cosine + first * sine;
    }
    if (part.out.data) {
        store(part.out.row(token) + column, low);
        store(part.out.row(token) + column + apart, high);
    }
    if (position < part.capacity) {
        T* cached = part.cache.row(position) + head * p.head_stride + dimension;
        store(cached, low);
        store(cached + apart, high);
    }
}

enum Operation { ADD, MULTIPLY, ACTIVATE };

struct Elementwise {
    View a;
    View b; // the second operand, or null
    View out;
    const float* by_column; // the second operand, or null
    int width;
    int a_step; // 0 if `a` has one value for each token
    int operation;
    int activation;
};

DEVICE void combine_rows(const Elementwise& p) {
    const int token = blockIdx.x, column = grid_column();
    if (column >= p.width) return; // the last block is ragged
    const float a = widen(p.a.row(token)[column * p.a_step]);
    const float b = p.b.data      ? widen(p.b.row(token)[column])
                    : p.by_column ? p.by_column[column]
                                  : 1.0f;
    const float y =
        p.operation == ADD ? a + b : (p.operation == ACTIVATE ? activate(p.activation, a) : a) * b;
    store(p.out.row(token) + column, y);
}

// Column i of head h is column h * stride + i * step of x.
struct Run {
    View x;
    int length;
    int step;
    i64 stride;
};

struct JoinRuns {
    Run first, second;
    View out;
    i64 width;
};

// Each head of the output is its first run and then its second.
DEVICE void join_row(const JoinRuns& p) {
    const int token = blockIdx.x, column = grid_column();
    if (column >= p.width) return;
    const int head_dim = p.first.length + p.second.length;
    const int head = column / head_dim, beyond = column % head_dim - p.first.length;
    const Run run = beyond < 0 ? p.first : p.second;
    const int index = beyond < 0 ? column % head_dim : beyond;
    p.out.row(token)[column] = run.x.row(token)[head * run.stride + index * run.step];
}

struct Argmax {
    const T* logits;
    Candidate* best;
    i64 limit;
};

// One block of 32 warps.
DEVICE void find_best(const Argmax& p) {
    Candidate best = Candidate::none();
#pragma unroll 8
    for (int id = threadIdx.x; id < (int)p.limit; id += 1024)
        best.consider({widen(p.logits[id]), (u32)id});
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
KERNEL(rms_norm, RmsNorm, 1024, 1, normalize_row)
KERNEL(rope, Rope, 256, 1, rotate_row)
KERNEL(elementwise, Elementwise, 256, 1, combine_rows)
KERNEL(join_runs, JoinRuns, 256, 1, join_row)
KERNEL(argmax, Argmax, 1024, 1, find_best)
