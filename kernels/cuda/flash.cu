// Attention on tensor cores, in tiles of keys with an online softmax.
//
// A block serves one KV head. Its 64 rows are (token, query head) pairs, so the heads of a group
// share each load of K and V. Prefill has many row blocks. Decode has few, and splits the context
// over blockIdx.z instead; `merge_splits` then joins the results.
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int ROWS = 64;
constexpr int MAX_SPLITS = 32;

// The tiles in shared memory. D is head_dim rounded up, and V * SLICES is value_dim rounded up. The
// extra columns are zeros. A warp's registers hold at most 256 columns of output, so wider values
// are cut into slices, each with a block of its own.
template <int D_, int V_, int KEYS_ = 64, int SLICES_ = 1> struct Tiles {
    static constexpr int D = D_, V = V_, KEYS = KEYS_, SLICES = SLICES_;

    uint4 q[ROWS * D / 8];
    uint4 k[KEYS * D / 8];
    uint4 v[KEYS * V / 8];

    static DEVICE int kv_head() { return blockIdx.y / SLICES; }
    static DEVICE int first_value() { return blockIdx.y % SLICES * V; }
    static DEVICE int head(const Attention& p, int row) {
        return kv_head() * p.group + row % p.group;
    }
};

// Starts loading `width` columns from `column` on, of the cache's rows from `first` on. The rest of
// the tile, and its rows from `end` on, are zeros.
template <int KEYS, int CHUNKS>
DEVICE void prefetch(uint4* tile, const View& cache, int column, int width, int first, int end) {
    // The threads of one row: the largest power of two that divides CHUNKS.
    constexpr int ACROSS = CHUNKS & -CHUNKS;
#pragma unroll 4
    for (int row = threadIdx.x / ACROSS; row < KEYS; row += THREADS / ACROSS) {
#pragma unroll
        for (int base = 0; base < CHUNKS; base += ACROSS) {
            const int chunk = base + threadIdx.x % ACROSS;
            copy_chunk(tile + swizzle<CHUNKS>(row, chunk), cache.row(first + row) + column,
                       8 * chunk, first + row < end ? width : 0);
        }
    }
}

template <class S> DEVICE void prefetch_keys(const Attention& p, S& shared, int first, int end) {
    prefetch<S::KEYS, S::D / 8>(shared.k, p.k, S::kv_head() * p.head_stride, p.head_dim, first,
                                end);
}

template <class S> DEVICE void prefetch_values(const Attention& p, S& shared, int first, int end) {
    prefetch<S::KEYS, S::V / 8>(shared.v, p.v, S::kv_head() * p.value_stride + S::first_value(),
                                p.value_dim - S::first_value(), first, end);
}

// Starts loading this warp's 16 queries. A head may start at any even column, hence the pairs.
template <class S>
DEVICE void prefetch_queries(const Attention& p, S& shared, int first_row, int rows) {
    constexpr int D = S::D;
#pragma unroll 1
    for (int row = 16 * warp_id(); row < 16 * warp_id() + 16; row++) {
        const int source = min(first_row + row, rows - 1);
        const T* head = p.q.row(source / p.group) + S::head(p, source) * p.head_dim;
#pragma unroll
        for (int base = 0; base < D / 2; base += 32) {
            const int pair = base + lane_id();
            u32* to = reinterpret_cast<u32*>(shared.q + swizzle<D / 8>(row, pair / 4)) + pair % 4;
            copy_async_4(to, head + 2 * pair, 2 * pair < p.head_dim ? 4 : 0);
        }
    }
}

