/* Self-attention and its gradients, a block of queries at a time, on the tiles of gemm.c.

   Scores are held as [key][query], so that a softmax runs down columns and needs no sum across a vector. Keys that
   a whole block may not see are skipped, unless a NaN or an infinity among them must reach the result. */

#include "gemm.c"

#define QUERIES (2 * LANES)
#define EACH_QUERY _Pragma("omp simd") for (int j = 0; j < QUERIES; j++)

typedef struct {
    i64 length, width;
    float scale;
    int causal, skips;
    float *operands[4]; /* q, k, v and the cotangent, each [length][width] */
    float *packed, *spare, *weights, *change;
} head;

/* c = a b, or c += a b, for a `b` that was packed with `depth` rows. */
INLINE void times_packed(float *c, i64 c_row, int adds, const float *a, i64 a_row, i64 a_inner, const float *b,
                         i64 depth, i64 rows, i64 columns, i64 inner) {
    product x = {rows, columns, inner, a, b, adds ? c : 0, c, a_row, a_inner, depth, 1, c_row, c_row};
    multiply_packed(&x);
}

/* Copies one head's rows, which lie a page or so apart, and pads them to whole blocks. Says if all are finite. */
static int copy_rows(const head *h, const float *from, i64 row, i64 column, float *to) {
    const i64 width = h->width;
    for (i64 i = 0; i < h->length; i++) {
        i64 j = 0;
        if (column == 1) for (; j + LANES <= width; j += LANES) AT(to + i * width + j) = AT(from + i * row + j);
        for (; j < width; j++) to[i * width + j] = from[i * row + j * column];
    }
    __builtin_memset(to + h->length * width, 0, 4 * width * (-h->length & (QUERIES - 1)));
    u32 largest = 0;
    for (i64 i = 0; i < h->length * width; i++) {
        u32 size = to_bits(to[i]) & 0x7fffffffu;
        largest = size > largest ? size : largest;
    }
    return largest < 0x7f800000u;
}

/* result[key][query] = each of the first `keys` rows of `all`, times each row of `block`. */
static void against(const head *h, const float *all, const float *block, i64 keys, float *result) {
    pack(block, 1, h->width, h->width, QUERIES, h->spare);
    times_packed(result, QUERIES, 0, all, h->width, 1, h->spare, h->width, keys, QUERIES, h->width);
}

/* Fills in the weights of the block of queries from `first` on, and returns the number of keys that they cover. */
static i64 weigh(const head *h, i32 first) {
    const i32 keys = h->skips ? smaller(first + QUERIES, h->length) : h->length, reach = h->causal ? first : keys;
    const float scale = h->scale;
    float *restrict p = h->weights, top[QUERIES], total[QUERIES];
    against(h, h->operands[1], h->operands[0] + first * h->width, keys, p);
    EACH_QUERY top[j] = -INF, total[j] = 0;
    for (i32 key = 0; key < keys; key++) EACH_QUERY {
        float score = p[(i64)key * QUERIES + j] * scale;
        p[(i64)key * QUERIES + j] = score = key - reach > j ? -INF : score;
        top[j] = score > top[j] ? score : top[j]; /* a NaN reaches every weight through the total */
    }
    for (i64 key = 0; key < keys; key++) EACH_QUERY total[j] += p[key * QUERIES + j] = exp_float(p[key * QUERIES + j] - top[j]);
    EACH_QUERY total[j] = 1 / total[j];
    for (i64 key = 0; key < keys; key++) EACH_QUERY p[key * QUERIES + j] *= total[j];
    return keys;
}

static void attend(const head *h, float *out, i64 row) {
    pack(h->operands[2], h->width, 1, h->length, h->width, h->packed);
    for (i64 first = 0; first < h->length; first += QUERIES) {
        i64 keys = weigh(h, first), count = smaller(QUERIES, h->length - first);
        times_packed(out + first * row, row, 0, h->weights, 1, QUERIES, h->packed, h->length, count, h->width, keys);
    }
}

/* The last block sees every key, so it goes first and gives the keys' and values' gradients their first terms. */
static void attend_gradients(const head *h, float *dq, float *dk, float *dv, i64 row) {
    const i64 width = h->width, last = (h->length - 1) / QUERIES * QUERIES;
    const float scale = h->scale;
    float *restrict p = h->weights, *restrict change = h->change, mean[QUERIES];
    pack(h->operands[1], width, 1, h->length, width, h->packed);
    for (i64 first = last; first >= 0; first -= QUERIES) {
        const i32 keys = weigh(h, first), count = smaller(QUERIES, h->length - first), reach = h->causal ? first : keys;
        const float *q = h->operands[0] + first * width, *g = h->operands[3] + first * width;
        against(h, h->operands[2], g, keys, change);
        EACH_QUERY mean[j] = 0;
        for (i64 key = 0; key < keys; key++) EACH_QUERY mean[j] += change[key * QUERIES + j] * p[key * QUERIES + j];
        for (i32 key = 0; key < keys; key++) EACH_QUERY {
            float value = p[(i64)key * QUERIES + j] * (change[(i64)key * QUERIES + j] - mean[j]) * scale;
            change[(i64)key * QUERIES + j] = key - reach > j ? 0 : value;
        }
        times_packed(dq + first * row, row, 0, change, 1, QUERIES, h->packed, h->length, count, width, keys);
        pack(q, width, 1, count, width, h->spare);
        times_packed(dk, row, first != last, change, QUERIES, 1, h->spare, count, keys, width, count);
        pack(g, width, 1, count, width, h->spare);
        times_packed(dv, row, first != last, p, QUERIES, 1, h->spare, count, keys, width, count);
    }
}

/* p: scratch, q, k, v and, for the gradients, the cotangent, then the results. n: the number of operands, the
   floats in each of eight pieces of scratch, the scale's bits, causal, the four sizes, and four strides an operand. */
KERNEL(attention) {
    const i64 operands = n[0], piece = n[1], batch = n[4], heads = n[5], length = n[6], width = n[7];
    float *scratch = (float *)p[0] + part * 8 * piece;
    head h = {length, width, from_bits(n[2]), n[3], 0, {scratch, scratch + piece, scratch + 2 * piece, scratch + 3 * piece},
              scratch + 4 * piece, scratch + 5 * piece, scratch + 6 * piece, scratch + 7 * piece};
    for (i64 item = batch * heads * part / parts; item < batch * heads * (part + 1) / parts; item++) {
        const i64 b = item / heads, which = item % heads, row = heads * width, start = b * length * row + which * width;
        h.skips = h.causal;
        for (i64 i = 0; i < operands; i++) {
            const i64 *strides = n + 8 + 4 * i;
            const float *from = (float *)p[1 + i] + b * strides[0] + which * strides[1];
            h.skips &= copy_rows(&h, from, strides[2], strides[3], h.operands[i]);
        }
        float **results = (float **)p + 1 + operands;
        if (operands == 3) attend(&h, results[0] + start, row);
        else attend_gradients(&h, results[0] + start, results[1] + start, results[2] + start, row);
    }
}
