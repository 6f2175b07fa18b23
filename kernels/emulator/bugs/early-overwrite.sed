# Attention loads the next values while slower warps still read these.
/__syncthreads(); \/\/ V is free/d
