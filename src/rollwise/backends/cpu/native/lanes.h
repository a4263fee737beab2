// What all kernels share. library.py sets PAGE, the tokens of a cache page, and DIM, the width of a head.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512BW__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float eight __attribute__((vector_size(32), aligned(4)));

enum { WORTH_THREADS = 1 << 15 };  // elements; with fewer, waking a thread costs more than it saves

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t blocks_of(int64_t size, int64_t count) { return (count + size - 1) / size; }

typedef union {
    float value;
    uint32_t bits;
} word;

// `condition ? a : b`, in a form that the compiler does not turn into a jump, which would keep a loop from vectorising.
INLINE float pick(int condition, float a, float b) {
    const uint32_t mask = -(uint32_t)condition;
    return (word){.bits = ((word){a}.bits & mask) | ((word){b}.bits & ~mask)}.value;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is 0 where that would underflow.
INLINE float decay(float x) {
    const float bounded = pick(x < -80, -80, x);
    const int32_t n = (int32_t)(bounded * 1.44269504f - 0.5f);
    const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1;
    series = series * r + 1;
    return pick(x < -80, 0, series * (word){.bits = (uint32_t)(n + 127) << 23}.value);
}

INLINE float sigmoid(float x) {
    const float small = decay(-fabsf(x));
    return pick(x < 0, small, 1) / (1 + small);
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    floats sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        for (int v = 0; v < 4; v++) sums[v] += ((const floats *)(a + i))[v] * ((const floats *)(b + i))[v];
    const floats total = sums[0] + sums[1] + sums[2] + sums[3];
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += total[lane];
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}
