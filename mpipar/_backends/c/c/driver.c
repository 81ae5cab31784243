/* Runs a table of kernel calls without returning to Python between them. */

enum { COMBINES = 1, IS_FALLBACK = 2 };

/* A call is: the kernel, its shares, its flags, the counts of its arrays and of its numbers, a slot and a byte offset for
   each array, and the numbers. */
void run(const i64 *table, i64 calls, char *const *slots) {
    handover shared = {0};
    while (calls--) {
        kernel function = (kernel)table[0];
        int parts = table[1], flags = table[2];
        i64 arrays = table[3];
        const i64 *places = table + 5, *numbers = places + 2 * arrays;
        table = numbers + table[4];
        if (flags & IS_FALLBACK && !shared.has_given_up) continue;
        char *pointers[arrays + 1];
        for (i64 i = 0; i < arrays; i++) pointers[i] = slots[places[2 * i]] + places[2 * i + 1];
        shared.has_given_up = 0, pointers[arrays] = (char *)&shared;
        if (parts == 1) {
            function(pointers, numbers, 0, 1);
        } else if (parts) {
#pragma omp parallel for num_threads(parts) schedule(static, 1)
            for (int part = 0; part < parts; part++) function(pointers, numbers, part, parts);
        }
        if (flags & COMBINES) function(pointers, numbers, -1, parts);
        shared.previous = function;
    }
}

/* Runs a table once for each turn of a loop. `loop` is: the counts of calls and of slots, the first turn and the one
   after the last, and for each slot its address on even turns and on odd ones, and how far it moves in a turn. */
void repeat(const i64 *table, const i64 *loop) {
    const i64 calls = loop[0], count = loop[1], *walks = loop + 4;
    char *slots[count];
    for (i64 turn = loop[2]; turn < loop[3]; turn++) {
        for (i64 i = 0; i < count; i++) slots[i] = (char *)(walks[3 * i + turn % 2] + turn * walks[3 * i + 2]);
        run(table, calls, slots);
    }
}
