// The gate functions.
#pragma once
#include "prelude.cuh"

enum Activation { SILU, GELU_TANH, GELU_ERF, SIGMOID };

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE float activate(int activation, float x) {
    if (activation == GELU_ERF) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    // (1 + tanh u) / 2 is sigmoid(2u), so the others share one formula.
    const float logit = activation == GELU_TANH ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    return (activation == SIGMOID ? 1.0f : x) / (1.0f + expf(-logit));
}

// gpt-oss's SwiGLU. It compares, since fminf and fmaxf would drop a NaN.
DEVICE float clamped_swiglu(float gate, float up, float alpha, float limit) {
    if (gate > limit) gate = limit;
    if (fabsf(up) > limit) up = copysignf(limit, up);
    return gate * sigmoid(alpha * gate) * (up + 1.0f);
}
