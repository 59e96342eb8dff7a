/* The functions of portable-1 that work in float64 and round once. base/arithmetic.py defines them. */

#define LN2 0.6931471805599453
#define WIDE_ROUNDER 6755399441055744.0 /* Adding 1.5 * 2^52 rounds to a whole number. */
#define WIDE_INFINITY wide_from_bits(0x7ff0000000000000ll)
#define WIDE_NAN wide_from_bits(0x7ff8000000000000ll)

INLINE double wide_from_bits(integer bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE double wide_exp(double x) {
    if (x != x) return x;
    if (x < -700) return 0;
    if (x > 700) return WIDE_INFINITY;
    double n = (x * 1.4426950408889634 + WIDE_ROUNDER) - WIDE_ROUNDER;
    double r = x - n * LN2;
    double series = 1;
    for (int term = 12; term >= 1; term--) series = 1 + series * r * (1.0 / term);
    return series * wide_from_bits(((integer)n + 1023) << 52);
}

/* For an x that is not a subnormal float64, which no float32 is. */
INLINE double wide_log(double x) {
    if (x == 0) return -WIDE_INFINITY;
    if (!(x > 0)) return WIDE_NAN;
    if (x == WIDE_INFINITY) return x;
    integer bits;
    memcpy(&bits, &x, sizeof bits);
    integer exponent = (bits >> 52) - 1022;
    double fraction = wide_from_bits((bits & 0xfffffffffffffll) | 0x3fe0000000000000ll);
    if (fraction < 0.75) {
        fraction *= 2;
        exponent -= 1;
    }
    double s = (fraction - 1) / (fraction + 1);
    double series = 0;
    for (int term = 21; term >= 1; term -= 2) series = series * (s * s) + 1.0 / term;
    return (double)exponent * LN2 + 2 * s * series;
}

/* The sine of x and some more quarter turns. */
INLINE double wide_sine(double x, int quarter_turns) {
    if (!(x >= -67108864.0 && x <= 67108864.0)) return WIDE_NAN;
    double n = (x * 0.6366197723675814 + WIDE_ROUNDER) - WIDE_ROUNDER;
    double r = (x - n * 1.5707963109016418) - n * 1.5893254773528196e-08;
    double sine = 1, cosine = 1;
    for (int term = 14; term >= 2; term -= 2) {
        sine = 1 - sine * (r * r) * (1.0 / (term * (term + 1)));
        cosine = 1 - cosine * (r * r) * (1.0 / (term * (term - 1)));
    }
    integer quarter = (integer)n + quarter_turns;
    double value = quarter & 1 ? cosine : sine * r;
    return quarter & 2 ? -value : value;
}

/* Item i of a job whose function comes after RSQRT. */
INLINE float apply_wide(const struct map *job, integer i) {
    double x = job->x[i];
    switch (job->function) {
    case LOG: return (float)wide_log(x);
    case LOG1P: return (float)(x * x < 1e-16 ? x : wide_log(1 + x));
    case EXPM1: return (float)(x * x < 1e-16 ? x : wide_exp(x) - 1);
    case SIN: return (float)wide_sine(x, 0);
    case COS: return (float)wide_sine(x, 1);
    default: return job->exponents[i] == 0 ? 1 : (float)wide_exp(job->exponents[i] * wide_log(x));
    }
}