template <class S> DEVICE void multiply_keys(float (*scores)[4], const S& shared) {
    constexpr int D = S::D, KEYS = S::KEYS;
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

template <class S>
DEVICE void multiply_values(float (*out)[4], const float (*weights)[4], const S& shared) {
    constexpr int V = S::V, KEYS = S::KEYS;
    const int lane = lane_id();
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
        // Two neighbouring C fragments are laid out as one A fragment.
        u32 a[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack(T(), weights[n + i / 2][i % 2 * 2], weights[n + i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int chunk = 0; chunk < V / 8; chunk += 2) {
            u32 v[4];
            load_matrices_transposed(v, shared.v +
                                            swizzle<V / 8>(8 * n + lane % 16, chunk + lane / 16));
            mma(T(), out[chunk], a, v);
            mma(T(), out[chunk + 1], a, v + 2);
        }
    }
}

// The softmax so far of one row. A lane has two: `half` 0 is row g, and 1 is row g + 8.
template <int KEYS> struct Softmax {
    int first_key, end_key;
    float scale;
    float top;
    float sum; // of this lane's keys only

    // Turns a tile's scores into weights. Returns the factor for what has been summed before.
    DEVICE float update(float (*scores)[4], int half, int tile_key, float cap) {
        if (cap != 0.0f) {
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = tanhf(score * scale);
            }
        }
        const float factor = cap != 0.0f ? cap : scale;
        float new_top = top;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            const int key = tile_key + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
            float& score = scores[i / 2][2 * half + i % 2];
            score = key >= first_key && key < end_key ? score * factor : negative_infinity();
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

template <class S>
DEVICE void write_row(const Attention& p, int row, const float (*out)[4], int half, float top,
                      float sum) {
    const int first = S::first_value() + lane_id() % 4 * 2, head = S::head(p, row);
    if (p.splits == 1) {
        u32* pairs = reinterpret_cast<u32*>(p.out.row(row / p.group) + head * p.value_dim + first);
        const float share = 1.0f / (sum + p.sink_weight(head, top));
#pragma unroll
        for (int n = 0; n < S::V / 8; n++) {
            if (first + 8 * n < p.value_dim)
                pairs[4 * n] = pack(T(), out[n][2 * half] * share, out[n][2 * half + 1] * share);
        }
        return;
    }
    float* partial = p.partials + (i64)(head * p.splits + blockIdx.z) * (p.value_dim + 2);
    float2* pairs = reinterpret_cast<float2*>(partial + first);
#pragma unroll
    for (int n = 0; n < S::V / 8; n++) {
        if (first + 8 * n < p.value_dim)
            pairs[4 * n] = float2{out[n][2 * half], out[n][2 * half + 1]};
    }
    if (first == 0) pairs[p.value_dim / 2] = float2{top, sum};
}

template <class S> DEVICE void flash(const Attention& p) {
    constexpr int V = S::V, KEYS = S::KEYS;
    S& shared = *shared_memory<S>();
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

    Softmax<KEYS> softmax[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int position = past + (lane_row + 8 * half) / p.group;
        softmax[half] = {p.first_key(position), min(p.end_key(position), end), p.scale_at(position),
                         negative_infinity(), 0.0f};
    }
    if (first < end) {
        prefetch_keys(p, shared, first, end);
        if (has_rows) prefetch_queries(p, shared, first_row, rows);
        commit_copies();
    }

    float out[V / 8][4] = {};
#pragma unroll 1
    for (int key = first; key < end; key += KEYS) {
        // V loads while K is used, and the next K while V is used.
        prefetch_values(p, shared, key, end);
        commit_copies();
        wait_copies<1>();
        __syncthreads(); // K has arrived

        float scores[KEYS / 8][4] = {};
        if (has_rows) {
            multiply_keys(scores, shared);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float decay = softmax[half].update(scores, half, key, p.cap);
#pragma unroll
                for (int i = 0; i < V / 4; i++) out[i / 2][2 * half + i % 2] *= decay;
            }
        }
        wait_copies<0>();
        __syncthreads(); // V has arrived, and K is free

        if (key + KEYS < end) prefetch_keys(p, shared, key + KEYS, end);
        commit_copies();
        if (has_rows) multiply_values(out, scores, shared);
        __syncthreads(); // V is free
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float sum = sum_lanes<4>(softmax[half].sum);
        if (lane_row + 8 * half < rows)
            write_row<S>(p, lane_row + 8 * half, out, half, softmax[half].top, sum);
    }
}

// A block takes a head and a thread one of its columns. Lane s weighs split s.
DEVICE void merge(const Attention& p) {
    const int pitch = p.value_dim + 2, lane = lane_id(), column = threadIdx.x;
    const float* partials = p.partials + (i64)blockIdx.x * p.splits * pitch;
    float values[MAX_SPLITS];
#pragma unroll
    for (int s = 0; s < MAX_SPLITS; s++)
        values[s] = s < p.splits && column < p.value_dim ? partials[s * pitch + column] : 0.0f;
    const float top = lane < p.splits ? partials[lane * pitch + p.value_dim] : negative_infinity();
    const float sum = lane < p.splits ? partials[lane * pitch + p.value_dim + 1] : 0.0f;

    const float highest = max_lanes<32>(top), weight = exp2f(top - highest);
    const float total = sum_lanes<32>(weight * sum) + p.sink_weight(blockIdx.x, highest);
    float out = 0.0f;
#pragma unroll
    for (int s = 0; s < MAX_SPLITS; s++) out += values[s] * __shfl_sync(ALL_LANES, weight, s);
    if (column < p.value_dim) store(p.out.data + blockIdx.x * p.value_dim + column, out / total);
}

KERNEL(flash_64, Attention, THREADS, 1, flash<Tiles<64, 64>>)
KERNEL(flash_128, Attention, THREADS, 1, flash<Tiles<128, 128>>)
KERNEL(flash_192, Attention, THREADS, 1, flash<Tiles<192, 128>>)
KERNEL(flash_256, Attention, THREADS, 1, flash<Tiles<256, 256>>)
// Its queries take 64 KiB of the 99 that every device has, which leaves room for 16 keys.
KERNEL(flash_512, Attention, THREADS, 1, flash<Tiles<512, 256, 16, 2>>)
KERNEL(merge_splits, Attention, MAX_HEAD_DIM, 1, merge)
