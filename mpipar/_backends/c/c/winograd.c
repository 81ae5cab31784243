/* Convolutions with 3 by 3 filters in 4/9 of the multiplications: F(2x2, 3x3) of Lavin and Gray (2016).

   A patch is 2 by 2 pixels of the features, with the 4 by 4 pixels of the images that their windows cover. Sums and
   differences turn the pixels of a patch, and the taps of a filter, into 16 values each. Then come 16 products over the
   channels, one for each plane of those values, and sums and differences that turn their results back.

   Terms that should cancel make NaN of an infinity, so a kernel gives up when a result is not finite. Channels are
   multiples of WORDS, and the mode is not BFLOAT16. */

#include "tiles.h"
#include "filters.h"

#define PLANES 16
#define LINE (64 / (i64)sizeof(real))
#define BAND 16 /* the channels whose taps are turned at a time */
#define EACH_OF(size) UNROLL for (int y = 0; y < size; y++) UNROLL for (int x = 0; x < size; x++)

enum { FROM_PIXELS, FROM_TAPS, FROM_FEATURES, TO_FEATURES, TO_TAPS };

typedef struct { i64 height, width, channels, is_half; } images;

/* The numbers of a call, as winograd.py lists them. A transposed convolution is a plain one with its taps reversed. */
typedef struct {
    i64 count, top, left;  /* the images, and their padding */
    images source, target; /* for the gradient, the images and the features */
    i64 chunk, depth, span; /* the patches, and the channels of either, that are taken at a time */
    i64 block_shares, offsets[3], scratch_bytes;
    i64 filters_are_half, is_transposed, has_addend, addend_is_bias;
} sizes;

typedef struct { i64 image, y, x; } patch;

/* 16 matrices. Their strides are odd numbers of cache lines, so that they do not compete for places in the cache. */
typedef struct {
    real *data;
    i64 step;
} planes;

INLINE i64 staggered(i64 elements) { return ((elements + LINE - 1) / LINE | 1) * LINE; }
INLINE planes planes_at(char *data, i64 elements) { return (planes){(real *)data, staggered(elements)}; }
INLINE i64 in_panels(i64 columns) { return (columns + PANEL - 1) / PANEL * PANEL; }
INLINE i64 count_patches(const sizes *the) { return the->count * ((the->target.height + 1) / 2) * ((the->target.width + 1) / 2); }

INLINE patch patch_at(const images *target, i64 index) {
    const i64 down = (target->height + 1) / 2, across = (target->width + 1) / 2;
    return (patch){index / across / down, index / across % down * 2, index % across * 2};
}

/* Where a pixel begins, or -1 if it is outside. */
INLINE i64 pixel_at(const images *of, i64 image, i64 y, i64 x) {
    return (u64)y < (u64)of->height && (u64)x < (u64)of->width ? ((image * of->height + y) * of->width + x) * of->channels : -1;
}

INLINE void turn_line(const int kind, reals *v, const int step) {
    const reals a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    const real half = 0.5;
    if (kind == FROM_PIXELS) v[0] = a - c, v[step] = b + c, v[2 * step] = c - b, v[3 * step] = b - d;
    if (kind == FROM_TAPS) v[step] = (a + c + b) * half, v[2 * step] = (a + c - b) * half, v[3 * step] = c;
    if (kind == FROM_FEATURES) v[step] = a + b, v[2 * step] = a - b, v[3 * step] = -b;
    if (kind == TO_FEATURES) v[0] = a + b + c, v[step] = b - c - d;
    if (kind == TO_TAPS) v[0] = a + (b + c) * half, v[step] = (b - c) * half, v[2 * step] = (b + c) * half + d;
}

/* What has fewer than 4 by 4 values has them at the top left. */
INLINE void turn(const int kind, reals v[4][4]) {
    UNROLL for (int i = 0; i < 4; i++) turn_line(kind, &v[0][i], 4);
    UNROLL for (int i = 0; i < 4; i++) turn_line(kind, v[i], 1);
}

INLINE void turn_into(const int kind, reals v[4][4], planes to, i64 at) {
    turn(kind, v);
    EACH_OF(4) REALS(to.data + (4 * y + x) * to.step + at) = v[y][x];
}

INLINE void turn_from(const int kind, reals v[4][4], planes from, i64 at) {
    EACH_OF(4) v[y][x] = REALS(from.data + (4 * y + x) * from.step + at);
    turn(kind, v);
}

/* Where the vector at row `k` and column `j` lies in panels of `depth` rows. */
INLINE i64 in_panel(i64 k, i64 j, i64 depth) { return j / PANEL * PANEL * depth + k * PANEL + j % PANEL; }

