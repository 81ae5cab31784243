/* Types shared by the fixed and the generated kernels. No system header is included: that would double build times. */

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef struct { u64 low, high; } u128; /* only ever copied */
typedef _Complex float c64;
typedef _Complex double c128;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

#if defined __FMA__ || defined __ARM_FEATURE_FMA
#define FMA __builtin_fmaf
#define FMA_DOUBLE __builtin_fma
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#define FMA_DOUBLE FMA
#endif

#if defined __AVX512F__
#define LANES 16
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined __AVX__
#define LANES 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef i32 mask __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(address) (*(vector *)(address))

#if defined __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

typedef struct { i64 start, stop; } interval;

INLINE interval share_of(i64 count, i64 share, i64 shares) {
    return (interval){count * share / shares, count * (share + 1) / shares};
}

/* Every kernel does share `part` of `parts` of its work, on the arrays `p` with the sizes and strides `n`.
   One that reduces across shares is then called once more, with part -1, to combine them. After its arrays
   comes a handover. */
#define KERNEL(name) void name(char **p, const i64 *n, int part, int parts)
typedef KERNEL((*kernel));

/* What a call shares with its neighbours in the table. */
typedef struct {
    kernel previous;  /* that of a call without shares is there for the next to run */
    int has_given_up; /* a kernel that has a fallback sets this to have that run */
} handover;
