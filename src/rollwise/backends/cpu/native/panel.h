// An operand of int16.c is [panels][lines], for PANEL rows at a time. Each slab begins with a line of its rows' scales.
// pairs.h and tiles.h each lay out the other lines for their instructions, and multiply two panels. If the right one
// `is_new` to the cache, they fetch what follows it meanwhile.
#pragma once
#include "lanes.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { PANEL = 16, SLAB = 2048, SLAB_LINES = SLAB / 2 + 1, VECTORS = PANEL / LANES };

typedef union {
    int32_t words[PANEL];
    float scales[PANEL];
    integers vectors[VECTORS];
    int8_t bytes[4 * PANEL];
} line;
