/* x86's three SHA-256 instructions in plain C, as Intel's manual defines them, for testing the kernel's use of
 * them on processors that have none. Include it before the kernel. */
#define _GNU_SOURCE 1
#include <immintrin.h>
#include <stdint.h>

#define WITH_SHA __attribute__((target("sse4.1")))
#define _mm_sha256msg1_epu32 message1
#define _mm_sha256msg2_epu32 message2
#define _mm_sha256rnds2_epu32 two_rounds

typedef uint32_t Words __attribute__((vector_size(16)));

static int has_sha(void) { return 1; }
static uint32_t turn(uint32_t x, int n) { return x >> n | x << (32 - n); }
static uint32_t sigma0(uint32_t x) { return turn(x, 7) ^ turn(x, 18) ^ x >> 3; }
static uint32_t sigma1(uint32_t x) { return turn(x, 17) ^ turn(x, 19) ^ x >> 10; }

static __m128i message1(__m128i first, __m128i second)
{
    Words w = (Words)first;
    return (__m128i)(w + (Words){sigma0(w[1]), sigma0(w[2]), sigma0(w[3]), sigma0(((Words)second)[0])});
}

static __m128i message2(__m128i first, __m128i second)
{
    Words sum = (Words)first, w = (Words)second;
    uint32_t w16 = sum[0] + sigma1(w[2]), w17 = sum[1] + sigma1(w[3]);
    return (__m128i)(Words){w16, w17, sum[2] + sigma1(w16), sum[3] + sigma1(w17)};
}

static __m128i two_rounds(__m128i cdgh, __m128i abef, __m128i inputs)
{
    Words one = (Words)cdgh, two = (Words)abef;
    uint32_t a = two[3], b = two[2], c = one[3], d = one[2], e = two[1], f = two[0], g = one[1], h = one[0];
    for (int round = 0; round < 2; round++) {
        uint32_t sum = ((e & f) ^ (~e & g)) + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + ((Words)inputs)[round] + h;
        uint32_t mix = ((a & b) ^ (a & c) ^ (b & c)) + (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22));
        h = g, g = f, f = e, e = sum + d, d = c, c = b, b = a, a = sum + mix;
    }
    return (__m128i)(Words){f, e, b, a};
}
