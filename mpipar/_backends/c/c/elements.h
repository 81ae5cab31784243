/* What generated loops call. Each function is free of branches, so that the compiler can vectorise its caller,
   and keeps NaN and infinity. */

INLINE float from_bits(u32 bits) { union { u32 bits; float value; } x = {bits}; return x.value; }
INLINE u32 to_bits(float value) { union { float value; u32 bits; } x = {value}; return x.bits; }

#define MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MIN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define SHIFT(a, b) ((u64)(b) < 8 * sizeof(a) ? (a) >> (b) : (a) < 0 ? -1 : 0)
#define LIBM(name, x) _Generic((x), float: __builtin_##name##f(x), default: __builtin_##name(x))
#define LIBM2(name, x, y) _Generic((x), float: __builtin_##name##f(x, y), default: __builtin_##name(x, y))
#define CLIBM(name, z) _Generic((z), c64: __builtin_c##name##f(z), default: __builtin_c##name(z))
#define EXP(x) _Generic((x), float: exp_float(x), default: exp_double(x))
#define LOG(x) _Generic((x), float: log_float(x), default: __builtin_log(x))
#define ERF(x) _Generic((x), float: erf_float(x), default: __builtin_erf(x))
#define TANH(x) _Generic((x), float: tanh_float(x), default: tanh_double(x))

/* C's own products and quotients of complex numbers call a library to rescue infinities, which NumPy's do not.
   A quotient is scaled by the divisor's larger part (Smith, 1962), so that no square overflows. */
#define COMPLEX(name, x, y) _Generic((x), c64: name##_c64, default: name##_c128)(x, y)
#define COMPLEX_ARITHMETIC(type, part)                                                               \
    INLINE type times_##type(type x, type y) {                                                       \
        const part a = __real__ x, b = __imag__ x, c = __real__ y, d = __imag__ y;                   \
        return __builtin_complex(a * c - b * d, a * d + b * c);                                      \
    }                                                                                                \
    INLINE type over_##type(type x, type y) {                                                        \
        const int turns = LIBM(fabs, __real__ y) < LIBM(fabs, __imag__ y);                           \
        const part a = turns ? __imag__ x : __real__ x, b = turns ? -__real__ x : __imag__ x;        \
        const part c = turns ? __imag__ y : __real__ y, d = turns ? -__real__ y : __imag__ y;        \
        const part ratio = d == 0 ? 0 : d / c, size = c + d * ratio;                                 \
        return __builtin_complex((a + b * ratio) / size, (b - a * ratio) / size);                    \
    }

COMPLEX_ARITHMETIC(c64, float)
COMPLEX_ARITHMETIC(c128, double)

/* Polynomials are summed in pairs of terms, since a loop over them waits for the longest chain of operations. */

/* Splits x into k ln 2 + r with |r| <= ln 2 / 2, and returns e^r - 1. The low bits of `exponent` are k + bias. */
INLINE float exp_remainder(float x, int bias, u32 *exponent) {
    const float rounder = 0x1.8p23f + bias;
    float shifted = FMA(x, 0x1.715476p0f, rounder), whole = shifted - rounder;
    float r = FMA(whole, -0x1.7f7d1cp-20f, FMA(whole, -0x1.62e4p-1f, x)), square = r * r;
    float high = FMA(0.0013869968f, square, FMA(0.008366252f, r, 0.041667443f));
    *exponent = to_bits(shifted);
    return FMA(FMA(high, square, FMA(0.16666546f, r, 0.49999997f)), square, r);
}

/* Bits are masked where a conditional would do, since gcc turns each of those into several selections. */
INLINE float only_if(int condition, float x) { return from_bits(to_bits(x) & -condition); }

/* Two scalings, so that results near the overflow and subnormal ones are right. Where the result is 0, as behind
   a mask, it is chosen and not computed: an underflow takes some processors a hundred cycles. */
INLINE float exp_float(float x) {
    u32 exponent;
    const int is_far = __builtin_fabsf(x) > 104.f;
    float near = exp_remainder(only_if(!is_far, x), 2 * 127, &exponent);
    u32 half = exponent << 22 & 0xff800000u;
    float rest = is_far ? only_if(x > 0.f, INF) : from_bits((exponent << 23) - half);
    return FMA(near, from_bits(half), from_bits(half)) * rest;
}

/* e^x - 1 without cancellation, for |x| < 87. */
INLINE float exp_less_one(float x) {
    u32 exponent;
    float near = exp_remainder(x, 127, &exponent), scale = from_bits(exponent << 23);
    return FMA(near, scale, scale - 1.f);
}

INLINE float size_up_to(float x, float most) { return __builtin_fabsf(x) > most ? most : __builtin_fabsf(x); }

