// The two kernels of a decode step on the CPU, in float32. native.py compiles them, and sets PAGE and DIM.
// In both, a row's result does not depend on the other rows or on the number of threads.

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float lanes __attribute__((vector_size(32), aligned(4)));
enum { TILE = 6, PANEL = 16 };  // a tile's sums fill 12 of AVX2's 16 registers

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// y[rows][outs] = x[rows][ins] . weight[outs][ins]^T, for few rows.
// A BLAS repacks the weight, which then costs more than the product. Here it streams from memory as it lies,
// while the next tile is fetched, and x is what is packed: into `panels`, of PANEL rows each.
void linear(const float *x, const float *weight, float *y, float *panels, int64_t rows, int64_t ins, int64_t outs,
            int64_t threads) {
    const int64_t count = (rows + PANEL - 1) / PANEL;
#pragma omp parallel num_threads(threads) if (ins * outs > 65536)
    {
#pragma omp for collapse(2)
        for (int64_t p = 0; p < count; p++)
            for (int64_t i = 0; i < ins; i++)
                for (int64_t r = 0; r < PANEL; r++)
                    panels[(p * ins + i) * PANEL + r] = x[least(p * PANEL + r, rows - 1) * ins + i];

#pragma omp for schedule(guided, 8)
        for (int64_t out = 0; out < outs; out += TILE) {
            const float *w[TILE];
            for (int t = 0; t < TILE; t++) w[t] = weight + least(out + t, outs - 1) * ins;
            const char *next = (const char *)(w[TILE - 1] + ins);
            const int64_t pace = (TILE * sizeof(float) + count - 1) / count;

            for (int64_t p = 0; p < count; p++) {
                const lanes *panel = (const lanes *)(panels + p * ins * PANEL);
                lanes sums[TILE][2] = {0};
                for (int64_t i = 0; i < ins; i++, next += pace) {
                    __builtin_prefetch(next, 0, 2);
                    for (int t = 0; t < TILE; t++) {
                        sums[t][0] += w[t][i] * panel[2 * i];
                        sums[t][1] += w[t][i] * panel[2 * i + 1];
                    }
                }
                lanes tile[TILE][2];  // a copy, since indexing `sums` by variables would keep it out of registers
                for (int t = 0; t < TILE; t++) tile[t][0] = sums[t][0], tile[t][1] = sums[t][1];
                for (int64_t r = 0; r < least(PANEL, rows - p * PANEL); r++)
                    for (int64_t t = 0; t < least(TILE, outs - out); t++)
                        y[(p * PANEL + r) * outs + out + t] = tile[t][r / 8][r % 8];
            }
        }
    }
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Unlike expf, it vectorises.
static inline float decay(float x) {
    x = x < -87 ? -87 : x;
    const int32_t n = (int32_t)(x * 1.44269504f - 0.5f), bits = (n + 127) << 23;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float power, series = 1;
    for (int k = 7; k; k--) series = 1 + series * r * (1.0f / k);
    memcpy(&power, &bits, sizeof power);
    return power * series;
}

// One head's softmax so far: the largest score, and sums of e^(score - top) without and with the values.
typedef struct { float top, total, sum[DIM]; } softmax;

static inline void read_page(softmax *s, const float *query, const float *keys, const float *values, int64_t from,
                             int64_t to, float scale, float softcap) {
    float scores[PAGE], top = s->top, total = 0;
    for (int64_t j = from; j < to; j++) {
        lanes dots = {0};
        for (int d = 0; d < DIM; d += 8) dots += *(const lanes *)(query + d) * *(const lanes *)(keys + j * DIM + d);
        scores[j] = scale * (((dots[0] + dots[4]) + (dots[1] + dots[5])) + ((dots[2] + dots[6]) + (dots[3] + dots[7])));
    }
    for (int64_t j = from; j < to && softcap; j++) scores[j] = softcap * tanhf(scores[j] / softcap);
    for (int64_t j = from; j < to; j++) top = scores[j] > top ? scores[j] : top;
#pragma omp simd reduction(+ : total)
    for (int64_t j = from; j < to; j++) total += scores[j] = decay(scores[j] - top);

    const float fade = decay(s->top - top);
    lanes sum[DIM / 8];
    for (int d = 0; d < DIM / 8; d++) sum[d] = fade * ((lanes *)s->sum)[d];
    for (int64_t j = from; j < to; j++)
        for (int d = 0; d < DIM / 8; d++) sum[d] += scores[j] * ((const lanes *)(values + j * DIM))[d];
    memcpy(s->sum, sum, sizeof sum);
    s->top = top, s->total = fade * s->total + total;
}

// Stores each row's new key and value in the last page of its path, and attends over that path, in place.
// Row r's pages are pages[bounds[r]] up to pages[bounds[r + 1]]. Pools are [page][kv_heads][PAGE][DIM].
void attend(const float *query, const float *key, const float *value, float *out, float *keys, float *values,
            const int64_t *pages, const int64_t *bounds, const int64_t *page_start, const int64_t *page_fill,
            int64_t rows, int64_t kv_heads, int64_t group, int64_t window, int64_t threads, float scale, float softcap) {
    // Siblings follow each other, so the pages that they share stay in the processor's cache.
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
    for (int64_t head = 0; head < kv_heads; head++)
        for (int64_t row = 0; row < rows; row++) {
            const int64_t own = row * kv_heads + head, last = pages[bounds[row + 1] - 1];
            const int64_t slot = ((last * kv_heads + head) * PAGE + page_fill[last] - 1) * DIM;
            memcpy(keys + slot, key + own * DIM, DIM * sizeof(float));
            memcpy(values + slot, value + own * DIM, DIM * sizeof(float));

            softmax heads[group];
            for (int64_t g = 0; g < group; g++) heads[g] = (softmax){.top = -INFINITY};
            const int64_t oldest = window ? page_start[last] + page_fill[last] - window : 0;
            for (int64_t at = bounds[row]; at < bounds[row + 1]; at++) {
                const int64_t page = pages[at], base = (page * kv_heads + head) * PAGE * DIM;
                const int64_t from = oldest > page_start[page] ? oldest - page_start[page] : 0;
                for (int64_t g = 0; g < group && from < page_fill[page]; g++)
                    read_page(heads + g, query + (own * group + g) * DIM, keys + base, values + base, from,
                              page_fill[page], scale, softcap);
            }
            for (int64_t g = 0; g < group; g++)
                for (int d = 0; d < DIM; d++) out[(own * group + g) * DIM + d] = heads[g].sum[d] / heads[g].total;
        }
}
