// A decode step's matrix product in float32. A row's result depends neither on other rows nor on the threads.

#include "lanes.h"

enum { TILE = 6, PANEL = 16 };  // a tile's sums fill 12 of AVX2's 16 registers

// y[rows][outs] = x[rows][ins] . weight[outs][ins]^T, for few rows.
// A BLAS repacks the weight, which then costs more than the product. Here it streams from memory as it lies,
// while the next tile is fetched, and x is what is packed: into `panels`, of PANEL rows each.
void multiply_few_rows(const float *x, const float *weight, float *y, float *panels, int64_t rows, int64_t ins,
                       int64_t outs, int64_t threads) {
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
                const eight *panel = (const eight *)(panels + p * ins * PANEL);
                eight sums[TILE][2] = {0};
                for (int64_t i = 0; i < ins; i++, next += pace) {
                    __builtin_prefetch(next, 0, 2);
                    for (int t = 0; t < TILE; t++) {
                        sums[t][0] += w[t][i] * panel[2 * i];
                        sums[t][1] += w[t][i] * panel[2 * i + 1];
                    }
                }
                eight tile[TILE][2];  // a copy, since indexing `sums` by variables would keep it out of registers
                for (int t = 0; t < TILE; t++) tile[t][0] = sums[t][0], tile[t][1] = sums[t][1];
                for (int64_t r = 0; r < least(PANEL, rows - p * PANEL); r++)
                    for (int64_t t = 0; t < least(TILE, outs - out); t++)
                        y[(p * PANEL + r) * outs + out + t] = tile[t][r / 8][r % 8];
            }
        }
    }
}
