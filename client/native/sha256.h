/* SHA-256's compression function (FIPS 180-4), on several messages at once.
 *
 * One message cannot keep a core busy, because each round waits for the one before. Independent messages
 * can, each in a lane of its own. Every hasher here is compared with hashlib when it is loaded, and in tests.
 */
#include <stddef.h>
#include <stdint.h>

#define MOST_LANES 8
#define BLOCK 64

/* Advances each lane's state over `blocks` blocks of that lane's data. */
typedef void Compress(uint32_t states[][8], const uint8_t *const data[], size_t blocks);

typedef struct {
    const char *name;
    int lanes;
    Compress *compress;
    int (*supported)(void);
} Hasher;

static const uint32_t INITIAL_STATE[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

/* The SHA extensions, on two messages whose rounds overlap. */

#ifndef WITH_SHA
#define WITH_SHA __attribute__((target("sha,sse4.1")))

static int has_sha(void)
{
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA) && __builtin_cpu_supports("sse4.1");
}
#endif

WITH_SHA static void compress_sha(uint32_t states[][8], const uint8_t *const data[], size_t blocks)
{
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i abef[2], cdgh[2];
    for (int lane = 0; lane < 2; lane++) {
        const uint32_t *s = states[lane];
        abef[lane] = _mm_set_epi32(s[0], s[1], s[4], s[5]);
        cdgh[lane] = _mm_set_epi32(s[2], s[3], s[6], s[7]);
    }
    for (size_t at = 0; at < blocks * BLOCK; at += BLOCK) {
        __m128i before[2][2] = {{abef[0], cdgh[0]}, {abef[1], cdgh[1]}}, words[2][4];
#pragma GCC unroll 16
        for (int quad = 0; quad < 16; quad++) {
            __m128i constants = _mm_loadu_si128((const __m128i *)ROUND_CONSTANTS + quad);
#pragma GCC unroll 2
            for (int lane = 0; lane < 2; lane++) {
                __m128i *w = words[lane];
                if (quad < 4) {
                    w[quad] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(data[lane] + at) + quad), big_endian);
                } else {
                    __m128i sum = _mm_sha256msg1_epu32(w[quad % 4], w[(quad + 1) % 4]);
                    sum = _mm_add_epi32(sum, _mm_alignr_epi8(w[(quad + 3) % 4], w[(quad + 2) % 4], 4));
                    w[quad % 4] = _mm_sha256msg2_epu32(sum, w[(quad + 3) % 4]);
                }
                __m128i inputs = _mm_add_epi32(w[quad % 4], constants);
                cdgh[lane] = _mm_sha256rnds2_epu32(cdgh[lane], abef[lane], inputs);
                abef[lane] = _mm_sha256rnds2_epu32(abef[lane], cdgh[lane], _mm_unpackhi_epi64(inputs, inputs));
            }
        }
        for (int lane = 0; lane < 2; lane++) {
            abef[lane] = _mm_add_epi32(abef[lane], before[lane][0]);
            cdgh[lane] = _mm_add_epi32(cdgh[lane], before[lane][1]);
        }
    }
    for (int lane = 0; lane < 2; lane++) {
        uint32_t first[4], second[4], *s = states[lane];
        _mm_storeu_si128((__m128i *)first, abef[lane]);
        _mm_storeu_si128((__m128i *)second, cdgh[lane]);
        s[0] = first[3], s[1] = first[2], s[4] = first[1], s[5] = first[0];
        s[2] = second[3], s[3] = second[2], s[6] = second[1], s[7] = second[0];
    }
}

/* Plain vector arithmetic, on eight messages. AVX-512 runs the same code with rotates and three-way logic. */

typedef uint32_t Lanes __attribute__((vector_size(32)));

#define INLINE_AVX2 static inline __attribute__((target("avx2"), always_inline))
#define ROTATE(x, n) ((x) >> (n) | (x) << (32 - (n)))

