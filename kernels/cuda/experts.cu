// The two ends of a mixture of experts. The products between them are the usual kernels, which
// read from `Batch` whose matrix to take, so the host never learns the routes.
#include "activation.cuh"
#include "candidate.cuh"
#include "routes.cuh"

constexpr int MAX_EXPERTS = 1024;

enum Scoring { BY_SOFTMAX, BY_SIGMOID };

struct Route {
    View logits;
    Choice* choices; // [tokens, top_k]
    Origin* origins;
    Batch* batches;
    const float* choice_bias;   // or null
    const float* weight_scales; // or null
    int tokens;
    int experts;
    int top_k;
    int normalize;
    int scoring;
    int groups; // at most 32, unless all are open
    int top_groups;
    float scale;
    int batch_size;
    int batch_count;
};

// The scores of one token's experts. A whole warp makes it.
struct Scores {
    const Route& p;
    const T* logits;
    float top = 0.0f, total = 1.0f; // of the softmax

    DEVICE Scores(const Route& p, int token) : p(p), logits(p.logits.row(token)) {
        if (p.scoring != BY_SOFTMAX) return;
        float highest = negative_infinity(), sum = 0.0f;
        for (int expert = lane_id(); expert < p.experts; expert += 32)
            highest = fmaxf(highest, widen(logits[expert]));
        top = max_lanes<32>(highest);
        for (int expert = lane_id(); expert < p.experts; expert += 32) sum += mass(expert);
        total = sum_lanes<32>(sum);
    }

    // The score times `total`.
    DEVICE float mass(int expert) const {
        const float logit = widen(logits[expert]);
        return p.scoring == BY_SOFTMAX ? expf(logit - top) : sigmoid(logit);
    }

    // What the choice goes by. A plain softmax has the order of its logits, which cannot underflow.
    DEVICE Candidate candidate(int expert) const {
        if (p.scoring == BY_SOFTMAX && !p.choice_bias) return {widen(logits[expert]), (u32)expert};
        return {mass(expert) / total + (p.choice_bias ? p.choice_bias[expert] : 0.0f), (u32)expert};
    }
};

// A bit for each group that the token may choose from. Lane g sums the best two of group g.
DEVICE u32 open_groups(const Route& p, const Scores& scores) {
    if (p.top_groups == p.groups) return ~0u;
    const int size = p.experts / p.groups, group = lane_id();
    Candidate own = Candidate::none();
    if (group < p.groups) {
        Candidate first = Candidate::none(), second = Candidate::none();
        for (int expert = group * size; expert < (group + 1) * size; expert++) {
            const Candidate next = scores.candidate(expert);
            second.consider(next.beats(first) ? first : next);
            first.consider(next);
        }
        own = {first.logit + second.logit, (u32)group};
    }
    u32 open = 0;
    for (int rank = 0; rank < p.top_groups; rank++) {
        Candidate best = open >> group & 1 ? Candidate::none() : own;
        best.consider_warp();
        open |= 1u << best.id;
    }
    return open;
}

// One warp picks a token's experts, from the best down.
DEVICE void choose(const Route& p, int token) {
    constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
    const Scores scores(p, token);
    const u32 open = open_groups(p, scores);
    const int size = p.experts / p.groups;
    Choice* choices = p.choices + token * p.top_k;
    Candidate last = Candidate::none();
    float chosen = 0.0f;
    for (int rank = 0; rank < p.top_k; rank++) {
        Candidate best = Candidate::none();
        for (int expert = lane_id(); expert < p.experts; expert += 32) {
            if (open != ~0u && !(open >> expert / size & 1)) continue;
            const Candidate candidate = scores.candidate(expert);
            if (rank == 0 || last.beats(candidate)) best.consider(candidate);
        }
        best.consider_warp();
        last = best;
        const float mass = scores.mass(best.id);
        chosen += mass;
        if (lane_id() == 0) choices[rank] = {(int)best.id, 0, mass};
    }
    if (lane_id() > 0) return;
    const float total = p.normalize ? fmaxf(chosen, SMALLEST_NORMAL) : scores.total;
    for (int rank = 0; rank < p.top_k; rank++) {
        Choice& choice = choices[rank];
        choice.weight = choice.weight / total * p.scale;
        if (p.weight_scales) choice.weight *= p.weight_scales[choice.expert];
    }
}

// One block. Its warps share out the tokens, and then a thread for each expert lays out its rows.
DEVICE void route_tokens(const Route& p) {
    for (int token = warp_id(); token < p.tokens; token += blockDim.x / 32) choose(p, token);
    for (int batch = threadIdx.x; batch < p.batch_count; batch += blockDim.x) p.batches[batch] = {};
    __syncthreads(); // every token has chosen

    struct Share {
        int rows, batches;
    }* shares = shared_memory<Share>();
    const int expert = threadIdx.x, choices = p.tokens * p.top_k;
    int rows = 0;
    if (expert < p.experts) {
        for (int i = 0; i < choices; i++) rows += p.choices[i].expert == expert;
        shares[expert] = {rows, (rows + p.batch_size - 1) / p.batch_size};
    }
    __syncthreads(); // every expert has counted
    if (rows == 0) return;

    int row = 0, batch = 0;
    for (int earlier = 0; earlier < expert; earlier++) {
        row += shares[earlier].rows;
        batch += shares[earlier].batches;
    }
    for (int done = 0; done < rows; done += p.batch_size)
        p.batches[batch++] = {expert, row + done, min(rows - done, p.batch_size)};
    for (int i = 0; i < choices; i++) {
        if (p.choices[i].expert != expert) continue;
        p.choices[i].row = row;
        p.origins[row++] = {expert, i / p.top_k};
    }
}

struct Mix {
    View rows;
    View out;
    const Choice* choices;
    int top_k;
    int width;
};

// Sums the weighted rows of token blockIdx.x.
DEVICE void mix_rows(const Mix& p) {
    const int column = grid_column();
    if (column >= p.width) return;
    float sum = 0.0f;
    for (int rank = 0; rank < p.top_k; rank++) {
        const Choice choice = p.choices[blockIdx.x * p.top_k + rank];
        sum += choice.weight * widen(p.rows.row(choice.row)[column]);
    }
    store(p.out.row(blockIdx.x) + column, sum);
}

KERNEL(route, Route, MAX_EXPERTS, 1, route_tokens)
KERNEL(mix, Mix, 256, 1, mix_rows)
