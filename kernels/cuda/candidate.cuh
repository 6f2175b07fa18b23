// The order in which argmax and the router choose among logits.
#pragma once
#include "prelude.cuh"

struct Candidate {
    float logit;
    u32 id;

    static DEVICE Candidate none() { return {negative_infinity(), 0xffffffffu}; }

    // NaN beats every number, so that the host sees it. Among equals the lowest id wins.
    DEVICE bool beats(Candidate other) const {
        const bool nan = logit != logit, other_nan = other.logit != other.logit;
        const bool equal = logit == other.logit || (nan && other_nan);
        return equal ? id < other.id : nan || logit > other.logit;
    }

    DEVICE void consider(Candidate other) {
        if (other.beats(*this)) *this = other;
    }

    DEVICE void consider_warp() {
#pragma unroll
        for (int mask = 1; mask < 32; mask *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, logit, mask);
            consider({other, __shfl_xor_sync(ALL_LANES, id, mask)});
        }
    }
};