/* Four words from each lane, as four vectors of one word from every lane. */
INLINE_AVX2 void load_words(Lanes words[4], const uint8_t *const data[], size_t at)
{
    const __m256i big_endian = _mm256_broadcastsi128_si256(
        _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3));
    __m256i rows[4];
    for (int lane = 0; lane < 4; lane++) {
        __m256i both = _mm256_loadu2_m128i((const __m128i *)(data[lane + 4] + at), (const __m128i *)(data[lane] + at));
        rows[lane] = _mm256_shuffle_epi8(both, big_endian);
    }
    __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (Lanes)_mm256_unpacklo_epi64(low01, low23);
    words[1] = (Lanes)_mm256_unpackhi_epi64(low01, low23);
    words[2] = (Lanes)_mm256_unpacklo_epi64(high01, high23);
    words[3] = (Lanes)_mm256_unpackhi_epi64(high01, high23);
}

INLINE_AVX2 void compress_vectors(uint32_t states[][8], const uint8_t *const data[], size_t blocks)
{
    Lanes state[8], w[16];
    for (int word = 0; word < 8; word++)
        for (int lane = 0; lane < 8; lane++)
            state[word][lane] = states[lane][word];
    for (size_t at = 0; at < blocks * BLOCK; at += BLOCK) {
        Lanes a = state[0], b = state[1], c = state[2], d = state[3];
        Lanes e = state[4], f = state[5], g = state[6], h = state[7];
        for (int word = 0; word < 16; word += 4)
            load_words(w + word, data, at + 4 * word);
        for (int first = 0; first < 64; first += 16) {
#pragma GCC unroll 16
            for (int t = 0; t < 16; t++) {
                Lanes sum = h + w[t] + ROUND_CONSTANTS[first + t] + (((f ^ g) & e) ^ g);
                sum += ROTATE(e, 6) ^ ROTATE(e, 11) ^ ROTATE(e, 25);
                Lanes mix = (ROTATE(a, 2) ^ ROTATE(a, 13) ^ ROTATE(a, 22)) + (((a ^ b) & (b ^ c)) ^ b);
                h = g, g = f, f = e, e = d + sum, d = c, c = b, b = a, a = sum + mix;
            }
            if (first == 48)
                break;
#pragma GCC unroll 16
            for (int t = 0; t < 16; t++) {
                Lanes far = w[(t + 1) % 16], near = w[(t + 14) % 16];
                w[t] += w[(t + 9) % 16] + (ROTATE(far, 7) ^ ROTATE(far, 18) ^ far >> 3);
                w[t] += ROTATE(near, 17) ^ ROTATE(near, 19) ^ near >> 10;
            }
        }
        state[0] += a, state[1] += b, state[2] += c, state[3] += d;
        state[4] += e, state[5] += f, state[6] += g, state[7] += h;
    }
    for (int word = 0; word < 8; word++)
        for (int lane = 0; lane < 8; lane++)
            states[lane][word] = state[word][lane];
}

__attribute__((target("avx2")))
static void compress_avx2(uint32_t states[][8], const uint8_t *const data[], size_t blocks)
{
    compress_vectors(states, data, blocks);
}

__attribute__((target("avx2,avx512f,avx512vl")))
static void compress_avx512(uint32_t states[][8], const uint8_t *const data[], size_t blocks)
{
    compress_vectors(states, data, blocks);
}

static int has_avx2(void)
{
    return __builtin_cpu_supports("avx2");
}

static int has_avx512(void)
{
    return __builtin_cpu_supports("avx512vl");
}
#endif

/* The fastest first. */
static const Hasher HASHERS[] = {
#if defined(__x86_64__)
    {"SHA-NI", 2, compress_sha, has_sha},
    {"AVX-512", 8, compress_avx512, has_avx512},
    {"AVX2", 8, compress_avx2, has_avx2},
#endif
    {NULL},
};
