// Matrix products in 16-bit integers, which x86 processors multiply at twice their rate for float32.
//
// Each row of an operand is scaled to a Euclidean length just below 2^15, and rounded. By Cauchy-Schwarz no sum of
// products can then overflow 32 bits, and a typical element keeps about 11 bits, where bfloat16 keeps 8. A long row is
// scaled in slabs, so that this holds at any depth. A row's result depends neither on other rows nor on the threads.

#include "lanes.h"
#if defined(TILES) && defined(__AMX_INT8__) && defined(__AVX512VL__) && LANES == 16
#include "tiles.h"
#else
#include "pairs.h"
#endif

static const float LENGTH = 32700;  // rounding adds at most sqrt(SLAB) / 2

INLINE float scale_for(float squares) { return sqrtf(squares + 1e-30f) / LENGTH; }

// The lines of a panel with this many columns.
int int16_lines(int64_t depth) { return blocks_of(GRAIN, depth) * GRAIN / 2 + blocks_of(SLAB, depth); }

// One slab of one panel, from a matrix whose rows lie `stride` apart.
static void pack_rows(const float *x, int64_t stride, int64_t rows, int64_t depth, line *out) {
    for (int64_t r = 0; r < rows; r++, x += stride)
        round_row(x, 1 / (out->scales[r] = scale_for(dot(x, x, depth))), depth, out + 1, r);
}

// The same for several panels, from a matrix whose columns lie `stride` apart.
static void pack_columns(const float *x, int64_t stride, int64_t rows, int64_t depth, line *out, int64_t lines) {
    float factors[rows + PANEL];
    memset(factors, 0, sizeof factors);
    for (int64_t k = 0; k < depth; k++)
#pragma omp simd
        for (int64_t r = 0; r < rows; r++) factors[r] += x[k * stride + r] * x[k * stride + r];
    for (int64_t r = 0; r < rows; r++) factors[r] = 1 / (out[r / PANEL * lines].scales[r % PANEL] = scale_for(factors[r]));
    round_columns(x, stride, factors, rows, depth, out + 1, lines);
}

// x is [rows][depth], and one of its strides is 1. What the last panel holds beyond the last row is never stored.
void pack_int16(const float *x, line *out, int64_t rows, int64_t depth, int64_t row_stride, int64_t column_stride,
                int64_t is_left, int64_t threads) {
    const int by_rows = column_stride == 1;
    const int64_t lines = int16_lines(depth), together = by_rows ? PANEL : 6 * PANEL;
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads) if (rows * depth > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row += together)
        for (int64_t k = 0; k < depth; k += SLAB) {
            const int64_t height = least(together, rows - row), width = least(SLAB, depth - k);
            const float *from = x + row * row_stride + k * column_stride;
            line *to = out + row / PANEL * lines + k / SLAB * SLAB_LINES;
            if (by_rows)
                pack_rows(from, row_stride, height, width, to);
            else
                pack_columns(from, column_stride, height, width, to, lines);
            if (by_rows != is_left)
                for (int64_t p = 0; p * PANEL < height; p++) turn(to + p * lines + 1, int16_lines(width) - 1);
        }
}

// out[rows][columns] = base + left . right^T. `base` may be null, or `out` itself, or with a stride of 0 one row.
void multiply_int16(const line *left, const line *right, float *out, const float *base, int64_t rows, int64_t columns,
                    int64_t lines, int64_t out_stride, int64_t base_stride, int64_t threads) {
    // A chunk of the left operand stays in the cache while the right one streams past it.
    const int64_t fitting = CACHED_BYTES / (least(lines, SLAB_LINES) * sizeof(line)) * PANEL;
    const int64_t chunk = blocks_of(PANEL, blocks_of(blocks_of(fitting, rows), rows)) * PANEL;
#pragma omp parallel num_threads(threads) if (rows * columns * lines > 8 * WORTH_THREADS)
    for (int64_t slab = 0; slab < lines; slab += SLAB_LINES) {
        const int64_t count = least(SLAB_LINES, lines - slab) - 1, from_stride = slab ? out_stride : base_stride;
        const float *from = slab ? out : base;
        begin_products();
#pragma omp for collapse(2) schedule(guided)
        for (int64_t first = 0; first < rows; first += chunk)
            for (int64_t column = 0; column < columns; column += PANEL)
                for (int64_t row = first; row < least(first + chunk, rows); row += PANEL) {
                    const line *a = left + row / PANEL * lines + slab, *b = right + column / PANEL * lines + slab;
                    const int64_t height = least(PANEL, rows - row), width = least(PANEL, columns - column);
                    for (int64_t r = 0; r < height; r++) __builtin_prefetch(out + (row + r) * out_stride + column, 1, 2);
                    line block[PANEL] __attribute__((aligned(64)));
                    multiply_panels(block, height, a + 1, b + 1, count, row == first);
                    for (int64_t r = 0; r < height; r++) {
                        float *to = out + (row + r) * out_stride + column;
                        const float *start = from ? from + (row + r) * from_stride + column : 0;
#pragma omp simd simdlen(LANES)
                        for (int64_t c = 0; c < width; c++)
                            to[c] = (start ? start[c] : 0) + block[r].words[c] * a->scales[r] * b->scales[c];
                    }
                }
        end_products();
    }
}
