/* Moves filters between their own order, [out channels][channels][taps], and the panels of the tiles. Include it after
   tiles.h. */

#define LONGEST_RUN 128 /* the chunks that are added one after another, before their sum is added to the result */

static __attribute__((noinline)) void transpose_square(words square[WORDS]) { transpose_words(square); }

/* The first `count` elements, and then zeros. */
static COLD void load_some(reals *to, const void *data, i64 count, int is_half) {
    for (i64 i = 0; i < WORDS; i++) ((real *)to)[i] = i < count ? load_real(data, i, is_half) : 0;
}

/* The transpose of WORDS elements of each of `count` rows. Nothing is read from `end` on. */
INLINE void load_transposed(words to[WORDS], const void *data, i64 row, i64 count, const void *end, int is_half) {
    words square[WORDS];
    if (count < WORDS || (const void *)advanced(data, (WORDS - 1) * row + WORDS, is_half) > end) {
        for (i64 i = 0; i < WORDS; i++) {
            const char *from = advanced(data, i * row, is_half);
            const i64 readable = i < count ? ((const char *)end - from) / (is_half ? 2 : (i64)sizeof(real)) : 0;
            if (readable >= WORDS) to[i] = (words)load_reals(from, 0, is_half);
            else if (readable > 0) load_some((reals *)to + i, from, readable, is_half);
            else to[i] = (words){0};
        }
        transpose_square(to);
        return;
    }
    if (sizeof(real) == 4 && is_half) UNROLL for (int i = 0; i < WORDS; i++) square[i] = (words)load_reals(data, i * row, 1);
    else UNROLL for (int i = 0; i < WORDS; i++) square[i] = (words)load_reals(data, i * row, 0);
    transpose_words(square);
    UNROLL for (int i = 0; i < WORDS; i++) to[i] = square[i];
}

/* Copies filters [inner][columns], each of `taps` contiguous elements, into panels of [taps][words_for(inner)][PANEL]. */
static void pack_filters(matrix b, const void *end, i64 taps, i64 inner, i64 columns, word *packed) {
    const i64 depth = words_for(inner), together = PER_WORD == 1 && b.row == taps ? inner : 1, length = together * taps;
    /* The filters are read in the order in which they lie: the loop over their nearer dim is the inner one. */
    const i64 band = b.row < b.column ? depth : 1, vectors = columns / PANEL * WIDE + (columns % PANEL ? tile_width(columns % PANEL) / WORDS : 0);
    for (i64 first = 0; first < depth; first += band)
        for (i64 j = 0; j < vectors * WORDS; j += WORDS) {
            const i64 panel = j / PANEL * PANEL, width = tile_width(columns - panel), tap_step = depth * width;
            for (i64 k = first; k < first + band; k += band > 1 ? together : 1) {
                word *to = packed + panel * taps * depth + k * width + j - panel;
                for (i64 at = 0, tap = 0, run = band > 1 ? length : taps; at < run; at += WORDS) {
                    words square[PER_WORD][WORDS];
                    for (i64 half = 0; half < PER_WORD; half++) {
                        const i64 term = k * PER_WORD + half;
                        const void *from = advanced(b.data, term * b.row + j * b.column + at, b.is_half);
                        load_transposed(square[half], from, b.column, term < inner ? columns - j : 0, end, b.is_half);
                    }
                    for (i64 i = 0; i < smaller(WORDS, run - at); i++) {
#if defined BFLOAT16
                        WORDS_AT(to + tap * tap_step) = paired((reals)square[0][i], (reals)square[1][i]);
#else
                        WORDS_AT(to + tap * tap_step) = square[0][i];
#endif
                        if (++tap == taps) tap = 0, to += width;
                    }
                }
            }
        }
}

/* Writes or adds sums of [panels][rows][PANEL] to filters of [columns][rows], which lie `stride` apart. */
static void store_sums(const real *sums, i64 rows, i64 columns, int adds, real *filters, i64 stride) {
    for (i64 j = 0; j < columns; j += WORDS) {
        const real *from = sums + j / PANEL * PANEL * rows + j % PANEL;
        const i64 count = smaller(WORDS, columns - j), whole = rows / WORDS * WORDS;
        for (i64 k = 0; k < whole; k += WORDS) {
            words square[WORDS];
            UNROLL for (int i = 0; i < WORDS; i++) square[i] = WORDS_AT(from + (k + i) * PANEL);
            transpose_square(square);
            for (i64 i = 0; i < count; i++) {
                real *to = filters + (j + i) * stride + k;
                REALS(to) = (reals)square[i] + (adds ? REALS(to) : (reals){0});
            }
        }
        for (i64 k = whole; k < rows; k++)
            for (i64 i = 0; i < count; i++) {
                __asm__("" : "+r"(i));
                real *to = filters + (j + i) * stride + k;
                *to = from[k * PANEL + i] + (adds ? *to : 0);
            }
    }
}

/* Threads share out the blocks of a gradient of `size` elements, and then the chunks of pixels. Those with later chunks
   write to copies, which are added up at the end. */
typedef struct {
    interval blocks, chunks;
    real *filters;
} gradient_share;

INLINE gradient_share share_of_gradient(real *filters, real *copies, i64 size, i64 blocks, i64 chunks, i64 block_shares,
                                        int part, int parts) {
    const i64 later = part / block_shares;
    return (gradient_share){share_of(blocks, part % block_shares, block_shares), share_of(chunks, later, parts / block_shares),
                            later ? copies + (later - 1) * size : filters};
}

static void add_copies(real *restrict filters, const real *copies, i64 size, i64 count) {
    for (i64 copy = 0; copy < count; copy++)
        for (i64 i = 0; i < size; i++) filters[i] += copies[copy * size + i];
}
