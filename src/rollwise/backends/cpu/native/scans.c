// Convolutions and recurrences over a row that branches, forward and backward. stock/scans.py has the equations.

#include "lanes.h"

enum { BAND = 256 };  // channels

// `windows` is [tokens][width] and names the rows that a token reads. `weight` is [width + 1][channels], with the bias last.
INLINE void weighted_sum(float *restrict sum, const float *rows, const int32_t *window, const float *weight,
                         int64_t channels, int64_t width, int64_t count) {
    memcpy(sum, weight + width * channels, count * sizeof(float));
    for (int64_t w = 0; w < width; w++)
#pragma omp simd
        for (int64_t c = 0; c < count; c++) sum[c] += weight[w * channels + c] * rows[window[w] * channels + c];
}

void convolve(const float *rows, const int32_t *windows, const float *weight, float *out, int64_t tokens,
              int64_t channels, int64_t width, int64_t has_silu, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (tokens * channels > WORTH_THREADS)
    for (int64_t t = 0; t < tokens; t++) {
        float *sum = out + t * channels;
        weighted_sum(sum, rows, windows + t * width, weight, channels, width, channels);
        if (!has_silu) continue;
#pragma omp simd
        for (int64_t c = 0; c < channels; c++) sum[c] *= sigmoid(sum[c]);
    }
}

// Adds to `d_rows` and `d_weight`. Each band of channels has one writer.
void convolve_backward(const float *rows, const int32_t *windows, const float *weight, const float *d_out, float *d_rows,
                       float *d_weight, int64_t tokens, int64_t channels, int64_t width, int64_t has_silu,
                       int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < channels; first += BAND) {
        const int64_t count = least(BAND, channels - first);
        for (int64_t t = 0; t < tokens; t++) {
            const int32_t *window = windows + t * width;
            float sum[BAND], d_sum[BAND];
            weighted_sum(sum, rows + first, window, weight + first, channels, width, count);
#pragma omp simd
            for (int64_t c = 0; c < count; c++) {
                const float open = sigmoid(sum[c]);
                d_sum[c] = d_out[t * channels + first + c] * pick(has_silu, open * (1 + sum[c] * (1 - open)), 1);
                d_weight[width * channels + first + c] += d_sum[c];
            }
            for (int64_t w = 0; w < width; w++) {
                const int64_t own = w * channels + first, read = window[w] * channels + first;
#pragma omp simd
                for (int64_t c = 0; c < count; c++) {
                    d_weight[own + c] += d_sum[c] * rows[read + c];
                    d_rows[read + c] += d_sum[c] * weight[own + c];
                }
            }
        }
    }
}

// A run starts from the states in the slot `source`, and leaves its last ones in the slot `target`.
typedef struct {
    int32_t start, end, source, target;
} run;

// One head's [key_dim][value_dim] state in the run's target, once it is that of its source.
INLINE float *start_of(const run *r, float *pool, int64_t head, int64_t heads, int64_t size) {
    float *state = pool + (r->target * heads + head) * size;
    if (r->source != r->target) memcpy(state, pool + (r->source * heads + head) * size, size * sizeof(float));
    return state;
}

// `out` = state^T vector, for STRIP columns at a time, whose sums stay in registers.
enum { STRIP = 8 * LANES };

INLINE void recall(float *out, const float *state, const float *vector, int64_t key_dim, int64_t value_dim) {
    int64_t j = 0;
    for (; j + STRIP <= value_dim; j += STRIP) {
        floats sums[8] = {0};
        for (int64_t i = 0; i < key_dim; i++)
            for (int v = 0; v < 8; v++) sums[v] += vector[i] * ((const floats *)(state + i * value_dim + j))[v];
        memcpy(out + j, sums, sizeof sums);
    }
    memset(out + j, 0, (value_dim - j) * sizeof(float));
    for (int64_t i = 0; i < key_dim && j < value_dim; i++)
#pragma omp simd
        for (int64_t rest = j; rest < value_dim; rest++) out[rest] += vector[i] * state[i * value_dim + rest];
}

// state = kept * state + left right^T
INLINE void add_outer(float *state, float kept, const float *left, const float *right, int64_t key_dim, int64_t value_dim) {
    for (int64_t i = 0; i < key_dim; i++) {
        const float factor = left[i];
#pragma omp simd
        for (int64_t j = 0; j < value_dim; j++) state[i * value_dim + j] = kept * state[i * value_dim + j] + factor * right[j];
    }
}

