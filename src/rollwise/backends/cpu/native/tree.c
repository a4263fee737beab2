// Attention over packed trees, forward and backward. Token i sees token j if j <= i < horizon[j].
//
// Keys and values are [kv_heads][tokens][DIM]. Queries are those of the last `rows` tokens, as [rows][heads][DIM].
// The heads that share a key are more queries of it, so a tile's lanes count through rows and then those heads.

#include "tile.h"

enum { PADDED = (DIM + TILE - 1) / TILE * TILE };

typedef struct {
    const int32_t *horizon, *positions;
    int64_t tokens, rows, kv_heads, group, window;
} layout;

typedef struct {
    int count;
    int64_t own[TILE];  // each lane's index in [rows][heads]
    int32_t token[TILE];
    int32_t oldest[TILE];  // the first position in its window
} lanes;

static lanes lanes_from(const layout *l, int64_t head, int64_t first) {
    lanes q = {.count = least(TILE, l->rows * l->group - first)};
    for (int lane = 0; lane < TILE; lane++) {
        const int64_t index = first + least(lane, q.count - 1), row = index / l->group;
        q.own[lane] = (row * l->kv_heads + head) * l->group + index % l->group;
        q.token[lane] = l->tokens - l->rows + row;
        q.oldest[lane] = l->window ? l->positions[q.token[lane]] - l->window + 1 : 0;
    }
    return q;
}

// Moves `key` to the next one that a lane may see, and returns how many such follow each other from there.
static int64_t next_run(const layout *l, const lanes *q, int64_t *key) {
    const int64_t first = q->token[0], last = q->token[TILE - 1];
    while (*key <= last && l->horizon[*key] <= first) *key = l->horizon[*key];
    int64_t count = 0;
    while (count < RUN && *key + count <= last && l->horizon[*key + count] > first) count++;
    return count;
}

static void masked_scores(across *scores, const layout *l, const lanes *q, const across *query, const float *keys,
                          int64_t key, int64_t count) {
    products_with_lanes(scores, keys + key * DIM, query, count);
    for (int32_t j = key; j < key + count; j++) {
        const int32_t horizon = l->horizon[j], position = l->positions[j];
#pragma omp simd
        for (int lane = 0; lane < TILE; lane++) {
            const int seen = (j <= q->token[lane]) & (q->token[lane] < horizon) & (position >= q->oldest[lane]);
            scores[j - key][lane] = pick(seen, scores[j - key][lane], -INFINITY);
        }
    }
}

void attend_tree(const float *query, const float *keys, const float *values, float *out, float *log_totals,
                 const int32_t *horizon, const int32_t *positions, int64_t tokens, int64_t rows, int64_t kv_heads,
                 int64_t group, int64_t window, int64_t threads, float scale) {
    const layout l = {horizon, positions, tokens, rows, kv_heads, group, window};
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
    for (int64_t head = 0; head < kv_heads; head++)
        for (int64_t first = 0; first < rows * group; first += TILE) {
            const lanes q = lanes_from(&l, head, first);
            tile t;
            across scores[RUN];
            clear_tile(&t);
            for (int lane = 0; lane < q.count; lane++) set_lane(t.query, lane, query + q.own[lane] * DIM, scale);
            for (int64_t key = 0, count; (count = next_run(&l, &q, &key)); key += count) {
                masked_scores(scores, &l, &q, t.query, keys + head * tokens * DIM, key, count);
                absorb(&t, scores, values + (head * tokens + key) * DIM, count);
            }
            for (int lane = 0; lane < q.count; lane++) {
                get_lane(t.sum, lane, out + q.own[lane] * DIM, 1 / t.total[lane]);
                log_totals[q.own[lane]] = t.top[lane] + logf(t.total[lane]);
            }
        }
}

// Adds to each of `count` rows of [count][PADDED] its weighted sum of the lanes' vectors.
static void add_to_keys(float *out, const across *weights, const float *vectors, int64_t count) {
    for (int d = 0; d < PADDED; d += TILE)
        add_tile_product(out + d, PADDED, count, *weights, TILE, 1, vectors + d, PADDED, TILE);
}

int64_t padded_dim(void) { return PADDED; }

// `d_keys` and `d_values` are [splits][kv_heads][tokens][PADDED], for the caller to sum. Each part has one writer.
void attend_tree_backward(const float *query, const float *keys, const float *values, const float *out,
                          const float *log_totals, const float *d_out, float *d_query, float *d_keys, float *d_values,
                          const int32_t *horizon, const int32_t *positions, int64_t tokens, int64_t rows,
                          int64_t kv_heads, int64_t group, int64_t window, int64_t splits, int64_t threads, float scale) {
    const layout l = {horizon, positions, tokens, rows, kv_heads, group, window};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t part = 0; part < splits * kv_heads; part++) {
        const int64_t head = part % kv_heads;
        const float *key_rows = keys + head * tokens * DIM, *value_rows = values + head * tokens * DIM;
        float *d_key_rows = memset(d_keys + part * tokens * PADDED, 0, tokens * PADDED * sizeof(float));
        float *d_value_rows = memset(d_values + part * tokens * PADDED, 0, tokens * PADDED * sizeof(float));

        for (int64_t first = part / kv_heads * TILE; first < rows * group; first += splits * TILE) {
            const lanes q = lanes_from(&l, head, first);
            across queries[DIM] = {0}, d_outs[DIM] = {0}, d_queries[DIM] = {0}, log_total = {0}, mean = {0};
            float query_rows[TILE][PADDED] = {0}, d_out_rows[TILE][PADDED] = {0};
            for (int lane = 0; lane < q.count; lane++) {
                const int64_t at = q.own[lane] * DIM;
                set_lane(queries, lane, query + at, scale);
                set_lane(d_outs, lane, d_out + at, 1);
                for (int d = 0; d < DIM; d++) query_rows[lane][d] = query[at + d] * scale;
                memcpy(d_out_rows[lane], d_out + at, DIM * sizeof(float));
                log_total[lane] = log_totals[q.own[lane]];
                mean[lane] = dot(d_out + at, out + at, DIM);
            }
            for (int64_t key = 0, count; (count = next_run(&l, &q, &key)); key += count) {
                across shares[RUN], d_scores[RUN];
                masked_scores(shares, &l, &q, queries, key_rows, key, count);
                products_with_lanes(d_scores, value_rows + key * DIM, d_outs, count);
                for (int64_t j = 0; j < count; j++)
#pragma omp simd
                    for (int lane = 0; lane < TILE; lane++) {
                        shares[j][lane] = decay(shares[j][lane] - log_total[lane]);
                        d_scores[j][lane] = shares[j][lane] * (d_scores[j][lane] - mean[lane]);
                    }
                add_weighted(d_queries, key_rows + key * DIM, d_scores, count);
                add_to_keys(d_key_rows + key * PADDED, d_scores, *query_rows, count);
                add_to_keys(d_value_rows + key * PADDED, shares, *d_out_rows, count);
            }
            for (int lane = 0; lane < q.count; lane++) get_lane(d_queries, lane, d_query + q.own[lane] * DIM, scale);
        }
    }
}
