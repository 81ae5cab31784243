/* C = A B + D for batches of matrices with any strides, through BLAS or the tiles.

   A block of B is packed so that it stays in the second-level cache while the rows of A go by. blocking.py chooses the
   sizes of the blocks. */

#include "tiles.h"

#define FEW_ROWS TILE_ROWS /* up to which packing B would cost more than it saves */
#define ACTIVATED_ROWS (4 * TILE_ROWS) /* are activated at a time, while they are still in the cache */
#define STREAMS 16         /* rows of an unpacked B that are read side by side */

enum { AS_IS, ROWS, STRIPS };

typedef struct {
    i64 packing;      /* of A */
    i64 depth, span;  /* the rows and columns of B that are packed at a time */
    i64 chunk, group; /* the rows of A that are packed at a time, and the columns whose sums `sums` has room for */
    word *b, *a;
    real *sums;
} blocking;

typedef struct {
    i64 rows, columns, inner;
    matrix a, b;
    result c;
    const word *packed; /* null, or all of B as `pack_right` leaves it */
    i64 packed_columns, first_column;
    kernel activation; /* may be null. p: a block of C. n: its rows, columns and the stride of its rows */
} product;

INLINE result from_result(result c, i64 i, i64 j) {
    c.data = advanced(c.data, i * c.row + j, c.is_half);
    if (c.addend) c.addend += i * c.addend_row + j;
    return c;
}

static void activate(const product *x, i64 i, i64 rows, i64 j, i64 columns) {
    char *block = from_result(x->c, i, j).data;
    if (x->activation && columns) x->activation(&block, (i64[]){rows, columns, x->c.row}, 0, 1);
}

enum { READ = (TILE_ROWS + WORDS - 1) / WORDS * WORDS }; /* the rows of a strip, in whole vectors */
INLINE i64 strip_words(i64 depth) { return depth * TILE_ROWS + READ; }

/* Copies a transposed A, whose terms lie a page or so apart and would evict each other from the cache, into strips of
   [depth][TILE_ROWS]. */
static void pack_strips(matrix a, i64 rows, i64 inner, word *to) {
    enum { TOGETHER = 8 };
    const i64 depth = words_for(inner), full = inner / PER_WORD, stride = strip_words(depth);
    const i64 quick = rows < READ ? 0 : (rows - READ) / TILE_ROWS + 1;
    for (i64 first = 0; first < full; first += TOGETHER)
        for (i64 s = 0; s < quick; s++)
            for (i64 k = first; k < smaller(first + TOGETHER, full); k++)
                UNROLL for (int v = 0; v < READ; v += WORDS) { /* what is written too far is overwritten by the next */
                    UNROLL for (int i = 0; i < PER_WORD; i++) prefetch(a, s * TILE_ROWS + v, (k + TOGETHER) * PER_WORD + i);
                    const words x = words_across(a.data, k * PER_WORD * a.column + s * TILE_ROWS + v, a.column, a.is_half);
                    __builtin_memcpy(to + s * stride + k * TILE_ROWS + v, &x, sizeof(word) * (WORDS < 8 ? WORDS : 8));
                }
    for (i64 s = 0; s * TILE_ROWS < rows; s++) {
        const matrix from = transposed(from_element(a, s * TILE_ROWS, 0));
        const i64 count = smaller(TILE_ROWS, rows - s * TILE_ROWS);
        i64 k = s < quick ? full : 0;
        if (!k && rows >= READ) { /* the last strips, from vectors that end with the last row */
            const i64 back = s * TILE_ROWS + READ - rows;
            for (; k < full; k++) {
                word x[READ + TILE_ROWS];
                UNROLL for (int v = 0; v < READ; v += WORDS)
                    WORDS_AT(x + v) = words_across(from.data, k * PER_WORD * a.column - back + v, a.column, a.is_half);
                __builtin_memcpy(to + s * stride + k * TILE_ROWS, x + back, sizeof(word) * TILE_ROWS);
            }
        }
        if (k < depth) pack_singly(&from, inner, k, count, count, to + s * stride, TILE_ROWS, 1);
    }
}

