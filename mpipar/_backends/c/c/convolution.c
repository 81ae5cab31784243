/* Convolutions of channels-last images as implicit products. Python chooses the sizes of the blocks.

   `convolve` makes the features from the images, or the images from the features. Each pixel of the target is a row of
   the product, and each tap a segment of its sum, read from the source where it lies. Only the filters are packed.

   `filter_gradient` sums over pixels. It copies a chunk of them at a time, from which each tap makes one product. */

#include "tiles.h"
#include "boxes.h"
#include "filters.h"

#define UNIT 64 /* threads share out columns in multiples of this */

/* ---- Images and features ---- */

/* The numbers of a call, as convolution.py lists them. A pixel of the source has `inner` channels in each group, and
   one of the target `columns`. */
typedef struct {
    i64 groups, inner, columns, source_is_half, filters_are_half, target_is_half, filter_row, filter_column;
    i64 has_addend, addend_row;
    i64 depth, span; /* the channels and the columns of the filters that are packed at a time */
    i64 column_shares, converts, converted_offset, tables_offset, scratch_bytes;
} sizes;

/* One block of packed filters, over some images. `a` and `c` point at their first pixel. */
static void multiply_boxes(const pixel_walk *walk, i64 images, const portion *own, left a, const word *b, i64 columns,
                           result c, i64 *tables) {
    const i64 depth = a.length;
    i64 from[BOX_ROWS], to[BOX_ROWS];
    a.rows = from, a.starts = tables, a.places = tables + walk->taps, c.rows = to;
    for (i64 index = 0; index < count_boxes(walk); index++) {
        box pixels = open_box(walk, index, images, own);
        const run *x = pixels.dims[2];
        const int by_lines = a.row == depth && x->reach == 1 && x->tap_step == 1; /* neighbouring taps are one segment */
        a.length = by_lines ? depth * x->taps : depth;
        a.segments = list_taps(&pixels, by_lines, a.row, depth, tables, tables + walk->taps);
        for (i64 rows; (rows = list_pixels(&pixels, a.row, c.row, from, to));)
            multiply_packed(&a, b, walk->taps * depth, rows, columns, &c);
    }
}

/* p: scratch, the source, the filters, the target, the addend. */
KERNEL(convolve) {
    const sizes *the = (const sizes *)n;
    const pixel_walk *walk = (const pixel_walk *)(the + 1);
    char *scratch = p[0] + part * the->scratch_bytes;
    word *packed = (word *)scratch, *converted = (word *)(scratch + the->converted_offset);
    const i64 per_group = (the->columns + UNIT - 1) / UNIT, group_size = the->inner * the->columns * walk->taps;
    const i64 source_pitch = the->groups * the->inner, target_pitch = the->groups * the->columns, group_words = words_for(the->inner);
    const interval units = share_of(the->groups * per_group, part % the->column_shares, the->column_shares);
    const portion own = portion_of(walk, part / the->column_shares, parts / the->column_shares);
    const void *end = advanced(p[2], the->groups * group_size, the->filters_are_half), *last_packed = 0;
    for (i64 image = own.images.start; image < own.images.stop; image += walk->chunk) {
        const i64 images = smaller(walk->chunk, own.images.stop - image);
        const word *source = advanced(p[1], image * walk->source_pixels * source_pitch, the->source_is_half);
        if (the->converts) {
            const matrix rows = {source, the->inner, 1, the->source_is_half};
            pack_rows(rows, images * walk->source_pixels * the->groups, the->inner, converted, group_words);
            source = converted;
        }
        for (i64 unit = units.start, columns; unit < units.stop; unit += (columns + UNIT - 1) / UNIT) {
            const i64 group = unit / per_group, j = unit % per_group * UNIT, channel = group * the->columns + j;
            const i64 first = image * walk->target_pixels * target_pitch + channel;
            const matrix filters = {advanced(p[2], group * group_size, the->filters_are_half), the->filter_row,
                                    the->filter_column, the->filters_are_half};
            result c = {advanced(p[3], first, the->target_is_half), target_pitch, the->target_is_half};
            if (the->has_addend) c.addend = (real *)p[4] + (the->addend_row ? first : channel), c.addend_row = the->addend_row;
            columns = smaller(smaller(the->span, the->columns - j), (units.stop - unit) * UNIT);
            for (i64 k = 0; k < the->inner; k += the->depth, c.addend = c.data) {
                const i64 inner = smaller(the->depth, the->inner - k);
                const matrix b = from_element(filters, k, j);
                if (b.data != last_packed && walk->taps == 1) pack(b, inner, columns, packed);
                else if (b.data != last_packed) pack_filters(b, end, walk->taps, inner, columns, packed);
                last_packed = b.data;
                const left a = {source + group * group_words + k / PER_WORD, the->groups * group_words, 1, words_for(inner)};
                multiply_boxes(walk, images, &own, a, packed, columns, c, (i64 *)(scratch + the->tables_offset));
            }
        }
    }
}

/* ---- Filters ---- */

typedef struct { i64 length, places, size, stride, dilation, before, chunk, image_step; } axis;

