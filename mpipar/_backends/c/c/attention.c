/* Attention and its gradients, for one patch of scores at a time.

   The unit of work is one head of keys. The queries of all the heads that share it are its rows, position by position,
   and QUERIES of them are a block. Scores are held as [key][query], so that a softmax runs down columns and needs no
   sum across a vector. Keys that a whole block may not see are skipped, unless a NaN or an infinity must spread through
   a weight of 0. */

#include "tiles.h"

#define QUERIES 64
#define RUN 4      /* keys are taken in runs of this many; those that fill the last run are hidden */
#define FEW_ROWS 4 /* up to this many rows read their keys and values in place */
#define SPLAT(x) ((real)(x) - (reals){0})
#define EACH_IN_RUN UNROLL for (int i = 0; i < RUN; i++)

enum { Q, K, V, MASK, DRAW, OLD_OUT, OLD_STATISTICS, OUT, STATISTICS, G, DQ, DK, DV, ARRAYS };
enum { NO_MASK, BOOLS, ADDENDS };

typedef struct {
    i64 is_gradient, mask_kind, causal, drops, threshold, resumes, suspends;
    i64 has_spans; /* in place of a mask: the first key that a head reads, and the one after its last */
    double scale, boost;
    i64 heads, key_heads, queries, keys, width, value_width; /* of this rank's blocks */
    i64 group, first_head, causal_lead, first_draw;          /* the first head counts from that of the first keys */
    i64 patch_keys, blocks_at_once, share_bytes, head_bytes, block_bytes, patch_bytes;
    i64 batch_dims, rest[]; /* the batch's sizes, and for each array whether it is bfloat16 and its strides */
} task;

typedef struct {
    word *rows, *pairs; /* as words along the width, and as words across the sequence: the same unless BFLOAT16 */
} operand;

typedef struct {
    const task *t;
    char **arrays;
    i64 start[ARRAYS];
    const i64 *strides[ARRAYS]; /* of heads, the sequence and the width */
    int is_half[ARRAYS], is_finite, has_few_rows;
    i64 heads, rows, keys;
    operand k, v;
    real *dk, *dv, *scores, *change, *bias, *kept, *spare;
    u16 *halved_weights, *halved_change;
} head;

typedef struct {
    i64 first, count, columns; /* `columns` is `count` filled up to whole tiles */
    int skips;
    real top[QUERIES], total[QUERIES], share[QUERIES], mean[QUERIES];
    word ends[QUERIES]; /* each row sees only keys before this one */
    i64 mask_at[QUERIES];
    u64 draw_at[QUERIES];
    operand q, g;
    word *q_columns, *g_columns;
    real *sums; /* the result or the queries' gradient, as [width][QUERIES] */
} block;

typedef struct {
    i64 first, count, from; /* its keys, and the first column of the block that it covers */
    const real *bias;       /* if any score is hidden or has an addend */
} patch;

INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 rounded_up(i64 n, i64 multiple) { return (n + multiple - 1) / multiple * multiple; }
INLINE i64 padded(i64 n) { return n % PANEL ? n - n % PANEL + tile_width(n % PANEL) : n; }
INLINE i64 row_words(i64 width) { return padded(words_for(width)); }
INLINE reals unless(words zeroed, reals x) { return (reals)((words)x & ~zeroed); }
INLINE reals either(words is_first, reals a, reals b) { return (reals)(((words)a & is_first) | ((words)b & ~is_first)); }

/* `b` if `a` is NaN. */
INLINE reals greater(reals a, reals b) {
#if defined __AVX__ && !defined FLOAT64
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return either((words)(a > b), a, b);
#endif
}

