// A decode step's attention over the cache's pages, in place. A page is [kv_heads][PAGE][DIM].

#include "tile.h"

enum { WIDTH = DIM / 8 };
_Static_assert(PAGE % 8 == 0 && DIM % 8 == 0, "keys are read in eights");

// The sums of neighbouring lanes, in the order that processors have an instruction for.
static inline eight pairs(eight a, eight b) {
    return (eight){a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
           (eight){a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
}

// A query's products with eight keys.
static inline eight dots(const eight *query, const eight *keys) {
    eight s[8] = {0};
    for (int d = 0; d < WIDTH; d++)
        for (int j = 0; j < 8; j++) s[j] += query[d] * keys[j * WIDTH + d];
    const eight a = pairs(pairs(s[0], s[1]), pairs(s[2], s[3])), b = pairs(pairs(s[4], s[5]), pairs(s[6], s[7]));
    return (eight){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
           (eight){a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

// One head's softmax so far: its largest score, and the sums of e^(score - top) without and with the values.
typedef struct {
    float top;
    eight totals, sum[WIDTH];
} softmax;

// Adds the tokens of a page from `from` up to `to`.
static inline void read_page(softmax *s, const eight *query, const eight *keys, const eight *values, int from, int to,
                             float scale, float softcap) {
    union { eight eights[PAGE / 8]; float each[PAGE]; } scores;
    const int eights = (to + 7) / 8;
    for (int e = 0; e < eights; e++) scores.eights[e] = scale * dots(query, keys + e * 8 * WIDTH);
    for (int j = from; j < to && softcap; j++) scores.each[j] = softcap * tanhf(scores.each[j] / softcap);
    for (int j = 0; j < from; j++) scores.each[j] = -INFINITY;
    for (int j = to; j < eights * 8; j++) scores.each[j] = -INFINITY;

    float top = s->top;
    for (int j = from; j < to; j++) top = scores.each[j] > top ? scores.each[j] : top;
    const float fade = decay(s->top - top);
    s->top = top, s->totals *= fade;
#pragma omp simd simdlen(8)
    for (int j = 0; j < eights * 8; j++) scores.each[j] = decay(scores.each[j] - top);
    for (int e = 0; e < eights; e++) s->totals += scores.eights[e];

    eight sum[WIDTH];
    for (int d = 0; d < WIDTH; d++) sum[d] = fade * s->sum[d];
    for (int j = from; j < to; j++)
        for (int d = 0; d < WIDTH; d++) sum[d] += scores.each[j] * values[j * WIDTH + d];
    for (int d = 0; d < WIDTH; d++) s->sum[d] = sum[d];
}

typedef struct {
    const int64_t *pages, *bounds;  // row r's pages are pages[bounds[r]] up to pages[bounds[r + 1]]
} tables;

// How many pages two rows share. A row's last page is its own.
static int64_t shared_pages(const tables *t, int64_t a, int64_t b) {
    int64_t count = 0;
    while (t->pages[t->bounds[a] + count] == t->pages[t->bounds[b] + count]) count++;
    return count;
}

// Divides the rows into bands of at most `widest` neighbours that share pages, and returns their number.
static int64_t find_bands(const tables *t, int64_t rows, int64_t widest, int64_t *firsts, int64_t *shared) {
    int64_t count = 0;
    for (int64_t row = 0; row < rows; count++) {
        const int64_t first = firsts[count] = row++, end = least(first + widest, rows);
        shared[count] = row < end ? shared_pages(t, first, row) : 0;
        while (shared[count] && row < end && shared_pages(t, first, row) >= shared[count]) row++;
    }
    firsts[count] = rows;
    return count;
}

// Stores each row's new key and value in the last page of its path, and attends over that path. The pages that
// neighbouring rows share are read once, by a tile of their queries; then each row goes on alone.
// Rows of `query` lie `query_stride` floats apart, those of `key` and `value` `key_stride`, and pages `page_stride`.
void attend_pages(const float *query, const float *key, const float *value, eight *out, float *keys, float *values,
                  const int64_t *pages, const int64_t *bounds, const int64_t *page_start, const int64_t *page_fill,
                  int64_t rows, int64_t kv_heads, int64_t group, int64_t window, int64_t query_stride,
                  int64_t key_stride, int64_t page_stride, int64_t threads, float scale, float softcap) {
    const tables paths = {pages, bounds};
    int64_t firsts[rows + 1], shared[rows];
    const int64_t bands = find_bands(&paths, rows, window || softcap ? 1 : TILE / group, firsts, shared);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t head = 0; head < kv_heads; head++)
        for (int64_t band = 0; band < bands; band++) {
            const int64_t first = firsts[band], end = firsts[band + 1];
            const float *queries = query + head * group * DIM;
            float *head_keys = keys + head * PAGE * DIM, *head_values = values + head * PAGE * DIM;

            tile t;
            if (shared[band]) {
                clear_tile(&t);
                for (int lane = 0; lane < (end - first) * group; lane++)
                    set_lane(t.query, lane, queries + (first + lane / group) * query_stride + lane % group * DIM, scale);
                for (const int64_t *page = pages + bounds[first]; page < pages + bounds[first] + shared[band]; page++) {
                    across scores[PAGE];
                    products_with_lanes(scores, head_keys + *page * page_stride, t.query, page_fill[*page]);
                    absorb(&t, scores, head_values + *page * page_stride, page_fill[*page]);
                }
            }

            for (int64_t row = first; row < end; row++) {
                const int64_t last = pages[bounds[row + 1] - 1], slot = last * page_stride + (page_fill[last] - 1) * DIM;
                memcpy(head_keys + slot, key + row * key_stride + head * DIM, DIM * sizeof(float));
                memcpy(head_values + slot, value + row * key_stride + head * DIM, DIM * sizeof(float));

                softmax heads[group];
                for (int g = 0, lane = (row - first) * group; g < group; g++, lane++) {
                    heads[g] = (softmax){.top = -INFINITY};
                    if (!shared[band]) continue;
                    heads[g].top = t.top[lane], heads[g].totals[0] = t.total[lane];
                    get_lane(t.sum, lane, (float *)heads[g].sum, 1);
                }
                const int64_t oldest = window ? page_start[last] + page_fill[last] - window : 0;
                for (int64_t at = bounds[row] + shared[band]; at < bounds[row + 1]; at++) {
                    const int64_t page = pages[at], base = page * page_stride;
                    const int64_t from = oldest > page_start[page] ? oldest - page_start[page] : 0;
                    for (int64_t g = 0; g < group && from < page_fill[page]; g++)
                        read_page(heads + g, (const eight *)(queries + row * query_stride + g * DIM),
                                  (const eight *)(head_keys + base), (const eight *)(head_values + base), from,
                                  page_fill[page], scale, softcap);
                }
                for (int64_t g = 0; g < group; g++) {
                    float total = 0;
                    for (int j = 0; j < 8; j++) total += heads[g].totals[j];
                    eight *result = out + ((row * kv_heads + head) * group + g) * WIDTH;
                    for (int d = 0; d < WIDTH; d++) result[d] = heads[g].sum[d] / total;
                }
            }
        }
}