// Every head has its own queries and keys, already scaled. `novel` receives what each token wrote, before its rate.
void recur(const float *query, const float *key, const float *value, const float *decays, const float *rates,
           const run *runs, float *pool, float *out, float *novel, int64_t count, int64_t heads, int64_t key_dim,
           int64_t value_dim, int64_t is_delta, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t head = 0; head < heads; head++)
        for (const run *r = runs; r < runs + count; r++) {
            float *state = start_of(r, pool, head, heads, key_dim * value_dim);
            for (int64_t at = r->start * heads + head; at < r->end * heads; at += heads) {
                const float kept = expf(decays[at]), *k = key + at * key_dim, *v = value + at * value_dim;
                float *own = novel + at * value_dim, written[value_dim];
                if (is_delta) recall(own, state, k, key_dim, value_dim);
                for (int64_t j = 0; j < value_dim; j++) {
                    own[j] = is_delta ? v[j] - kept * own[j] : v[j];
                    written[j] = rates[at] * own[j];
                }
                add_outer(state, kept, k, written, key_dim, value_dim);
                recall(out + at * value_dim, state, query + at * key_dim, key_dim, value_dim);
            }
        }
}

// Where less than this is left of a state, the sum below holds only its rounding, which a steep decay would magnify.
static const float FORGOTTEN = 1e-5f;

// No state was kept. The states' gradient goes backward through the runs, and then the states go forward again.
//
// A token's decay scales all that its subtree gets from before it, so its gradient is the sum over that subtree of
// out . d_out - value . d_value. `sums` is [slots][heads], and carries that from run to run as `d_pool` carries the
// states' gradient. Both begin with what the caller's use of the last state adds, and zeros.
void recur_backward(const float *query, const float *key, const float *value, const float *decays, const float *rates,
                    const run *runs, float *pool, const float *out, const float *novel, const float *d_out,
                    float *d_pool, float *sums, float *d_query, float *d_key, float *d_value, float *d_decays,
                    float *d_rates, int64_t count, int64_t heads, int64_t key_dim, int64_t value_dim, int64_t is_delta,
                    int64_t threads) {
    const int64_t size = key_dim * value_dim;
#pragma omp parallel for num_threads(threads)
    for (int64_t head = 0; head < heads; head++) {
        float scaled[value_dim];
        for (const run *r = runs + count - 1; r >= runs; r--) {
            const int64_t source = r->source * heads + head, target = r->target * heads + head;
            float *d_state = d_pool + target * size;
            double sum = sums[target];
            for (int64_t at = (r->end - 1) * heads + head; at >= r->start * heads; at -= heads) {
                const int64_t row = at * value_dim;
                const float kept = expf(decays[at]), *k = key + at * key_dim;
                add_outer(d_state, 1, query + at * key_dim, d_out + row, key_dim, value_dim);
                recall(scaled, d_state, k, key_dim, value_dim);
                for (int64_t i = 0; i < key_dim; i++)
                    d_key[at * key_dim + i] = rates[at] * dot(d_state + i * value_dim, novel + row, value_dim);
                d_rates[at] = dot(scaled, novel + row, value_dim);
                for (int64_t j = 0; j < value_dim; j++) {
                    d_value[row + j] = rates[at] * scaled[j];
                    scaled[j] = is_delta ? -kept * d_value[row + j] : 0;
                }
                add_outer(d_state, kept, k, scaled, key_dim, value_dim);
                sum += dot(out + row, d_out + row, value_dim) - dot(value + row, d_value + row, value_dim);
                if (kept < FORGOTTEN) sum = 0;
                d_decays[at] = sum;
            }
            for (int64_t i = 0; i < size; i++) d_pool[source * size + i] += d_state[i];
            memset(d_state, 0, size * sizeof(float));
            sums[source] += sum, sums[target] = 0;
        }

        for (const run *r = runs; r < runs + count; r++) {
            float *state = start_of(r, pool, head, heads, size);
            for (int64_t at = r->start * heads + head; at < r->end * heads; at += heads) {
                const int64_t row = at * value_dim;
                const float kept = expf(decays[at]);
                for (int64_t i = 0; i < key_dim && is_delta; i++)
                    d_key[at * key_dim + i] -= kept * dot(state + i * value_dim, d_value + row, value_dim);
                for (int64_t j = 0; j < value_dim; j++) scaled[j] = rates[at] * novel[row + j];
                add_outer(state, kept, key + at * key_dim, scaled, key_dim, value_dim);
                for (int64_t i = 0; i < key_dim; i++)
                    d_query[at * key_dim + i] = dot(state + i * value_dim, d_out + row, value_dim);
            }
        }
    }
}