/* e^x for an x that is not far above 0, as 2^k e^r. What would be nearly subnormal is 0, since those are slow. */
INLINE reals exponential(reals x) {
#if defined FLOAT64
    enum { DIGITS = 52, DEGREE = 13, LEAST = -700 };
    const real rounder = 0x1.8p52 + 1023, high = 0x1.62e42feep-1, low = 0x1.a39ef35793c76p-33;
#else
    enum { DIGITS = 23, DEGREE = 6, LEAST = -80 };
    const real rounder = 0x1.8p23f + 127, high = 0x1.62e4p-1f, low = 0x1.7f7d1cp-20f;
#endif
    static const real taylor[] = {1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                                  1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    const reals shifted = x * (real)0x1.71547652b82fep0 + rounder, k = shifted - rounder, r = x - k * high - k * low;
    reals series = SPLAT(taylor[DEGREE]);
    UNROLL for (int i = DEGREE - 1; i >= 0; i--) series = series * r + taylor[i];
    return unless((words)(x < (real)LEAST), series * (reals)((words)shifted << DIGITS));
}

/* Lane i is the sum of the lanes of x[i]. */
INLINE reals lane_sums(reals x[WORDS]) {
    UNROLL for (int half = WORDS / 2; half; half /= 2) UNROLL for (int i = 0; i < half; i++) {
        const words a = (words)x[i], b = (words)x[i + half];
        x[i] = (reals)SHUFFLE_WORDS(a, b, ZIP_WORDS_LOW) + (reals)SHUFFLE_WORDS(a, b, ZIP_WORDS_HIGH);
    }
    return x[0];
}

INLINE int any(words x) {
    word all = 0;
    UNROLL for (int i = 0; i < WORDS; i++) all |= x[i];
    return all != 0;
}

/* ---- Operands and results ---- */

INLINE i64 place(const head *h, int array, i64 row) {
    return h->start[array] + row % h->heads * h->strides[array][0] + row / h->heads * h->strides[array][1];
}

INLINE matrix matrix_at(const head *h, int array, i64 at) {
    return (matrix){advanced(h->arrays[array], at, h->is_half[array]), h->strides[array][1], h->strides[array][2], h->is_half[array]};
}

/* Both sizes are multiples of WORDS. */
static void transpose(const void *from, i64 from_row, i64 rows, i64 columns, void *to, i64 to_row) {
    for (i64 i = 0; i < rows; i += WORDS)
        for (i64 j = 0; j < columns; j += WORDS) {
            words square[WORDS];
            UNROLL for (int n = 0; n < WORDS; n++) square[n] = WORDS_AT((word *)from + (i + n) * from_row + j);
            transpose_words(square);
            UNROLL for (int n = 0; n < WORDS; n++) WORDS_AT((word *)to + (j + n) * to_row + i) = square[n];
        }
}

/* Zeros where `rows` rows of this width will not fill `all` padded ones. */
static void clear_padding(word *to, i64 rows, i64 all, i64 width) {
    const i64 stride = row_words(width), from = stride == words_for(width) ? rows : 0;
    __builtin_memset(to + from * stride, 0, (all - from) * stride * sizeof(word));
}

static void pair_rows(operand x, i64 rows, i64 width) {
#if defined BFLOAT16
    const i64 from = 2 * row_words(width), to = padded(width);
    for (i64 i = 0; i < rows; i += 2)
        for (i64 j = 0; j < to; j += WORDS) WORDS_AT(x.pairs + i / 2 * to + j) = words_across(x.rows, i * from + j, from, 1);
#endif
}

static int are_finite(const word *x, i64 count) {
    words found = {0};
    for (i64 i = 0; i < count; i += WORDS) found |= (words)multiply_add((reals){0}, WORDS_AT(x + i), (words){0});
    return !any(found);
}

static void pack_keys(const head *h, int array, i64 width, word *to) {
    clear_padding(to, h->keys, rounded_up(h->keys, RUN), width);
    pack_rows(matrix_at(h, array, h->start[array]), h->keys, width, to, row_words(width));
}

/* A block's rows of an array, and their transpose. */
static void pack_queries(const head *h, const block *b, int array, i64 width, word *rows, word *columns) {
    const i64 stride = row_words(width);
    clear_padding(rows, b->count, b->columns, width);
    for (i64 j = 0; j < smaller(h->heads, b->count); j++) {
        const matrix from = matrix_at(h, array, place(h, array, b->first + j));
        pack_rows(from, (b->count - j + h->heads - 1) / h->heads, width, rows + j * stride, h->heads * stride);
    }
    transpose(rows, stride, b->columns, rounded_up(words_for(width), WORDS), columns, QUERIES);
}

/* Writes `from` times `factor` to a row of a result, or adds it. */
static void store_row(const head *h, int array, i64 at, const real *from, i64 width, real factor, int adds) {
    real *to = (real *)h->arrays[array] + at;
    const i64 step = h->strides[array][2];
    i64 j = 0;
    for (; step == 1 && j + WORDS <= width; j += WORDS) {
        prefetch(matrix_at(h, array, at), ROWS_AHEAD, j);
        REALS(to + j) = REALS(from + j) * factor + (adds ? REALS(to + j) : (reals){0});
    }
    for (; j < width; j++) to[j * step] = from[j] * factor + (adds ? to[j * step] : 0);
}

static void store_key_gradients(const head *h, int adds) {
    const task *t = h->t;
    for (i64 i = 0; i < t->keys; i++) {
        store_row(h, DK, h->start[DK] + i * h->strides[DK][1], h->dk + i * padded(t->width), t->width, t->scale, adds);
        store_row(h, DV, h->start[DV] + i * h->strides[DV][1], h->dv + i * padded(t->value_width), t->value_width, 1, adds);
    }
}

/* c = a b, or c += a b, over this many terms of the sum. */
INLINE void times(const void *a, i64 a_row, i64 a_step, const word *b, i64 b_row, i64 rows, i64 terms, i64 columns,
                  real *c, i64 c_row, int adds) {
    const left walk = {.data = a, .row = a_row, .step = a_step, .length = words_for(terms)};
    const result to = {.data = c, .row = c_row, .addend = adds ? c : 0, .addend_row = c_row};
    multiply_panels(&walk, b, 1, b_row, rows, columns, &to);
}

/* to[key][query] = each key's row of `x` times each query's column. */
static void against(const block *b, const patch *p, operand x, i64 width, const word *columns, real *to) {
    const i64 stride = row_words(width);
    times(x.rows + p->first * stride, stride, 1, columns + p->from, QUERIES, p->count, width, b->columns - p->from,
          to + p->from, QUERIES, 0);
}

/* Adds the keys' rows of `x`, times their `weights`, to the block's sums. */
static void add_over_keys(const block *b, const patch *p, operand x, i64 width, const real *weights) {
    const i64 stride = padded(width);
    times(x.pairs + p->first / PER_WORD * stride, 1, stride, (const word *)weights + p->from, QUERIES, width, p->count,
          b->columns - p->from, b->sums + p->from, QUERIES, 1);
}

/* Adds the queries' rows of `x`, times their `weights`, to the keys' rows of `total`. */
static void add_over_queries(const block *b, const patch *p, operand x, i64 width, const void *weights, real *total) {
    const i64 stride = padded(width), from = p->from / PER_WORD;
    times((const word *)weights + from, QUERIES / PER_WORD, 1, x.pairs + from * stride, stride, p->count,
          b->count - p->from, stride, total + p->first * stride, stride, 1);
}

/* ---- Masks and dropout ---- */

/* One row of the mask as addends. */
static void read_mask(const head *h, i64 at, i64 count, real *restrict to) {
    const i64 step = h->strides[MASK][2];
    const u8 *bools = (const u8 *)h->arrays[MASK] + at;
    const real *addends = (const real *)h->arrays[MASK] + at;
    if (h->t->mask_kind == ADDENDS && step == 1) __builtin_memcpy(to, addends, count * sizeof(real));
    else if (h->t->mask_kind == ADDENDS) for (i64 i = 0; i < count; i++) to[i] = addends[i * step];
    else if (step == 1) for (i64 i = 0; i < count; i++) to[i] = bools[i] ? 0 : -INF;
    else for (i64 i = 0; i < count; i++) to[i] = bools[i * step] ? 0 : -INF;
}

/* Narrows a patch to the keys that the mask shows, and gives it a bias if it needs one. */
static void apply_mask(const head *h, const block *b, patch *p) {
    const i64 stride = h->t->patch_keys, given = smaller(p->count, h->t->keys - p->first), all = rounded_up(p->count, WORDS);
    const i64 *strides = h->strides[MASK], rows = strides[1] || (strides[0] && h->heads > 1) ? b->count : 1;
    real *lines = h->kept;
    word is_seen[stride], is_changed[stride];
    for (i64 j = 0; j < rows; j++) {
        read_mask(h, b->mask_at[j] + p->first * strides[2], given, lines + j * stride);
        for (i64 i = given; i < all; i++) lines[j * stride + i] = -INF;
    }
    for (i64 i = 0; i < all; i += WORDS) {
        words seen = {0}, changed = {0};
        for (i64 j = 0; j < rows; j++) {
            const words x = WORDS_AT(lines + j * stride + i);
            seen |= x ^ (words)SPLAT(-INF), changed |= x;
        }
        WORDS_AT(is_seen + i) = seen, WORDS_AT(is_changed + i) = changed;
    }
    i64 low = 0, high = p->count, plain;
    while (b->skips && low < high && !is_seen[low]) low++;
    while (b->skips && low < high && !is_seen[high - 1]) high--;
    low = low / RUN * RUN, high = rounded_up(high, RUN);
    p->first += low, p->count = high - low;
    for (plain = low; plain < high && !is_changed[plain];) plain++;
    if (plain == high) return;
    p->bias = h->bias + low * QUERIES;
    if (rows > 1) {
        __builtin_memset(lines + rows * stride, 0, (b->columns - rows) * stride * sizeof(real));
        transpose(lines, stride, b->columns, all, h->bias, QUERIES);
    } else for (i64 i = low; i < high; i++)
        for (i64 j = 0; j < b->columns; j += WORDS) REALS(h->bias + i * QUERIES + j) = SPLAT(lines[i]);
}

/* What a block needs of the keys from `first` on, as up to two patches: on the diagonal, the last keys are seen only by
   the block's second half. */
static int find_patches(const head *h, const block *b, i64 first, patch found[2]) {
    const i64 end = rounded_up(b->skips ? b->ends[b->count - 1] : h->keys, RUN);
    patch p = {first, smaller(h->t->patch_keys, end - first), 0, 0};
    if (p.count > 0 && h->t->mask_kind) apply_mask(h, b, &p);
    if (p.count <= 0) return 0;
    if (p.first + p.count > (i64)b->ends[0] || b->count % PER_WORD) {
        real *bias = p.bias ? (real *)p.bias : h->bias;
        for (i64 i = 0; i < p.count; i++)
            for (i64 j = 0; j < b->columns; j += WORDS) {
                const words is_hidden = (words)(WORDS_AT(b->ends + j) <= (word)(p.first + i));
                REALS(bias + i * QUERIES + j) = either(is_hidden, SPLAT(-INF), p.bias ? REALS(bias + i * QUERIES + j) : (reals){0});
            }
        p.bias = bias;
    }
    found[0] = p;
    if (!b->skips || b->columns < QUERIES || b->count <= QUERIES / 2) return 1;
    const i64 shared = rounded_up(b->ends[QUERIES / 2 - 1], RUN) - p.first;
    if (shared <= 0 || p.count - shared < QUERIES / 4) return 1;
    found[0].count = shared;
    found[1] = (patch){p.first + shared, p.count - shared, QUERIES / 2, p.bias + shared * QUERIES};
    return 2;
}

/* For each weight of a patch its factor under dropout, or null without dropout. */
static const real *draw(const head *h, const block *b, const patch *p) {
    if (!h->t->drops) return 0;
    const u64 key = *(const u64 *)h->arrays[DRAW];
    const i32 threshold = h->t->threshold;
    const real boost = h->t->boost;
    real *restrict kept = h->kept;
    for (i64 i = 0; i < p->count; i++)
        for (i64 from = p->from; from < b->columns; from += 32) {
            const u64 *at = b->draw_at + from, offset = (p->first + i) * h->strides[DRAW][2];
#pragma omp simd
            for (int j = 0; j < 32; j++)
                kept[i * QUERIES + from + j] = (i32)(threefry(key, at[j] + offset) >> 40) >= threshold ? boost : 0;
        }
    return kept;
}

INLINE words is_hidden(const real *bias, i64 at) { return bias ? (words)(REALS(bias + at) == -INF) : (words){0}; }

/* Both passes must get the same bits, so the product is always fused with an addend, and never with what follows. */
INLINE reals score(reals product, real scale, const real *bias, i64 at) {
    return either(is_hidden(bias, at), SPLAT(-INF), product * scale + (bias ? REALS(bias + at) : (reals){0}));
}

INLINE reals dropped(reals x, const real *kept, i64 at) {
    return kept ? unless((words)(REALS(kept + at) == 0), x * REALS(kept + at)) : x;
}

/* Stores a column of a run of keys as the right operand of a sum over keys. */
INLINE void store_run(real *to, i64 key, i64 j, const reals x[RUN]) {
#if defined BFLOAT16
    UNROLL for (int i = 0; i < RUN; i += 2) WORDS_AT(to + (key + i) / 2 * QUERIES + j) = paired(x[i], x[i + 1]);
#else
    EACH_IN_RUN REALS(to + (key + i) * QUERIES + j) = x[i];
#endif
}

/* ---- The forward pass ---- */

/* Turns a column of products into scores, and gives the largest of them and `top`. */
INLINE reals score_column(real *x, i64 keys, i64 j, real scale, const real *bias, reals top) {
    reals tops[RUN];
    EACH_IN_RUN tops[i] = top;
    for (i64 key = 0; key < keys; key += RUN) EACH_IN_RUN {
        const i64 at = (key + i) * QUERIES + j;
        tops[i] = greater(REALS(x + at) = score(REALS(x + at), scale, bias, at), tops[i]);
    }
    EACH_IN_RUN top = greater(tops[i], top);
    return top;
}

/* Turns a patch's products into exponentials under the new maxima, to which it also scales what has been summed. */
static void weigh(const head *h, block *b, const patch *p) {
    const real scale = h->t->scale, *kept = draw(h, b, p);
    const i64 keys = p->count, width = h->t->value_width;
    const int has_few_rows = h->has_few_rows;
    real *x = h->scores, *sums = b->sums;
    for (i64 j = p->from; j < b->columns; j += WORDS) {
        const reals old = REALS(b->top + j);
        const reals top = p->bias ? score_column(x, keys, j, scale, p->bias, old) : score_column(x, keys, j, scale, 0, old);
        const reals shift = unless((words)(top == -INF), top), factor = exponential(old - shift);
        reals total = {0};
        for (i64 key = 0; key < keys; key += RUN) {
            reals powers[RUN];
            EACH_IN_RUN powers[i] = exponential(REALS(x + (key + i) * QUERIES + j) - shift);
            total += (powers[0] + powers[1]) + (powers[2] + powers[3]);
            if (kept) EACH_IN_RUN powers[i] = dropped(powers[i], kept, (key + i) * QUERIES + j);
            if (PER_WORD > 1 && has_few_rows) EACH_IN_RUN REALS(x + (key + i) * QUERIES + j) = powers[i];
            else store_run(x, key, j, powers);
        }
        REALS(b->top + j) = top, REALS(b->total + j) = REALS(b->total + j) * factor + total;
        if (has_few_rows) REALS(b->share + j) = factor;
        else if (any((words)(factor != 1))) for (i64 i = 0; i < width; i++) REALS(sums + i * QUERIES + j) *= factor;
    }
}

static void attend_patch(const head *h, block *b, const patch *p) {
    against(b, p, h->k, h->t->width, b->q_columns, h->scores);
    weigh(h, b, p);
    add_over_keys(b, p, h->v, h->t->value_width, h->scores);
}

/* The same with vectors along the widths, as when one token is decoded. The sums are [query][width]. */
static void attend_patch_by_rows(const head *h, block *b, const patch *p) {
    const i64 keys = smaller(p->count, h->keys - p->first), width = h->t->width, value_width = h->t->value_width;
    const matrix k = from_element(matrix_at(h, K, h->start[K]), p->first, 0);
    const matrix v = from_element(matrix_at(h, V, h->start[V]), p->first, 0);
    for (i64 key = 0; key < p->count; key++)
        for (i64 j = 0; j < b->columns; j += WORDS) REALS(h->scores + key * QUERIES + j) = (reals){0};
    for (i64 j = 0; j < b->count; j++) {
        const matrix q = matrix_at(h, Q, place(h, Q, j));
        for (i64 key = 0; key < keys; key += WORDS) {
            const i64 count = smaller(WORDS, keys - key);
            reals sums[WORDS];
            for (i64 i = 0; i < WORDS; i++) {
                reals sum = {0};
                for (i64 d = 0; d < (i < count ? width : 0); d += WORDS)
                    sum += load_reals(q.data, d, q.is_half) * load_reals(k.data, (key + i) * k.row + d, k.is_half);
                sums[i] = sum;
            }
            const reals products = lane_sums(sums);
            for (i64 i = 0; i < count; i++) h->scores[(key + i) * QUERIES + j] = products[i];
        }
    }
    weigh(h, b, p);
    for (i64 j = 0; j < b->count; j++)
        for (i64 d = 0; d < value_width; d += 4 * WORDS) {
            const i64 vectors = smaller(4, (value_width - d) / WORDS);
            real *to = b->sums + j * padded(value_width) + d;
            reals sums[4] = {0};
            for (i64 key = 0; key < keys; key++) UNROLL for (int i = 0; i < 4; i++)
                if (i < vectors) sums[i] += h->scores[key * QUERIES + j] * load_reals(v.data, key * v.row + d + i * WORDS, v.is_half);
            UNROLL for (int i = 0; i < 4; i++)
                if (i < vectors) REALS(to + i * WORDS) = REALS(to + i * WORDS) * b->share[j] + sums[i];
        }
}

/* Adds to a row's sums and total those that an earlier call has found for other keys. */
static void resume_row(const head *h, block *b, i64 j, real *sums) {
    const real *old = (const real *)h->arrays[OLD_OUT] + place(h, OLD_OUT, b->first + j);
    const real *statistics = (const real *)h->arrays[OLD_STATISTICS] + place(h, OLD_STATISTICS, b->first + j);
    const real top = statistics[0] > b->top[j] ? statistics[0] : b->top[j], shift = top == -INF ? 0 : top;
    const reals factors = exponential((reals){b->top[j], statistics[0]} - shift);
    for (i64 d = 0; d < h->t->value_width; d++) sums[d] = sums[d] * factors[0] + old[d * h->strides[OLD_OUT][2]] * factors[1];
    b->top[j] = top, b->total[j] = b->total[j] * factors[0] + statistics[h->strides[OLD_STATISTICS][2]] * factors[1];
}

static void finish_attending(const head *h, block *b) {
    const i64 width = h->t->value_width, stride = padded(width);
    if (!h->has_few_rows) transpose(b->sums, QUERIES, stride, b->columns, h->spare, stride);
    for (i64 j = 0; j < b->count; j++) {
        real *sums = (h->has_few_rows ? b->sums : h->spare) + j * stride;
        if (h->t->resumes) resume_row(h, b, j, sums);
        const real share = h->t->suspends ? 1 : b->total[j] == 0 && h->t->mask_kind ? 0 : 1 / b->total[j];
        real *statistics = (real *)h->arrays[STATISTICS] + place(h, STATISTICS, b->first + j);
        statistics[0] = b->top[j] == -INF && !h->t->suspends ? 0 : b->top[j];
        statistics[h->strides[STATISTICS][2]] = h->t->suspends ? b->total[j] : share;
        store_row(h, OUT, place(h, OUT, b->first + j), sums, width, share, 0);
    }
}

/* ---- The backward pass ---- */

/* Reads the rows' statistics, and finds the mean of the weights' cotangents, which is the result times its own. */
static void recall_rows(const head *h, block *b) {
    const i64 width = h->t->value_width;
    for (i64 first = 0; first < b->columns; first += WORDS) {
        reals sums[WORDS];
        for (i64 j = first; j < first + WORDS; j++) {
            reals sum = {0};
            b->top[j] = b->share[j] = 0;
            if (j < b->count) {
                const real *statistics = (const real *)h->arrays[STATISTICS] + place(h, STATISTICS, b->first + j);
                const matrix g = matrix_at(h, G, place(h, G, b->first + j)), out = matrix_at(h, OUT, place(h, OUT, b->first + j));
                b->top[j] = statistics[0], b->share[j] = statistics[h->strides[STATISTICS][2]];
                real rest = 0;
                i64 d = 0;
                for (; g.column == 1 && out.column == 1 && d + WORDS <= width; d += WORDS) {
                    prefetch(out, ROWS_AHEAD, d);
                    sum += load_reals(g.data, d, g.is_half) * load_reals(out.data, d, 0);
                }
                for (; d < width; d++) rest += load_real(g.data, d * g.column, g.is_half) * load_real(out.data, d * out.column, 0);
                sum += (reals){rest};
            }
            sums[j - first] = sum;
        }
        const reals mean = REALS(b->mean + first) = lane_sums(sums);
        b->skips &= !any((words)(mean - mean != 0));
    }
}

/* Turns a patch's two products into the weights and the cotangents of the scores. */
INLINE void differentiate(const head *h, const block *b, const patch *p, const real *bias, const real *kept) {
    const real scale = h->t->scale;
    const i64 keys = p->count;
    real *x = h->scores, *change = h->change;
    u16 *halved_weights = h->halved_weights, *halved_change = h->halved_change;
    for (i64 j = p->from; j < b->columns; j += WORDS) {
        const reals top = REALS(b->top + j), share = REALS(b->share + j), mean = REALS(b->mean + j);
        for (i64 key = 0; key < keys; key += RUN) {
            reals changes[RUN];
            EACH_IN_RUN {
                const i64 at = (key + i) * QUERIES + j;
                const reals weight = exponential(score(REALS(x + at), scale, bias, at) - top) * share;
                changes[i] = unless(is_hidden(bias, at), weight * (dropped(REALS(change + at), kept, at) - mean));
                store_reals(PER_WORD > 1 ? (void *)halved_weights : x, at, PER_WORD > 1, dropped(weight, kept, at));
                if (PER_WORD > 1) store_reals(halved_change, at, 1, changes[i]);
            }
            store_run(change, key, j, changes);
        }
    }
}

static void differentiate_patch(const head *h, block *b, const patch *p) {
    const i64 width = h->t->width, value_width = h->t->value_width;
    const real *kept = draw(h, b, p);
    against(b, p, h->k, width, b->q_columns, h->scores);
    against(b, p, h->v, value_width, b->g_columns, h->change);
    if (p->bias || kept) differentiate(h, b, p, p->bias, kept);
    else differentiate(h, b, p, 0, 0);
    add_over_keys(b, p, h->k, width, h->change);
    add_over_queries(b, p, b->q, width, PER_WORD > 1 ? (void *)h->halved_change : h->change, h->dk);
    add_over_queries(b, p, b->g, value_width, PER_WORD > 1 ? (void *)h->halved_weights : h->scores, h->dv);
}

static void finish_differentiating(const head *h, block *b) {
    const i64 width = h->t->width, stride = padded(width);
    transpose(b->sums, QUERIES, stride, b->columns, h->spare, stride);
    for (i64 j = 0; j < b->count; j++) store_row(h, DQ, place(h, DQ, b->first + j), h->spare + j * stride, width, h->t->scale, 0);
}

/* ---- Heads and blocks ---- */

INLINE void *taken(char **memory, i64 bytes) { return (*memory += bytes) - bytes; }

INLINE operand taken_operand(char **memory, i64 bytes) {
    word *rows = taken(memory, bytes);
    return (operand){rows, PER_WORD > 1 ? rows + bytes / 2 / sizeof(word) : rows};
}

/* Lays out a share's scratch memory, and gives what is left for its blocks. */
static char *lay_out(head *h, char *memory) {
    const task *t = h->t;
    h->scores = taken(&memory, t->patch_bytes), h->change = taken(&memory, t->patch_bytes);
    h->bias = taken(&memory, t->patch_bytes), h->kept = taken(&memory, t->patch_bytes);
    h->halved_weights = taken(&memory, t->patch_bytes / 2), h->halved_change = taken(&memory, t->patch_bytes / 2);
    h->spare = taken(&memory, t->block_bytes);
    h->k = taken_operand(&memory, t->head_bytes), h->v = taken_operand(&memory, t->head_bytes);
    if (t->is_gradient) h->dk = taken(&memory, t->head_bytes), h->dv = taken(&memory, t->head_bytes);
    return memory;
}

/* The first of this rank's heads of queries that belongs to this head of keys, or to a later one. */
INLINE i64 first_served(const task *t, i64 key_head) { return smaller(larger(key_head * t->group - t->first_head, 0), t->heads); }
INLINE i64 heads_served(const task *t, i64 key_head) { return first_served(t, key_head + 1) - first_served(t, key_head); }

/* Finds a head of keys, by its number in all the batch, in each array. */
static COLD void locate(head *h, i64 number) {
    const task *t = h->t;
    const i64 key_head = number % t->key_heads, dims = t->batch_dims;
    h->heads = heads_served(t, key_head), h->rows = h->heads * t->queries;
    for (int array = 0; array < ARRAYS; array++) {
        const i64 *strides = t->rest + dims + array * (dims + 4) + 1;
        const int has_keys = array == K || array == V || array == DK || array == DV;
        h->is_half[array] = strides[-1], h->strides[array] = strides + dims;
        h->start[array] = (has_keys ? key_head : first_served(t, key_head)) * strides[dims];
        for (i64 dim = dims - 1, rest = number / t->key_heads; dim >= 0; rest /= t->rest[dim--])
            h->start[array] += rest % t->rest[dim] * strides[dim];
    }
    h->keys = t->keys;
    if (!t->has_spans) return;
    const i64 *span = (const i64 *)h->arrays[MASK] + h->start[MASK], first = smaller(larger(span[0], 0), t->keys);
    h->keys = larger(smaller(span[h->strides[MASK][2]], t->keys), first) - first;
    h->start[K] += first * h->strides[K][1], h->start[V] += first * h->strides[V][1];
}

static void begin_head(head *h) {
    const task *t = h->t;
    const i64 keys = rounded_up(h->keys, RUN), hides = t->causal || t->mask_kind;
    h->has_few_rows = !t->is_gradient && h->rows <= FEW_ROWS && t->width % WORDS == 0 && t->value_width % WORDS == 0 &&
                      h->strides[Q][2] == 1 && h->strides[K][2] == 1 && h->strides[V][2] == 1;
    if (h->has_few_rows) {
        const matrix v = matrix_at(h, V, h->start[V]);
        words found = {0};
        for (i64 i = 0; hides && i < t->keys; i++)
            for (i64 j = 0; j < t->value_width; j += WORDS) found |= (words)(load_reals(v.data, i * v.row + j, v.is_half) * 0 != 0);
        h->is_finite = hides && !any(found);
        return;
    }
    pack_keys(h, K, t->width, h->k.rows);
    pack_keys(h, V, t->value_width, h->v.rows);
    const operand summed = t->is_gradient ? h->k : h->v;
    const i64 width = t->is_gradient ? t->width : t->value_width;
    pair_rows(summed, keys, width);
    h->is_finite = hides && are_finite(summed.rows, keys * row_words(width));
    if (t->is_gradient) {
        __builtin_memset(h->dk, 0, keys * padded(t->width) * sizeof(real));
        __builtin_memset(h->dv, 0, keys * padded(t->value_width) * sizeof(real));
    }
}

INLINE i64 keys_seen(const task *t, i64 query) { return t->causal ? smaller(larger(t->causal_lead + query + 1, 0), t->keys) : t->keys; }

static void begin_block(const head *h, block *b, i64 first, char *memory) {
    const task *t = h->t;
    b->first = first, b->count = smaller(QUERIES, h->rows - first), b->columns = padded(b->count), b->skips = h->is_finite;
    b->q = taken_operand(&memory, t->block_bytes), b->g = taken_operand(&memory, t->block_bytes);
    b->q_columns = taken(&memory, t->block_bytes), b->g_columns = taken(&memory, t->block_bytes);
    b->sums = taken(&memory, t->block_bytes);
    for (i64 j = 0; j < QUERIES; j++) b->top[j] = -INF, b->total[j] = b->ends[j] = b->draw_at[j] = 0;
    for (i64 j = 0; j < b->count; j++) {
        b->ends[j] = smaller(keys_seen(t, (first + j) / h->heads), h->keys);
        if (t->mask_kind) b->mask_at[j] = place(h, MASK, first + j);
        if (t->drops) b->draw_at[j] = t->first_draw + place(h, DRAW, first + j);
    }
    const i64 sums = (h->has_few_rows ? FEW_ROWS : QUERIES) * padded(t->is_gradient ? t->width : t->value_width);
    __builtin_memset(b->sums, 0, sums * sizeof(real));
    if (!h->has_few_rows) pack_queries(h, b, Q, t->width, b->q.rows, b->q_columns);
    if (!t->is_gradient) return;
    pack_queries(h, b, G, t->value_width, b->g.rows, b->g_columns);
    pair_rows(b->q, b->columns, t->width);
    pair_rows(b->g, b->columns, t->value_width);
    b->skips = b->skips && are_finite(b->q.rows, b->count * row_words(t->width));
    recall_rows(h, b);
}

/* Several blocks go through the keys together, so that each patch of keys is fetched once for all of them. */
static void run_blocks(const head *h, i64 first, i64 count, char *memory) {
    const task *t = h->t;
    block blocks[count];
    for (i64 i = 0; i < count; i++) begin_block(h, blocks + i, (first + i) * QUERIES, memory + 5 * i * t->block_bytes);
    for (i64 key = 0; key < h->keys; key += t->patch_keys)
        for (block *b = blocks; b < blocks + count; b++) {
            patch found[2];
            for (int i = 0, patches = find_patches(h, b, key, found); i < patches; i++)
                (t->is_gradient ? differentiate_patch : h->has_few_rows ? attend_patch_by_rows : attend_patch)(h, b, found + i);
        }
    for (i64 i = 0; i < count; i++) (t->is_gradient ? finish_differentiating : finish_attending)(h, blocks + i);
}

/* A head without queries has one empty block, so that some share writes its gradients. */
INLINE i64 block_count(const task *t, i64 heads) { return larger(1, (heads * t->queries + QUERIES - 1) / QUERIES); }
INLINE i64 block_work(const task *t, i64 heads, i64 index) { return QUERIES + (heads ? keys_seen(t, index * QUERIES / heads) : 0); }

/* Each share takes a run of blocks with an equal part of the work. If that begins inside a head, which it therefore
   does last, its sums for the head's keys stay in its scratch memory, and are added when the shares are combined. */
KERNEL(attention) {
    const task *t = (const task *)n;
    head h = {.t = t, .arrays = p + 1};
    if (part < 0) {
        for (char *memory = p[0]; memory < p[0] + parts * t->share_bytes; memory += t->share_bytes)
            if (*(i64 *)memory >= 0) lay_out(&h, memory + 64), locate(&h, *(i64 *)memory), store_key_gradients(&h, 1);
        return;
    }
    i64 *unfinished = (i64 *)(p[0] + part * t->share_bytes), batch = 1, work = 0;
    char *memory = lay_out(&h, (char *)unfinished + 64);
    *unfinished = -1;
    for (i64 dim = 0; dim < t->batch_dims; dim++) batch *= t->rest[dim];
    for (i64 key_head = 0; key_head < t->key_heads; key_head++)
        for (i64 heads = heads_served(t, key_head), i = 0; i < block_count(t, heads); i++) work += batch * block_work(t, heads, i);
    const i64 low = work * part / parts, high = work * (part + 1) / parts;
    for (i64 number = batch * t->key_heads - 1; number >= 0 && work > low; number--) {
        const i64 heads = heads_served(t, number % t->key_heads);
        i64 first = 0, count = 0;
        for (i64 i = block_count(t, heads) - 1; i >= 0; i--) {
            const i64 size = block_work(t, heads, i), middle = (work -= size) + size / 2;
            if (low <= middle && middle < high) first = i, count++;
        }
        if (!count) continue;
        locate(&h, number);
        begin_head(&h);
        for (i64 i = 0; h.rows && i < count; i += t->blocks_at_once) run_blocks(&h, first + i, smaller(t->blocks_at_once, count - i), memory);
        if (t->is_gradient && first) *unfinished = number;
        else if (t->is_gradient) store_key_gradients(&h, 0);
    }
}
