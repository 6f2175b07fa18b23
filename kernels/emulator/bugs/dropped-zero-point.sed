# GEMV and GEMM treat every group as symmetric.
s/subtract_zero<BITS>(codes, zero);/subtract_zero<BITS>(codes, 0 * zero + (1u << (BITS - 1)));/
