/* The register tile that products, convolutions and attention are made of, and the packing of its operands.

   It is compiled for one mode. A `word` is what the tile reads at a time: a float, a double, or with BFLOAT16 two
   elements that are neighbours along the sum. Sums are `real`. In memory an operand is real or bfloat16 in any mode
   but FLOAT64, and is converted while it is packed. */

#if defined FLOAT64
typedef double real;
typedef u64 word;
#else
typedef float real;
typedef u32 word;
#endif

#if defined BFLOAT16
#define PER_WORD 2
#else
#define PER_WORD 1
#endif

#if !defined FLOAT64
#define WORDS LANES /* in a vector */
#define ZIP_WORDS_LOW ZIP_LOW
#define ZIP_WORDS_HIGH ZIP_HIGH
#elif LANES == 16
#define WORDS 8
#define ZIP_WORDS_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_WORDS_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#elif LANES == 8
#define WORDS 4
#define ZIP_WORDS_LOW 0, 4, 1, 5
#define ZIP_WORDS_HIGH 2, 6, 3, 7
#else
#define WORDS 2
#define ZIP_WORDS_LOW 0, 2
#define ZIP_WORDS_HIGH 1, 3
#endif

#if LANES == 16 || defined __aarch64__ /* 32 vector registers */
#define WIDE 4
#else
#define WIDE 2
#endif
#define TILE_ROWS 6
#define PANEL (WIDE * WORDS) /* the columns of a tile. It divides 64 */

typedef real reals __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef word words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef u16 halves __attribute__((vector_size(2 * WORDS), aligned(2), may_alias));
#define REALS(address) (*(reals *)(address))
#define WORDS_AT(address) (*(words *)(address))

#if defined __clang__
#define SHUFFLE_WORDS SHUFFLE
#else
#define SHUFFLE_WORDS(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* The instructions are spelled out since their builtins differ from one compiler's release to the next. */
#if defined BFLOAT16 && defined __AVX512BF16__ && LANES == 16
#define HAS_BFLOAT16_INSTRUCTIONS
#endif

/* ---- Elements in memory ---- */

typedef struct {
    const void *data;
    i64 row, column; /* strides, in elements */
    int is_half;
} matrix;

INLINE i64 words_for(i64 elements) { return (elements + PER_WORD - 1) / PER_WORD; }
INLINE void *advanced(const void *data, i64 elements, int is_half) {
    return (char *)data + elements * (is_half ? 2 : (i64)sizeof(real));
}
INLINE matrix from_element(matrix m, i64 i, i64 j) {
    return (matrix){advanced(m.data, i * m.row + j * m.column, m.is_half), m.row, m.column, m.is_half};
}
INLINE matrix transposed(matrix m) { return (matrix){m.data, m.column, m.row, m.is_half}; }

/* The processor's own prefetchers do not follow short rows that lie far apart, nor many rows side by side. */
#define ROWS_AHEAD 8
INLINE void prefetch(matrix m, i64 i, i64 j) { __builtin_prefetch(from_element(m, i, j).data); }

INLINE real load_real(const void *data, i64 at, int is_half) {
    return is_half ? from_bfloat16(((u16 *)data)[at]) : ((real *)data)[at];
}

INLINE void store_real(void *data, i64 at, int is_half, real x) {
    if (is_half) ((u16 *)data)[at] = to_bfloat16(x);
    else ((real *)data)[at] = x;
}

/* Each of the halves in the low bits of a word. */
INLINE words spread(const u16 *data) {
#if LANES == 16 && !defined FLOAT64 /* gcc 12 would make four instructions of this one */
    words x;
    __asm__("vpmovzxwd %1, %0" : "=v"(x) : "m"(*(const halves *)data));
    return x;
#else
    return __builtin_convertvector(*(const halves *)data, words);
#endif
}

