// The two ends of a mixture of experts. The products between them are the usual kernels, which
// read from `Batch` whose matrix to take, so the host never learns the routes.
#include "candidate.cuh"
#include "routes.cuh"

constexpr int MAX_EXPERTS = 1024;

struct Route {
    View logits;
    Choice* choices; // [tokens, top_k]
    Origin* origins;
    Batch* batches;
    int tokens;
    int experts;
    int top_k;
    int normalize;
    int batch_size;
    int batch_count;
};

// One warp picks a token's experts, from the highest logit down.
DEVICE void choose(const Route& p, int token) {
    const T* logits = p.logits.row(token);
    Choice* choices = p.choices + token * p.top_k;
    Candidate last = Candidate::none();
    float top = 0.0f, total = 0.0f;
    for (int rank = 0; rank < p.top_k; rank++) {
        Candidate best = Candidate::none();
        for (int expert = lane_id(); expert < p.experts; expert += 32) {
            const Candidate candidate = {widen(logits[expert]), (u32)expert};
            if (rank == 0 || last.beats(candidate)) best.consider(candidate);
        }
        best.consider_warp();
        last = best;
        if (rank == 0) top = best.logit;
        const float weight = expf(best.logit - top);
        total += weight;
        if (lane_id() == 0) choices[rank] = {(int)best.id, 0, weight};
    }
    if (!p.normalize) {
        total = 0.0f;
        for (int expert = lane_id(); expert < p.experts; expert += 32)
            total += expf(widen(logits[expert]) - top);
        total = sum_lanes<32>(total);
    }
    if (lane_id() > 0) return;
    for (int rank = 0; rank < p.top_k; rank++) choices[rank].weight /= total;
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