/* At most a chunk of rows and a group of columns. */
static void multiply_part(const product *x, const blocking *with) {
    const result sums = x->c.is_half ? (result){with->sums, with->group} : (result){x->c.data, x->c.row};
    for (i64 k = 0; k < x->inner; k += with->depth) {
        const i64 inner = smaller(with->depth, x->inner - k), depth = words_for(inner);
        const matrix a = from_element(x->a, 0, k);
        left rows = {a.data, a.row / PER_WORD, a.column, depth};
        if (with->packing == STRIPS) pack_strips(a, x->rows, inner, with->a), rows = (left){with->a, 1, TILE_ROWS, depth};
        if (with->packing == ROWS) pack_rows(a, x->rows, inner, with->a, depth), rows = (left){with->a, depth, 1, depth};
        const int is_last = k + inner == x->inner;
        const i64 height = with->packing == STRIPS ? TILE_ROWS : is_last && x->activation ? ACTIVATED_ROWS : x->rows;
        result c = is_last ? x->c : sums;
        c.addend = k ? sums.data : x->c.addend, c.addend_row = k ? sums.row : x->c.addend_row;
        for (i64 j = 0; j < x->columns; j += with->span) {
            const i64 columns = smaller(with->span, x->columns - j);
            const word *b = x->packed ? x->packed + k / PER_WORD * x->packed_columns + (x->first_column + j) * depth : with->b;
            if (!x->packed) pack(from_element(x->b, k, j), inner, columns, with->b);
            left some = rows;
            for (i64 i = 0; i < x->rows; i += height) {
                const i64 count = smaller(height, x->rows - i);
                const result part = from_result(c, i, j);
                multiply_packed(&some, b, depth, count, columns, &part);
                if (is_last) activate(x, i, count, j, columns);
                some.data += with->packing == STRIPS ? strip_words(depth) : height * rows.row;
            }
        }
    }
}

static product part_of(const product *x, i64 i, i64 rows, i64 j, i64 columns) {
    product y = *x;
    y.rows = smaller(rows, x->rows - i), y.columns = smaller(columns, x->columns - j), y.first_column += j;
    y.a = from_element(x->a, i, 0), y.b = from_element(x->b, 0, j), y.c = from_result(x->c, i, j);
    return y;
}

#if !defined BFLOAT16
/* A few rows times a row-major B, which is read once and in order. Gives the number of columns that it has done. */
static i64 multiply_unpacked(const product *x, const blocking *with) {
    const i64 columns = x->columns / PANEL * PANEL, span = 1024;
    for (i64 j = 0; j < columns; j += span)
        for (i64 first = 0; first < x->inner; first += with->depth) { /* each block is summed apart, against drift */
            real sums[FEW_ROWS][1024 + 16];
            const i64 count = smaller(span, columns - j), stop = smaller(first + with->depth, x->inner);
            for (i64 k = first; k < stop; k += STREAMS) {
                const left rows = {from_element(x->a, 0, k).data, x->a.row, x->a.column, smaller(STREAMS, stop - k)};
                const result into = {sums, span + 16, 0, k > first ? sums[0] : 0};
                multiply_panels(&rows, from_element(x->b, k, j).data, 1, x->b.row, x->rows, count, &into);
            }
            for (i64 i = 0; i < x->rows; i++) {
                const result c = from_result(x->c, i, j);
                const real *addend = first ? c.data : c.addend;
                for (i64 v = 0; v < count; v += WORDS) {
                    if (addend) REALS(sums[i] + v) += REALS(addend + v);
                    REALS((real *)c.data + v) = REALS(sums[i] + v);
                }
            }
        }
    return columns;
}

INLINE real sum_of_lanes(reals x) {
    UNROLL for (int width = WORDS; width > 1; width /= 2)
        x = (reals)SHUFFLE_WORDS((words)x, (words)x, ZIP_WORDS_LOW) + (reals)SHUFFLE_WORDS((words)x, (words)x, ZIP_WORDS_HIGH);
    return x[0];
}

/* A few rows times a B whose columns are contiguous: dot products, four columns at a time. */
static i64 multiply_dots(const product *x) {
    enum { RUN = 256 * WORDS };
    const i64 columns = x->columns / 4 * 4, whole = x->inner / WORDS * WORDS;
    for (i64 j = 0; j < columns; j += 4)
        for (i64 i = 0; i < x->rows; i++) {
            const real *a = from_element(x->a, i, 0).data, *b = from_element(x->b, 0, j).data;
            reals totals[4] = {0};
            for (i64 first = 0; first < whole; first += RUN) {
                reals sums[4] = {0};
                for (i64 k = first; k < smaller(first + RUN, whole); k += WORDS)
                    UNROLL for (int v = 0; v < 4; v++) sums[v] += REALS(a + k) * REALS(b + v * x->b.column + k);
                UNROLL for (int v = 0; v < 4; v++) totals[v] += sums[v];
            }
            real dots[4];
            UNROLL for (int v = 0; v < 4; v++) dots[v] = sum_of_lanes(totals[v]);
            for (i64 k = whole; k < x->inner; k++) UNROLL for (int v = 0; v < 4; v++) dots[v] += a[k] * b[v * x->b.column + k];
            const result c = from_result(x->c, i, j);
            UNROLL for (int v = 0; v < 4; v++) ((real *)c.data)[v] = c.addend ? dots[v] + c.addend[v] : dots[v];
        }
    return columns;
}
#endif