/* The numbers of a call, as filter_gradient.py lists them. */
typedef struct {
    i64 images, image_step, groups, inner, columns, images_are_half, features_are_half;
    i64 chunk;       /* the words that each pixel of a chunk has for a channel: images, or with BFLOAT16 pairs of them */
    i64 depth, span; /* the channels and the columns whose sums are made at a time */
    i64 pads;        /* whether padding is copied as zeros, so that all taps make one product */
    i64 block_shares, features_offset, sums_offset, tables_offset, scratch_bytes;
    axis axes[3];
} gradient_sizes;

/* Channels-last images, of which `count` are left from `data` on. */
typedef struct {
    const void *data;
    i64 count, image_step, lengths[3], steps[3];
    int is_half;
} pictures;

typedef struct { i64 origin[3], extent[3]; } region;

/* Copies `channels` channels of a region into [images][region][pitch]. A word has two images in BFLOAT16. There are
   zeros outside the images, and from `channels` up to `width`. Up to a vector past the end is written too. */
static void copy_region(const pictures *from, i64 images, const region *r, i64 channels, i64 width, i64 pitch, word *to) {
    const int is_half = sizeof(real) == 4 && from->is_half;
    const i64 next = from->image_step, step = from->steps[2];
    const i64 before = smaller(r->origin[2] < 0 ? -r->origin[2] : 0, r->extent[2]);
    const i64 room = smaller(r->extent[2], from->lengths[2] - r->origin[2]) - before;
    for (i64 image = 0; image < images * PER_WORD; image += PER_WORD)
        for (i64 z = r->origin[0]; z < r->origin[0] + r->extent[0]; z++)
            for (i64 y = r->origin[1]; y < r->origin[1] + r->extent[1]; y++, to += r->extent[2] * pitch) {
                const int is_inside = room > 0 && (u64)z < (u64)from->lengths[0] && (u64)y < (u64)from->lengths[1];
                const int is_whole = image + PER_WORD <= from->count, is_dense = pitch == channels && step == channels;
                if (!is_inside || room < r->extent[2] || channels < width)
                    for (i64 i = 0; i < r->extent[2] * pitch; i += WORDS) WORDS_AT(to + i) = (words){0};
                if (!is_inside) continue;
                const i64 pixels = is_dense ? 1 : room, length = is_dense ? room * channels : channels;
                i64 at = image * next + z * from->steps[0] + y * from->steps[1] + (r->origin[2] + before) * step;
                word *pixel = to + before * pitch;
                for (i64 x = 0; x < pixels; x++, at += step, pixel += pitch) {
                    if (is_whole && length >= WORDS)
                        for (i64 i = 0; i < length; i += WORDS) {
                            const i64 c = smaller(i, length - WORDS);
                            WORDS_AT(pixel + c) = words_across(from->data, at + c, next, is_half);
                        }
                    else
                        for (i64 c = 0; c < length; c++) {
                            __asm__("" : "+r"(c)); /* too short to be worth vectorising */
                            pixel[c] = word_at(from->data, at + c, next, is_whole, is_half);
                        }
                }
            }
}

