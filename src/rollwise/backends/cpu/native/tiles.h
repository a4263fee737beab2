// Panels for Intel's AMX, which multiplies tiles of bytes. With a = 256 high + low, four such products make one of
// 16-bit integers, exactly. So GRAIN columns of a panel are a tile of signed high bytes, and one of unsigned low bytes.
//
// In a left operand a tile's line is a row. In a right one it holds four neighbouring columns of each row.
#include "panel.h"

enum { GRAIN = 64, AHEAD = 256, CACHED_BYTES = 512 << 10 };  // columns, lines, and what fits the second cache

INLINE integers rounded(const float *x, int64_t count, floats factors) {
    const __mmask16 present = count <= 0 ? 0 : (1 << least(count, LANES)) - 1;
    return (integers)_mm512_maskz_cvtps_epi32(present, _mm512_maskz_loadu_ps(present, x) * factors);
}

// Rounds row `r` of a panel, as a left operand.
INLINE void round_row(const float *x, float factor, int64_t depth, line *out, int64_t r) {
    for (int64_t k = 0; k < depth; k += GRAIN, out += 2 * PANEL)
        for (int at = 0; at < GRAIN; at += LANES) {
            const integers values = rounded(x + k + at, depth - k - at, (floats){0} + factor);
            _mm_storeu_epi8(out[r].bytes + at, _mm512_cvtepi32_epi8((__m512i)(values >> 8)));
            _mm_storeu_epi8(out[PANEL + r].bytes + at, _mm512_cvtepi32_epi8((__m512i)values));
        }
}

// Rounds several panels, which lie `lines` apart, of a matrix whose columns lie `stride` apart, as a right operand.
INLINE void round_columns(const float *x, int64_t stride, const float *factors, int64_t rows, int64_t depth, line *out,
                          int64_t lines) {
    for (int64_t k = 0; k < blocks_of(GRAIN, depth) * GRAIN; k += 4)
        for (int64_t r = 0; r < rows; r += PANEL) {
            integers high = {0}, low = {0};
            for (int i = 0; i < 4; i++) {
                const int64_t count = k + i < depth ? rows - r : 0;
                const integers values = rounded(x + (k + i) * stride + r, count, *(const floats *)(factors + r));
                high |= (values >> 8 & 255) << 8 * i;
                low |= (values & 255) << 8 * i;
            }
            line *to = out + r / PANEL * lines + k / GRAIN * 2 * PANEL + k % GRAIN / 4;
            *to[0].vectors = high;
            *to[PANEL].vectors = low;
        }
}

// From one operand's layout to the other's: transposes the words of each tile, by four perfect shuffles.
INLINE void turn(line *panel, int64_t count) {
    const integers first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, second = first + 8;
    for (integers *tile = panel->vectors; tile < panel[count].vectors; tile += PANEL) {
        integers rounds[5][PANEL];
        for (int i = 0; i < PANEL; i++) rounds[0][i] = tile[i];
#pragma GCC unroll 32
        for (int step = 0; step < 32; step++) {
            const integers *from = rounds[step / 8] + step % 8;
            integers *to = rounds[step / 8 + 1] + step % 8 * 2;
            to[0] = (integers)_mm512_permutex2var_epi32((__m512i)from[0], (__m512i)first, (__m512i)from[8]);
            to[1] = (integers)_mm512_permutex2var_epi32((__m512i)from[0], (__m512i)second, (__m512i)from[8]);
        }
        for (int i = 0; i < PANEL; i++) tile[i] = rounds[4][i];
    }
}

// Each thread declares its eight tiles, and gives them back, since PyTorch's matmuls declare others.
INLINE void begin_products(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t lines[16];
    } shapes = {.palette = 1, .bytes = {[0 ... 7] = sizeof(line)}, .lines = {[0 ... 7] = PANEL}};
    _tile_loadconfig(&shapes);
}

INLINE void end_products(void) { _tile_release(); }

// The integer products of a slab of two panels. Tiles 0 to 2 hold the sums that count 65,536 times, 256 times and once.
INLINE void multiply_panels(line *block, int64_t rows, const line *left, const line *right, int64_t count, int is_new) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    for (int64_t k = 0; k < count; k += 2 * PANEL) {
        _tile_loadd(4, left + k, sizeof(line));
        _tile_loadd(6, right + k, sizeof(line));
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, right + k + PANEL, sizeof(line));
        _tile_dpbsud(1, 4, 7);
        _tile_loadd(5, left + k + PANEL, sizeof(line));
        _tile_dpbusd(1, 5, 6);
        _tile_dpbuud(2, 5, 7);
        if (is_new)
            for (int i = 0; i < 2 * PANEL; i++) __builtin_prefetch(right + k + AHEAD + i, 0, 2);
    }
    line sums[3][PANEL] __attribute__((aligned(64)));
    _tile_stored(0, sums[0], sizeof(line));
    _tile_stored(1, sums[1], sizeof(line));
    _tile_stored(2, sums[2], sizeof(line));
    for (int r = 0; r < PANEL; r++)
        *block[r].vectors = (*sums[0][r].vectors << 16) + (*sums[1][r].vectors << 8) + *sums[2][r].vectors;
}
