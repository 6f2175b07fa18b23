// The arguments of attention. A cache row holds one position, with each head padded to a multiple
// of eight values.
#pragma once
#include "prelude.cuh"

struct Attention {
    View q;
    View k;
    View v;
    View out;
    const int* past; // positions cached before this pass
    float* partials; // [heads, splits, head_dim + 2]: each split's weighted values, maximum and sum
    int tokens;
    int heads;
    int group; // query heads to a KV head
    int head_dim;
    int head_stride;
    int window;
    int capacity;
    int splits;
    float scale_log2; // the scale times log2(e): softmax is taken in base two
    int ahead;        // the later keys that a token sees: none if attention is causal

    // A token sees the keys in first_key .. end_key.
    DEVICE int first_key(int position) const { return max(position - window + 1, 0); }
    DEVICE int end_key(int position) const { return min(position + 1 + ahead, capacity); }
};
