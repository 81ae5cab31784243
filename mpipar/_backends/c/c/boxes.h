/* Walks over the pixels of channels-last images in boxes, within each of which the same taps of the filter meet the
   source. So neither padding nor the zeros between strides are ever multiplied. Include it after tiles.h. */

#define BOX_ROWS 96 /* the pixels that are listed at a time */

/* Along one dim, `count` pixels of the target that the same taps reach. Offsets count pixels or taps in all dims. */
typedef struct {
    i64 count, to, to_step;
    i64 from, from_step;     /* where in the source their first taps fall */
    i64 taps, tap, tap_step; /* in the filter */
    i64 reach;               /* from one tap to the next in the source */
} run;

typedef struct {
    i64 images, chunk; /* all images, and those whose boxes are walked together */
    i64 source_pixels, target_pixels, taps;
    i64 counts[3];
    run runs[]; /* those of each dim in turn */
} pixel_walk;

/* A thread takes whole images where those divide well, and else a share of each box. */
typedef struct {
    interval images;
    i64 share, shares;
} portion;

INLINE portion portion_of(const pixel_walk *walk, i64 share, i64 shares) {
    if (walk->images % shares && walk->images < 8 * shares) return (portion){{0, walk->images}, share, shares};
    return (portion){share_of(walk->images, share, shares), 0, 1};
}

typedef struct {
    const pixel_walk *walk;
    const run *dims[3];
    interval rest; /* the pixels that have not been listed, in row-major order over the images and the dims */
} box;

INLINE i64 count_boxes(const pixel_walk *walk) { return walk->counts[0] * walk->counts[1] * walk->counts[2]; }

static box open_box(const pixel_walk *walk, i64 index, i64 images, const portion *own) {
    const i64 *counts = walk->counts;
    const run *z = walk->runs + index / counts[2] / counts[1], *y = walk->runs + counts[0] + index / counts[2] % counts[1];
    const run *x = walk->runs + counts[0] + counts[1] + index % counts[2];
    return (box){walk, {z, y, x}, share_of(images * z->count * y->count * x->count, own->share, own->shares)};
}

/* For each tap, its offset in a source whose pixels lie `pitch` apart, and in a filter whose taps lie `depth` apart.
   With `by_lines`, only for the first tap of each line. Gives their number. */
static COLD i64 list_taps(const box *b, int by_lines, i64 pitch, i64 depth, i64 *starts, i64 *places) {
    const run *z = b->dims[0], *y = b->dims[1], *x = b->dims[2];
    i64 count = 0;
    for (i64 i = 0; i < z->taps; i++)
        for (i64 j = 0; j < y->taps; j++)
            for (i64 k = 0; k < (by_lines ? smaller(x->taps, 1) : x->taps); k++, count++) {
                starts[count] = (i * z->reach + j * y->reach + k * x->reach) * pitch;
                places[count] = (z->tap + i * z->tap_step + y->tap + j * y->tap_step + x->tap + k * x->tap_step) * depth;
            }
    return count;
}

/* The offsets of the next pixels in the source and in the target. Gives their number. */
static COLD i64 list_pixels(box *b, i64 source_pitch, i64 target_pitch, i64 from[BOX_ROWS], i64 to[BOX_ROWS]) {
    const run *z = b->dims[0], *y = b->dims[1], *x = b->dims[2];
    const i64 count = smaller(BOX_ROWS, b->rest.stop - b->rest.start), line = b->rest.start / x->count;
    const i64 from_step = x->from_step * source_pitch, to_step = x->to_step * target_pitch;
    i64 image = line / y->count / z->count, i = line / y->count % z->count, j = line % y->count, k = b->rest.start % x->count;
    for (i64 listed = 0; listed < count; k = 0) {
        i64 source = image * b->walk->source_pixels + z->from + i * z->from_step + y->from + j * y->from_step + x->from;
        i64 target = image * b->walk->target_pixels + z->to + i * z->to_step + y->to + j * y->to_step + x->to;
        source = source * source_pitch + k * from_step, target = target * target_pitch + k * to_step;
        for (const i64 stop = smaller(count, listed + x->count - k); listed < stop; source += from_step, target += to_step)
            from[listed] = source, to[listed++] = target;
        if (++j == y->count) j = 0, i++;
        if (i == z->count) i = 0, image++;
    }
    b->rest.start += count;
    return count;
}
