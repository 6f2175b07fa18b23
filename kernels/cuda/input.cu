// Prepares the input of a product. blockIdx.x is the row written.
#include "prelude.cuh"
#include "routes.cuh"

enum Code { UNQUANTIZED, INTEGER, E4M3, E2M1 };
enum Scaling { STATIC, SYMMETRIC, ASYMMETRIC, E4M3_TIMES, POWER_OF_TWO };

// What one matrix needs done.
struct Input {
    const int* sources;         // of each column, with -1 for padding; or null
    const float* column_scales; // or null
    int columns;                // once gathered
    int code;
    int scaling;
    int group;
    float lowest, highest; // codes
    float scale, zero;     // calibrated
};

struct Prepare {
    View x;
    View out;
    Input input;
    // If not null, each row is prepared for its expert.
    const Origin* origins;
    const Input* experts;
    int width;
    int by_token; // whether `x` has a row for each token, and not for each choice

    DEVICE Input own() const { return origins ? experts[origins[blockIdx.x].expert] : input; }
    DEVICE const T* source() const {
        return x.row(by_token ? origins[blockIdx.x].token : blockIdx.x);
    }
};

// Scales the columns, and puts them in the order of a matrix whose groups were sorted or padded.
DEVICE void gather_row(const Prepare& p) {
    const Input input = p.own();
    const int column = grid_column();
    if (column >= input.columns) return;
    const int source = input.sources ? input.sources[column] : column;
    float value = source < 0 ? 0.0f : widen(p.source()[source]);
    if (input.column_scales && source >= 0) value *= input.column_scales[source];
    store(p.out.row(blockIdx.x) + column, value);
}

// Rounds to a float with `mantissa` bits whose smallest normal number is 2^min_exponent.
DEVICE float round_float(float x, int mantissa, int min_exponent) {
    const int exponent = max((int)(__float_as_uint(x) >> 23 & 0xff), 127 + min_exponent);
    const float step = __uint_as_float((exponent - mantissa) << 23);
    return rintf(x / step) * step;
}

// The scale and the zero point of a group whose values, and zero, lie from `low` to `high`.
DEVICE float2 choose_scale(const Input& q, float low, float high) {
    const float largest = fmaxf(high, -low), range = q.highest - q.lowest;
    const float symmetric = largest / (range / 2.0f), asymmetric = (high - low) / range;
    switch (q.scaling) {
    case STATIC: return {q.scale, q.zero};
    case SYMMETRIC: return {symmetric, 0.0f};
    case ASYMMETRIC: return {asymmetric, rintf(q.lowest - low / asymmetric)};
    case E4M3_TIMES:
        return {round_float(fminf(symmetric / q.scale, 448.0f), 3, -6) * q.scale, 0.0f};
    }
    // From 1.75 times a power of two, the carry reaches the exponent.
    return {__uint_as_float((__float_as_uint(largest) + (1u << 21)) & 0x7f800000u) / 4.0f, 0.0f};
}

// What the code for `x` decodes to. NaN stays NaN.
DEVICE float through_code(const Input& q, float x, float scale, float zero) {
    if (q.code == UNQUANTIZED) return x;
    float code = x / scale + zero;
    code = code < q.lowest ? q.lowest : code > q.highest ? q.highest : code;
    code = q.code == INTEGER ? rintf(code)
           : q.code == E4M3  ? round_float(code, 3, -6)
                             : round_float(code, 1, 0);
    return scale == 0.0f ? 0.0f : (code - zero) * scale;
}

// Simulates activation quantization. A warp takes a group at a time.
DEVICE void quantize_row(const Prepare& p) {
    const Input q = p.own();
    const T* x = p.source();
    const int warps = blockDim.x / 32;
    for (int first = warp_id() * q.group; first < p.width; first += warps * q.group) {
        const int end = min(first + q.group, p.width);
        float low = 0.0f, high = 0.0f;
        for (int column = first + lane_id(); column < end; column += 32) {
            low = fminf(low, widen(x[column]));
            high = fmaxf(high, widen(x[column]));
        }
        low = -max_lanes<32>(-low);
        high = max_lanes<32>(high);
        const float2 chosen = choose_scale(q, low, high);
        for (int column = first + lane_id(); column < end; column += 32)
            store(p.out.row(blockIdx.x) + column,
                  through_code(q, widen(x[column]), chosen.x, chosen.y));
    }
}

KERNEL(gather, Prepare, 256, 1, gather_row)
KERNEL(quantize, Prepare, 256, 1, quantize_row)
