# RMSNorm adds up the warps' sums without waiting for them.
/__syncthreads(); \/\/ every warp's squares are in/d