/* Turns `channels` channels of some patches into the rows of a left operand, or their features into a right one. */
INLINE void turn_patches(const int kind, const sizes *the, const void *data, interval patches, i64 channels, planes to) {
    const int size = kind == FROM_PIXELS ? 4 : 2;
    const images *of = kind == FROM_PIXELS ? &the->source : &the->target;
    const i64 top = kind == FROM_PIXELS ? the->top : 0, left = kind == FROM_PIXELS ? the->left : 0, pitch = staggered(channels);
    const int is_half = sizeof(real) == 4 && of->is_half;
    for (i64 row = 0; row < patches.stop - patches.start; row++) {
        const patch corner = patch_at(&the->target, patches.start + row);
        const i64 first = ((corner.image * of->height + corner.y - top) * of->width + corner.x - left) * of->channels;
        int inside = 0;
        EACH_OF(size) inside |= (pixel_at(of, corner.image, corner.y + y - top, corner.x + x - left) >= 0) << (4 * y + x);
        for (i64 j = 0; j < channels; j += WORDS) {
            reals v[4][4] = {0};
            EACH_OF(size) if (inside >> (4 * y + x) & 1) v[y][x] = load_reals(data, first + (y * of->width + x) * of->channels + j, is_half);
            turn_into(kind, v, to, kind == FROM_PIXELS ? row * pitch + j : in_panel(row, j, the->chunk));
        }
    }
}

static __attribute__((noinline)) void turn_pixels(const sizes *the, const void *data, interval patches, i64 channels, planes to) {
    turn_patches(FROM_PIXELS, the, data, patches, channels, to);
}

/* c = a b, or c += a b, for each plane. The rows of `c` are as long as its panels. */
static void multiply_planes(planes a, left walk, planes b, i64 depth, planes c, i64 rows, i64 columns, int adds) {
    for (i64 plane = 0; plane < PLANES; plane++) {
        real *sums = c.data + plane * c.step;
        walk.data = (const word *)(a.data + plane * a.step);
        const result to = {sums, in_panels(columns), 0, adds ? sums : 0};
        multiply_panels(&walk, (const word *)(b.data + plane * b.step), depth, PANEL, rows, columns, &to);
    }
}

/* `spoilt` is a sum of results times 0. */
static void give_up_unless_zero(reals spoilt, handover *shared) {
    for (int i = 0; i < WORDS; i++)
        if (spoilt[i] != 0) __atomic_store_n(&shared->has_given_up, 1, __ATOMIC_RELAXED);
}

/* ---- Images and features ---- */

/* The filters of `columns` channels of the target, from `first` on, as right operands. */
static void turn_filters(const sizes *the, const void *data, i64 first, i64 columns, planes to) {
    const i64 inner = the->source.channels, all = the->target.channels, last = the->is_transposed ? 8 : 0;
    const matrix filters = {data, last ? 9 * all : 9, last ? 9 : 9 * inner, the->filters_are_half};
    const void *end = advanced(data, 9 * inner * all, filters.is_half);
    for (i64 band = 0; band < inner; band += BAND)
        for (i64 panel = 0; panel < columns; panel += PANEL) {
            const i64 count = smaller(PANEL, columns - panel), width = tile_width(count);
            const i64 step = last ? -BAND * width : BAND * width;
            word taps[9 * BAND * PANEL];
            pack_filters(from_element(filters, band, first + panel), end, 9, BAND, count, taps);
            for (i64 k = 0; k < BAND; k++)
                for (i64 j = 0; j < width; j += WORDS) {
                    reals v[4][4] = {0};
                    EACH_OF(3) v[y][x] = REALS(taps + (last * BAND + k) * width + j + (3 * y + x) * step);
                    turn_into(FROM_TAPS, v, to, in_panel(band + k, panel + j, inner));
                }
        }
}

/* Writes `columns` channels of some patches of the target, from `first` on. Gives the sum of their values times 0. */
static reals write_patches(const sizes *the, planes from, interval patches, i64 first, i64 columns, void *data, const real *addend) {
    const int is_half = sizeof(real) == 4 && the->target.is_half, is_bias = the->addend_is_bias;
    reals spoilt = {0};
    for (i64 row = 0; row < patches.stop - patches.start; row++) {
        const patch corner = patch_at(&the->target, patches.start + row);
        i64 at[2][2];
        EACH_OF(2) at[y][x] = pixel_at(&the->target, corner.image, corner.y + y, corner.x + x);
        for (i64 j = first; j < first + columns; j += WORDS) {
            reals v[4][4];
            turn_from(TO_FEATURES, v, from, row * in_panels(columns) + j - first);
            spoilt += ((v[0][0] + v[0][1]) + (v[1][0] + v[1][1])) * 0;
            EACH_OF(2) if (at[y][x] >= 0) {
                if (addend) v[y][x] += REALS(addend + (is_bias ? 0 : at[y][x]) + j);
                store_reals(data, at[y][x] + j, is_half, v[y][x]);
            }
        }
    }
    return spoilt;
}