INLINE halves rounded_to_halves(reals x) {
#if defined HAS_BFLOAT16_INSTRUCTIONS
    halves rounded;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
#else
    words bits = (words)x, is_nan = (words)(x != x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector((rounded & ~is_nan) | (is_nan & 0x7fc0), halves);
#endif
}

INLINE reals load_reals(const void *data, i64 at, int is_half) {
    if (is_half) return (reals)(spread((u16 *)data + at) << 16);
    return REALS((real *)data + at);
}

INLINE void store_reals(void *data, i64 at, int is_half, reals x) {
    if (is_half) *(halves *)((u16 *)data + at) = rounded_to_halves(x);
    else REALS((real *)data + at) = x;
}

/* ---- Words ---- */

/* The word of the element at `at` and, if `has_next`, the one `step` further along the sum. */
INLINE word word_at(const void *data, i64 at, i64 step, int has_next, int is_half) {
#if defined BFLOAT16
    const i64 next = at + step;
    if (is_half) return ((u16 *)data)[at] | (has_next ? (u32)((u16 *)data)[next] << 16 : 0);
    return to_bfloat16(((float *)data)[at]) | (has_next ? bfloat16_bits(((float *)data)[next]) : 0);
#else
    return (union { real value; word bits; }){load_real(data, at, is_half)}.bits;
#endif
}

#if defined BFLOAT16
/* Word i has element i of `first` and then element i of `second`, both rounded. */
INLINE words paired(reals first, reals second) {
#if defined HAS_BFLOAT16_INSTRUCTIONS
    words both;
    const words order = (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
    __asm__("vcvtne2ps2bf16 %1, %2, %0\n\tvpermw %0, %3, %0" : "=&v"(both) : "v"(first), "v"(second), "v"(order));
    return both;
#else
    halves low = rounded_to_halves(first), high = rounded_to_halves(second);
    return spread((u16 *)&low) | spread((u16 *)&high) << 16;
#endif
}
#endif

/* The words of WORDS contiguous elements that lie across the sum, whose next term is `step` further. */
INLINE words words_across(const void *data, i64 at, i64 step, int is_half) {
#if defined BFLOAT16
    if (is_half) return spread((u16 *)data + at) | spread((u16 *)data + at + step) << 16;
    return paired(REALS((real *)data + at), REALS((real *)data + at + step));
#else
    return (words)load_reals(data, at, is_half);
#endif
}

/* The words of WORDS * PER_WORD contiguous elements that lie along the sum. */
INLINE words words_along(const void *data, i64 at, int is_half) {
#if defined BFLOAT16
    if (is_half) return WORDS_AT((u16 *)data + at);
    union { halves parts[2]; words all; } x;
    UNROLL for (int i = 0; i < 2; i++) x.parts[i] = rounded_to_halves(REALS((real *)data + at + i * WORDS));
    return x.all;
#else
    return (words)load_reals(data, at, is_half);
#endif
}

INLINE void transpose_words(words x[WORDS]) {
    words y[WORDS];
#if LANES == 8 && WORDS == 8 /* a shuffle is one instruction only within the halves of a vector, or of whole halves */
    UNROLL for (int round = 0; round < 2; round++) {
        UNROLL for (int i = 0; i < 8; i += 2) {
            const int from = i / 4 * 4 + i % 4 / 2;
            y[i] = SHUFFLE_WORDS(x[from], x[from + 2], 0, 8, 1, 9, 4, 12, 5, 13);
            y[i + 1] = SHUFFLE_WORDS(x[from], x[from + 2], 2, 10, 3, 11, 6, 14, 7, 15);
        }
        UNROLL for (int i = 0; i < 8; i++) x[i] = y[i];
    }
    UNROLL for (int i = 0; i < 4; i++) {
        x[i] = SHUFFLE_WORDS(y[i], y[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        x[i + 4] = SHUFFLE_WORDS(y[i], y[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
    UNROLL for (int round = 1; round < WORDS; round *= 2) {
        UNROLL for (int i = 0; i < WORDS / 2; i++) {
            y[2 * i] = SHUFFLE_WORDS(x[i], x[i + WORDS / 2], ZIP_WORDS_LOW);
            y[2 * i + 1] = SHUFFLE_WORDS(x[i], x[i + WORDS / 2], ZIP_WORDS_HIGH);
        }
        UNROLL for (int i = 0; i < WORDS; i++) x[i] = y[i];
    }
#endif
}

/* ---- Packing ---- */

/* Loops over rare cases, which are not worth the compiler's time. */
#if defined __clang__
#define COLD __attribute__((noinline, minsize))
#else
#define COLD __attribute__((noinline, optimize("O1")))
#endif

/* to[k * to_word + j * to_column] for the words k from `first` on, and `width` columns, of which `count` exist. */
static COLD void pack_singly(const matrix *b, i64 inner, i64 first, i64 count, i64 width, word *to, i64 to_word,
                             i64 to_column) {
    for (i64 k = first * PER_WORD; k < inner; k += PER_WORD)
        for (i64 j = 0; j < width; j++)
            to[k / PER_WORD * to_word + j * to_column] =
                j < count ? word_at(b->data, k * b->row + j * b->column, b->row, k + 1 < inner, b->is_half) : 0;
}

/* The width of the tile for a panel of this many columns: 1, 2 or WIDE vectors. */
INLINE i64 tile_width(i64 columns) { return columns > 2 * WORDS ? PANEL : columns > WORDS ? 2 * WORDS : WORDS; }

INLINE void pack_typed(const matrix b, const int is_half, i64 inner, i64 columns, word *packed) {
    enum { TOGETHER = 8 }; /* rows of a row-major operand that are read side by side */
    const i64 depth = words_for(inner), full = inner / PER_WORD, whole = b.column == 1 ? columns / PANEL * PANEL : 0;
    for (i64 first = 0; first < full; first += TOGETHER)
        for (i64 j = 0; j < whole; j += PANEL)
            for (i64 k = first; k < smaller(first + TOGETHER, full); k++)
                UNROLL for (int v = 0; v < PANEL; v += WORDS)
                    WORDS_AT(packed + j * depth + k * PANEL + v) = words_across(b.data, k * PER_WORD * b.row + j + v, b.row, is_half);
    for (i64 j = full < depth ? 0 : whole; j < columns; j += PANEL) {
        const i64 count = smaller(PANEL, columns - j), width = tile_width(count);
        for (i64 v = 0; v < width; v += WORDS) {
            const matrix from = from_element(b, 0, j + v);
            word *to = packed + j * depth + v;
            i64 k = j < whole ? full : 0;
            if (v + WORDS <= count && b.column == 1)
                for (; k < full; k++) WORDS_AT(to + k * width) = words_across(from.data, k * PER_WORD * b.row, b.row, is_half);
            if (v + WORDS <= count && b.row == 1)
                for (; k + WORDS <= full; k += WORDS) {
                    words square[WORDS];
                    UNROLL for (int i = 0; i < WORDS; i++) {
                        square[i] = words_along(from.data, i * b.column + k * PER_WORD, is_half);
                        prefetch(from, k * PER_WORD, i + WORDS);
                    }
                    transpose_words(square);
                    UNROLL for (int i = 0; i < WORDS; i++) WORDS_AT(to + (k + i) * width) = square[i];
                }
            if (k < depth) pack_singly(&from, inner, k, count - v, WORDS, to, width, 1);
        }
    }
}

/* Copies a right operand [inner][columns] into panels of [words_for(inner)][PANEL], one after another. The last is as
   wide as its tile, and padded with zeros. */
static __attribute__((noinline)) void pack(matrix b, i64 inner, i64 columns, word *packed) {
    if (sizeof(real) == 4 && b.is_half) pack_typed(b, 1, inner, columns, packed);
    else pack_typed(b, 0, inner, columns, packed);
}

/* Copies a left operand [rows][inner] into rows of words that lie `stride` apart. */
static __attribute__((noinline)) void pack_rows(matrix a, i64 rows, i64 inner, word *to, i64 stride) {
    const i64 whole = a.column == 1 ? inner / (WORDS * PER_WORD) * WORDS : 0;
    for (i64 i = 0; i < rows; i++)
        for (i64 k = 0; k < whole; k += WORDS) {
            prefetch(a, i + ROWS_AHEAD, k * PER_WORD);
            WORDS_AT(to + i * stride + k) = words_along(a.data, i * a.row + k * PER_WORD, a.is_half);
        }
    const matrix b = transposed(a);
    if (whole * PER_WORD < inner) pack_singly(&b, inner, whole, rows, rows, to, 1, stride);
}

/* ---- The tile ---- */

/* A left operand, in words. Term k of segment s of row i is at `row offset + starts[s] + k * step`. */
typedef struct {
    const word *data;
    i64 row, step, length; /* the stride of the rows, that of the terms, and the terms in a segment */
    const i64 *rows;       /* if given, the offset of each row, in place of `row` */
    const i64 *starts;     /* if not given, there is one segment, at 0 */
    i64 segments;
    const i64 *places; /* with `starts`, the row of the right operand at which each segment begins */
} left;

/* Where a product goes. Columns are contiguous. */
typedef struct {
    void *data;
    i64 row;
    int is_half;
    const real *addend; /* may be null. If it is `data`, the product is added to what is there */
    i64 addend_row;     /* 0 for a bias */
    const i64 *rows;    /* if given, the offset of each row of `data`, and of an addend that is no bias */
} result;

/* One row of tiles. */
typedef struct {
    const left *walk;
    const word *a[TILE_ROWS];
    void *c[TILE_ROWS];
    const real *d[TILE_ROWS];
    int is_half;
    i64 panel_step; /* in the right operand */
} strip;

INLINE reals multiply_add(reals sum, words a, words b) {
#if defined HAS_BFLOAT16_INSTRUCTIONS
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined BFLOAT16
    return sum + (reals)(a & 0xffff0000) * (reals)(b & 0xffff0000) + (reals)(a << 16) * (reals)(b << 16);
#else
    return sum + (reals)a * (reals)b;
#endif
}

INLINE words repeated(const word *a) {
#if defined BFLOAT16
    return *a - (words){0};
#else
    return (words)(*(const real *)a - (reals){0});
#endif
}

/* Keeps a vector in its register. In a low tile gcc would load it again for each row, at half the speed. */
#if defined __aarch64__
#define HELD(x) __asm__("" : "+w"(x))
#elif defined __x86_64__
#define HELD(x) __asm__("" : "+v"(x))
#else
#define HELD(x)
#endif

/* Columns `j` and on of a strip, from a panel whose rows lie `b_step` apart. */
INLINE void tile(const int rows, const int vectors, const strip *x, const word *a[], const word *panel, i64 b_step, i64 j) {
    const left *walk = x->walk;
    const int is_half = sizeof(real) == 4 && x->is_half;
    const i64 step = walk->step, segments = walk->starts ? walk->segments : 1;
    reals sums[TILE_ROWS][WIDE];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (reals){0};
        const char *c = advanced(x->c[r], j, is_half);
        UNROLL for (int line = 0; line < vectors * 4 * LANES; line += 64) __builtin_prefetch(c + line, 1);
    }
    for (i64 s = 0; s < segments; s++) {
        i64 at = walk->starts ? walk->starts[s] : 0;
        const word *b = walk->starts ? panel + walk->places[s] * b_step : panel;
        for (i64 k = walk->length; k > 0; k--, at += step, b += b_step) {
            __asm__("" : "+r"(at)); /* one index for all rows, and not a pointer each to advance */
            words row[WIDE];
            UNROLL for (int v = 0; v < vectors; v++) {
                words loaded = WORDS_AT(b + v * WORDS);
                if (rows > 1) HELD(loaded);
                row[v] = loaded;
            }
            UNROLL for (int r = 0; r < rows; r++) {
                const words factor = repeated(a[r] + at);
                UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(sums[r][v], factor, row[v]);
            }
        }
    }
    if (x->d[0]) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] += REALS(x->d[r] + j + v * WORDS);
    if (is_half) UNROLL for (int r = 0; r < rows; r++) {
        void *c = x->c[r];
        UNROLL for (int v = 0; v < vectors; v++) store_reals(c, j + v * WORDS, 1, sums[r][v]);
    }
    else UNROLL for (int r = 0; r < rows; r++) {
        void *c = x->c[r];
        UNROLL for (int v = 0; v < vectors; v++) store_reals(c, j + v * WORDS, 0, sums[r][v]);
    }
}

/* The tiles from column `j` up to `stop`, the first from the panel `b`. A call for each would cost a tenth of a short sum. */
INLINE void tiles_of_strip(const int rows, const int vectors, const strip *x, const word *b, i64 b_step, i64 j, i64 stop) {
    const word *a[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) a[r] = x->a[r];
    do {
        __asm__("" : "+r"(j), "+r"(x)); /* what is needed once in a tile must leave the registers to its loop */
        tile(rows, vectors, x, a, b, b_step, j);
    } while (b += x->panel_step, vectors == WIDE && (j += PANEL) < stop);
}

typedef void tile_function(const strip *x, const word *b, i64 b_step, i64 j, i64 stop);
#define TILE(rows, vectors)                                                                          \
    static void tile_##rows##_##vectors(const strip *x, const word *b, i64 b_step, i64 j, i64 stop) { \
        tiles_of_strip(rows, vectors, x, b, b_step, j, stop);                                        \
    }
#if WIDE == 4
#define TILES(rows) TILE(rows, 1) TILE(rows, 2) TILE(rows, 4)
#define TILE_ROW(rows) {tile_##rows##_1, tile_##rows##_2, tile_##rows##_4}
#else
#define TILES(rows) TILE(rows, 1) TILE(rows, 2)
#define TILE_ROW(rows) {tile_##rows##_1, tile_##rows##_2}
#endif
TILES(1) TILES(2) TILES(4) TILES(6)
static tile_function *const tiles[4][3] = {TILE_ROW(1), TILE_ROW(2), TILE_ROW(4), TILE_ROW(6)}; /* by rows and vectors, halved */

/* A tile that is wider than the `count` columns which are left goes through a buffer. */
static COLD void edge_tile(tile_function *multiply, const strip *x, i64 rows, const word *b, i64 b_step, i64 j, i64 count) {
    real sums[TILE_ROWS][PANEL];
    strip y = *x;
    y.d[0] = 0, y.is_half = 0;
    for (i64 r = 0; r < rows; r++) y.c[r] = sums[r];
    multiply(&y, b, b_step, 0, 0);
    for (i64 r = 0; r < rows; r++) {
        i64 v = 0;
        for (; v + WORDS <= count; v += WORDS) {
            if (x->d[0]) REALS(sums[r] + v) += REALS(x->d[r] + j + v);
            store_reals(x->c[r], j + v, x->is_half, REALS(sums[r] + v));
        }
        for (; v < count; v++) store_real(x->c[r], j + v, x->is_half, sums[r][v] + (x->d[0] ? x->d[r][j + v] : 0));
    }
}

/* c = a b + addend. Column j of `b` is at `j * b_column` if it starts a panel, whose rows are `b_step` apart, or
   with 0 as far as its tile is wide. */
static __attribute__((noinline)) void multiply_panels(const left *a, const word *b, i64 b_column, i64 b_step, i64 rows,
                                                      i64 columns, const result *c) {
    strip x;
    const i64 whole = columns / PANEL * PANEL, count = columns - whole, width = tile_width(count);
    x.walk = a, x.is_half = c->is_half, x.panel_step = PANEL * b_column;
    for (i64 i = 0; i < rows;) {
        const i64 rest = rows - i, kind = rest == 8 ? 2 : smaller(rest / 2, 3), height = kind ? 2 * kind : 1;
        for (i64 r = 0; r < height; r++, i++) {
            x.a[r] = a->data + (a->rows ? a->rows[i] : i * a->row);
            x.c[r] = advanced(c->data, c->rows ? c->rows[i] : i * c->row, c->is_half);
            const i64 added = c->rows && c->addend_row ? c->rows[i] : i * c->addend_row;
            x.d[r] = c->addend == c->data ? x.c[r] : c->addend ? c->addend + added : 0;
        }
        if (whole) tiles[kind][WIDE / 2](&x, b, b_step ? b_step : PANEL, 0, whole);
        tile_function *last = tiles[kind][width / WORDS / 2];
        if (count == width) last(&x, b + whole * b_column, b_step ? b_step : width, whole, columns);
        else if (count) edge_tile(last, &x, height, b + whole * b_column, b_step ? b_step : width, whole, count);
    }
}

/* c = a b + addend, for a `b` that `pack` has laid out in panels `depth` words deep. The sum may end before they do. */
INLINE void multiply_packed(const left *a, const word *b, i64 depth, i64 rows, i64 columns, const result *c) {
    multiply_panels(a, b, depth, 0, rows, columns, c);
}
