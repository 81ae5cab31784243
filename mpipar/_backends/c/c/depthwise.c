/* Convolutions in which each channel has a filter of its own, on channels-last images. A vector is a run of channels.
   Where the channels are no multiple of a vector, the last one overlaps the one before. */

#include "tiles.h"
#include "boxes.h"

#define PIXELS 4 /* of a tile of the target. It divides BOX_ROWS */
#define TAPS 3   /* of a tile of the filters' gradient */

/* The numbers of a call, as convolution.py lists them. */
typedef struct {
    i64 channels, source_is_half, other_is_half, target_is_half, has_addend, addend_row, tables_offset, scratch_bytes;
} sizes;

/* Some pixels of a box. `other` is the filters as [taps][channels], or for their gradient the features. */
typedef struct {
    const sizes *the;
    const void *source, *other;
    void *target;
    const real *addend;
    i64 *starts, *places, taps, rows, from[BOX_ROWS], to[BOX_ROWS];
} listing;

INLINE void filter_tile(const listing *x, const int is_half, const int vectors, i64 row, i64 j) {
    const void *pixels[PIXELS];
    reals sums[PIXELS][WIDE];
    UNROLL for (int r = 0; r < PIXELS; r++) {
        pixels[r] = advanced(x->source, x->from[row + r] + j, is_half);
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (reals){0};
    }
    for (i64 tap = 0; tap < x->taps; tap++) UNROLL for (int v = 0; v < vectors; v++) {
        const reals weight = REALS((const real *)x->other + x->places[tap] + j + v * WORDS);
        UNROLL for (int r = 0; r < PIXELS; r++) sums[r][v] += weight * load_reals(pixels[r], x->starts[tap] + v * WORDS, is_half);
    }
    void *target = x->target;
    if (x->addend) UNROLL for (int r = 0; r < PIXELS; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] += REALS(x->addend + (x->the->addend_row ? x->to[row + r] : 0) + j + v * WORDS);
    const int rounds = sizeof(real) == 4 && x->the->target_is_half;
    UNROLL for (int r = 0; r < PIXELS; r++) {
        const i64 at = x->to[row + r] + j;
        if (rounds) UNROLL for (int v = 0; v < vectors; v++) store_reals(target, at + v * WORDS, 1, sums[r][v]);
        else UNROLL for (int v = 0; v < vectors; v++) store_reals(target, at + v * WORDS, 0, sums[r][v]);
    }
}

INLINE void filter_pixels(listing *x, const int is_half) {
    const i64 channels = x->the->channels;
    for (i64 row = x->rows; row % PIXELS; row++) x->from[row] = x->from[row - 1], x->to[row] = x->to[row - 1];
    for (i64 row = 0; row < x->rows; row += PIXELS) {
        i64 j = 0;
        for (; j + PANEL <= channels; j += PANEL) filter_tile(x, is_half, WIDE, row, j);
        if (WIDE > 2 && j + 2 * WORDS <= channels) filter_tile(x, is_half, 2, row, j), j += 2 * WORDS;
        for (; j < channels; j += WORDS) filter_tile(x, is_half, 1, row, smaller(j, channels - WORDS));
    }
}

/* For fewer channels than a vector has. */
static COLD void filter_singly(const listing *x) {
    const sizes *the = x->the;
    for (i64 row = 0; row < x->rows; row++)
        for (i64 j = 0; j < the->channels; j++) {
            real sum = 0;
            for (i64 tap = 0; tap < x->taps; tap++)
                sum += ((const real *)x->other)[x->places[tap] + j] *
                       load_real(x->source, x->from[row] + x->starts[tap] + j, the->source_is_half);
            if (x->addend) sum += x->addend[(the->addend_row ? x->to[row] : 0) + j];
            store_real(x->target, x->to[row] + j, the->target_is_half, sum);
        }
}

static void filter(listing *x) {
    if (x->the->channels < WORDS) filter_singly(x);
    else if (sizeof(real) == 4 && x->the->source_is_half) filter_pixels(x, 1);
    else filter_pixels(x, 0);
}

typedef double totals __attribute__((vector_size(8 * WORDS), aligned(8), may_alias));

/* Adds channels from `j` on to the totals from `slot` on, for TAPS taps or those that are left. */
INLINE void gradient_tile(const listing *x, const int source_is_half, const int other_is_half, const int vectors, i64 tap,
                          i64 j, i64 slot) {
    const void *met[TAPS], *features = advanced(x->other, j, other_is_half);
    reals sums[TAPS][WIDE];
    UNROLL for (int t = 0; t < TAPS; t++) {
        met[t] = advanced(x->source, x->starts[smaller(tap + t, x->taps - 1)] + j, source_is_half);
        UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = (reals){0};
    }
    for (i64 row = 0; row < x->rows; row++) UNROLL for (int v = 0; v < vectors; v++) {
        const reals feature = load_reals(features, x->to[row] + v * WORDS, other_is_half);
        UNROLL for (int t = 0; t < TAPS; t++) sums[t][v] += feature * load_reals(met[t], x->from[row] + v * WORDS, source_is_half);
    }
    reals made[TAPS][WIDE];
    UNROLL for (int t = 0; t < TAPS; t++) UNROLL for (int v = 0; v < vectors; v++) made[t][v] = sums[t][v];
    for (i64 t = 0; t < smaller(TAPS, x->taps - tap); t++) {
        totals *to = (totals *)((double *)x->target + x->places[tap + t] + slot);
        UNROLL for (int v = 0; v < vectors; v++) to[v] += __builtin_convertvector(made[t][v], totals);
    }
}

