// Panels for vector instructions. A line holds two neighbouring columns of each row.
#include "panel.h"

enum { GRAIN = 2 };                               // columns that are stored together
enum { STRIDE = 128, CACHED_BYTES = 160 << 10 };  // lines that fit the first cache, and bytes that fit the second

// Adds, in each lane, the two products of its 16-bit halves.
INLINE integers add_products(integers sum, integers a, integers b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (integers)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVXVNNI__)
    return (integers)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif LANES == 16 ? defined(__AVX512BW__) : defined(__AVX2__)
    integers products;  // as one statement, or the compiler makes all products first and runs out of registers
    __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE int32_t pair(float first, float second) {
    return (int32_t)((uint32_t)(int32_t)rintf(second) << 16 | ((uint32_t)(int32_t)rintf(first) & 0xFFFF));
}

// Rounds row `r` of a panel.
INLINE void round_row(const float *x, float factor, int64_t depth, line *out, int64_t r) {
    int32_t pairs[SLAB / 2];
#pragma omp simd
    for (int64_t k = 0; k < depth / 2; k++) pairs[k] = pair(x[2 * k] * factor, x[2 * k + 1] * factor);
    if (depth % 2) pairs[depth / 2] = pair(x[depth - 1] * factor, 0);
    for (int64_t k = 0; k < blocks_of(2, depth); k++) out[k].words[r] = pairs[k];
}

// Rounds several panels, which lie `lines` apart, of a matrix whose columns lie `stride` apart.
INLINE void round_columns(const float *x, int64_t stride, const float *factors, int64_t rows, int64_t depth, line *out,
                          int64_t lines) {
    int32_t pairs[rows + PANEL];
    memset(pairs, 0, sizeof pairs);
    for (int64_t k = 0; k < depth; k += 2) {
        const float *first = x + k * stride, *second = k + 1 < depth ? first + stride : first;
        const float present = k + 1 < depth;
#pragma omp simd
        for (int64_t r = 0; r < rows; r++) pairs[r] = pair(first[r] * factors[r], second[r] * factors[r] * present);
        for (int64_t p = 0; p * PANEL < rows; p++) memcpy(out + p * lines + k / 2, pairs + p * PANEL, sizeof(line));
    }
}

// Vectors read both operands in one layout, and need no setting up.
INLINE void turn(line *panel, int64_t count) {}
INLINE void begin_products(void) {}
INLINE void end_products(void) {}

// Adds `count` lines to `height` rows of a block, whose sums stay in registers. It fetches `ahead` meanwhile.
INLINE void add_rows(line *block, int first, const int height, const line *left, const line *right, int64_t count,
                     const char *ahead) {
    integers sums[PANEL][VECTORS];
    for (int r = 0; r < height; r++)
        for (int v = 0; v < VECTORS; v++) sums[r][v] = block[first + r].vectors[v];
#pragma GCC unroll 2
    for (int64_t k = 0; k < count; k++) {
        if (ahead) __builtin_prefetch(ahead + k * sizeof(line), 0, 2);
        for (int r = 0; r < height; r++)
            for (int v = 0; v < VECTORS; v++)
                sums[r][v] = add_products(sums[r][v], (integers){0} + left[k].words[first + r], right[k].vectors[v]);
    }
    for (int r = 0; r < height; r++)
        for (int v = 0; v < VECTORS; v++) block[first + r].vectors[v] = sums[r][v];
}

// The integer products of a slab of two panels, for the first `rows` of the left one.
static void multiply_panels(line *block, int64_t rows, const line *left, const line *right, int64_t count, int is_new) {
    memset(block, 0, PANEL * sizeof(line));
    for (int64_t k = 0; k < count; k += STRIDE) {
        const int64_t steps = least(STRIDE, count - k);
        const char *ahead = is_new ? (const char *)(right + k + steps) : 0;
#if LANES == 16
        add_rows(block, 0, 16, left + k, right + k, steps, ahead);
#else
        add_rows(block, 0, 5, left + k, right + k, steps, ahead);
        if (rows > 5) add_rows(block, 5, 5, left + k, right + k, steps, 0);
        if (rows > 10) add_rows(block, 10, 6, left + k, right + k, steps, 0);
#endif
    }
}
