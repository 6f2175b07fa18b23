// What only the vision tower needs. blockIdx.x is the row written.
#include "prelude.cuh"

struct LayerNorm {
    View x;
    View out;
    const float* weight;
    const float* bias; // or null
    int width;
    float eps;
};

// A warp takes a row. The mean is taken first, since the mean square less its square would cancel.
DEVICE void standardize_row(const LayerNorm& p) {
    const T* x = p.x.row(blockIdx.x);
    float sum = 0.0f, squares = 0.0f;
    for (int column = lane_id(); column < p.width; column += 32) sum += widen(x[column]);
    const float mean = sum_lanes<32>(sum) / p.width;
    for (int column = lane_id(); column < p.width; column += 32)
        squares += (widen(x[column]) - mean) * (widen(x[column]) - mean);
    const float scale = 1.0f / sqrtf(sum_lanes<32>(squares) / p.width + p.eps);
    for (int column = lane_id(); column < p.width; column += 32) {
        const float y = (widen(x[column]) - mean) * scale * p.weight[column];
        store(p.out.row(blockIdx.x) + column, p.bias ? y + p.bias[column] : y);
    }
}

struct Positions {
    View patches;
    View out;
    const float* table;
    i64 width;
};

// Row 0 is the class token, which the table holds whole.
DEVICE void place_row(const Positions& p) {
    const int row = blockIdx.x, column = grid_column();
    if (column >= p.width) return;
    const float patch = row > 0 ? widen(p.patches.row(row - 1)[column]) : 0.0f;
    store(p.out.row(row) + column, patch + p.table[row * p.width + column]);
}

struct Source {
    u32 input;
    u32 row;
};

struct MoveRows {
    View first;
    View second;
    View out;
    const Source* sources; // [rows, pieces]
    u32 first_rows;
    u32 second_rows;
    int pieces;
    int width; // of a piece
};

// Each piece of the output is a row of an input, or NaN if there is no such row.
DEVICE void move_row(const MoveRows& p) {
    const int column = grid_column();
    if (column >= p.pieces * p.width) return;
    const Source source = p.sources[(i64)blockIdx.x * p.pieces + column / p.width];
    const View from = source.input == 0 ? p.first : p.second;
    const bool exists = source.row < (source.input == 0 ? p.first_rows : p.second_rows);
    store(p.out.row(blockIdx.x) + column,
          exists ? widen(from.row(source.row)[column % p.width]) : not_a_number());
}

KERNEL(layer_norm, LayerNorm, 32, 1, standardize_row)
KERNEL(positions, Positions, 256, 1, place_row)
KERNEL(move_rows, MoveRows, 256, 1, move_row)
