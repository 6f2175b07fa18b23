// Compiles the kernel source SOURCE for the activation type T. The namespace keeps its names apart
// from those of the other modules.
#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <bit>

#include "emulator.h"

namespace {
#include SOURCE
}
