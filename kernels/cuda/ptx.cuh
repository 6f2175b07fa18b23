// Every line of inline PTX. Each function has a host version in emulator/host_intrinsics.h.
#pragma once

#define DEVICE __device__ __forceinline__

// Defines an entry point that passes its one argument to the function named last.
#define KERNEL(name, Params, threads, blocks_per_sm, ...)                                       \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) name(const Params p) { \
        __VA_ARGS__(p);                                                                         \
    }

extern __shared__ uint4 dynamic_shared[];

template <class T> DEVICE T* shared_memory() { return reinterpret_cast<T*>(dynamic_shared); }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Rounds two values into one register. PTX names the upper half first.
DEVICE u32 pack(f16, float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack(bf16, float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// a * b + c on both halves. Subnormals are kept.
DEVICE u32 fma_pair(f16, u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE u32 fma_pair(bf16, u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// (a & b) | c in one instruction. The compiler spends two when b and c are constants.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
    return bits;
}

// Starts copying `bytes` to shared memory, and zeroes the rest of the 16. For no bytes,
// `from` is not read.
DEVICE void copy_async_16(void* to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

DEVICE void copy_async_4(void* to, const void* from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest PENDING groups of this thread's copies.
template <int PENDING> DEVICE void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
// Lane 4g + t receives, in to[m], columns 2t and 2t + 1 of row g.
DEVICE void load_matrices(u32* to, const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, but lane 4g + t receives rows 2t and 2t + 1 of column g.
DEVICE void load_matrices_transposed(u32* to, const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// C[16, 8] += A[16, 16] B[16, 8] across a warp. Lane 4g + t holds (PTX ISA, "Matrix Fragments
// for mma.m16n8k16 with floating point type"):
//
//   a[0] = A[g,     2t, 2t + 1]    a[2] = A[g,     2t + 8, 2t + 9]
//   a[1] = A[g + 8, 2t, 2t + 1]    a[3] = A[g + 8, 2t + 8, 2t + 9]
//   b[0] = B[2t, 2t + 1, g]        b[1] = B[2t + 8, 2t + 9, g]
//   c[0], c[1] = C[g, 2t, 2t + 1]  c[2], c[3] = C[g + 8, 2t, 2t + 1]
#define DEFINE_MMA(T)                                                                     \
    DEVICE void mma(T, float* c, const u32* a, const u32* b) {                            \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "           \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                     \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
    }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)
