// What a Llama layer does between its matrix products, forward and backward, each in one pass over memory.

#include "lanes.h"

enum { SUMMED_ROWS = 32 };

INLINE float inverse_rms(const float *x, int64_t width, float epsilon) {
    return 1 / sqrtf(dot(x, x, width) / width + epsilon);
}

void norm(const float *x, const float *weight, float *y, int64_t rows, int64_t width, int64_t threads, float epsilon) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t at = 0; at < rows * width; at += width) {
        const float factor = inverse_rms(x + at, width, epsilon);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) y[at + i] = x[at + i] * factor * weight[i];
    }
}

// `d_weights` gets a sum for each SUMMED_ROWS rows, so that the threads do not decide the order of additions.
void norm_backward(const float *x, const float *weight, const float *dy, float *dx, float *d_weights, int64_t rows,
                   int64_t width, int64_t threads, float epsilon) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t first = 0; first < rows; first += SUMMED_ROWS) {
        float *d_weight = memset(d_weights + first / SUMMED_ROWS * width, 0, width * sizeof(float));
        for (int64_t at = first * width; at < least(first + SUMMED_ROWS, rows) * width; at += width) {
            const float factor = inverse_rms(x + at, width, epsilon);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                d_weight[i] += dy[at + i] * x[at + i] * factor;
                dx[at + i] = dy[at + i] * weight[i] * factor;
            }
            const float along = dot(dx + at, x + at, width) * factor * factor / width;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) dx[at + i] -= along * x[at + i];
        }
    }
}

// y = silu(gate) * up, where each row of x is [gate, up].
void gate(const float *x, float *y, int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS / 4)
    for (int64_t at = 0; at < rows * width; at += width) {
        const float *gates = x + 2 * at, *ups = gates + width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) y[at + i] = gates[i] * sigmoid(gates[i]) * ups[i];
    }
}

void gate_backward(const float *x, const float *dy, float *dx, int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS / 4)
    for (int64_t at = 0; at < rows * width; at += width) {
        const float *gates = x + 2 * at, *ups = gates + width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            const float open = sigmoid(gates[i]);
            dx[2 * at + i] = dy[at + i] * ups[i] * open * (1 + gates[i] * (1 - open));
            dx[2 * at + width + i] = dy[at + i] * gates[i] * open;
        }
    }
}

// The rotary embedding of the first `span` channels of each row's first `turned` heads; all else is copied.
// A `sense` of -1 undoes it.
void rotate(const float *x, const float *cos, const float *sin, float *y, int64_t rows, int64_t heads, int64_t turned,
            int64_t span, int64_t threads, float sense) {
#pragma omp parallel for num_threads(threads) if (rows * heads * DIM > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *c = cos + row * span, *s = sin + row * span;
        const int64_t start = row * heads * DIM, half = span / 2;
        memcpy(y + start, x + start, heads * DIM * sizeof(float));
        for (int64_t at = start; at < start + turned * DIM; at += DIM)
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                const float a = x[at + i], b = x[at + half + i];
                y[at + i] = a * c[i] - b * s[i] * sense;
                y[at + half + i] = b * c[i] + a * s[i] * sense;
            }
    }
}
