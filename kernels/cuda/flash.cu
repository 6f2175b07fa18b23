// Attention on tensor cores, in tiles of keys with an online softmax.
//
// A block serves one KV head. Its 64 rows are (token, query head) pairs, so the heads of a group
// share each load of K and V. Prefill has many row blocks. Decode has few, and splits the context
// over blockIdx.z instead; `merge_splits` then joins the results.
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int ROWS = 64;
constexpr int KEYS = 64;
constexpr int MAX_SPLITS = 32;

// D is head_dim rounded up. The extra columns are zeros.
template <int D> struct Shared {
    uint4 q[ROWS * D / 8];
    uint4 k[KEYS * D / 8];
    uint4 v[KEYS * D / 8];
};

// Starts loading the keys or values from `first` on, with zeros from `end` on.
template <int D>
DEVICE void prefetch(const Attention& p, uint4* tile, const View& cache, int first, int end) {
    constexpr int CHUNKS = D / 8;
    const int chunk = threadIdx.x % CHUNKS;
#pragma unroll 4
    for (int row = threadIdx.x / CHUNKS; row < KEYS; row += THREADS / CHUNKS) {
        const T* head = cache.row(first + row) + blockIdx.y * p.head_stride;
        copy_chunk(tile + swizzle<CHUNKS>(row, chunk), head, 8 * chunk,
                   first + row < end ? p.head_dim : 0);
    }
}

// The start of a row's head in `q` or `out`.
DEVICE T* head_of(const Attention& p, const View& view, int row) {
    return view.row(row / p.group) + (blockIdx.y * p.group + row % p.group) * p.head_dim;
}

// Starts loading this warp's 16 queries. A head may start at any even column, hence the pairs.
template <int D>
DEVICE void prefetch_queries(const Attention& p, uint4* tile, int first_row, int rows) {
#pragma unroll 1
    for (int row = 16 * warp_id(); row < 16 * warp_id() + 16; row++) {
        const T* head = head_of(p, p.q, min(first_row + row, rows - 1));
#pragma unroll
        for (int base = 0; base < D / 2; base += 32) {
            const int pair = base + lane_id();
            u32* to = reinterpret_cast<u32*>(tile + swizzle<D / 8>(row, pair / 4)) + pair % 4;
            copy_async_4(to, head + 2 * pair, 2 * pair < p.head_dim ? 4 : 0);
        }
    }
}

template <int D> DEVICE void multiply_keys(float (*scores)[4], const Shared<D>& shared) {
    const int lane = lane_id();
#pragma unroll
    for (int chunk = 0; chunk < D / 8; chunk += 2) {
        u32 q[4];
        load_matrices(q, shared.q + swizzle<D / 8>(16 * warp_id() + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            u32 k[4];
            load_matrices(
                k, shared.k + swizzle<D / 8>(8 * (n + lane / 16) + lane % 8, chunk + lane / 8 % 2));
            mma(T(), scores[n], q, k);
            mma(T(), scores[n + 1], q, k + 2);
        }
    }
}

template <int D>
DEVICE void multiply_values(float (*out)[4], const float (*weights)[4], const Shared<D>& shared) {
    const int lane = lane_id();
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
        // Two neighbouring C fragments are laid out as one A fragment.
        u32 a[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack(T(), weights[n + i / 2][i % 2 * 2], weights[n + i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int chunk = 0; chunk < D / 8; chunk += 2) {
            u32 v[4];
            load_matrices_transposed(v, shared.v +
                                            swizzle<D / 8>(8 * n + lane % 16, chunk + lane / 16));
            mma(T(), out[chunk], a, v);
            mma(T(), out[chunk + 1], a, v + 2);
        }
    }
}

// The softmax so far of one row. A lane has two: `half` 0 is row g, and 1 is row g + 8.
struct Softmax {
    int first_key, end_key;
    float top;
    float sum; // of this lane's keys only

    // Turns a tile's scores into weights. Returns the factor for what has been summed before.
    DEVICE float update(float (*scores)[4], int half, int tile_key, float scale) {
        float new_top = top;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            const int key = tile_key + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
            float& score = scores[i / 2][2 * half + i % 2];
            score = key >= first_key && key < end_key ? score * scale : negative_infinity();
            new_top = fmaxf(new_top, score);
        }
        new_top = max_lanes<4>(new_top);
        // A row that has seen no key yet must not compute inf - inf.
        const float shift = new_top == negative_infinity() ? 0.0f : new_top;
        const float decay = exp2f(top - shift);
        top = new_top;
        sum *= decay;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float& score = scores[i / 2][2 * half + i % 2];
            score = exp2f(score - shift);
            sum += score;
        }
        return decay;
    }
};

