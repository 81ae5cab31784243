/* C = A B + D for batches of float32 matrices with any strides, through BLAS or the register-tiled loops here. */

#if LANES == 16 || defined __aarch64__ /* 32 vector registers */
#define WIDE 4
#else
#define WIDE 2
#endif
#define TILE_ROWS 6
#define PANEL (WIDE * LANES)
#define DEPTH 256         /* of a block of A and B, so that a tile's rows of A stay in the first-level cache */
#define PACKED_FLOATS (DEPTH * 512) /* of B at a time, in the second-level cache */
#define STRIP (8 * TILE_ROWS) /* rows of a transposed A that are packed together */

typedef struct {
    i64 rows, columns, inner;
    const float *a, *b, *d; /* d may be null, or the same as c */
    float *c;
    i64 a_row, a_inner, b_inner, b_column, c_row, d_row; /* strides; columns of c and d are contiguous */
} product;

INLINE void tile(const int rows, const int vectors, i64 inner, const float *a, i64 a_row, i64 a_inner, const float *b,
                 i64 b_inner, float *c, i64 c_row, const float *d, i64 d_row) {
    vector sums[TILE_ROWS][WIDE];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
        sums[r][v] = (vector){0};
        __builtin_prefetch(c + r * c_row + v * LANES, 1);
        __builtin_prefetch(d + r * d_row + v * LANES);
    }
    _Pragma("GCC unroll 2") for (i64 k = 0; k < inner; k++, a += a_inner, b += b_inner) {
        vector row[WIDE];
        UNROLL for (int v = 0; v < vectors; v++) row[v] = AT(b + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += a[r * a_row] * row[v];
    }
    if (d) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] += AT(d + r * d_row + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        AT(c + r * c_row + v * LANES) = sums[r][v];
}

#define TILE_PARAMETERS \
    i64 inner, const float *a, i64 a_row, i64 a_inner, const float *b, i64 b_inner, float *c, i64 c_row, \
    const float *d, i64 d_row
#define TILE(rows, vectors) \
    static void tile_##rows##_##vectors(TILE_PARAMETERS) { \
        tile(rows, vectors, inner, a, a_row, a_inner, b, b_inner, c, c_row, d, d_row); \
    }
#define TILES(rows) TILE(rows, 1) TILE(rows, 2) TILE(rows, WIDE)
#define TILE_ROW(rows) {tile_##rows##_1, tile_##rows##_2, tile_##rows##_WIDE}
TILES(1) TILES(2) TILES(4) TILES(6)
static void (*const tiles[4][3])(TILE_PARAMETERS) = {TILE_ROW(1), TILE_ROW(2), TILE_ROW(4), TILE_ROW(6)};

INLINE void transpose_square(const float *from, i64 from_stride, float *to, i64 to_stride) {
    vector x[LANES], y[LANES];
    UNROLL for (int i = 0; i < LANES; i++) x[i] = AT(from + i * from_stride);
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            y[2 * i] = SHUFFLE(x[i], x[i + LANES / 2], ZIP_LOW);
            y[2 * i + 1] = SHUFFLE(x[i], x[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) AT(to + i * to_stride) = x[i];
}

/* The width of the tile for a panel of this many columns: 1, 2 or WIDE vectors. */
INLINE i64 tile_width(i64 columns) { return columns > 2 * LANES ? PANEL : columns > LANES ? 2 * LANES : LANES; }

/* Copies B into panels of [inner][PANEL]. The last is as wide as its tile, and padded with zeros. */
static void pack(const float *b, i64 b_inner, i64 b_column, i64 inner, i64 columns, float *packed) {
    i64 whole = b_column == 1 ? columns / PANEL * PANEL : 0;
    for (i64 k = 0; k < inner && whole; k++)
        for (i64 j = 0; j < whole; j += PANEL)
            UNROLL for (int v = 0; v < PANEL; v += LANES) AT(packed + j * inner + k * PANEL + v) = AT(b + k * b_inner + j + v);
    for (i64 j = whole; j < columns; j += PANEL) {
        i64 count = smaller(PANEL, columns - j), width = tile_width(count);
        for (i64 v = 0; v < width; v += LANES) {
            const float *from = b + (j + v) * b_column;
            float *to = packed + j * inner + v;
            i64 k = 0;
            if (v + LANES <= count && b_column == 1)
                for (; k < inner; k++) AT(to + k * width) = AT(from + k * b_inner);
            if (v + LANES <= count && b_inner == 1)
                for (; k + LANES <= inner; k += LANES) transpose_square(from + k, b_column, to + k * width, width);
            for (; k < inner; k++)
                for (i64 i = 0; i < LANES; i++) to[k * width + i] = v + i < count ? from[k * b_inner + i * b_column] : 0;
        }
    }
}

/* The product for a B that `pack` has laid out with `b_inner` rows, of which the first `inner` are used. */
static void multiply_packed(const product *x) {
    for (i64 i = 0; i < x->rows;) {
        i64 left = x->rows - i, kind = left == 8 ? 2 : smaller(left / 2, 3), rows = kind ? 2 * kind : 1;
        const float *a = x->a + i * x->a_row;
        for (i64 j = 0; j < x->columns; j += PANEL) {
            i64 count = smaller(PANEL, x->columns - j), width = tile_width(count);
            const float *b = x->b + j * x->b_inner, *d = x->d ? x->d + i * x->d_row + j : 0;
            float *c = x->c + i * x->c_row + j, edge[TILE_ROWS * PANEL];
            void (*multiply)(TILE_PARAMETERS) = tiles[kind][width == PANEL ? 2 : width / LANES - 1];
            if (count == width) {
                multiply(x->inner, a, x->a_row, x->a_inner, b, width, c, x->c_row, d, x->d_row);
                continue;
            }
            multiply(x->inner, a, x->a_row, x->a_inner, b, width, edge, PANEL, 0, 0);
            for (i64 r = 0; r < rows; r++)
                for (i64 v = 0; v < count; v++) c[r * x->c_row + v] = edge[r * PANEL + v] + (d ? d[r * x->d_row + v] : 0);
        }
        i += rows;
    }
}