INLINE float tanh_float(float x) {
    float less_one = exp_less_one(2.f * size_up_to(x, 10.f));
    return __builtin_copysignf(less_one / (less_one + 2.f), x);
}

/* The same in double, by Taylor's series: splits x into k ln 2 + r, and returns e^r - 1 and k. */
INLINE double exp_remainder_double(double x, double *whole) {
    *whole = __builtin_rint(x * 0x1.71547652b82fep0);
    const double r = FMA_DOUBLE(*whole, -0x1.a39ef35793c76p-33, FMA_DOUBLE(*whole, -0x1.62e42feep-1, x)), square = r * r;
    double even = 1. / 479001600, odd = 1. / 6227020800;
    even = FMA_DOUBLE(even, square, 1. / 3628800), odd = FMA_DOUBLE(odd, square, 1. / 39916800);
    even = FMA_DOUBLE(even, square, 1. / 40320), odd = FMA_DOUBLE(odd, square, 1. / 362880);
    even = FMA_DOUBLE(even, square, 1. / 720), odd = FMA_DOUBLE(odd, square, 1. / 5040);
    even = FMA_DOUBLE(even, square, 1. / 24), odd = FMA_DOUBLE(odd, square, 1. / 120);
    even = FMA_DOUBLE(even, square, 1. / 2), odd = FMA_DOUBLE(odd, square, 1. / 6);
    return FMA_DOUBLE(FMA_DOUBLE(odd, r, even), square, r);
}

/* For a whole number from -1022 to 1023. The sum has its biased exponent in the lowest bits. */
INLINE double power_of_two(double whole) {
    union { double value; u64 bits; } x = {whole + (0x1.8p52 + 1023)};
    x.bits <<= 52;
    return x.value;
}

INLINE double exp_double(double x) {
    const int is_far = __builtin_fabs(x) > 746.;
    double whole, near = exp_remainder_double(is_far ? 0. : x, &whole), half = __builtin_rint(whole / 2);
    const double scale = power_of_two(half), rest = is_far ? (x > 0. ? INF : 0.) : power_of_two(whole - half);
    return FMA_DOUBLE(near, scale, scale) * rest;
}

INLINE double tanh_double(double x) {
    double whole, near = exp_remainder_double(__builtin_fabs(x) > 20. ? 40. : 2. * __builtin_fabs(x), &whole);
    const double scale = power_of_two(whole), less_one = FMA_DOUBLE(near, scale, scale - 1.);
    return __builtin_copysign(less_one / (less_one + 2.), x);
}

/* A minimax polynomial for ln(1 - erf(s)) / s + 1, up to 4, where erf is 1. */
INLINE float erf_float(float x) {
    float s = size_up_to(x, 4.f), square = s * s;
    float high = FMA(FMA(-3.9423434e-05f, s, 0.00037297126f), square, FMA(-0.0012327385f, s, -0.0002271522f));
    float series = FMA(FMA(high, square, FMA(0.01933359f, s, -0.102817394f)), square, FMA(-0.63661623f, s, -0.12837921f));
    return __builtin_copysignf(exp_less_one(FMA(series, s, -s)), x);
}

/* With x = 2^k m and m near 1, ln m = 2 artanh((m - 1) / (m + 1)). */
INLINE float log_float(float x) {
    float scaled = x < 0x1p-126f ? x * 0x1p23f : x;
    i32 k = (i32)(to_bits(scaled) - 0x3f3504f3u) >> 23;
    float m = from_bits(to_bits(scaled) - ((u32)k << 23)), s = (m - 1.f) / (m + 1.f), z = s * s;
    float series = FMA(FMA(FMA(2.f / 9, z, 2.f / 7), z, 2.f / 5), z, 2.f / 3);
    float whole = (float)k - (x < 0x1p-126f ? 23.f : 0.f);
    float result = FMA(whole, 0x1.62e4p-1f, FMA(whole, 0x1.7f7d1cp-20f, FMA(series * z, s, s + s)));
    result = x == INF ? INF : result;
    result = x == 0.f ? -INF : result;
    return x >= 0.f ? result : NOT_A_NUMBER;
}

/* Half precision is stored as its bits and computed with as float. Narrowing rounds to nearest even. */
INLINE float from_bfloat16(u16 bits) { return from_bits((u32)bits << 16); }

INLINE u32 bfloat16_bits(float x) {
    u32 bits = to_bits(x), rounded = bits + 0x7fffu + (bits >> 16 & 1);
    return (x != x ? 0x7fc00000u : rounded) & 0xffff0000u;
}

INLINE u16 to_bfloat16(float x) { return bfloat16_bits(x) >> 16; }
INLINE float round_bfloat16(float x) { return from_bits(bfloat16_bits(x)); }