INLINE void sum_pixels(const listing *x, const int source_is_half, const int other_is_half) {
    const i64 channels = x->the->channels;
    for (i64 j = 0; j < channels;) {
        const i64 vectors = j + PANEL <= channels ? WIDE : 1;
        for (i64 tap = 0; tap < x->taps; tap += TAPS)
            if (vectors == WIDE) gradient_tile(x, source_is_half, other_is_half, WIDE, tap, j, j);
            else gradient_tile(x, source_is_half, other_is_half, 1, tap, smaller(j, channels - WORDS), j);
        j += vectors * WORDS;
    }
}

static COLD void sum_singly(const listing *x) {
    const sizes *the = x->the;
    for (i64 tap = 0; tap < x->taps; tap++)
        for (i64 j = 0; j < the->channels; j++) {
            real sum = 0;
            for (i64 row = 0; row < x->rows; row++)
                sum += load_real(x->other, x->to[row] + j, the->other_is_half) *
                       load_real(x->source, x->from[row] + x->starts[tap] + j, the->source_is_half);
            ((double *)x->target)[x->places[tap] + j] += sum;
        }
}

static void sum(listing *x) {
    const int source_is_half = sizeof(real) == 4 && x->the->source_is_half, other_is_half = sizeof(real) == 4 && x->the->other_is_half;
    if (x->the->channels < WORDS) sum_singly(x);
    else if (source_is_half && other_is_half) sum_pixels(x, 1, 1);
    else if (source_is_half) sum_pixels(x, 1, 0);
    else if (other_is_half) sum_pixels(x, 0, 1);
    else sum_pixels(x, 0, 0);
}

INLINE i64 padded(i64 channels) { return (channels + WORDS - 1) / WORDS * WORDS; }

/* Calls `use` on all of one thread's pixels. */
static COLD void visit(listing *x, char *scratch, int part, int parts, void use(listing *)) {
    const pixel_walk *walk = (const pixel_walk *)(x->the + 1);
    const portion own = portion_of(walk, part, parts);
    const i64 channels = x->the->channels;
    x->starts = (i64 *)(scratch + x->the->tables_offset), x->places = x->starts + walk->taps;
    for (i64 image = own.images.start; image < own.images.stop; image += walk->chunk)
        for (i64 index = 0; index < count_boxes(walk); index++) {
            box pixels = open_box(walk, index, smaller(walk->chunk, own.images.stop - image), &own);
            const i64 *counts = &pixels.dims[0]->count, size = *counts * pixels.dims[1]->count * pixels.dims[2]->count;
            pixels.rest.start += image * size, pixels.rest.stop += image * size;
            x->taps = list_taps(&pixels, 0, channels, padded(channels), x->starts, x->places);
            while ((x->rows = list_pixels(&pixels, channels, channels, x->from, x->to))) use(x);
        }
}

/* p: scratch, the source, the filters, the target, the addend. */
KERNEL(convolve) {
    const sizes *the = (const sizes *)n;
    const i64 taps = ((const pixel_walk *)(the + 1))->taps, pitch = padded(the->channels);
    char *scratch = p[0] + part * the->scratch_bytes;
    for (i64 j = 0; j < the->channels; j++)
        for (i64 tap = 0; tap < taps; tap++) {
            __asm__("" : "+r"(tap)); /* not worth vectorising */
            ((real *)scratch)[tap * pitch + j] = load_real(p[2], j * taps + tap, the->other_is_half);
        }
    listing x = {the, p[1], scratch, p[3], the->has_addend ? (real *)p[4] : 0};
    visit(&x, scratch, part, parts, filter);
}

/* p: scratch, the images, the features, the filters. Each thread has totals of [taps][padded channels] in double. */
KERNEL(filter_gradient) {
    const sizes *the = (const sizes *)n;
    const i64 taps = ((const pixel_walk *)(the + 1))->taps, channels = the->channels, pitch = padded(channels);
    if (part >= 0) {
        char *scratch = p[0] + part * the->scratch_bytes;
        __builtin_memset(scratch, 0, taps * pitch * sizeof(double));
        listing x = {the, p[1], p[2], scratch};
        visit(&x, scratch, part, parts, sum);
        return;
    }
    for (i64 j = 0; j < channels; j++)
        for (i64 tap = 0; tap < taps; tap++) {
            const i64 slot = channels > WORDS && j >= pitch - WORDS ? j + pitch - channels : j;
            double total = 0;
            for (i64 i = 0; i < parts; i++) total += ((double *)(p[0] + i * the->scratch_bytes))[tap * pitch + slot];
            ((real *)p[3])[j * taps + tap] = total;
        }
}