template <int D>
DEVICE void write_row(const Attention& p, int row, const float (*out)[4], int half, float top,
                      float sum) {
    const int first = lane_id() % 4 * 2;
    if (p.splits == 1) {
        u32* pairs = reinterpret_cast<u32*>(head_of(p, p.out, row) + first);
        const float share = 1.0f / sum;
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            if (first + 8 * n < p.head_dim)
                pairs[4 * n] = pack(T(), out[n][2 * half] * share, out[n][2 * half + 1] * share);
        }
        return;
    }
    float* partial =
        p.partials + (i64)((blockIdx.y * p.group + row) * p.splits + blockIdx.z) * (p.head_dim + 2);
    float2* pairs = reinterpret_cast<float2*>(partial + first);
#pragma unroll
    for (int n = 0; n < D / 8; n++) {
        if (first + 8 * n < p.head_dim)
            pairs[4 * n] = float2{out[n][2 * half], out[n][2 * half + 1]};
    }
    if (first == 0) pairs[p.head_dim / 2] = float2{top, sum};
}

template <int D> DEVICE void flash(const Attention& p) {
    Shared<D>& shared = *shared_memory<Shared<D>>();
    // Later rows see more keys, so they start first.
    const int first_row = (gridDim.x - 1 - blockIdx.x) * ROWS, rows = p.tokens * p.group;
    const int lane_row = first_row + 16 * warp_id() + lane_id() / 4;
    const bool has_rows = first_row + 16 * warp_id() < rows;
    const int past = *p.past;

    const int block_first = p.first_key(past + first_row / p.group);
    const int block_end = p.end_key(past + (min(first_row + ROWS, rows) - 1) / p.group);
    const int split_keys =
        (max(block_end - block_first, 0) + p.splits * KEYS - 1) / (p.splits * KEYS) * KEYS;
    const int first = block_first + blockIdx.z * split_keys,
              end = min(first + split_keys, block_end);

    Softmax softmax[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int position = past + (lane_row + 8 * half) / p.group;
        softmax[half] = {p.first_key(position), min(p.end_key(position), end), negative_infinity(),
                         0.0f};
    }
    if (first < end) {
        prefetch<D>(p, shared.k, p.k, first, end);
        if (has_rows) prefetch_queries<D>(p, shared.q, first_row, rows);
        commit_copies();
    }

    float out[D / 8][4] = {};
#pragma unroll 1
    for (int key = first; key < end; key += KEYS) {
        // V loads while K is used, and the next K while V is used.
        prefetch<D>(p, shared.v, p.v, key, end);
        commit_copies();
        wait_copies<1>();
        __syncthreads(); // K has arrived

        float scores[KEYS / 8][4] = {};
        if (has_rows) {
            multiply_keys<D>(scores, shared);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float decay = softmax[half].update(scores, half, key, p.scale_log2);
#pragma unroll
                for (int i = 0; i < D / 4; i++) out[i / 2][2 * half + i % 2] *= decay;
            }
        }
        wait_copies<0>();
        __syncthreads(); // V has arrived, and K is free

        if (key + KEYS < end) prefetch<D>(p, shared.k, p.k, key + KEYS, end);
        commit_copies();
        if (has_rows) multiply_values<D>(out, scores, shared);
        __syncthreads(); // V is free
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float sum = sum_lanes<4>(softmax[half].sum);
        if (lane_row + 8 * half < rows)
            write_row<D>(p, lane_row + 8 * half, out, half, softmax[half].top, sum);
    }
}

// A block takes a head and a thread one of its columns. Lane s weighs split s.
DEVICE void merge(const Attention& p) {
    const int pitch = p.head_dim + 2, lane = lane_id(), column = threadIdx.x;
    const float* partials = p.partials + (i64)blockIdx.x * p.splits * pitch;
    float values[MAX_SPLITS];
#pragma unroll
    for (int s = 0; s < MAX_SPLITS; s++)
        values[s] = s < p.splits && column < p.head_dim ? partials[s * pitch + column] : 0.0f;
    const float top = lane < p.splits ? partials[lane * pitch + p.head_dim] : negative_infinity();
    const float sum = lane < p.splits ? partials[lane * pitch + p.head_dim + 1] : 0.0f;

    const float weight = exp2f(top - max_lanes<32>(top));
    const float total = sum_lanes<32>(weight * sum);
    float out = 0.0f;
#pragma unroll
    for (int s = 0; s < MAX_SPLITS; s++) out += values[s] * __shfl_sync(ALL_LANES, weight, s);
    if (column < p.head_dim) store(p.out.data + blockIdx.x * p.head_dim + column, out / total);
}

KERNEL(flash_64, Attention, THREADS, 1, flash<64>)
KERNEL(flash_128, Attention, THREADS, 1, flash<128>)
KERNEL(flash_256, Attention, THREADS, 1, flash<256>)
KERNEL(merge_splits, Attention, 256, 1, merge)