INLINE float from_float16(u16 half) {
    u32 size = half & 0x7fffu, normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    u32 subnormal = to_bits((float)(i32)size * 0x1p-24f);
    return from_bits((size < 0x400u ? subnormal : normal) | (u32)(half & 0x8000u) << 16);
}

/* Adding a number 2^13 times as large makes the processor drop just the bits that float16 lacks. */
INLINE float round_float16(float x) {
    float size = __builtin_fabsf(x), binade = from_bits(to_bits(size) & 0x7f800000u);
    float large = (binade < 0x1p-14f ? 0x1p-14f : binade) * 0x1p13f, rounded = size + large - large;
    return __builtin_copysignf(size >= 65520.f ? INF : rounded, x);
}

INLINE u16 to_float16(float x) {
    float size = __builtin_fabsf(round_float16(x));
    u32 subnormal = to_bits(size + .5f) - to_bits(.5f), normal = (to_bits(size) - 0x38000000u) >> 13;
    u32 bits = size < 0x1p-14f ? subnormal : normal;
    bits = size == INF ? 0x7c00u : bits;
    return (x != x ? 0x7e00u : bits) | (to_bits(x) >> 16 & 0x8000u);
}

/* Truncates to float, and sets the last bit if that was inexact. Rounding this to half precision is then the same as
   rounding x itself, once. */
INLINE float round_to_odd(double x) {
    float nearest = x;
    return from_bits((to_bits(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x))) | (nearest != x));
}

#define MIX(r) left += right, right = (right << r | right >> (32 - r)) ^ left
#define ODD(a, b, count) MIX(13), MIX(15), MIX(26), MIX(6), left += a, right += b + count
#define EVEN(a, b, count) MIX(17), MIX(29), MIX(16), MIX(24), left += a, right += b + count

INLINE u64 threefry(u64 key, u64 counter) {
    u32 k0 = key, k1 = key >> 32, k2 = k0 ^ k1 ^ 0x1bd11bdau, left = (u32)counter + k0, right = (u32)(counter >> 32) + k1;
    ODD(k1, k2, 1), EVEN(k2, k0, 2), ODD(k0, k1, 3), EVEN(k1, k2, 4), ODD(k2, k0, 5);
    return (u64)right << 32 | left;
}

/* A long scatter-add sums in double, in lines of `width` elements that lie `step` apart. Until it ends, the first element
   of a line that has been hit holds its number. Other bits may look like a number, but `lines` does not lead back there. */
typedef struct {
    float **lines;
    double *totals;
    i64 width, step;
    u32 used;
} accumulators;

INLINE double *totals_of(accumulators *all, float *line) {
    u32 number = *(u32 *)line;
    if (number >= all->used || all->lines[number] != line) {
        all->lines[number = all->used++] = line;
        for (i64 j = 0; j < all->width; j++) all->totals[number * all->width + j] = line[j * all->step];
        *(u32 *)line = number;
    }
    return all->totals + number * all->width;
}

INLINE void store_totals(const accumulators *all) {
    for (i64 i = 0; i < all->used; i++)
        for (i64 j = 0; j < all->width; j++) all->lines[i][j * all->step] = all->totals[i * all->width + j];
}

/* Reductions of one row. Their order is fixed, so replicas get the same bits. */
#define PLUS(a, b) ((a) + (b))
INLINE vector select(mask chosen, vector a, vector b) { return (vector)(((mask)a & chosen) | ((mask)b & ~chosen)); }
INLINE vector vector_max(vector a, vector b) { return select((a > b) | (a != a), a, b); }
INLINE vector vector_min(vector a, vector b) { return select((a < b) | (a != a), a, b); }

#define ROW_REDUCTION(name, combine, combine_vectors, start)                                   \
    INLINE float name(const float *x, i64 length) {                                            \
        vector a = start - (vector){0}, b = a;                                                 \
        i64 j = 0;                                                                             \
        for (; j + 2 * LANES <= length; j += 2 * LANES)                                        \
            a = combine_vectors(a, AT(x + j)), b = combine_vectors(b, AT(x + j + LANES));      \
        if (j + LANES <= length) a = combine_vectors(a, AT(x + j)), j += LANES;                \
        a = combine_vectors(a, b);                                                             \
        UNROLL for (int width = LANES; width > 1; width /= 2)                                  \
            a = combine_vectors(SHUFFLE(a, a, ZIP_LOW), SHUFFLE(a, a, ZIP_HIGH));              \
        float total = a[0];                                                                    \
        for (; j < length; j++) total = combine(total, x[j]);                                  \
        return total;                                                                          \
    }

ROW_REDUCTION(row_sum, PLUS, PLUS, 0.f)
ROW_REDUCTION(row_max, MAX, vector_max, -INF)
ROW_REDUCTION(row_min, MIN, vector_min, INF)
