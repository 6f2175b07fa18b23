# Only the lanes that store a sum come to RMSNorm's barrier.
s/__syncthreads(); \/\/ every warp's squares are in/if (lane_id() == 0) __syncthreads();/
