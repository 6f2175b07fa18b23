// The gate functions of an MLP.
#pragma once
#include "prelude.cuh"

enum Activation { SILU, GELU_TANH, GELU_ERF };

DEVICE float activate(int activation, float x) {
    if (activation == GELU_ERF) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    // (1 + tanh u) / 2 is sigmoid(2u), so the other two share one formula.
    const float logit = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1.0f + expf(-logit));
}
