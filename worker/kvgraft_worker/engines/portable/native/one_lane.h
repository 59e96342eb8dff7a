/* The operations on `lanes`, where there is only one: for plain C, and for a thread of a GPU. */

#define LANES 1
typedef float lanes;
typedef unsigned words;

INLINE lanes splat(float x) { return x; }
INLINE lanes fused(lanes a, lanes b, lanes c) { return fmaf(a, b, c); }
INLINE lanes square_root(lanes x) { return sqrtf(x); }
INLINE lanes larger(lanes a, lanes b) { return a > b ? a : b; }
INLINE lanes if_less(lanes a, lanes b, lanes then, lanes otherwise) { return a < b ? then : otherwise; }

INLINE words bits_of(lanes x) {
    words bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE lanes from_bits(words bits) {
    lanes x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Widens the float16 in the low half of each word. */
INLINE lanes from_float16(words half) {
    words magnitude = (half & 0x7fff) << 13;
    words sign = (half & 0x8000) << 16;
    if (magnitude >= 0x0f800000) return from_bits(sign | magnitude | 0x7f800000);
    return from_bits(sign | magnitude) * from_bits(0x77800000); /* 2^112 moves the exponent's bias. */
}

INLINE lanes load_widened(const char *at, int type) {
    if (type == FLOAT32) return *(const float *)at;
    words half = *(const unsigned short *)at;
    return type == BFLOAT16 ? from_bits(half << 16) : from_float16(half);
}
