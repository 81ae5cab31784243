/* Copies any number of strided arrays into their places in one result. */

typedef struct { i64 size, from, to; } extent; /* a loop, and its strides in elements */

#define COPY_LINE(type) for (i64 j = 0; j < line.size; j++) ((type *)to)[j * line.to] = ((const type *)from)[j * line.from]

INLINE void copy_line(char *to, const char *from, extent line, i64 width) {
    if (line.from == 1 && line.to == 1) __builtin_memcpy(to, from, line.size * width);
    else if (width == 16) COPY_LINE(u128);
    else if (width == 8) COPY_LINE(u64);
    else if (width == 4) COPY_LINE(u32);
    else if (width == 2) COPY_LINE(u16);
    else COPY_LINE(u8);
}

/* p: scratch, the result, the pieces. n: the bytes of an element, the count of pieces, and for each of them its offset
   in the result, its count of loops, which is at least 2, and those. Threads share out the first loop that is long. */
KERNEL(concatenate) {
    const i64 width = n[0], pieces = n[1];
    n += 2;
    for (i64 piece = 0; piece < pieces; piece++, n += 2 + 3 * n[1]) {
        const i64 dims = n[1];
        extent loops[dims];
        __builtin_memcpy(loops, n + 2, sizeof loops);
        extent *shared = loops;
        while (shared->size < 4 * parts && shared < loops + dims - 1) shared++;
        const i64 first = shared->size * part / parts;
        shared->size = shared->size * (part + 1) / parts - first;
        i64 planes = 1;
        for (i64 dim = 0; dim < dims - 2; dim++) planes *= loops[dim].size;
        for (i64 plane = 0; plane < planes; plane++) {
            i64 from = first * shared->from, to = n[0] + first * shared->to;
            for (i64 dim = dims - 3, rest = plane; dim >= 0; rest /= loops[dim--].size)
                from += rest % loops[dim].size * loops[dim].from, to += rest % loops[dim].size * loops[dim].to;
            const extent rows = loops[dims - 2];
            for (i64 i = 0; i < rows.size; i++, from += rows.from, to += rows.to)
                copy_line(p[1] + to * width, p[2 + piece] + from * width, loops[dims - 1], width);
        }
    }
}