/* Adds one chunk to sums of [panels][channels][taps][PANEL], or starts them with it. */
static void add_chunk(const gradient_sizes *the, const pictures *images, const pictures *features, const region *places,
                      i64 channels, i64 columns, int adds, char *scratch) {
    const axis *axes = the->axes;
    const i64 count = smaller(the->chunk, words_for(images->count)), taps = axes[0].size * axes[1].size * axes[2].size;
    /* An odd number of cache lines, so that the pixels do not compete for the same places in the cache. */
    const i64 line = 64 / sizeof(word), pitch = the->pads ? channels : ((channels + line - 1) / line | 1) * line;
    word *a = (word *)scratch, *b = (word *)(scratch + the->features_offset);
    i64 *starts = (i64 *)(scratch + the->tables_offset), *rows = starts + 2 * the->chunk * axes[0].chunk * axes[1].chunk;
    i64 *b_starts = starts + (rows - starts) / 2, steps[4] = {0, 0, 0, pitch}, corner = 0;
    region met;
    for (int d = 2; d >= 0; d--) {
        const i64 first = places->origin[d] * axes[d].stride - axes[d].before;
        const i64 stop = first + (places->extent[d] - 1) * axes[d].stride + (axes[d].size - 1) * axes[d].dilation + 1;
        met.origin[d] = the->pads || first > 0 ? first : 0;
        met.extent[d] = (the->pads ? stop : smaller(stop, axes[d].length)) - met.origin[d];
        if (met.extent[d] < 0) met.extent[d] = 0;
        steps[d] = steps[d + 1] * met.extent[d], corner += (first - met.origin[d]) * steps[d + 1];
    }
    copy_region(images, count, &met, channels, channels, pitch, a);
    const i64 pixels = count * places->extent[0] * places->extent[1] * places->extent[2];
    for (i64 j = 0; j < columns; j += PANEL) {
        pictures panel = *features;
        const i64 width = tile_width(columns - j);
        panel.data = advanced(panel.data, j, panel.is_half);
        copy_region(&panel, count, places, smaller(PANEL, columns - j), width, width, b);
        real *sums = (real *)(scratch + the->sums_offset) + j * channels * taps;
        for (i64 tap = 0; tap < taps; tap++) {
            interval inside[3]; /* the places of the chunk at which this tap meets an image */
            i64 offset = corner;
            for (i64 d = 2, rest = tap; d >= 0; rest /= axes[d--].size) {
                const i64 shift = rest % axes[d].size * axes[d].dilation, stride = axes[d].stride;
                const i64 first = places->origin[d] * stride - axes[d].before + shift, room = axes[d].length - first;
                inside[d] = (interval){0, places->extent[d]}, offset += shift * steps[d + 1];
                if (!the->pads && first < 0) inside[d].start = (stride - 1 - first) / stride;
                if (!the->pads) inside[d].stop = smaller(inside[d].stop, room > 0 ? (room + stride - 1) / stride : 0);
            }
            if (the->pads) {
                for (i64 c = 0; c < channels; c++) rows[c * taps + tap] = offset + c;
                if (tap + 1 < taps) continue;
            }
            left terms = {a + offset, 1, axes[2].stride * pitch, inside[2].stop - inside[2].start, 0, starts, 0, b_starts};
            for (i64 image = 0; image < count && terms.length > 0; image++)
                for (i64 z = inside[0].start; z < inside[0].stop; z++)
                    for (i64 y = inside[1].start; y < inside[1].stop; y++, terms.segments++) {
                        starts[terms.segments] = image * steps[0] + z * axes[0].stride * steps[1] +
                                                 y * axes[1].stride * steps[2] + inside[2].start * terms.step;
                        b_starts[terms.segments] =
                            ((image * places->extent[0] + z) * places->extent[1] + y) * places->extent[2] + inside[2].start;
                    }
            result c = {sums + tap * PANEL, taps * PANEL};
            if (the->pads) terms.data = a, terms.rows = rows, c = (result){sums, PANEL};
            c.addend = adds ? c.data : 0;
            multiply_packed(&terms, b, pixels, the->pads ? channels * taps : channels, width, &c);
        }
    }
}

/* p: scratch, the images, the features, the filters. Copies of the filters follow the threads' scratch memory. */
KERNEL(filter_gradient) {
    const gradient_sizes *the = (const gradient_sizes *)n;
    const axis *z = the->axes, *y = z + 1, *x = z + 2;
    const i64 taps = z->size * y->size * x->size, size = the->groups * the->columns * the->inner * taps;
    const i64 pitch = the->groups * the->columns;
    real *copies = (real *)(p[0] + parts * the->scratch_bytes);
    if (part < 0) return add_copies((real *)p[3], copies, size, parts / the->block_shares - 1);
    char *scratch = p[0] + part * the->scratch_bytes;
    const i64 deep = (the->inner + the->depth - 1) / the->depth, wide = (the->columns + the->span - 1) / the->span;
    i64 counts[3], all_chunks = (words_for(the->images) + the->chunk - 1) / the->chunk;
    for (int d = 0; d < 3; d++) all_chunks *= counts[d] = (z[d].places + z[d].chunk - 1) / z[d].chunk;
    const gradient_share own = share_of_gradient((real *)p[3], copies, size, the->groups * wide * deep, all_chunks,
                                                 the->block_shares, part, parts);
    const interval blocks = own.blocks, chunks = own.chunks;
    pictures images = {0, 0, the->image_step, {z->length, y->length, x->length}, {z->image_step, y->image_step, x->image_step},
                       the->images_are_half};
    pictures features = {0, 0, z->places * y->places * x->places * pitch, {z->places, y->places, x->places},
                         {y->places * x->places * pitch, x->places * pitch, pitch}, the->features_are_half};
    for (i64 block = blocks.start; block < blocks.stop; block++) {
        const i64 group = block / deep / wide, j = block / deep % wide * the->span, k = block % deep * the->depth;
        const i64 channels = smaller(the->depth, the->inner - k), columns = smaller(the->span, the->columns - j);
        for (i64 chunk = chunks.start; chunk < chunks.stop; chunk++) {
            region places;
            i64 rest = chunk;
            for (int d = 2; d >= 0; rest /= counts[d--]) {
                places.origin[d] = rest % counts[d] * z[d].chunk;
                places.extent[d] = smaller(z[d].chunk, z[d].places - places.origin[d]);
            }
            const i64 image = rest * the->chunk * PER_WORD, done = chunk - chunks.start;
            images.count = features.count = the->images - image;
            images.data = advanced(p[1], image * images.image_step + group * the->inner + k, images.is_half);
            features.data = advanced(p[2], image * features.image_step + group * the->columns + j, features.is_half);
            add_chunk(the, &images, &features, &places, channels, columns, done % LONGEST_RUN > 0, scratch);
            if ((done + 1) % LONGEST_RUN == 0 || chunk + 1 == chunks.stop)
                store_sums((real *)(scratch + the->sums_offset), channels * taps, columns, done >= LONGEST_RUN,
                           own.filters + ((group * the->columns + j) * the->inner + k) * taps, the->inner * taps);
        }
    }
}