/* p: scratch, the source, the filters, the target, the addend. Threads share out the spans, and then the patches. */
KERNEL(convolve) {
    const sizes *the = (const sizes *)n;
    const i64 inner = the->source.channels, all = the->target.channels, span = in_panels(the->span);
    char *scratch = p[0] + part * the->scratch_bytes;
    const planes pixels = planes_at(scratch + the->offsets[0], the->chunk * staggered(inner));
    const planes filters = planes_at(scratch + the->offsets[1], inner * span), sums = planes_at(scratch + the->offsets[2], the->chunk * span);
    const interval spans = share_of((all + the->span - 1) / the->span, part % the->block_shares, the->block_shares);
    const interval own = share_of(count_patches(the), part / the->block_shares, parts / the->block_shares);
    reals spoilt = {0};
    for (i64 index = spans.start, turned = -1; index < spans.stop; index++) {
        const i64 first = index * the->span, columns = smaller(the->span, all - first);
        turn_filters(the, p[2], first, columns, filters);
        for (i64 start = own.start; start < own.stop; turned = start, start += the->chunk) {
            const interval patches = {start, smaller(start + the->chunk, own.stop)};
            if (start != turned) turn_pixels(the, p[1], patches, inner, pixels);
            multiply_planes(pixels, (left){0, staggered(inner), 1, inner}, filters, inner, sums, patches.stop - start, columns, 0);
            spoilt += write_patches(the, sums, patches, first, columns, p[3], the->has_addend ? (real *)p[4] : 0);
        }
    }
    give_up_unless_zero(spoilt, (handover *)p[5]);
}

/* ---- Filters ---- */

/* Writes or adds a block of the gradient, whose filters lie `stride` apart. Gives the sum of its values times 0. */
static reals write_filters(planes from, i64 channels, i64 columns, int adds, real *filters, i64 stride) {
    reals spoilt = {0};
    for (i64 panel = 0; panel < columns; panel += PANEL)
        for (i64 band = 0; band < channels; band += BAND) {
            const i64 count = smaller(PANEL, columns - panel);
            real taps[BAND * 9 * PANEL];
            for (i64 k = 0; k < BAND; k++)
                for (i64 j = 0; j < count; j += WORDS) {
                    reals v[4][4], total = {0};
                    turn_from(TO_TAPS, v, from, (band + k) * in_panels(columns) + panel + j);
                    EACH_OF(3) total += REALS(taps + (9 * k + 3 * y + x) * PANEL + j) = v[y][x];
                    spoilt += total * 0;
                }
            store_sums(taps, BAND * 9, count, adds, filters + panel * stride + band * 9, stride);
        }
    return spoilt;
}

/* p: scratch, the images, the features, the filters. Copies of the filters follow the threads' scratch memory. */
KERNEL(filter_gradient) {
    const sizes *the = (const sizes *)n;
    const i64 inner = the->source.channels, all = the->target.channels, span = in_panels(the->span), size = 9 * inner * all;
    real *copies = (real *)(p[0] + parts * the->scratch_bytes);
    if (part < 0) return add_copies((real *)p[3], copies, size, parts / the->block_shares - 1);
    char *scratch = p[0] + part * the->scratch_bytes;
    const planes pixels = planes_at(scratch + the->offsets[0], the->chunk * staggered(the->depth));
    const planes sums = planes_at(scratch + the->offsets[1], the->depth * span), features = planes_at(scratch + the->offsets[2], the->chunk * span);
    const i64 deep = (inner + the->depth - 1) / the->depth, wide = (all + the->span - 1) / the->span, count = count_patches(the);
    const gradient_share own = share_of_gradient((real *)p[3], copies, size, deep * wide, (count + the->chunk - 1) / the->chunk,
                                                 the->block_shares, part, parts);
    reals spoilt = {0};
    for (i64 block = own.blocks.start; block < own.blocks.stop; block++) {
        const i64 k = block / wide * the->depth, j = block % wide * the->span;
        const i64 channels = smaller(the->depth, inner - k), columns = smaller(the->span, all - j);
        const int is_turned = block > own.blocks.start && j && own.chunks.stop - own.chunks.start == 1;
        for (i64 chunk = own.chunks.start, done = 0; chunk < own.chunks.stop; chunk++, done++) {
            const interval patches = {chunk * the->chunk, smaller((chunk + 1) * the->chunk, count)};
            if (!is_turned) turn_pixels(the, advanced(p[1], k, the->source.is_half), patches, channels, pixels);
            turn_patches(FROM_FEATURES, the, advanced(p[2], j, the->target.is_half), patches, columns, features);
            const left walk = {0, 1, staggered(channels), patches.stop - patches.start};
            multiply_planes(pixels, walk, features, the->chunk, sums, channels, columns, done % LONGEST_RUN > 0);
            if ((done + 1) % LONGEST_RUN == 0 || chunk + 1 == own.chunks.stop)
                spoilt += write_filters(sums, channels, columns, done >= LONGEST_RUN, own.filters + 9 * (j * inner + k), 9 * inner);
        }
    }
    give_up_unless_zero(spoilt, (handover *)p[4]);
}
