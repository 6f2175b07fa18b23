// What the emulated driver, its scheduler and the host's intrinsics know of each other.
#pragma once
#include <cstddef>
#include <cstdint>

namespace emulator {

struct Dim {
    unsigned x, y, z;
};

// One compiled entry point. Constructing it registers it.
struct Kernel {
    Kernel(const char* module, const char* name, void (*run)(const void*), size_t params_size,
           unsigned max_threads);

    const char* module;
    const char* name;
    void (*run)(const void* params);
    size_t params_size;
    unsigned max_threads;
    size_t max_shared = 48 << 10; // until cuFuncSetAttribute raises it
};

// Where the running thread is.
extern Dim thread_index, block_index, block_size, grid_size;
extern void* shared;

// Reports a fault that would be undefined behaviour on a device, and aborts.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Maps `size` bytes of NaNs, aligned to 16 and with a guard page on either side.
void* map_guarded(size_t size);
void unmap_guarded(void* start, size_t size);

void run_grid(const Kernel& kernel, const void* params, Dim grid, unsigned threads,
              size_t shared_size);

// Waits until all 32 lanes have come to this source line. Then `action` runs once, on all their
// operands.
using WarpAction = void (*)(void* const* operands);
void meet_warp(WarpAction action, void* operand, int line);
void meet_block(int line);

// cp.async. The destination reads as NaN until the copy has been waited for.
void start_copy(void* to, const void* from, int size, int bytes);
void commit_copies();
void wait_copies(int pending);

void check_shared(const void* pointer, size_t size);

// mma.m16n8k16 and ldmatrix.x4, as warp actions.
struct Mma {
    float* c;
    const uint32_t* a;
    const uint32_t* b;
};
struct LoadMatrices {
    uint32_t* to;
    const void* row;
};
void mma_f16(void* const* operands);
void mma_bf16(void* const* operands);
void load_matrices(void* const* operands);
void load_matrices_transposed(void* const* operands);

} // namespace emulator
