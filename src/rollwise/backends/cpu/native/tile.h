// Attention for a tile of queries that read the same keys. The queries lie across the lanes of two vectors, so keys
// and values are read in place, and a softmax needs no sum across lanes.
#pragma once
#include "lanes.h"

enum { TILE = 2 * LANES, RUN = 48 };  // queries, and the most keys that are read at once

typedef float across[TILE];

typedef struct {
    across query[DIM];  // times the scale of the scores
    across top, total;  // the largest score so far, and the sum of e^(score - top)
    across sum[DIM];    // the same sum, over the values
} tile;

INLINE void add_tile_rows(float *out, int64_t out_stride, const int height, const float *a, int64_t a_stride,
                          int64_t a_step, const float *b, int64_t b_step, int64_t depth) {
    floats sums[6][2];
    for (int r = 0; r < height; r++)
        for (int v = 0; v < 2; v++) sums[r][v] = ((floats *)(out + r * out_stride))[v];
    for (int64_t k = 0; k < depth; k++)
        for (int r = 0; r < height; r++)
            for (int v = 0; v < 2; v++) sums[r][v] += a[r * a_stride + k * a_step] * ((const floats *)(b + k * b_step))[v];
    for (int r = 0; r < height; r++)
        for (int v = 0; v < 2; v++) ((floats *)(out + r * out_stride))[v] = sums[r][v];
}

// out[r][0..TILE] += the sum over k of a[r * a_stride + k * a_step] * b[k * b_step][0..TILE]
INLINE void add_tile_product(float *out, int64_t out_stride, int64_t rows, const float *a, int64_t a_stride,
                             int64_t a_step, const float *b, int64_t b_step, int64_t depth) {
    int64_t r = 0;
    for (; rows - r >= 6 && rows - r != 8; r += 6)
        add_tile_rows(out + r * out_stride, out_stride, 6, a + r * a_stride, a_stride, a_step, b, b_step, depth);
    for (; rows - r >= 4; r += 4)
        add_tile_rows(out + r * out_stride, out_stride, 4, a + r * a_stride, a_stride, a_step, b, b_step, depth);
    for (; r < rows; r++)
        add_tile_rows(out + r * out_stride, out_stride, 1, a + r * a_stride, a_stride, a_step, b, b_step, depth);
}

// The products of `count` vectors of [count][DIM] with those of the lanes.
static void products_with_lanes(across *out, const float *vectors, const across *lanes, int64_t count) {
    memset(out, 0, count * sizeof(across));
    add_tile_product(*out, TILE, count, vectors, DIM, 1, *lanes, TILE, DIM);
}

// Adds to each lane's vector its weighted sum of `count` vectors.
static void add_weighted(across *lanes, const float *vectors, const across *weights, int64_t count) {
    add_tile_product(*lanes, TILE, DIM, vectors, 1, DIM, *weights, TILE, count);
}

INLINE void set_lane(across *lanes, int lane, const float *vector, float factor) {
    for (int d = 0; d < DIM; d++) lanes[d][lane] = vector[d] * factor;
}

INLINE void get_lane(const across *lanes, int lane, float *vector, float factor) {
    for (int d = 0; d < DIM; d++) vector[d] = lanes[d][lane] * factor;
}

INLINE void clear_tile(tile *t) {
    memset(t, 0, sizeof *t);
    for (int lane = 0; lane < TILE; lane++) t->top[lane] = -1e30f;
}

// Takes `count` more scores, with their values, into the softmax. The scores are overwritten.
static void absorb(tile *t, across *scores, const float *values, int64_t count) {
    across top, fade;
    memcpy(top, t->top, sizeof top);
    for (int64_t j = 0; j < count; j++)
#pragma omp simd
        for (int lane = 0; lane < TILE; lane++) top[lane] = scores[j][lane] > top[lane] ? scores[j][lane] : top[lane];
#pragma omp simd
    for (int lane = 0; lane < TILE; lane++) {
        fade[lane] = decay(t->top[lane] - top[lane]);
        t->top[lane] = top[lane];
        t->total[lane] *= fade[lane];
    }
    for (int64_t j = 0; j < count; j++)
#pragma omp simd
        for (int lane = 0; lane < TILE; lane++) t->total[lane] += scores[j][lane] = decay(scores[j][lane] - top[lane]);
    for (int d = 0; d < DIM; d++)
#pragma omp simd
        for (int lane = 0; lane < TILE; lane++) t->sum[d][lane] *= fade[lane];
    add_weighted(t->sum, values, scores, count);
}
