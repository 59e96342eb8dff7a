/* The float32 functions of portable-1, on any kind of `lanes`. base/arithmetic.py defines them. */

#define LOWEST (-3.4028234663852886e38f)
#define INFINITE from_bits(bits_of(splat(0)) | 0x7f800000u)
#define SIGN 0x80000000u

INLINE int item_size(integer type) { return type == FLOAT32 ? 4 : 2; }
INLINE integer least(integer a, integer b) { return a < b ? a : b; }
INLINE integer most(integer a, integer b) { return a > b ? a : b; }

INLINE lanes magnitude_of(lanes x) { return from_bits(bits_of(x) & ~SIGN); }
INLINE lanes with_sign_of(lanes x, lanes magnitude) { return from_bits(bits_of(magnitude) | (bits_of(x) & SIGN)); }

/* exp(x) for an x of at most 88. */
INLINE lanes exp_without_overflow(lanes x) {
    /* Adding this rounds to a whole number n, and leaves the exponent bits of 2^n in the lowest bits. */
    const float rounder = 12582912.0f + 127;
    lanes shifted = fused(x, splat(1.4426950408889634f), splat(rounder));
    lanes n = shifted - rounder;
    lanes r = fused(n, splat(-0.693359375f), x);
    r = fused(n, splat(0.00021219444f), r);
    lanes series = splat(1.0f / 720);
    series = fused(series, r, splat(1.0f / 120));
    series = fused(series, r, splat(1.0f / 24));
    series = fused(series, r, splat(1.0f / 6));
    series = fused(series, r, splat(0.5f));
    series = fused(series, r, splat(1));
    series = fused(series, r, splat(1));
    return if_less(x, splat(-87), splat(0), series * from_bits(bits_of(shifted) << 23));
}

INLINE lanes portable_exp(lanes x) { return if_less(splat(88), x, INFINITE, exp_without_overflow(x)); }

INLINE lanes portable_tanh(lanes x) {
    lanes a = magnitude_of(x);
    lanes square = a * a;
    lanes series = splat(62.0f / 2835);
    series = fused(series, square, splat(-17.0f / 315));
    series = fused(series, square, splat(2.0f / 15));
    series = fused(series, square, splat(-1.0f / 3));
    series = fused(series, square, splat(1));
    lanes far_from_zero = 1.0f - 2.0f / (portable_exp(a + a) + 1.0f);
    return with_sign_of(x, if_less(a, splat(0.25f), series * a, far_from_zero));
}

INLINE lanes portable_erf(lanes x) {
    lanes a = magnitude_of(x);
    lanes square = a * a;
    lanes series = splat(-1.0f / 1320);
    series = fused(series, square, splat(1.0f / 216));
    series = fused(series, square, splat(-1.0f / 42));
    series = fused(series, square, splat(1.0f / 10));
    series = fused(series, square, splat(-1.0f / 3));
    series = fused(series, square, splat(1));
    lanes t = 1.0f / fused(a, splat(0.3275911f), splat(1));
    lanes tail = splat(1.061405429f);
    tail = fused(tail, t, splat(-1.453152027f));
    tail = fused(tail, t, splat(1.421413741f));
    tail = fused(tail, t, splat(-0.284496736f));
    tail = fused(tail, t, splat(0.254829592f));
    lanes far_from_zero = 1.0f - tail * t * portable_exp(-square);
    return with_sign_of(x, if_less(a, splat(0.5f), series * a * 1.1283791670955126f, far_from_zero));
}

/* One of the functions up to RSQRT. The others are in wide_functions.h. */
INLINE lanes apply(integer function, lanes x) {
    switch (function) {
    case EXP: return portable_exp(x);
    case TANH: return portable_tanh(x);
    case ERF: return portable_erf(x);
    case SIGMOID: return 1.0f / (1.0f + portable_exp(-x));
    case SILU: return x / (1.0f + portable_exp(-x));
    case GELU: return 0.5f * x * (1.0f + portable_erf(x * 0.7071067811865476f));
    case GELU_TANH: return 0.5f * x * (1.0f + portable_tanh(fused(0.044715f * x * x, x, x) * 0.7978845608028654f));
    case SQRT: return square_root(x);
    default: return 1.0f / square_root(x);
    }
}

INLINE lanes capped(lanes score, float cap) { return portable_tanh(score / cap) * cap; }

/* How attention adds a block's sums to those of the blocks before it. */
struct rescaling {
    lanes peak, earlier, block;
};

INLINE struct rescaling rescale(lanes earlier_peak, lanes block_peak) {
    struct rescaling by;
    by.peak = larger(earlier_peak, block_peak);
    by.earlier = exp_without_overflow(earlier_peak - by.peak);
    by.block = exp_without_overflow(block_peak - by.peak);
    return by;
}

INLINE lanes merged(struct rescaling by, lanes earlier, lanes block) {
    return fused(block, by.block, earlier * by.earlier);
}