/* `has_few_rows` is said of the whole product and not of a thread's share, so that packing changes no bits. */
static void multiply(const product *x, const blocking *with, int has_few_rows) {
    i64 done = 0;
#if !defined BFLOAT16
    if (has_few_rows && !x->packed && !x->a.is_half && !x->b.is_half && !x->c.is_half) {
        if (x->b.column == 1) done = multiply_unpacked(x, with);
        else if (x->b.row == 1 && x->a.column == 1 && x->inner >= 4 * WORDS) done = multiply_dots(x);
        activate(x, 0, x->rows, 0, done);
    }
#endif
    for (i64 i = 0; i < x->rows; i += with->chunk)
        for (i64 j = done; j < x->columns; j += with->group) {
            const product part = part_of(x, i, with->chunk, j, with->group);
            multiply_part(&part, with);
        }
}

typedef void (*blas)(int, int, int, i64, i64, i64, real, const void *, i64, const void *, i64, real, void *, i64);

/* `function` is a cblas_sgemm or cblas_dgemm with 64-bit sizes. */
static void multiply_with_blas(const product *x, blas function) {
    enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };
    const result c = x->c;
    for (i64 i = 0; c.addend && c.addend != c.data && i < x->rows; i++)
        __builtin_memcpy((real *)c.data + i * c.row, c.addend + i * c.addend_row, sizeof(real) * x->columns);
    const int a_plain = x->a.column == 1, b_plain = x->b.column == 1;
    function(ROW_MAJOR, a_plain ? PLAIN : TRANSPOSED, b_plain ? PLAIN : TRANSPOSED, x->rows, x->columns, x->inner, 1,
             x->a.data, a_plain ? x->a.row : x->a.column, x->b.data, b_plain ? x->b.row : x->b.column, c.addend ? 1 : 0,
             c.data, c.row);
    activate(x, 0, x->rows, 0, x->columns);
}

/* The numbers of a call, as matmul.py lists them. */
typedef struct {
    i64 blas, has_addend, has_activation, packed_columns, rows, columns, inner;
    i64 a_row, a_column, a_is_half, b_row, b_column, b_is_half, c_row, c_is_half, addend_row;
    i64 packing, depth, span, chunk, group, a_offset, sums_offset, scratch_bytes;
    i64 loops;
    struct { i64 size, a, b, c, addend; } loop[];
} arguments;

/* p: scratch, A, B, C, D. */
KERNEL(products) {
    const arguments *the = (const arguments *)n;
    const product first = {
        the->rows, the->columns, the->inner,
        {p[1], the->a_row, the->a_column, the->a_is_half},
        {p[2], the->b_row, the->b_column, the->b_is_half},
        {p[3], the->c_row, the->c_is_half, the->has_addend ? (real *)p[4] : 0, the->addend_row},
        the->packed_columns ? (word *)p[2] : 0, the->packed_columns, 0,
        the->has_activation ? ((handover *)p[5])->previous : 0};
    char *scratch = p[0] + part * the->scratch_bytes;
    const blocking with = {the->packing, the->depth, the->span, the->chunk, the->group,
                           (word *)scratch, (word *)(scratch + the->a_offset), (real *)(scratch + the->sums_offset)};
    i64 count = 1;
    for (i64 i = 0; i < the->loops; i++) count *= the->loop[i].size;
    const int splits_batch = count >= 4 * parts || count % parts == 0;
    const i64 stop = splits_batch ? count * (part + 1) / parts : count;
    for (i64 item = splits_batch ? count * part / parts : 0; item < stop; item++) {
        product x = first;
        for (i64 i = the->loops - 1, rest = item; i >= 0; rest /= the->loop[i].size, i--) {
            const i64 index = rest % the->loop[i].size;
            x.a.data = advanced(x.a.data, index * the->loop[i].a, x.a.is_half);
            x.b.data = advanced(x.b.data, index * the->loop[i].b, x.b.is_half);
            x.c.data = advanced(x.c.data, index * the->loop[i].c, x.c.is_half);
            if (x.c.addend) x.c.addend += index * the->loop[i].addend;
        }
        if (!splits_batch && x.rows > x.columns) {
            const i64 start = x.rows * part / parts;
            x = part_of(&x, start, x.rows * (part + 1) / parts - start, 0, x.columns);
        } else if (!splits_batch) {
            const i64 panels = (x.columns + PANEL - 1) / PANEL, start = panels * part / parts * PANEL;
            x = part_of(&x, 0, x.rows, start, panels * (part + 1) / parts * PANEL - start);
        }
        if (the->blas) multiply_with_blas(&x, (blas)the->blas);
        else multiply(&x, &with, the->rows <= FEW_ROWS);
    }
}

/* Packs all of B, block after block, for products that use it many times.
   p: scratch, B, the packed B. n: B's rows, columns, two strides and whether it is half; depth; the padded columns. */
