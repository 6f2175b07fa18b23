// The kernels that carry an f32 state from pass to pass.
//
// A pass at position 0 starts from zeros and does not read the state. So nothing needs clearing
// between sequences, and one captured graph serves every decode step.
#include "activation.cuh"

struct Convolve {
    View x;
    View out;
    const float* taps; // [channels, size]; the last meets the token itself
    float* state;      // [size - 1, channels]: the inputs before this pass
    const int* past;
    int tokens;
    int channels;
    int size;
    int span; // the tokens of a block, and at least size - 1
};

// A thread takes one channel of a span of tokens. Only the first span reads the state, so that
// thread can also replace it.
DEVICE void convolve_span(const Convolve& p) {
    const int channel = grid_column(), first = blockIdx.x * p.span, kept = p.size - 1;
    if (channel >= p.channels) return;
    const bool has_state = *p.past > 0;
    const auto state = [&](int row) { return p.state + (i64)row * p.channels + channel; };
    const auto input = [&](int token) {
        if (token >= 0) return widen(p.x.row(token)[channel]);
        return has_state ? *state(kept + token) : 0.0f;
    };
    const float* taps = p.taps + (i64)channel * p.size;
    for (int token = first; token < min(first + p.span, p.tokens); token++) {
        float sum = 0.0f;
        for (int tap = 0; tap < p.size; tap++) sum += taps[tap] * input(token - kept + tap);
        store(p.out.row(token) + channel, sum);
    }
    if (first > 0) return;
    // Each row comes from a later one, which is still the old one.
    for (int row = 0; row < kept; row++) *state(row) = input(p.tokens - kept + row);
}

// The columns of a head's matrix S[key_dim, value_dim] do not depend on each other. A team of
// eight lanes keeps one column in registers through the whole pass.
constexpr int THREADS = 128;
constexpr int TEAM = 8;
constexpr int TEAMS = THREADS / TEAM;

struct DeltaRule {
    View q;
    View k;
    View v;
    View b;
    View a;
    View out;
    const float* a_log;
    const float* dt_bias;
    float* state; // [value_heads, value_dim, key_dim]
    const int* past;
    int tokens;
    int group; // value heads to a key head
    int key_dim;
    int value_dim;
    float eps;
    float scale;
};

// What one token does to a block's columns. K is key_dim rounded up, and the extra rows are zeros.
template <int K> struct Update {
    float q[K], k[K], v[TEAMS];
    float decay, beta;
};

// A team scales one head of q or k to the given length.
template <int K> DEVICE void rescale(const DeltaRule& p, float* to, const T* head, float length) {
    const int member = threadIdx.x % TEAM;
    float values[K / TEAM], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < K / TEAM; i++) {
        values[i] = i * TEAM + member < p.key_dim ? widen(head[i * TEAM + member]) : 0.0f;
        squares += values[i] * values[i];
    }
    const float factor = length / sqrtf(sum_lanes<TEAM>(squares) + p.eps);
#pragma unroll
    for (int i = 0; i < K / TEAM; i++) to[i * TEAM + member] = values[i] * factor;
}

// A team works out all of a token's update that does not depend on the state.
template <int K> DEVICE void prepare(const DeltaRule& p, Update<K>& update, int token) {
    const int head = blockIdx.y, key_column = head / p.group * p.key_dim;
    rescale<K>(p, update.q, p.q.row(token) + key_column, p.scale);
    rescale<K>(p, update.k, p.k.row(token) + key_column, 1.0f);
    for (int team = threadIdx.x % TEAM; team < TEAMS; team += TEAM) {
        const int column = blockIdx.x * TEAMS + team;
        update.v[team] =
            column < p.value_dim ? widen(p.v.row(token)[head * p.value_dim + column]) : 0.0f;
    }
    if (threadIdx.x % TEAM > 0) return;
    const float a = widen(p.a.row(token)[head]) + p.dt_bias[head];
    const float softplus = fmaxf(a, 0.0f) + log1pf(expf(-fabsf(a)));
    update.decay = expf(-expf(p.a_log[head]) * softplus);
    update.beta = sigmoid(widen(p.b.row(token)[head]));
}

// A block takes 16 columns of head blockIdx.y. Its teams prepare 16 tokens side by side, so the
// steps that must run in order wait only for shared memory.
template <int K> DEVICE void delta_rule(const DeltaRule& p) {
    Update<K>* updates = shared_memory<Update<K>>();
    const int team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    const int own = blockIdx.x * TEAMS + team, column = blockIdx.y * p.value_dim + own;
    const int rows = own < p.value_dim ? p.key_dim : 0, stored_rows = *p.past > 0 ? rows : 0;
    float* state = p.state + (i64)column * p.key_dim + member;
    float s[K / TEAM];
#pragma unroll
    for (int i = 0; i < K / TEAM; i++)
        s[i] = i * TEAM + member < stored_rows ? state[i * TEAM] : 0.0f;

#pragma unroll 1
    for (int first = 0; first < p.tokens; first += TEAMS) {
        // Every lane must come to the shuffles, so spare teams repeat the last token.
        prepare(p, updates[team], min(first + team, p.tokens - 1));
        __syncthreads(); // the updates are ready
#pragma unroll 1
        for (int token = first; token < min(first + TEAMS, p.tokens); token++) {
            const Update<K>& update = updates[token - first];
            float known = 0.0f, y = 0.0f;
#pragma unroll
            for (int i = 0; i < K / TEAM; i++) {
                s[i] *= update.decay;
                known += s[i] * update.k[i * TEAM + member];
            }
            const float delta = update.beta * (update.v[team] - sum_lanes<TEAM>(known));
#pragma unroll
            for (int i = 0; i < K / TEAM; i++) {
                s[i] += update.k[i * TEAM + member] * delta;
                y += s[i] * update.q[i * TEAM + member];
            }
            y = sum_lanes<TEAM>(y);
            if (member == 0 && rows > 0) store(p.out.row(token) + column, y);
        }
        __syncthreads(); // the updates are free
    }
#pragma unroll
    for (int i = 0; i < K / TEAM; i++) {
        if (i * TEAM + member < rows) state[i * TEAM] = s[i];
    }
}

KERNEL(convolve, Convolve, 256, 1, convolve_span)
KERNEL(delta_rule_128, DeltaRule, THREADS, 1, delta_rule<128>)
KERNEL(delta_rule_256, DeltaRule, THREADS, 1, delta_rule<256>)
