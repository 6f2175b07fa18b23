// The arguments of attention. A cache row holds one position, with each head padded to a multiple
// of eight values.
#pragma once
#include "prelude.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr int MAX_HEAD_DIM = 512;

struct Attention {
    View q;
    View k;
    View v;
    View out;
    const int* past; // positions cached before this pass
    // [heads, splits, value_dim + 2]: each split's weighted values, maximum and sum
    float* partials;
    const float* sinks; // a score for each head, or null
    int tokens;
    int heads;
    int group; // query heads to a KV head
    int head_dim;
    int head_stride;
    int value_dim;
    int value_stride;
    int window;
    int capacity;
    int splits;
    int ahead; // the later keys that a token sees: none if attention is causal
    // Softmax is taken in base two. The score of a product x is x * scale, with log2(e) in `scale`.
    // Under a soft cap it is cap * tanh(x * scale), with log2(e) in `cap`, which is otherwise 0.
    float scale;
    float cap;
    float temperature;
    int trained;

    // A token sees the keys in first_key .. end_key.
    DEVICE int first_key(int position) const { return max(position - window + 1, 0); }
    DEVICE int end_key(int position) const { return min(position + 1 + ahead, capacity); }

    DEVICE float scale_at(int position) const {
        if (temperature == 0.0f) return scale;
        return scale * (1.0f + temperature * log1pf((float)(position / trained)));
    }

    // What a head's sink adds to a sum of weights that were shifted by `top`. If that overflows,
    // the output is 0, as it should be.
    DEVICE float sink_weight(int head, float top) const {
        return sinks ? exp2f(sinks[head] * LOG2_E - top) : 0.0f;
    }
};