KERNEL(pack_right) {
    const matrix b = {p[1], n[2], n[3], n[4]};
    const i64 panels = (n[1] + PANEL - 1) / PANEL, first = panels * part / parts * PANEL;
    const i64 columns = smaller(n[1], panels * (part + 1) / parts * PANEL) - first;
    for (i64 k = 0; k < n[0]; k += n[5]) {
        const i64 inner = smaller(n[5], n[0] - k);
        pack(from_element(b, k, first), inner, columns, (word *)p[2] + k / PER_WORD * n[6] + first * words_for(inner));
    }
}

/* The numbers of a call, as grouped.py lists them. */
typedef struct {
    i64 sums_rows; /* C is a matrix for each group, and the sum goes over the group's rows of A and B */
    i64 rows, columns, inner, a_row, a_column, a_is_half, b_row, b_column, b_is_half, c_is_half;
    i64 packing, depth, span, chunk, group, a_offset, sums_offset, scratch_bytes;
    i64 first_row, first_group, groups, group_step, size_step; /* of this rank's blocks */
    struct { i64 size, a, b, c, sizes; } shared, own;          /* the batch, by whether its matrices differ */
} grouped_arguments;

/* This rank's rows of its group `g`. Whatever the sizes, they lie within its block. */
static interval rows_of_group(const grouped_arguments *the, const i64 *sizes, i64 g) {
    const i64 held = the->sums_rows ? the->inner : the->rows;
    i64 start = 0, stop = -the->first_row;
    for (i64 i = 0; i <= the->first_group + g; i++) {
        const i64 size = sizes[i * the->size_step];
        start = stop, stop += size < 0 ? 0 : smaller(size, held - stop);
    }
    return (interval){start < 0 ? 0 : start, stop < 0 ? 0 : stop};
}

static void clear_rows(const product *x, i64 start, i64 stop) {
    const i64 bytes = x->columns * (x->c.is_half ? 2 : sizeof(real));
    for (i64 i = start; i < stop; i++) __builtin_memset(from_result(x->c, i, 0).data, 0, bytes);
}

/* Products by groups of rows. Threads share out the columns, so they have equal work whatever the sizes.
   p: scratch, A, B, C, the sizes. */
KERNEL(grouped_products) {
    const grouped_arguments *the = (const grouped_arguments *)n;
    const product whole = {
        the->rows, the->columns, the->inner,
        {p[1], the->a_row, the->a_column, the->a_is_half},
        {p[2], the->b_row, the->b_column, the->b_is_half},
        {p[3], the->columns, the->c_is_half}};
    char *scratch = p[0] + part * the->scratch_bytes;
    const blocking with = {the->packing, the->depth, the->span, the->chunk, the->group,
                           (word *)scratch, (word *)(scratch + the->a_offset), (real *)(scratch + the->sums_offset)};
    const interval panels = share_of((the->columns + PANEL - 1) / PANEL, part, parts);
    if (panels.start == panels.stop) return;
    const product mine = part_of(&whole, 0, the->rows, panels.start * PANEL, (panels.stop - panels.start) * PANEL);
    for (i64 o = 0; o < the->own.size; o++)
        for (i64 g = 0; g < the->groups; g++) {
            int is_written = 0;
            for (i64 s = 0; s < the->shared.size; s++) {
                const interval rows = rows_of_group(the, (i64 *)p[4] + o * the->own.sizes + s * the->shared.sizes, g);
                const i64 to_b = the->sums_rows ? 0 : g * the->group_step, to_c = g * the->group_step - to_b;
                product x = mine;
                x.a.data = advanced(x.a.data, o * the->own.a + s * the->shared.a, x.a.is_half);
                x.b.data = advanced(x.b.data, o * the->own.b + s * the->shared.b + to_b, x.b.is_half);
                x.c.data = advanced(x.c.data, o * the->own.c + s * the->shared.c + to_c, x.c.is_half);
                if (the->sums_rows) {
                    x.inner = rows.stop - rows.start;
                    x.a = from_element(x.a, 0, rows.start), x.b = from_element(x.b, rows.start, 0);
                    if (is_written) x.c.addend = x.c.data, x.c.addend_row = x.c.row;
                    is_written |= x.inner > 0;
                    if (!is_written && s == the->shared.size - 1) clear_rows(&x, 0, x.rows);
                } else {
                    if (g == 0) clear_rows(&x, 0, rows.start);
                    if (g == the->groups - 1) clear_rows(&x, rows.stop, x.rows);
                    x = part_of(&x, rows.start, rows.stop - rows.start, 0, x.columns);
                }
                if (rows.start < rows.stop) multiply(&x, &with, x.rows <= FEW_ROWS);
            }
        }
}
